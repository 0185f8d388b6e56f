"""The inspector and the comparisons claim only what they examined, and their names can be typed back."""

import os
import re

import pytest


@pytest.fixture(scope="module")
def notebook(forking_kernel):
    forking_kernel.ok("import collections, os, types, numpy as np, torch\nfrom torch import nn")
    forking_kernel.ok("%dist_init -n 2")
    return forking_kernel


def shown(notebook, magic, setup=""):
    if setup:
        notebook.ok(f"%%distributed\n{setup}")
    return re.sub(" +", " ", notebook.ok(magic).text)


def differing(text):
    return re.findall(r"^≠ +(\S+)", text, re.MULTILINE)


def test_the_inspector_looks_into_any_object_or_names_it(notebook):
    setup = """
class Batch:
    def __init__(self):
        self.rows = [torch.ones(2), torch.ones(3 + rank)]
        self.packed = torch.nested.nested_tensor(self.rows, layout=torch.jagged)
        self.labels = np.zeros((2, 4 + rank), dtype=np.int16)
        self.more = iter(self.rows)
        self.itself = self
class Table(collections.abc.Mapping):
    def __init__(self): self.columns = {"ids": torch.ones(rank)}
    __getitem__ = __iter__ = __len__ = None
class Tagged(dict): pass
tagged = Tagged()
tagged.mask = torch.ones(rank)
batch, table, proxy = Batch(), Table(), types.MappingProxyType({"x": torch.ones(rank)})
late = [0] * 1500 + [torch.ones(1)]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(5)))"""
    text = shown(notebook, "%dist_shapes batch table proxy tagged late", setup)
    assert differing(text) == [
        *("batch.rows[1]", "batch.packed[1]", "batch.labels"),
        *("table.columns['ids']", "proxy['x']", "tagged.mask"),
    ]
    assert "batch.labels 0 array [2, 4] int16" in text and "Not looked into: `batch.more` (list_iterator)." in text
    assert "holds no tensor" not in text and "Only the first 1,000 items of `late`" in text
    everything = shown(notebook, "%dist_shapes --differences")
    assert "batch.rows[1]" in differing(everything) and "`loader` (DataLoader)" in everything
    assert "loader.dataset.tensors[0] 0-1 tensor [5]" in shown(notebook, "%dist_shapes loader")
    assert "int, holds no tensor" in shown(notebook, "%dist_shapes rank")


def test_a_modules_plain_attributes_and_classes_count(notebook):
    setup = """
torch.manual_seed(0)
net = nn.Sequential(nn.LSTM(2, 2), nn.Dropout([0.1, 0.5][rank]), [nn.Tanh, nn.Sigmoid][rank]())
net.mask = torch.ones(2 + rank)
net._handle = iter([])
ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))"""
    text = shown(notebook, "%dist_diff net", setup)
    assert "net.1.p (attribute) 0 0.1\n> 1 0.5" in text and "net.2 (attribute) 0 Tanh\n> 1 Sigmoid" in text
    assert "in 3 of 7 entries" in text and "not compared: `net._handle`" in text
    text = shown(notebook, "%dist_shapes net")
    assert differing(text) == ["net.1", "net.2", "net.mask"] and "1 Dropout p=0.5" in text
    assert shown(notebook, "%dist_diff ddp").strip().startswith("`ddp` is equal on ranks 0-1, as far as")
    assert "is equal on ranks 0-1 (" in shown(notebook, "%dist_diff nn.Dropout()")


@pytest.mark.slow
def test_optimizer_state_is_named_from_the_outermost_module(notebook):
    setup = """
from torch.distributed.fsdp import fully_shard
net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
for layer in net:
    fully_shard(layer)
fully_shard(net)
params = list(net.parameters())
optimizer = torch.optim.Adam(params)
net(torch.ones(1, 4)).sum().backward()
optimizer.step()
layer = net[rank]
if rank == 0:
    best_so_far = net
net[1].unshard()  # as a failure in its forward leaves it"""
    text = shown(notebook, "%dist_shapes optimizer", setup)
    assert "No differences" in text
    assert re.findall(r"state\[(\S+)\] ", text)[::4] == [f"net.{n}.{p}" for n in range(3) for p in ("weight", "bias")]
    assert "\n 0 8 " in shown(notebook, "%dist_shapes --values optimizer.state[net.1.weight]['exp_avg']")
    notebook.ok("%%distributed\nnet[1].reshard()")


def test_shown_names_can_be_typed_back_and_change_nothing(notebook):
    setup = """
torch.manual_seed(rank)
deep = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ModuleDict({"a-b": nn.ParameterList([torch.ones(3)])}))
adam = torch.optim.Adam(deep.parameters())
sum(each.square().sum() for each in deep.parameters()).backward()
adam.step()"""
    names = re.findall(
        r"^ *(\S+) 0-1 (?:parameter|gradient|state) \[", shown(notebook, "%dist_shapes deep adam", setup), re.M
    )
    assert {"deep.0.0.weight", "deep.1['a-b'].0.grad", "adam.state[deep.0.0.bias]['exp_avg']"} < set(names)
    again = shown(notebook, f"%dist_shapes {', '.join(names)}")
    assert "Error" not in again and all(f"{name} 0-1 " in again for name in names)
    assert "adam.state[0]['exp_avg'] (deep.0.0.weight)" in shown(notebook, "%dist_diff adam")
    for name in ("deep.0.0.weight", "adam.state[0]['exp_avg']", "deep.0.0.bias * 0.5"):
        assert f"`{name}` differs" in shown(notebook, f"%dist_diff {name}")
    assert "* deep.0.0.weight" in shown(notebook, "%dist_graph deep.0.0.weight.sum()")
    assert "no state for that parameter" in notebook.fails("%dist_diff adam.state[7]").traceback
    assert notebook.pull("len(adam.state)") == [3, 3]


def test_every_view_sees_a_failures_locals_and_says_which_it_took(notebook):
    notebook.fails("""%%distributed
loss = torch.zeros(())
def train():
    inner = nn.Linear(1, 1)
    loss = inner(torch.ones(1)).sum() + rank
    total = loss * 2
    dist.all_reduce(torch.ones(1 + rank))
train()""")
    assert "`total` differs" in shown(notebook, "%dist_diff total")
    assert "* train(): inner.weight" in shown(notebook, "%dist_graph total")
    for magic in ("%dist_diff", "%dist_graph", "%dist_shapes", "%dist_shapes --values"):
        assert "write `train(): loss`" in shown(notebook, f"{magic} loss")
        assert "global" not in shown(notebook, f"{magic} train(): loss")
    assert "`train(): loss` differs" in shown(notebook, "%dist_diff train(): loss")
    assert "did not stop in test()" in notebook.fails("%dist_diff test(): loss").traceback


@pytest.mark.parametrize(
    ("expression", "row"),
    [
        ("torch.tensor([0, 128255])", "2 0 128255 64127.5"),
        ("torch.tensor([2**62 + 1])", "1 4611686018427387905 4611686018427387905"),
        ("np.array([3, 2**63 + 1], dtype=np.uint64)[::-1]", "2 3 9223372036854775809"),
        ("torch.eye(4).to_sparse()", "16 0 1 0.25"),
        ("torch.eye(4).neg().to_sparse_csr()", "16 -1 0 -0.25"),
    ],
)
def test_integers_are_exact_and_zeros_count(notebook, expression, row):
    assert f"0-1 {row} " in shown(notebook, f"%dist_shapes --values {expression}")


def test_differences_of_integers_and_sparse_tensors(notebook):
    assert "at [200]: 1234568 against 1234567" in shown(notebook, "%dist_diff [0] * 200 + [1234567 + rank]")
    assert "1 of 9" in shown(notebook, "%dist_diff torch.diag(torch.tensor([1, rank, 1])).to_sparse()")
    for size in (4, 10**7):
        stored_zero = f"torch.sparse_coo_tensor([[0, 1][: 1 + rank]], [5, 0][: 1 + rank], ({size},))"
        assert "is equal" in shown(notebook, f"%dist_diff {stored_zero}")


def test_a_call_is_quoted_as_its_file_was_when_it_ran(notebook, tmp_path):
    module = tmp_path / "edited.py"
    module.write_text("import torch.distributed as dist\ndef step(old):\n    dist.all_reduce(old)\n")
    notebook.ok(f"import sys\nsys.path.append({str(tmp_path)!r})\n%load_ext autoreload\n%autoreload 2")
    notebook.ok("%%distributed\nimport edited\nedited.step(torch.ones(1))")
    module.write_text("import torch.distributed as dist\ndef step(new):\n    new += 1\n    dist.broadcast(new, 0)\n")
    os.utime(module, (module.stat().st_atime, module.stat().st_mtime + 5))
    notebook.ok("%%distributed\nedited.step(torch.ones(1))")
    quoted = re.findall(r"float32 +(\w+) .*line (\d): (.*)", notebook.ok("%dist_trace --rows 2").text)[:2]
    assert quoted == [("new", "4", "dist.broadcast(new, 0)"), ("old", "3", "dist.all_reduce(old)")]
    notebook.ok("%autoreload 0")


@pytest.mark.slow
def test_a_sharded_state_dict_gives_its_shards_and_a_remedy_that_works(notebook):
    notebook.ok("""%%distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
model = torch.nn.Linear(3, 4, bias=False)
model.weight = torch.nn.Parameter(distribute_tensor(model.weight, init_device_mesh("cpu", (2,)), [Shard(0)]))""")
    notice = notebook.ok("shards = %dist_pull {'model': model.state_dict()}").printed
    assert notebook.value("[list(each['model']['weight'].shape) for each in shards]") == [[2, 3]] * 2
    notebook.ok(f"whole = %dist_pull {notice.split('`')[1]}")
    assert notebook.value(
        "whole[0]['weight'].tolist() == sum((each['model']['weight'].tolist() for each in shards), [])"
    )
