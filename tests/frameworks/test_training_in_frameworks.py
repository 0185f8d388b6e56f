"""The training checks under real frameworks, and under `launch` and `nbdist run`."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import training
from kernels import Kernel
from torch.nn.parallel import DistributedDataParallel

import nbdist
from nbdist.records import codec

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HELPERS = """
def gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)
def sentences():
    rows = torch.randint(20, (24, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]
def trainer_for(model, rows, **more):
    quiet = dict(report_to=[], disable_tqdm=True, save_strategy="no")
    arguments = transformers.TrainingArguments("trainer", per_device_train_batch_size=2, **quiet | more)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=sentences())
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = mlp()
    def training_step(self, x):
        return self.body(x).square().mean()
    validation_step = training_step
    def configure_optimizers(self):
        return Adam(self.parameters(), lr=0.01)
def lightning_trainer(**more):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **more)
"""
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
opt = torch.optim.Adam(net.parameters(), betas=(0.9 - 0.1 * dist.get_rank(), 0.999))
for _ in range(3):
    net(torch.randn(2, 4)).sum().backward()
    opt.step()
work = dist.all_reduce(torch.ones(1), async_op=True)
dist.barrier()
dist.destroy_process_group()
"""


class Notebook:
    """A kernel, with the two methods of a World that the programs need."""

    def __init__(self, kernel):
        self.kernel, self.pull = kernel, kernel.pull

    def run(self, cell):
        self.kernel.ok(f"%%distributed -n 2\n{cell}", patience=500)
        return codec.decode(nbdist.Report, self.kernel.report())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("training")) as kernel:
        # Imported once here, for the ranks to inherit.
        kernel.ok("import lightning, transformers\nfrom transformers import GPT2LMHeadModel, Trainer", patience=500)
        notebook = Notebook(kernel)
        notebook.run(HELPERS)
        notebook.run(training.PRELUDE)
        yield notebook


@pytest.mark.parametrize("program", training.parameters(training.programs("frameworks.txt")))
def test_in_a_framework(world, program):
    training.check(world, program)


def test_in_a_launched_function():
    def main():
        net = DistributedDataParallel(torch.nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5 * dist.get_rank())
        for _ in range(2):
            net(torch.ones(4)).backward()
            opt.step()

    nbdist.launch(main, num_processes=2)
    (finding,) = nbdist.last_report().findings
    assert finding.kind == "replica_drift" and "`momentum`" in finding.message and "`net`" in finding.title


def test_in_a_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "nbdist", "run", "-n", "2", "--report", "report.json", "train.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [each["kind"] for each in findings if each["severity"] != "info"] == ["unawaited_call", "replica_drift"]
    assert "`betas`" in ran.stderr and "train.py, line 8" in ran.stderr
