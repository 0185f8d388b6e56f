"""The gate over a backend with NCCL's habits. See fake_nccl.py: no real NCCL runs here."""

import pytest

import nbdist


@pytest.fixture
def world(tmp_path):
    with nbdist.World(2, namespace={"__name__": "__main__"}, timeout=30) as world:
        world.run(f"""
import os, threading, time, warnings, fake_nccl
warnings.simplefilter("ignore")
fake_nccl.install()
flag, peer = {str(tmp_path / "flag")!r}, 1 - rank
def total(value):
    x = torch.tensor([value])
    dist.all_reduce(x)
    fake_nccl.synchronize()
    return x.item()
def ring():
    theirs = torch.zeros(1)
    batch = [dist.P2POp(dist.isend, torch.tensor([rank + 1.0]), peer), dist.P2POp(dist.irecv, theirs, peer)]
    works = dist.batch_isend_irecv(batch)
    open(flag, "w").close()
    for work in works:
        work.wait()
    fake_nccl.synchronize()
    assert theirs == peer + 1
def await_flag():
    while not os.path.exists(flag):
        time.sleep(0.01)
""")
        yield world
        world.run("assert total(1.0) == 2 and not fake_nccl.violations")


def failure(world, code):
    with pytest.raises(nbdist.DistributedError) as raised:
        world.run(code)
    return raised.value.report.findings[0]


@pytest.mark.parametrize("call", ["dist.all_reduce(torch.ones(1), async_op=True)", "dist.irecv(torch.ones(1), 1)"])
def test_an_unanswered_first_use_never_reaches_the_backend(world, call):
    assert failure(world, f"if rank == 0:\n    {call}").kind == "missing_rank"
    assert world.pull("fake_nccl.launched") == [[], []]


def test_a_later_async_call_is_let_through(world):
    world.run("""
total(1.0)
x = torch.ones(1)
if rank == 1:
    await_flag()
work = dist.all_reduce(x, async_op=True)
assert len(fake_nccl.launched) == 2
open(flag, "w").close()
work.wait()
fake_nccl.synchronize()
assert x == 2
""")
    assert world.pull("x.item()") == [2, 2]


def test_a_call_that_was_let_through_is_still_compared_and_leaves_nothing_stale(world):
    code = """
total(1.0)
if rank == 1:
    await_flag()
dist.all_reduce(torch.full((rank + 1,), 100.0), async_op=True)
open(flag, "w").close()
fake_nccl.synchronize()
"""
    assert failure(world, code).kind == "shape_mismatch"
    assert world.pull("len(fake_nccl.launched)") == [2, 1]


def test_an_unanswered_receive_is_seen_although_wait_does_not_block(world):
    world.run("ring()")
    code = "if rank == 0:\n    dist.irecv(torch.ones(1), 1).wait()\n    fake_nccl.synchronize()"
    assert (failure(world, code).kind, world.run("ring()").findings) == ("missing_rank", ())


def test_a_batch_is_checked_as_a_whole(world):
    world.run("ring()")
    assert failure(world, "rank or ring()").kind == "missing_rank"
    wrong = "dist.batch_isend_irecv([dist.P2POp([dist.isend, dist.irecv][rank], torch.ones(rank + 1), peer)])[0].wait()"
    assert failure(world, wrong).kind == "shape_mismatch"
    world.run("ring()")


def test_tags_do_not_keep_transfers_apart(world):
    assert (
        world.run("[dist.send, dist.recv][rank](torch.ones(1), peer, tag=rank)\nfake_nccl.synchronize()").findings == ()
    )


def test_a_backward_on_autograd_s_own_thread_is_located_and_released(world):
    finding = failure(
        world,
        """
x = torch.ones(1, requires_grad=True)
# No frame of the user's is on that thread, as on CUDA.
x.register_hook(dist.all_reduce)
def on_another_thread(backward):
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(backward).result()
if rank == 0:
    on_another_thread((x * 2).sum().backward)
""",
    )
    assert (finding.kind, finding.ranks, finding.calls[0].line) == ("missing_rank", (1,), 8)
    assert nbdist.last_report().ranks[0].state == "released"
