"""The cause is on the first line, and no advice is given that would not cure it."""

import pytest

import nbdist

PRELUDE = """
import contextlib, functools, threading, types
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
def sync():
    dist.all_reduce(torch.ones(1))
"""
# Written into a folder named site-packages, so that its branches are not counted.
LIBRARY = """
import functools, torch, torch.distributed as dist
def rank_zero_only(function):
    @functools.wraps(function)
    def wrapped(*args):
        return function(*args) if dist.get_rank() == 0 else None
    return wrapped
def broadcast(tensor):
    dist.broadcast(tensor, 0)
def share_seed():
    broadcast(torch.zeros(1, dtype=torch.int64))
def share_rate():
    broadcast(torch.zeros(1))
class Trainer:
    should_stop = False
    def fit(self, *callbacks):
        for self.step in range(6):
            dist.all_reduce(torch.ones(1))
            for callback in callbacks:
                callback(self)
            if self.should_stop:
                break
        dist.barrier()
"""


@pytest.fixture(scope="module")
def world(worlds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    folder.mkdir()
    (folder / "framework.py").write_text(LIBRARY)
    worlds(2).run(f"import sys; sys.path.append({str(folder)!r})\nfrom framework import *{PRELUDE}")
    return worlds(2)


def report_of(world, code):
    with pytest.raises(nbdist.DistributedError) as failure:
        world.run(code)
    return failure.value.report


HEADS = """
net = torch.nn.ModuleDict({"wide": torch.nn.Linear(2, 3), "narrow": torch.nn.Linear(2, 1)})
net[["wide", "narrow"][rank]](torch.ones(2)).sum().backward()"""
CAUSES = {
    "Rank 0 skipped 2 steps at `continue`, line 6": """
for step in range(9):
    if rank == 0:
        logged = step
    if rank == 0 and step in (1, 2):
        continue  # cause
    sync()
for step in range(2):
    if step:
        dist.barrier()
    dist.broadcast(torch.ones(1), 0)
""",
    "Rank 1 returned early at `return`, line 4": """
def train(step):
    if step == 2 and rank:
        return  # cause
    sync()
[train(step) for step in range(5)]
""",
    "Only rank 0 set `trainer.should_stop`, line 5": """
def stop(trainer):
    trainer.is_busy = True
    if rank == 0 and trainer.step == 2:
        trainer.should_stop = True  # cause
Trainer().fit(stop)
""",
    "Only rank 1 set `trainer.should_stop`, line 3": """
def stop(trainer):
    trainer.should_stop = trainer.step + rank * 3 > 5  # cause
Trainer().fit(stop)
""",
    "Only rank 1 set `self.trainer.should_stop`, line 7": """
class Plateau:
    def __init__(self):
        self.is_main = rank == 0
    def __call__(self, trainer):
        self.trainer, loss = trainer, torch.tensor(9.0 - trainer.step * rank)
        self.trainer.should_stop |= loss < 8  # cause
Trainer().fit(Plateau())
""",
    "Only rank 0 set `state['stop']`, line 3": """
def watch(state, step):
    state["stop"] = rank == 0 and step == 2  # cause
state = {}
for step in range(6):
    sync()
    watch(state, step)
    if state["stop"]:
        break
""",
    "Only rank 0 ran `save`, line 3, under `@rank_zero_only`": """
@rank_zero_only
def save(trainer):  # cause
    dist.barrier()
Trainer().fit(save)
""",
    "Only rank 1 ran `evaluate`, line 2": """
def evaluate():  # cause
    sync()
[print, evaluate][rank]()
dist.barrier()
""",
    "Only rank 0 ran `sync()`, line 2, under `if rank == 0`": """
logs = dict(loss=1, score=sync() if rank == 0 else None)  # cause
dist.barrier()
""",
    "Only rank 1 ran `sync()`, line 2, under `if rank`": """
if rank and sync():  # cause
    pass
""",
    "Only rank 1 ran `sync`, line 2, under `if rank`": """
(sync if rank else print)()  # cause
""",
    "Rank 1 ran `[sync() for part in range(4) if part < 2 + rank]` 1 more time, line 2": """
[sync() for part in range(4) if part < 2 + rank]  # cause
dist.barrier()
""",
    "The ranks decided `if step % (2 + rank)` differently, line 4": """
net = DDP(torch.nn.Linear(1, 1))
for step in range(6):
    with net.no_sync() if step % (2 + rank) else contextlib.nullcontext():  # cause
        net(torch.ones(1)).backward()
""",
    "The ranks kept different items at `if p.grad is None`, line 6": f"""{HEADS}
grads = []
for p in net.parameters():
    if p.grad is None:  # cause
        continue
    grads.append(p.grad.flatten())
dist.all_reduce(torch.cat(grads))
""",
    "The ranks kept different items at `if p.grad is not None`, line 5": f"""{HEADS}
for p in net.parameters():
    if p.grad is not None:  # cause
        dist.all_reduce(p.grad)
""",
    "The ranks kept different items at `if p.grad is not None`, line 6": f"""{HEADS}
def flat():
    parameters = net.parameters()
    return torch.cat(tuple(p.grad.flatten() for p in parameters if p.grad is not None))  # cause
dist.all_reduce(flat())
""",
    "The ranks kept different items at `if value`, line 2": """
logs = {name: torch.ones(1) for name, value in {"loss": 1, "perplexity": rank}.items() if value}  # cause
for name in sorted(logs):
    dist.all_reduce(logs[name])
""",
    "The ranks chose different values at `if has_aux`, line 3": """
losses, has_aux = [torch.ones(())], rank == 1
if has_aux:  # cause
    losses.append(torch.ones(()))
dist.all_reduce(torch.stack(losses))
""",
    "The ranks kept different items at `if next(random)`, line 4": """
random = iter([[1, 0], [0, 1]][rank])
for size in (1, 2):
    if next(random):  # cause
        dist.all_reduce(torch.ones(size))
""",
    "Only rank 0 ran `[x.share() for x in [types.SimpleNamespace(share=sync)] if …`, line 2, under `if rank == 0`": """
[x.share() for x in [types.SimpleNamespace(share=sync)] if rank == 0]  # cause
""",
    "Only rank 1 ran `sync()`, line 2, under `if rank > 0`": """
if rank > 0: sync()  # cause
""",
    "The ranks chose different values at `if rank`, line 3": """
loss, extra = torch.ones(1), torch.ones(2)
dist.all_reduce(torch.cat([loss] + ([extra] if rank else [])))  # cause
""",
}


@pytest.mark.parametrize("headline", CAUSES)
def test_the_headline_names_the_cause_and_nothing_that_follows_from_it(world, headline):
    report = report_of(world, CAUSES[headline])
    root, parted = report.findings
    assert repr(report).startswith(headline), report
    assert root.kind in ("op_mismatch", "missing_rank", "shape_mismatch") and root.calls
    assert [line.source.endswith("# cause") for line in parted.lines] == [True], report


@pytest.mark.parametrize(
    ("code", "title"),
    [
        ("x = torch.zeros(1, 5) if rank else torch.ones(1, 2, 5)\ndist.broadcast(x, 0)", "Shape mismatch"),
        ("dist.all_reduce(torch.ones(2 if rank else 3))", "Shape mismatch"),
        ("data = [1, 2]\ndist.broadcast(torch.tensor(data if rank else data[:1]), 0)", "Shape mismatch"),
        (
            "mine = [x for x in range(8) if x % 2 == rank]\nf = lambda x: torch.ones(1 + rank)\n"
            "for x in mine:\n    y = f(x)\n    dist.all_reduce(y)",
            "Shape mismatch",
        ),
        ("if rank:\n    dist.all_reduce(torch.ones(1))\nelse:\n    dist.all_reduce(torch.ones(1).int())", "Dtype"),
        ("if rank:\n    dist.send(torch.ones(1), 0)", "Rank 0 will never answer"),
        ("def note(x):\n    x.verbose = rank == 0\nnote(sync)\nfor _ in range(2 + rank):\n    sync()", "Rank 1 ran"),
    ],
)
def test_a_branch_that_is_not_the_cause_does_not_take_the_headline(world, code, title):
    root = report_of(world, code).findings[0]
    assert root.title.startswith(title) and "Move the collective" not in root.hint


def test_a_second_cause_is_still_listed(world):
    code = """
for step in range(9):
    if rank and step == 1:
        continue
    if rank and step == 4:
        continue
    sync()
"""
    assert [line.line for line in report_of(world, code).findings[1].lines] == [4, 6]


def test_a_function_from_an_earlier_run_of_its_cell_is_found_there(world):
    cell = "def step(skip):\n    if skip:\n        return\n    sync()\n"
    world.run(f"{cell}old = step")
    world.run(f"\n\n{cell}")
    report = report_of(world, "old(rank)")
    assert report.findings[1].lines[0].file == report.findings[0].calls[0].stack[1].file
    assert "line 3 of Cell" in report.findings[0].title


def test_a_helper_s_callers_are_shown(world):
    report = report_of(world, "def mean(x):\n    dist.all_reduce(x)\nloss = mean(torch.ones(1 + rank))")
    assert "on ranks 0-1  called from" in repr(report) and "line 3: loss = mean(" in repr(report)
    assert "line 3: <code>loss = mean(" in report._repr_html_()


def test_calls_for_different_purposes_are_out_of_step_whatever_else_differs(world):
    (root, *_) = report_of(world, "[share_seed, share_rate][rank]()").findings
    assert root.kind == "dtype_mismatch" and "out of step" in root.hint and "dtype" not in root.hint
    assert "broadcast inside `share_seed`" in root.message and "broadcast inside `share_rate`" in root.message


def test_a_save_that_shares_its_group_with_training_is_told_to_take_its_own(world, tmp_path):
    # Rank 0's save comes before its next step, and rank 1's after.
    code = f"""
import torch.distributed.checkpoint as dcp
class Planner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        trained.wait(20 * rank)
        return super().create_local_plan()
trained = threading.Event()
saving = dcp.async_save({{"x": torch.ones(1)}}, checkpoint_id={str(tmp_path)!r}, planner=Planner())
try:
    [saving.result, sync][rank]()
finally:
    trained.set()
"""
    root = report_of(world, code).findings[0]
    assert "process_group=dist.new_group" in root.hint and "only rank" not in root.hint


BLOCKS = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False)
    def forward(self, x):
        again = functools.partial(checkpoint, self.block, use_reentrant={reentrant})
        return {forward}
net = DDP(Net())
for _ in range(2):
    net(torch.ones(2)).sum().backward()
"""


@pytest.mark.parametrize("forward", ["again(again(self.first(x)))", "self.first(again(x))"])
def test_reentrant_checkpointing_is_named_with_a_remedy_that_works(world, forward):
    root = report_of(world, BLOCKS.format(forward=forward, reentrant=True)).findings[0]
    assert root.kind == "exception" and root.title.startswith("Reentrant checkpointing")
    assert "`block.weight`" in root.hint and "use_reentrant=False" in root.hint and "find_unused" not in root.hint
    world.run(BLOCKS.format(forward=forward, reentrant=False))
