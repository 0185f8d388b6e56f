"""One world through hundreds of faults."""

import itertools
import random
import threading

import psutil
import pytest
from kernels import HEALTH_CHECK

import nbdist

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HEALTHY = HEALTH_CHECK.partition("\n")[2]
FAULTS = [
    ("dist.all_reduce(torch.full((1 + (rank == odd),), 100.0))", {}),
    ("dist.broadcast(torch.full((1,), 100.0), int(rank == odd))", {}),
    ("rank == odd or dist.all_reduce(torch.full((1,), 100.0))", {}),
    ("rank == odd or dist.all_reduce(torch.full((1,), 100.0), async_op=True)", {}),
    ("dist.send(torch.full((1,), 100.0), (rank + 1) % 3)", {}),
    ("rank or dist.irecv(torch.ones(1), 1).wait()", {}),
    ("assert rank != odd\ndist.barrier()", {}),
    ("rank == odd or dist.new_group()", {}),
    ("import time; time.sleep(60 * (rank == odd)); dist.barrier()", {"timeout": 0.1}),
    ("rank == odd or dist.all_reduce(torch.full((1,), 100.0))", {"timeout": 0.1, "check": False}),
]


def footprint(report):
    processes = [psutil.Process(), *(psutil.Process(each.pid) for each in report.ranks)]
    shared = [sum(each.size for each in process.memory_maps() if "memfd" in each.path) for process in processes]
    return [(each.num_fds(), each.num_threads(), size) for each, size in zip(processes, shared, strict=True)]


def test_a_hundred_mixed_faults_leave_right_values_and_no_growth():
    rng = random.Random(0)
    with nbdist.World(3, namespace={}, timeout=60) as world:

        def suffer(faults):
            for odd, (code, options) in faults:
                with pytest.raises(nbdist.DistributedError):
                    world.run(f"odd = {odd}\n{code}", **options)
                assert world.run(HEALTHY).findings == ()
            # The least of a few looks, since a thread may be on its way out.
            looks = [footprint(world.run("import time; time.sleep(0.1)")) for _ in range(3)]
            return [min(look[index][kind] for look in looks) for index in range(4) for kind in range(3)]

        every = list(itertools.product(range(3), FAULTS))
        before = suffer(every)  # which starts every thread that is made on first use
        after = suffer(rng.choices(every, k=100))
        assert all(later <= earlier for later, earlier in zip(after, before, strict=True)), f"{before}\n{after}"


TRAIN = """
while True:
    net.zero_grad()
    net(torch.randn(4, 300)).sum().backward()
    token = torch.ones(1)
    (dist.isend if rank else dist.irecv)(token, 1 - rank).wait()
    print("step", end="\\r")
"""
WRAP = """
layers = [torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)]
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.3)
"""
IN_SYNC = """
net.zero_grad()
net(torch.randn(4, 300)).square().sum().backward()
sums = [None, None]
dist.all_gather_object(sums, [each.grad.abs().sum().item() for each in net.parameters()])
assert sums[0] == sums[1] and all(sums[0][-2:])
"""


def test_two_hundred_interrupts_at_random_moments(forking_kernel):
    kernel, rng = forking_kernel, random.Random(0)
    kernel.ok("import torch._dynamo")

    def interrupted(cell, delay):
        """The interrupt follows the cell's first output, because an idle kernel would ignore it."""
        timer = threading.Timer(delay, kernel.interrupt)
        wrapper = f"print('begun', flush=True)\nget_ipython().run_cell_magic('distributed', '', {cell!r})"
        # Whatever ends the distributed cell, this one lasts until the interrupt has come.
        code = "import contextlib, nbdist, time\nwith contextlib.suppress(nbdist.DistributedError):\n"
        code += "".join(f"    {line}\n" for line in wrapper.split("\n")) + "time.sleep(60)"
        # Before the magic has taken the signal over, pyzmq's finaliser may swallow it, as in any cell.
        result = kernel.run(code, on={"begun": timer.start, "Frame.__dealloc__": kernel.interrupt})
        assert result.error == "KeyboardInterrupt", result.text

    for attempt in range(200):
        if attempt % 10 == 0:  # during start-up
            kernel.ok("%dist_shutdown")
            interrupted(WRAP + TRAIN, rng.uniform(0, 0.4))
            kernel.ok("%%distributed" + WRAP)
        elif attempt % 10 < 4:  # around the recovery from a mismatch
            interrupted("dist.all_reduce(torch.ones(rank + 1))", rng.uniform(0, 0.06))
        else:
            interrupted(TRAIN, rng.uniform(0, 0.15))
        kernel.ok("%%distributed" + IN_SYNC)
        kernel.assert_healthy()
    kernel.ok("%dist_shutdown")
    assert psutil.Process(kernel.value("__import__('os').getpid()")).children() == []


def test_memory_is_flat_over_many_collectives():
    with nbdist.World(1, namespace={}) as world:
        loop = "x = torch.ones(1)\nfor _ in range({}):\n    dist.all_reduce(x)"
        rank = psutil.Process(world.run(loop.format(10_000)).ranks[0].pid)
        before = rank.memory_info().rss
        world.run(loop.format(100_000))
        assert rank.memory_info().rss - before < 2_000_000


def test_reading_a_running_rank_s_stack_never_crashes_it(monkeypatch):
    """Polls and collections are made thousands of times more frequent than in use."""
    monkeypatch.setattr("nbdist.world.supervise.polling._POLL_SECONDS", 0.0005)
    code = """
import gc, threading, time
gc.set_threshold(1)
# As a finaliser that waits would, let the cell run on whenever another thread collects.
gc.callbacks.append(lambda *_: threading.current_thread() is threading.main_thread() or time.sleep(1e-4))
def descend(depth, *padding):
    return descend(depth - 1, *padding) if depth else time.sleep(0)
def other(depth, a=True, b=True, c=True, d=True):
    return other(depth - 1) if depth else time.sleep(0)
until = time.monotonic() + 4
while time.monotonic() < until:
    descend(30), other(20)
"""
    with nbdist.World(1, namespace={}) as world:
        report = world.run(code)
    assert (report.status, report.ranks[0].output) == ("ok", "")
