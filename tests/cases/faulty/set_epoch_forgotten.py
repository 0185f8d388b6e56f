# source: https://github.com/pytorch/pytorch/issues/31771
# ranks: 2
# bug: set_epoch is never called, so every epoch has the same order and the same shards
# expect: repeated_data
# mentions: set_epoch
# proof: three shuffled epochs give one distinct order
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.arange(16), torch.randn(16, 4))
sampler = torch.utils.data.DistributedSampler(rows, shuffle=True)
loader = torch.utils.data.DataLoader(rows, batch_size=2, sampler=sampler)
net = DDP(torch.nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.05)
orders = []
for _epoch in range(3):
    orders.append(())
    for ids, x in loader:
        opt.zero_grad()
        net(x).square().mean().backward()
        opt.step()
        orders[-1] += tuple(ids.tolist())
