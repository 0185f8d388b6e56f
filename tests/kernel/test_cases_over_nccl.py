"""The cases, and what needs autograd's device thread, over the stand-in for NCCL. No real NCCL runs here."""

import re
from pathlib import Path

import fake_nccl
import pytest
import test_cases as cases
from kernels import Kernel

# They rest on what gloo alone does: raising at a timeout, refusing a call, or naming its profiler events.
ONLY_FOR_GLOO = {
    "any_source_and_ring",
    "caught_group_timeout",
    "noncontiguous_broadcast",
    "profiler_misses_late_calls",
}


def runs():
    """The implementations differ in their communicators, so only programs that have several run on both."""
    for path in sorted([*cases.CASES.glob("faulty/*.py"), *cases.CASES.glob("correct/*.py")]):
        if path.stem not in ONLY_FOR_GLOO and cases.header(path).get("needs", "accelerate") == "accelerate":
            several = re.search(r"new_group|send\(|recv\(|mesh", path.read_text())
            for name in ("nccl", "nccl2") if several else ("nccl",):
                if (path.stem, name) != ("async_then_send", "nccl2"):
                    yield pytest.param(path, name, id=f"{path.stem}-{name}")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("cases"), {"NBDIST_START_METHOD": "fork"}) as kernel:
        kernel.ok(f"import sys; sys.path.append({str(Path(fake_nccl.__file__).parent)!r}); import fake_nccl")
        yield kernel


@pytest.fixture(scope="module")
def frameworks(notebook):
    notebook.ok("import accelerate, torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp")


@pytest.mark.slow
@pytest.mark.parametrize(("path", "name"), list(runs()))
def test_a_case_ends_as_it_does_on_gloo(notebook, frameworks, path, name):
    notebook.ok(f"fake_nccl.use({name!r})")
    if path.parent.name == "faulty":
        cases.test_faulty_program_is_explained(notebook, path)
    else:
        cases.test_correct_program_ends_clean(notebook, path)
    states = notebook.pull("fake_nccl.backend.has_device_thread, fake_nccl.backend.violations")
    assert all(has_thread and not violations for has_thread, violations in states), states


@pytest.mark.slow
def test_on_one_communicator_a_send_is_behind_an_earlier_collective(notebook):
    notebook.ok("fake_nccl.use('nccl2')")
    _, report = cases.run(notebook, cases.CASES / "correct" / "async_then_send.py")
    first = report["findings"][0]
    assert first["kind"] == "deadlock" and "behind its all_reduce" in first["message"]


IN_BACKWARD = {
    "a custom function": """
class Summed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x + 0)
    backward = staticmethod(lambda context, grad: summed(grad))
loss = Summed.apply(x)
""",
    "a hook": "x.register_hook(summed)\nloss = x * 2",
    "a checkpoint": """
from torch.utils.checkpoint import checkpoint
def layer(x):
    torch.is_grad_enabled() and summed(x.detach())
    return x * 2
loss = checkpoint(layer, x, use_reentrant=True)
""",
}


@pytest.fixture(scope="module")
def two_ranks(notebook):
    notebook.ok("fake_nccl.use('nccl')\n%dist_reset -n 2")
    notebook.ok("""%%distributed
import threading
def summed(grad):
    assert threading.current_thread() is not threading.main_thread()
    dist.all_reduce(grad.clone())
    return grad
other = dist.new_group()
""")
    return notebook


@pytest.mark.parametrize(
    "where", ["a custom function", *(pytest.param(each, marks=pytest.mark.slow) for each in list(IN_BACKWARD)[1:])]
)
def test_a_collective_on_autograd_s_thread_belongs_to_the_cell(two_ranks, where):
    cell = f"%%distributed --timeout 30\nx = torch.ones((), requires_grad=True)\n{IN_BACKWARD[where]}\n"
    two_ranks.fails(cell + "loss.backward() if rank == 0 else dist.barrier(other)")
    report = two_ranks.report()
    first = report["findings"][0]
    assert (first["kind"], [each["state"] for each in report["ranks"]]) == ("deadlock", ["released"] * 2)
    assert "loss.backward()" in first["calls"][0]["stack"][0]["source"]
    two_ranks.ok(cell + "loss.backward()")


BARRIERS = """%%distributed --timeout 30
from unittest import mock
both = dist.new_group(backend="cpu:gloo,toy:standin")
fake_nccl.backend.launched.clear()
with mock.patch("torch._C._get_accelerator", lambda: torch.device("toy")), mock.patch("nbdist.rank.gate.twins.connect"):
    dist.barrier(both, device_ids=[0]) if rank else dist.barrier(both)
assert fake_nccl.backend.launched == ["barrier"]
"""


def test_a_plain_barrier_meets_one_that_names_its_device(two_ranks):
    two_ranks.ok(BARRIERS)
