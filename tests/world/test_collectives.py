"""Every collective, matched and mismatched, on real ranks."""

import pytest
import torch
from failures import failure
from kernels import HEALTH_CHECK

SET_UP = """
import warnings; warnings.simplefilter("ignore", FutureWarning)
import torch.distributed._functional_collectives as functional
def ones(*shape):
    return torch.full(shape, rank + 1.0, dtype=dtype)
def parts():
    return [ones(n) for _ in range(3)]
"""

# A call that leaves its result in `x`, and the value of x's last element on rank 1.
OPERATIONS = {
    "all_reduce": ("dist.all_reduce(x, op)", 6),
    "all_reduce_coalesced": ("dist.all_reduce_coalesced([ones(1), x], op)", 6),
    "broadcast": ("dist.broadcast(x, root)", 2),
    "reduce": ("dist.reduce(x, root, op)", 6),
    "all_gather": ("out = parts(); dist.all_gather(out, x); x = out[2]", 3),
    "all_gather_coalesced": (
        "out = [[each] for each in parts()]; dist.all_gather_coalesced(out, [x]); x = out[2][0]",
        3,
    ),
    "all_gather_into_tensor": ("out = ones(3 * n); dist.all_gather_into_tensor(out, x); x = out", 3),
    "all_gather_into_tensor_coalesced": (
        "x = functional.all_gather_into_tensor_coalesced([x], dist.group.WORLD)[0] + 0",
        3,
    ),
    "gather": ("out = parts(); dist.gather(x, out if rank == root else None, root); x = out[2]", 3),
    "scatter": ("dist.scatter(x, parts() if rank == root else None, root)", 2),
    "reduce_scatter": ("dist.reduce_scatter(x, parts(), op)", 6),
    "reduce_scatter_tensor": ("dist.reduce_scatter_tensor(x, ones(3 * n), op)", 6),
    "reduce_scatter_tensor_coalesced": (
        "x = functional.reduce_scatter_tensor_coalesced([ones(3 * n)], 'sum', [0], dist.group.WORLD)[0] + 0",
        6,
    ),
    "all_to_all_single": ("x = ones(3 * n); dist.all_to_all_single(x, ones(3 * n))", 3),
    "all_to_all": ("out = parts(); dist.all_to_all(out, parts()); x = out[2]", 3),
    "barrier": ("dist.barrier()", 2),
    "monitored_barrier": ("dist.monitored_barrier()", 2),
}
if hasattr(torch.distributed, "gather_single"):  # from torch 2.14
    OPERATIONS["gather_single"] = (
        "out = ones(3 * n); dist.gather_single(x, out if rank == root else None, root); x = out",
        3,
    )
# What rank 2 alone does differently, the finding, and the name that a call must use for it to matter.
FAULTS = {
    "shape": ("n = 4", "shape_mismatch", "x"),
    "dtype": ("dtype = torch.float64", "dtype_mismatch", "x"),
    "root": ("root = 0", "argument_mismatch", "root"),
    "reduce op": ("op = dist.ReduceOp.MAX", "argument_mismatch", " op)"),
    "operation": ("dist.all_gather_object([None] * 3, 1)", "op_mismatch", "("),
    "absence": ("raise SystemExit", "missing_rank", "("),
}


@pytest.fixture(scope="module")
def world(worlds):
    worlds(3).run(SET_UP)
    return worlds(3)


def program(call, fault="pass"):
    return (
        f"n, dtype, root, op = 2, torch.float32, 1, dist.ReduceOp.SUM\nif rank == 2:\n    {fault}\nx = ones(n)\n{call}"
    )


def refusal(world, code):
    finding = failure(world, code)
    assert world.run(HEALTH_CHECK.partition("\n")[2]).findings == ()
    return finding


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_matched_call_gives_its_result(world, name):
    call, expected = OPERATIONS[name]
    if name == "gather_single" or (name == "all_to_all" and torch.__version__ < "2.13"):
        # gloo lacks these, and can say so only once the gate has agreed.
        assert "does not support" in refusal(world, program(call)).message
        return
    report = world.run(program(call))
    assert report.findings == () and report.ranks[0].collectives >= 1
    assert world.pull("x[-1].item()")[1] == expected


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, fault) for name in OPERATIONS for fault in FAULTS if FAULTS[fault][2] in OPERATIONS[name][0]],
)
def test_a_mismatched_call_blames_the_minority(world, name, fault):
    change, kind, _ = FAULTS[fault]
    finding = refusal(world, program(OPERATIONS[name][0], change))
    assert (finding.kind, finding.ranks) == (kind, (2,))
    assert (finding.calls[0].op, finding.calls[0].line, finding.calls[0].group) == (name, 5, (0, 1, 2))


def test_no_data_moves_in_a_refused_call(world):
    refusal(world, "x = torch.full((1, 2 if rank else 1, 5), float(rank)); dist.broadcast(x, 1)")
    assert world.pull("x.max().item()") == [0, 1, 2]


@pytest.mark.parametrize(
    ("code", "kind", "ranks", "text"),
    [
        (
            "dist.all_to_all_single(torch.ones(3), torch.ones(3 + (rank == 0)), [1] * 3, [1, 1 + (rank == 0), 1])",
            "argument_mismatch",
            (0, 1),
            "Rank 0 sends 2 elements to rank 1, which expects 1",
        ),
        (
            "dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, rank and 1], [1] * 3)",
            "argument_mismatch",
            (0,),
            "splits",
        ),
        ("dist.all_gather([torch.ones(1)] * (3 - (rank == 1)), torch.ones(1))", "shape_mismatch", (1,), "list of 2"),
        ("dist.all_gather_into_tensor(torch.ones(4), torch.ones(1))", "shape_mismatch", (0, 1, 2), "3 parts of [1]"),
        ("dist.gather(torch.ones(1), None if rank else [torch.ones(2)] * 3, 0)", "shape_mismatch", (0,), "[2] tensor"),
        ("dist.all_reduce(torch.ones(rank + 1))", "shape_mismatch", (0, 1, 2), "rank 2 has [3]"),
        ("dist.all_reduce(torch.ones(2 + (rank == 1)), async_op=True)", "shape_mismatch", (1,), "[3]"),
        ("rank or dist.all_reduce(torch.ones(1), async_op=True)", "missing_rank", (1, 2), "finished the cell"),
        (
            "[lambda: dist.send(torch.ones(2), 1), lambda: dist.recv(torch.ones(3), 0), int][rank]()",
            "shape_mismatch",
            (0, 1),
            "[3]",
        ),
        (
            "[lambda: dist.recv(torch.ones(2)), int, lambda: dist.send(torch.arange(2), 0)][rank]()",
            "dtype_mismatch",
            (0, 2),
            "int64",
        ),
        (
            "[lambda: dist.send(torch.tensor(5), 1), lambda: dist.recv(torch.ones(1), 0), int][rank]()",
            "dtype_mismatch",
            (0, 1),
            "int64",
        ),
        ("dist.new_group([0, 1] if rank else [0, 1, 2])", "argument_mismatch", (0, 1), "new_group([0, 1, 2])"),
    ],
)
def test_each_rule_has_its_own_words(world, code, kind, ranks, text):
    finding = refusal(world, code)
    assert (finding.kind, finding.ranks) == (kind, ranks) and text in finding.message


@pytest.mark.parametrize(
    "code",
    [
        "x = torch.ones(rank + 1); dist.reduce_scatter(x, [torch.ones(i + 1) for i in range(3)]); assert x[-1] == 3",
        "x = torch.eye(3)[rank].to_sparse(); dist.all_reduce(x); assert x.to_dense().sum() == 3",
        "x = torch.ones(2, dtype=torch.cfloat); dist.all_reduce(x); assert x[0] == 3",
        "dist.all_reduce(torch.empty(0))",
        "x = torch.ones(1); [lambda: dist.send(torch.tensor(1.0), 1), lambda: dist.recv(x, 0), int][rank]()",
        "with torch.inference_mode():\n    x = torch.ones(1); dist.all_reduce(x, async_op=True).wait(); assert x == 3",
        "x = [list(range(99)) if rank == 1 else None]; dist.broadcast_object_list(x, 1); assert len(x[0]) == 99",
        "x = [None]; dist.scatter_object_list(x, ['a', 'bb', 'c' * 99], 0); assert x[0][0] == 'abc'[rank]",
        "x = [None] * 3; dist.gather_object('x' * rank, x if rank == 2 else None, 2)",
        "x = ['y' * 50]; [lambda: dist.send_object_list(x, 1), lambda: dist.recv_object_list(x, 0), int][rank]()",
        "x = torch.ones(3, 2).t(); dist.all_reduce(x); assert x.sum() == 18",
        pytest.param(
            "dist.all_reduce(torch.ones(rank + 1, device='meta'))",
            marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="torch 2.10 has no Meta kernel for it"),
        ),
        "dist.all_reduce(torch.ones(rank + 1), group=dist.new_subgroups(1)[0])",
        "try:\n    dist.send(torch.ones(2, 2).t(), (rank + 1) % 3)\nexcept RuntimeError:\n    dist.barrier()",
    ],
)
def test_legal_oddities_pass(world, code):
    assert world.run(code).findings == ()


def test_a_call_that_fails_in_the_backend_on_one_rank_frees_the_others(world):
    code = "x = torch.ones(2, 3); dist.all_gather([torch.ones((3, 2) if rank == 1 else (2, 3)) for _ in range(3)], x)"
    finding = refusal(world, code)
    assert (finding.kind, finding.ranks) == ("exception", (1,))
