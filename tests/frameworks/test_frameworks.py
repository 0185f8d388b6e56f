"""Real frameworks, unmodified: a correct run ends clean, and its typical fault is explained."""

import pytest
from kernels import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TENSOR_PARALLEL = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (world_size,))
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
net(torch.ones(2, 4)).sum().backward()
if rank == 0 or not faulty:
    whole = net[0].weight.full_tensor()
"""
COMPILE = """
from torch.nn.parallel import DistributedDataParallel as DDP
import torch.distributed._functional_collectives as functional
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
@torch.compile(backend=backend, fullgraph=True)
def total(x):
    for _ in range(2):
        if x.dim() == 1:
            x = x + 1
    return functional.all_reduce(x, "sum", dist.group.WORLD) * 2
for _ in range(4):
    assert total(torch.ones(2 + rank * faulty))[0] == 12
assert len(graphs) == 1
@torch.compile(backend="eager")
def with_break(x):
    print("a graph break")
    torch._dynamo.disable(dist.all_reduce)(x)
    dist.barrier()
    return x + 1
assert with_break(torch.ones(1)) == 3
net = torch.compile(DDP(torch.nn.Linear(4, 1)))
for _ in range(2):
    net(torch.ones(2, 4)).sum().backward()
"""
PIPELINE = """
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
stage = PipelineStage(torch.nn.Linear(4, 4), rank, world_size, device)
schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
for _ in range(2 + (faulty and rank)):
    schedule.step(torch.ones(8, 4)) if rank == 0 else schedule.step(target=torch.ones(8, 4))
"""
CHECKPOINT = """
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
net = fully_shard(torch.nn.Linear(4, 4))
if rank == 0 or not faulty:
    dcp.save(net.state_dict(), checkpoint_id="first")
dcp.load(net.state_dict(), checkpoint_id="first") if not faulty else dist.barrier()
saving = dcp.async_save(net.state_dict(), checkpoint_id="second", process_group=dist.new_group())
for _ in range(5):
    net(torch.ones(2, 4)).sum().backward()
saving.result()
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
assert accelerator.num_processes == 2
net = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(22, 4), batch_size=2, shuffle=True)
net, opt, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1), loader)
for x in loader:
    with accelerator.accumulate(net):
        accelerator.backward(net(x).sum())
        opt.step()
        opt.zero_grad()
assert sum(len(accelerator.gather_for_metrics(x)) for x in loader) == 22
keys = ["loss", "accuracy"][:: -1 if faulty and rank else 1]
accelerator.reduce({key: torch.ones(1) for key in keys})
accelerator.save_state("state")
"""
TRAINER = """
import transformers
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 12
arguments = transformers.TrainingArguments(
    "trainer", per_device_train_batch_size=2, num_train_epochs=2, eval_strategy="epoch", logging_steps=1, report_to=[]
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, eval_dataset=rows)
assert trainer.train().global_step == 6
if rank == 0 or not faulty:
    trainer.evaluate()
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        loss = self.layer(x).square().mean()
        for key in ["loss", "accuracy"][:: -1 if faulty and self.global_rank else 1]:
            self.log(key, loss, sync_dist=True, on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2))
assert trainer.global_step == 8
"""
METRICS = """
import torchmetrics
accuracy, values = torchmetrics.Accuracy("binary"), torchmetrics.CatMetric()
accuracy.update(torch.tensor([rank]), torch.tensor([1]))
values.update(torch.ones(rank + 1))
if rank == 0 or not faulty:
    assert accuracy.compute() == 0.5 and len(values.compute()) == 3
"""
ZERO = """
torch.manual_seed(0)
net = torch.nn.ModuleDict({"body": torch.nn.Linear(64, 64), "lm_head": torch.nn.Linear(64, 4, bias=False)})
net.forward = lambda x: net["lm_head"](net["body"](x))
opt = torch.optim.SGD(net.parameters(), lr=0.01)
zero = {"stage": STAGE, "stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
"""
DIRECTLY = """
import deepspeed
engine, *_ = deepspeed.initialize(model=net, optimizer=opt, config=config)
def train(x):
    engine.backward(engine(x).square().mean())
    engine.step()
def gather(loss):
    dist.all_gather([loss.clone() for _ in range(world_size)], loss)
def save():
    engine.save_16bit_model("zero")
"""
THROUGH_ACCELERATE = """
from accelerate import Accelerator, DeepSpeedPlugin
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config={**config, "gradient_accumulation_steps": 1}))
engine, opt = accelerator.prepare(net, opt)
assert type(engine).__name__ == "DeepSpeedEngine"
def train(x):
    accelerator.backward(engine(x).square().mean())
    opt.step()
gather = accelerator.gather
def save():
    accelerator.get_state_dict(engine)
"""
SKIP_PADDED = """
for idx in range(12):
    if faulty and rank == 0 and idx in (2, 5):
        continue
    train(torch.randn(2, 64))
    if idx == 9:
        with torch.no_grad():
            gather(engine(torch.randn(2, 64)).sum())
"""
SAVE = """
train(torch.randn(2, 64))
if rank == 0 or not faulty:
    save()
train(torch.randn(2, 64))
"""
SKIPPED = (
    "deadlock",  # DeepSpeed reduces on a copy of the default group
    [
        "ZeRO-2 gradient reduction",
        "Agree on the skip",
        "`continue` at line",
        "ran 2 times on rank 0 and never on rank 1",
    ],
)
SAVED_ALONE = ("ZeRO-3 gather of `body.", "during save", "Call it on every rank")

PROGRAMS = {
    "tensor parallel": (TENSOR_PARALLEL, "missing_rank", ["DTensor redistribution of a [8, 4] tensor"]),
    "compile": (COMPILE, "shape_mismatch", ["[2]", "[3]", "assert total("]),
    "pipelining": (PIPELINE, "missing_rank", ["pipeline schedule", "ran 3 times on rank 1"]),
    "checkpoints": (CHECKPOINT, "op_mismatch", ["during save", "Call it on every rank"]),
    "accelerate": (ACCELERATE, "identity_mismatch", ["`loss`", "`accuracy`"]),
    "trainer": (TRAINER, "missing_rank", ["`trainer.evaluate()`"]),
    "lightning": (LIGHTNING, "identity_mismatch", ["loss", "accuracy"]),
    "torchmetrics": (METRICS, "missing_rank", ["BinaryAccuracy", "sync_on_compute"]),
    "zero 2": (ZERO.replace("STAGE", "2") + DIRECTLY + SKIP_PADDED, *SKIPPED),
    "zero 2 through accelerate": (ZERO.replace("STAGE", "2") + THROUGH_ACCELERATE + SKIP_PADDED, *SKIPPED),
    "zero 3": (ZERO.replace("STAGE", "3") + DIRECTLY + SAVE, "_mismatch", SAVED_ALONE),
    "zero 3 through accelerate": (ZERO.replace("STAGE", "3") + THROUGH_ACCELERATE + SAVE, "_mismatch", SAVED_ALONE),
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("frameworks")) as kernel:
        # As in a real notebook, they are imported, and an Accelerator is made, before the ranks start.
        kernel.ok("import accelerate, deepspeed, lightning\nfrom transformers import Trainer", patience=500)
        kernel.ok("accelerate.Accelerator()")
        yield kernel


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_correct_run_is_clean_and_a_faulty_one_explained(notebook, name):
    code, kind, mentions = PROGRAMS[name]
    notebook.ok("%dist_reset")
    result = notebook.ok(f"%%distributed\nfaulty = False{code}", patience=500)
    assert {each["kind"] for each in notebook.report()["findings"]} <= {"straggler"}, result.text
    notebook.ok("%dist_reset")
    result = notebook.run(f"%%distributed\nfaulty = True{code}", patience=500)
    print(result.displays[-1]["text/plain"])
    assert notebook.report()["findings"][0]["kind"].endswith(kind), result.text
    assert [text for text in mentions if text not in result.text] == []
    notebook.assert_healthy()


def test_a_pipeline_steps_on_after_a_failure_in_mid_step(notebook):
    notebook.ok("%dist_reset")
    notebook.ok(f"%%distributed\nfaulty = False{PIPELINE}")
    step = PIPELINE.splitlines()[-1].strip()
    fail = "divisors = iter([1, 1, 1 - rank, 1])\ndef divide(*_):\n    1 / next(divisors)"
    notebook.fails(f"%%distributed\n{fail}\nhook = stage.submod.register_forward_hook(divide)\n{step}")
    notebook.ok(f"%%distributed\nhook.remove()\n{step}")
    assert notebook.report()["findings"] == []
