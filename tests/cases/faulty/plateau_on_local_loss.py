# source: https://github.com/lucidrains/DALLE-pytorch/issues/268
# ranks: 2
# bug: ReduceLROnPlateau is fed each rank's own validation loss, so the learning rates part, and then the replicas
# expect: replica_drift
# mentions: `lr`
# proof: the ranks end with different learning rates and weights
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0)
net = DDP(torch.nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0, factor=0.5)
torch.manual_seed(1 + rank)
for _epoch in range(6):
    opt.zero_grad()
    net(torch.randn(4, 4)).square().mean().backward()
    opt.step()
    with torch.no_grad():
        held_out = net(torch.randn(4, 4)).square().mean()
    schedule.step(held_out)
