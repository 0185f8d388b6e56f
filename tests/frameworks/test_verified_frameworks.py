"""`%%dist_verify` sees through the frameworks' wrappers and shards."""

import pytest
from kernels import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MODEL = """
net = torch.nn.Sequential(torch.nn.Linear(6, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
rows = torch.randn(16, 6)
def loss_of(out):
    return out.square().sum() if faulty else out.square().mean()
"""
ZERO = """
config = {"train_batch_size": 8, "zero_allow_untested_optimizer": True, "zero_optimization": {"stage": STAGE}}
net, *_ = deepspeed.initialize(model=net, optimizer=opt, config=config | {"gradient_clipping": 0})
net.backward(loss_of(net(rows[:8].chunk(world_size)[rank])))
net.step()
net.backward(loss_of(net(rows[8:].chunk(world_size)[rank])))
"""
ACCELERATE = """
accelerator = accelerate.Accelerator()
net, opt, loader = accelerator.prepare(net, opt, torch.utils.data.DataLoader(rows, 8 // world_size, shuffle=True))
for x in loader:
    accelerator.backward(loss_of(net(x)))
    opt.step()
    opt.zero_grad()
"""
LIGHTNING = """
class Task(lightning.LightningModule):
    def training_step(self, x):
        return loss_of(self.net(x))
    def configure_optimizers(self):
        return opt
task = Task()
task.net = net
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(accelerator="cpu", devices=world_size, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(task, torch.utils.data.DataLoader(rows, 8 // world_size, shuffle=True))
"""
PROGRAMS = {
    "zero 2": ZERO.replace("STAGE", "2"),
    "zero 3": ZERO.replace("STAGE", "3"),
    "accelerate": ACCELERATE,
    "lightning": LIGHTNING,
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("verified")) as kernel:
        kernel.ok("import accelerate, deepspeed, lightning", patience=500)
        yield kernel


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_mean_passes_and_a_sum_is_half_as_large(notebook, name):
    notebook.ok(f"%%dist_verify -n 2 net\nfaulty = False{MODEL}{PROGRAMS[name]}", patience=500)
    assert notebook.report()["verification"]["values"] == 8
    result = notebook.fails(f"%%dist_verify -n 2 net\nfaulty = True{MODEL}{PROGRAMS[name]}", patience=500)
    assert "first part in step 1" in result.text and "1/2 of that of one rank" in result.text, result.text
