"""The gate and its recovery over a stand-in with NCCL's habits. No real NCCL runs here."""

import os
import threading

import fake_nccl
import pytest
import test_whole_steps as whole_steps
from failures import failures

import nbdist

SET_UP = """
import datetime, os, time, warnings, fake_nccl
from torch.nn.parallel import DistributedDataParallel
warnings.simplefilter("ignore")
nccl = fake_nccl.backend
def total(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    return x.item()
def batch(*transfers, group=None):
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group) for each in transfers]):
        work.wait()
def ring(group=None):
    x = torch.zeros(1)
    batch((dist.isend, torch.tensor([rank + 1.0]), (rank + 1) % 3), (dist.irecv, x, (rank - 1) % 3), group=group)
    assert x == (rank - 1) % 3 + 1
def chain(group=None):
    x = torch.tensor([rank + 5.0])
    if rank > 0:
        batch((dist.irecv, x, rank - 1), group=group)
    if rank < 2:
        batch((dist.isend, x, rank + 1), group=group)
    assert x == 5
def signal():
    open(flag, "w").close()
def await_signal():
    while not os.path.exists(flag):
        time.sleep(0.01)
"""
UNANSWERED = "x = torch.ones(1)\nif rank == 0:\n    dist.all_reduce(x, async_op=True).wait()"
slow = pytest.mark.slow


def start(name, size=3):
    import torch.distributed.pipelining  # noqa: F401  (once here, and not on each rank)

    with fake_nccl.under_new_ranks(name):
        world = nbdist.World(size, namespace={"__name__": "__main__"}, timeout=60, start_method="fork")
    world.run(SET_UP)
    world.name = name
    return world


@pytest.fixture(scope="module", params=["nccl", pytest.param("nccl2", marks=slow)])
def shared(request):
    with start(request.param) as world:
        yield world


@pytest.fixture
def world(shared, tmp_path):
    shared.run(f"flag = {str(tmp_path / 'flag')!r}\nfor each in (nccl.events, nccl.launched): each.clear()")
    shared.flag = tmp_path / "flag"
    yield shared
    shared.run("assert total() == 3")
    assert shared.pull("[nccl.violations.pop() for _ in list(nccl.violations)]") == [[]] * 3


def stopped(world, code):
    """Presses the stop button once a rank has called `signal`."""
    os.mkfifo(world.flag)
    threading.Thread(target=lambda: (world.flag.read_bytes(), world.interrupt()), daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        world.run(code)
    return nbdist.last_report()


def aborts(world):
    return world.pull("nccl.events.count('abort')")


def passes(world, code):
    return world.run(code).findings == ()


# Aborts


def test_a_stop_on_a_busy_device_aborts_nothing_and_spoils_no_weight(world):
    code = """
gradient, weight = torch.ones(1), torch.zeros(1)
with nccl.queued():
    nccl.enqueue(lambda: time.sleep(1.2 * (rank == 1)))
    dist.all_reduce(gradient)
    nccl.enqueue(lambda: weight.add_(gradient))
rank or signal()
nccl.synchronize()
time.sleep(60)
"""
    assert [each.kind for each in stopped(world, code).findings] == ["interrupt"]
    assert (aborts(world), world.pull("weight.item()")) == ([0] * 3, [3] * 3)


def test_every_member_aborts_and_frees_memory_before_the_twin_is_made_and_the_value_is_named(world):
    first, warning = failures(world, UNANSWERED)
    assert (first.kind, warning.kind, warning.ranks) == ("missing_rank", "aborted_call", (0,))
    assert "line 3 was aborted, so `x` may hold anything" in warning.message
    assert world.pull("nccl.events[:3]") == [["abort", "empty_cache", "create"]] * 3


@slow
def test_spoiled_groups_are_aborted_together_and_others_are_left_alone(world):
    world.run("groups = [dist.new_group() for _ in range(3)]\nfor each in groups: total(each)")
    failures(world, "for each in groups[:2] * (rank == 0): dist.all_reduce(torch.ones(1), group=each, async_op=True)")
    assert (aborts(world), world.pull("nccl.abort_batches[-1]")) == ([1] * 3, [2] * 3)
    assert passes(world, "assert [total(each) for each in groups] == [3] * 3")


def test_a_skipped_ddp_step_needs_no_abort(world):
    world.run("net = DistributedDataParallel(torch.nn.Linear(2, 1))")
    assert [each.kind for each in failures(world, "rank == 1 or net(torch.ones(2)).backward()")][:1] == ["missing_rank"]
    assert aborts(world) == [0] * 3
    assert passes(
        world, "net.zero_grad(); net(torch.ones(2) * rank).backward(); assert net.module.weight.grad[0, 0] == 1"
    )


@pytest.mark.parametrize("step", ["backward(); optimizer.step()", "optimizer.step(backward)"])
@slow
def test_no_update_follows_a_call_whose_launch_ran_out_of_memory_on_a_peer(world, step):
    code = f"""
weight = torch.nn.Parameter(torch.zeros(1))
weight.grad = torch.ones(1)
class Queued(torch.optim.Optimizer):
    def step(self, closure=None):
        closure and closure()
        nccl.enqueue(lambda: weight.data.sub_(weight.grad))
optimizer = Queued([weight], {{}})
def backward():
    activations = torch.ones(9)
    globals()["held"] = __import__("weakref").ref(activations)
    dist.all_reduce(weight.grad)
if rank == 2:
    nccl.fail_next_launch.append(torch.OutOfMemoryError("CUDA out of memory"))
with nccl.queued():
    {step}
nccl.synchronize()
"""
    findings = failures(world, code)
    assert [(each.kind, each.ranks) for each in findings] == [("exception", (2,)), ("aborted_call", (0, 1))]
    assert world.pull("weight.item(), weight.grad.item()") == [(0, 77), (0, 77), (0, 1)]
    assert world.pull("nccl.events[:3]") == [["abort", "empty_cache", "create"]] * 3
    assert world.pull("held() is None")[2]


@slow
@pytest.mark.parametrize("name", ["nccl", "nccl2"])
def test_survivors_of_a_death_in_mid_call_are_freed(name):
    with start(name) as world:
        code = """
kept = rank
with nccl.queued():
    rank == 2 and nccl.enqueue(lambda: (time.sleep(0.5), os._exit(3)))
    dist.all_reduce(torch.ones(1))
nccl.synchronize()
"""
        assert failures(world, code)[0].kind == "crash"
        assert world.pull("kept, 'abort' in nccl.events") == [(0, True), (1, True), None]


@slow
def test_an_unchecked_hang_is_aborted_and_named(world):
    with pytest.raises(nbdist.DistributedError) as raised:
        world.run("rank or total()", check=False, timeout=0.3)
    assert [each.kind for each in raised.value.report.findings] == ["timeout", "aborted_call"]
    assert aborts(world) == [1] * 3


@slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_stop_in_training_leaves_the_state_of_a_clean_run(world, kind):
    world.run(whole_steps.SETUP + f"stopped, clean = build({kind!r}), build({kind!r})")
    stopped(world, "train(*stopped, 0, 2); rank or signal(); train(*stopped, 2, 10**9)")
    (reached,), *others = world.pull("steps_of(stopped[1])")
    assert others == [{reached}] * 2 and aborts(world) == [0] * 3
    world.run(f"train(*stopped, {reached}, {reached + 2}); train(*clean, 0, {reached + 2})")
    assert world.pull("state_of(*stopped[:2]) == state_of(*clean[:2])") == [True] * 3
    world.run("del stopped, clean")


# Launches


def test_an_unanswered_first_use_never_reaches_the_backend(world):
    if world.name == "nccl":
        world.run("fresh = dist.new_group()")
        for call in ("dist.all_reduce(x, group=fresh, async_op=True)", "dist.irecv(x, 1, fresh)"):
            assert failures(world, f"x = torch.ones(1)\nif rank == 0:\n    {call}")[0].kind == "missing_rank"
    assert world.pull("nccl.launched, nccl.events") == [([], [])] * 3


def test_a_later_async_call_is_let_through(world):
    code = """
x = torch.ones(1)
rank == 1 and await_signal()
work = dist.all_reduce(x, async_op=True)
assert nccl.launched == ["allreduce_"]
signal()
assert work.get_future().wait()[0] == 3 and work.wait()
"""
    assert passes(world, code)


def test_a_call_that_was_let_through_is_still_compared_and_leaves_nothing_stale(world):
    code = """
rank and await_signal()
work = dist.all_reduce(torch.full((2 if rank else 1,), 100.0), async_op=True)
signal()
work.wait()
"""
    assert failures(world, code)[0].kind == "shape_mismatch"
    assert world.pull("len(nccl.launched)") == [1, 0, 0]


BLOCKED_LAUNCH = """
fresh = dist.new_group(); total(fresh)
if rank == 0:
    dist.all_to_all_single(torch.ones(3), torch.ones(3), group=fresh, async_op=True)  # connects on first use
"""


@slow
def test_a_launch_that_blocks_is_diagnosed(world):
    first = failures(world, BLOCKED_LAUNCH + "else:\n    dist.barrier()")[0]
    assert (first.kind, first.calls[0].op) == ("deadlock", "all_to_all_single")
    assert aborts(world) == [1] * 3


@slow
def test_a_launch_that_blocks_is_stopped(world):
    report = stopped(world, BLOCKED_LAUNCH + "time.sleep(0.3); rank == 1 and signal(); time.sleep(60)")
    assert "dead" not in [each.state for each in report.ranks]
    assert passes(world, "assert total(fresh) == 3")


# Transfers


def test_a_batched_chain_passes_on_a_new_group_and_on_its_twin(world):
    assert passes(world, "fresh = dist.new_group(); chain(fresh)")
    failures(world, "rank or dist.all_reduce(torch.ones(1), group=fresh, async_op=True)")
    assert passes(world, "chain(fresh); ring(fresh)")


def test_a_first_batch_is_joined_by_a_member_s_first_collective(world):
    code = """
fresh, x = dist.new_group(), torch.ones(1)
rank == 2 or batch(([dist.isend, dist.irecv][rank], x, 1 - rank), group=fresh)
assert total(fresh) == 3
"""
    assert passes(world, code)


@slow
def test_a_first_batch_without_every_member_says_why_it_waits(world):
    code = "fresh = dist.new_group()\nrank == 2 or batch(([dist.isend, dist.irecv][rank], torch.ones(1), 1 - rank), group=fresh)"  # noqa: E501
    if world.name == "nccl":
        first = failures(world, code)[0]
        assert (first.kind, first.ranks) == ("missing_rank", (2,)) and "first batch" in first.hint
    else:
        assert passes(world, code)


@pytest.mark.parametrize("schedule", ["Schedule1F1B", pytest.param("ScheduleGPipe", marks=slow)])
def test_a_pipeline_of_three_stages_trains_alike_on_a_new_group_and_after_a_recovery(world, schedule):
    world.run(f"""
from torch.distributed import pipelining
stages, layer = dist.new_group(), torch.nn.Linear(4, 4)
stage = pipelining.PipelineStage(layer, rank, 3, device, group=stages)
schedule = pipelining.{schedule}(stage, 4, loss_fn=torch.nn.functional.mse_loss)
def step():
    layer.zero_grad()
    schedule.step(*[torch.ones(8, 4)] * (rank == 0), target=torch.ones(8, 4) if rank == 2 else None)
    return layer.weight.grad.tolist()
step()
before = step()
total(stages)
""")
    failures(world, "rank or dist.all_reduce(torch.ones(1), group=stages, async_op=True).wait()")
    assert aborts(world) == [1] * 3
    assert passes(world, "assert step() == before")


@slow
def test_a_send_that_no_longer_blocked_does_not_block_on_the_twin(world):
    world.run("x = torch.ones(1); rank == 2 or [dist.send, dist.recv][rank](x, 1 - rank)")
    failures(world, UNANSWERED)
    assert passes(world, "rank or (dist.isend(x, 1), signal())\nrank == 1 and (await_signal(), dist.recv(x, 0))")


def test_an_unanswered_receive_is_seen_although_wait_does_not_block(world):
    world.run("ring(); x = torch.ones(1); rank == 2 or [dist.send, dist.recv][rank](x, 1 - rank)")
    code = "if rank == 1:\n    with nccl.queued():\n        dist.irecv(x, 0).wait()\n    nccl.synchronize()"
    assert failures(world, code)[0].kind == "missing_rank"
    assert passes(world, "ring()")


def test_a_batch_is_checked_as_a_whole(world):
    world.run("ring()")
    assert failures(world, "rank or ring()")[0].kind == "missing_rank"
    wrong = "rank == 2 or batch(([dist.isend, dist.irecv][rank], torch.ones(rank + 1), 1 - rank))"
    assert failures(world, wrong)[0].kind == "shape_mismatch"
    assert passes(world, "ring()")


BATCHED_TO_PLAIN = "x = torch.ones(1)\nrank or batch((dist.isend, x, 1))\nrank == 1 and dist.recv(x, 0)"


def test_a_batched_send_to_a_plain_receive_is_named_only_where_it_would_hang(world):
    if world.name == "nccl":
        first = failures(world, BATCHED_TO_PLAIN)[0]
        assert (first.kind, first.ranks) == ("argument_mismatch", (0, 1)) and "batch_isend_irecv" in first.hint
    else:
        assert passes(world, BATCHED_TO_PLAIN)


@slow
def test_the_lazy_backend_keeps_batches_apart_though_it_is_bound():
    with start("nccl-lazy") as world:
        assert failures(world, BATCHED_TO_PLAIN)[0].kind == "argument_mismatch"
        assert passes(world, "chain(dist.new_group()); assert not nccl.violations")


@slow
def test_receives_that_each_stand_before_the_other_s_send_are_a_deadlock(world):
    both_ways = "for op in ([dist.send, dist.recv], [dist.recv, dist.send]): rank == 2 or op[rank](x, 1 - rank)"
    world.run(f"x = torch.ones(1)\n{both_ways}")
    crossed = "if rank < 2:\n    for work in [dist.{}(x + 0, 1 - rank), dist.{}(x + 0, 1 - rank)]: work.wait()"
    assert passes(world, crossed.format("isend", "irecv"))  # small sends are buffered
    first = failures(world, crossed.format("irecv", "isend"))[0]
    assert (first.kind, first.ranks) == ("deadlock", (0, 1)) and "run in order" in first.hint


def test_tags_do_not_keep_transfers_apart(world):
    assert passes(world, "rank == 2 or [dist.send, dist.recv][rank](torch.ones(1), 1 - rank, tag=rank)")


# Groups


COALESCED = """
x, y = torch.tensor([rank + 1.0]), torch.tensor([rank + 4.0])
with dist._coalescing_manager(device=device, async_ops=True) as block:
    dist.broadcast(x, 0, async_op=True)
    {}
    dist.broadcast(y, 2, async_op=True)
block.wait()
assert (x, y) == (1, 6)
"""


@slow
def test_coalescing_works_on_a_twin_and_after_an_exception_inside(world):
    failures(world, UNANSWERED)
    assert passes(world, COALESCED.format("pass"))
    assert failures(world, COALESCED.format("1 / rank"))[0].kind == "exception"
    assert passes(world, COALESCED.format("pass"))


@slow
def test_no_watchdog_times_a_subgroup_or_its_twin_but_the_gate_keeps_their_limit(world):
    world.run("brief = dist.new_group(timeout=datetime.timedelta(seconds=3)); total(brief)")
    late = """
brief.set_timeout(datetime.timedelta(seconds=0.2))
time.sleep(0.6 * (rank == 1))
work = dist.all_reduce(torch.ones(1), group=brief, async_op=True)
time.sleep(0.8)
work.wait()
"""
    assert passes(world, late)
    failures(world, "rank or dist.all_reduce(torch.ones(1), group=brief, async_op=True)")
    assert passes(world, late)
    assert failures(world, "time.sleep(60 * (rank == 1)); total(brief)")[0].kind == "timeout"


SPLIT = """
from unittest import mock
with mock.patch.multiple(torch.accelerator, is_available=lambda: True, current_accelerator=lambda: device):
    half = dist.split_group(split_ranks=[[0, 1], [2]], pg_options=dist.ProcessGroupGloo._Options())
assert total(half) == [2, 2, 1][rank]
"""


@slow
@pytest.mark.parametrize("name", ["nccl", "nccl2"])
def test_device_id_binds_the_ready_group_and_it_can_be_split(name):
    with start(name) as world:
        assert passes(world, "dist.init_process_group('nccl', device_id=torch.device('cpu', 0))\n" + SPLIT)
        assert passes(world, BATCHED_TO_PLAIN)
        assert failures(world, f"if rank == 0:\n    exec({SPLIT!r})")[0].kind == "missing_rank"
        failures(world, UNANSWERED)
        assert passes(world, SPLIT + "pair = dist.new_group([0, 2]); assert rank == 1 or total(pair) == 2")
        assert world.pull("nccl.violations") == [[]] * 3


@slow
@pytest.mark.parametrize("name", ["nccl", "nccl2"])
def test_a_graph_on_one_rank_is_no_hang(name):
    code = """
x = torch.ones(1)
if rank == 0:
    time.sleep(0.3)
    with nccl.Graph() as graph:
        dist.all_reduce(x)
for _ in range(2):
    graph.replay() if rank == 0 else dist.all_reduce(x)
assert x == 9
"""
    with start(name) as world:
        assert passes(world, code)
        assert passes(world, "if rank == 1:\n    with nccl.Graph():\n        dist.all_reduce(x)")
        failures(world, "typo")
        assert aborts(world) == [0] * 3


def test_a_backward_on_a_pool_s_thread_is_located_and_released(world):
    code = """
x = torch.ones(1, requires_grad=True)
x.register_hook(dist.all_reduce)
def on_another_thread(backward):
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(backward).result()
if rank == 0:
    on_another_thread((x * 2).sum().backward)
"""
    first = failures(world, code)[0]
    assert (first.kind, first.ranks) == ("missing_rank", (1, 2)), first
    assert first.calls[0].line == 7
