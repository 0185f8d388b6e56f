"""Lightning's own ways to start and count processes, in a kernel that Slurm started."""

import pytest
from kernels import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SLURM = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "lab"}
MODEL = """
import lightning, os, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []
    def training_step(self, x):
        self.seen.append(int(x))
        return self.layer(x).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1))
settings = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("lightning"), SLURM) as kernel:
        kernel.ok(MODEL, patience=500)
        kernel.ok("%dist_init -n 2")
        yield kernel


@pytest.mark.parametrize("strategy", ["ddp", "auto", "ddp_notebook", "ddp_spawn"])
def test_each_rank_trains_on_its_half(notebook, strategy):
    notebook.ok(f"""%%distributed
model, trainer = Model(), lightning.Trainer(devices=2, strategy={strategy!r}, **settings)
trainer.fit(model, loader)
""")
    assert notebook.report()["findings"] == []
    assert notebook.pull("(trainer.global_rank, os.environ['WORLD_SIZE'])") == [[0, "2"], [1, "2"]]
    first, second = notebook.pull("model.seen")
    assert len(first) == 4 and sorted(first + second) == list(range(8))


def test_fabric_launches_in_place_with_its_collectives_checked(notebook):
    launch = "lightning.Fabric(accelerator='cpu', devices=2, strategy='ddp_notebook').launch(lambda fabric: {})"
    notebook.ok("%%distributed\nranks = " + launch.format("fabric.all_gather(fabric.global_rank).tolist()"))
    assert notebook.pull("ranks") == [[0, 1]] * 2
    notebook.fails("%%distributed\n" + launch.format("fabric.all_reduce(torch.ones(1 + rank))"))
    assert notebook.report()["findings"][0]["kind"] == "shape_mismatch"


def test_more_devices_than_ranks_are_refused(notebook):
    result = notebook.fails("%%distributed\nlightning.Trainer(devices=4, strategy='ddp_notebook', **settings)")
    assert "asked for 4 devices in all, but the world has 2 ranks" in result.text
