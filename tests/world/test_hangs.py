"""Waits that are faults, and waits that only look like them."""

import threading

import pytest
from failures import failure
from kernels import HEALTH_CHECK

import nbdist

PRELUDE = """
import os, threading, time, datetime
from torch.nn.parallel import DistributedDataParallel as DDP
def tell(name):
    open(f"{flag}-{name}", "w").close()
def hear(name):
    while not os.path.exists(f"{flag}-{name}"):
        time.sleep(0.005)
def let_peers_wait(seconds):
    hear(f"waited {seconds}")
"""
# The shorter is four times what a hang needs to be declared, and the longer outlasts a thread's benefit of the doubt.
WAITS = (0.6, 5.5)

LEGAL = {
    "an async call, then a signal that the gate cannot see": """
x = torch.ones(1)
rank and hear("started")
work = dist.all_reduce(x, async_op=True)
tell("started")
assert work.get_future().then(lambda done: done.value()[0] * 2).wait() == 6
assert work.wait() and work.is_completed() and work.result()[0] == 3
""",
    "async calls on two groups in opposite orders": """
groups = [dist.new_group(), dist.new_group()]
xs = [torch.ones(1), torch.ones(2)]
order = [1, 0] if rank else [0, 1]
for work in [dist.all_reduce(xs[i], group=groups[i], async_op=True) for i in order]:
    work.wait()
assert xs[0] == 3 and xs[1].sum() == 6
""",
    "more open sends than the mailbox holds": """
if rank == 0:
    works = [dist.isend(torch.tensor([i]), 1, tag=i % 7) for i in range(1000)]
dist.barrier()
for i in range(1000):
    if rank == 1:
        x = torch.tensor([-1])
        dist.recv(x, 0, tag=i % 7)
        assert x == i
    elif rank == 0:
        works[i].wait()
""",
    "tags received out of order": """
if rank == 0:
    for work in [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2)]:
        work.wait()
elif rank == 1:
    for tag in (2, 1):
        dist.recv(torch.ones(tag), 0, tag=tag)
""",
    "a send that nobody waits for": """
x = torch.tensor([rank + 5])
if rank == 0:
    dist.isend(x, 1)
dist.barrier()
if rank == 1:
    dist.recv(x, 0)
    assert x == 5
""",
    "a receive from any rank while one has finished and one computes": """
if rank == 0:
    assert dist.recv(torch.ones(1)) == 2
elif rank == 2:
    let_peers_wait(0.6)
    dist.send(torch.ones(1), 0)
""",
    "a leaf leaves a gather before another has entered it": """
for step in range(20):
    x, parts = torch.tensor([rank]), [torch.tensor([-1]) for _ in range(3)]
    if rank == 2:
        dist.recv(torch.ones(1), 1)
    dist.gather(x, None if rank else parts, 0)
    if rank == 1:
        dist.send(torch.ones(1), 2)
    assert rank or parts == [0, 1, 2]
""",
    "a leaf leaves an async broadcast before another has entered it": """
if rank == 2:
    dist.recv(x, 1)
dist.broadcast(x, 0, async_op=True).wait()
if rank == 1:
    dist.send(x, 2)
""",
    "a thread answers after its rank's cell has ended": """
def later():
    let_peers_wait(0.6)
    dist.barrier()
threading.Thread(target=later).start() if rank == 1 else dist.barrier()
""",
    "a timer answers while its rank waits elsewhere": """
def answer():
    dist.send(torch.ones(1), 1)
if rank == 0:
    threading.Timer(0.8, answer).start()
elif rank == 1:
    dist.recv(torch.ones(1), 0)
dist.barrier()
""",
    "DDP buckets go on without a late peer": """
torch.manual_seed(0)
layers = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(4)])
net = DDP(layers, bucket_cap_mb=0.01, find_unused_parameters=True)
for step in range(3):
    loss = net(torch.ones(1, 64) * rank).sum()
    rank == step and hear(step)
    hook = layers[0].weight.register_hook(lambda _: tell(step))
    loss.backward()
    hook.remove()
grads = [None] * 3
dist.all_gather_object(grads, [p.grad.sum().item() for p in net.parameters()])
assert grads[0] == grads[1] == grads[2]
del net, layers, loss
""",
    "the input of an async reduce-scatter is reused at once": """
rank == 1 and hear("reused")
x, out = torch.ones(3), torch.empty(1)
work = dist.reduce_scatter(out, list(x.split(1)), async_op=True)
x.zero_()
tell("reused")
assert work.wait() and out == 3
""",
    "monitored_barrier's timeout is caught": """
group = dist.new_group()
rank == 1 and hear("timed out")
try:
    dist.monitored_barrier(group, timeout=datetime.timedelta(seconds=0.3))
except RuntimeError:
    rank == 0 and tell("timed out")
    dist.barrier()
else:
    assert False
""",
    "a thread answers through a method, long after": """
class Evaluation:
    def publish(self):
        dist.send(torch.ones(1), 0)
    def run(self):
        let_peers_wait(5.5)
        self.publish()
if rank == 1:
    threading.Thread(target=Evaluation().run).start()
elif rank == 0:
    dist.recv(x, 1)
""",
    "a rank outside a new group does not wait for it": """
if rank == 0:
    dist.recv(torch.ones(1), 2)
dist.new_group([0, 1])
if rank == 2:
    dist.send(torch.ones(1), 0)
""",
}

FAULTY = {
    "tags differ": (
        "[lambda: dist.send(x, 1, tag=1), lambda: dist.recv(x, 0, tag=2), int][rank]()",
        "deadlock",
        (0, 1),
    ),
    "all receive from any": ("dist.recv(x)", "deadlock", (0, 1, 2)),
    "any source, and all have left": ("rank or dist.recv(x)", "missing_rank", (1, 2)),
    "a bystander waits behind a ring": ("dist.recv(x, [1, 0, 0][rank])", "deadlock", (0, 1)),
    "a chain ends at a finished rank": ("rank == 2 or dist.recv(x, rank + 1)", "missing_rank", (2,)),
    "a ring, while a third rank computes": (
        "time.sleep(60) if rank == 2 else dist.recv(x, 1 - rank)",
        "deadlock",
        (0, 1),
    ),
    "a batch with no partner": (
        "[w.wait() for w in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, (rank + 1) % 3)])]",
        "deadlock",
        (0, 1, 2),
    ),
    "a root that cannot finish alone": (
        "dist.recv(x, 0) if rank == 2 else dist.gather(x, None if rank else [x + 0, x + 0, x + 0], 0)",
        "deadlock",
        (0, 2),
    ),
    "a joined thread": (
        "if rank == 0:\n    t = threading.Thread(target=dist.recv, args=(x, 1)); t.start(); t.join()",
        "missing_rank",
        (1,),
    ),
    "DDP's reducer against a receive": (
        "net = DDP(torch.nn.Linear(1, 1))\ndist.recv(x, 0) if rank == 2 else net(x).backward()",
        "deadlock",
        (0, 2),
    ),
    "a mesh dimension": (
        "from torch.distributed.device_mesh import init_device_mesh\nmesh = init_device_mesh('cpu', (1, 3))\n"
        "rank == 1 or dist.all_reduce(x, group=mesh.get_group(1))",
        "missing_rank",
        (1,),
    ),
    "an idle library thread hides nothing": (
        "stop = threading.Event(); threading.Thread(target=stop.wait, args=(20,)).start()\nrank and dist.barrier()",
        "missing_rank",
        (0,),
    ),
    "a logging thread only delays the verdict": (
        "def beat():\n    for _ in range(70):\n        time.sleep(0.1); dist.get_rank()\n"
        "threading.Thread(target=beat).start()\nrank and dist.barrier()",
        "missing_rank",
        (0,),
    ),
    "monitored_barrier's own timeout": (
        "time.sleep(60 * (rank == 1))\ndist.monitored_barrier(timeout=datetime.timedelta(seconds=0.3))",
        "timeout",
        (1,),
    ),
}


def tell_of_waits(world, flag, ended):
    """Tells the ranks when the supervisor has seen a wait last, and so has had its chance to raise a false alarm."""
    while not ended.wait(0.02):
        statuses = dict(getattr(world._coordinator.job, "statuses", {}))
        longest = max((wait.seconds for status in statuses.values() for wait in status.waits), default=0)
        for seconds in WAITS:
            if longest >= seconds:
                flag.with_name(f"flag-waited {seconds}").touch()


@pytest.fixture
def world(worlds, tmp_path):
    worlds(3).run(f"{PRELUDE}flag, x = {str(tmp_path / 'flag')!r}, torch.ones(1)")
    ended = threading.Event()
    telling = threading.Thread(target=tell_of_waits, args=(worlds(3), tmp_path / "flag", ended))
    telling.start()
    yield worlds(3)
    ended.set()
    telling.join()
    assert worlds(3).run(HEALTH_CHECK.partition("\n")[2]).findings == ()


@pytest.mark.parametrize("name", LEGAL)
def test_what_plain_torch_runs_is_no_fault(world, name):
    assert world.run(LEGAL[name], timeout=30).findings == ()


@pytest.mark.parametrize("name", FAULTY)
def test_a_certain_hang_is_named(world, name):
    code, kind, ranks = FAULTY[name]
    finding = failure(world, code, timeout=30)
    assert (finding.kind, finding.ranks) == (kind, ranks)


def test_an_open_receive_may_be_answered_in_a_later_cell(world):
    world.run("work = dist.irecv(x, 1)", ranks=0)
    world.run("dist.send(x * 9, 0)", ranks=1)
    world.run("work.wait(); assert x == 9", ranks=0)


def test_a_receive_that_a_failure_dropped_says_so(world):
    world.run("work = dist.irecv(x, 1)", ranks=0)
    for code, message in (("typo", "NameError"), ("work.wait()", "an earlier cell failed")):
        with pytest.raises(nbdist.DistributedError, match=message):
            world.run(code, ranks=0)


def test_a_script_s_timeout_ends_with_its_group(world):
    world.run("dist.init_process_group(timeout=datetime.timedelta(seconds=0.1)); dist.destroy_process_group()")
    assert world.run("rank == 1 and let_peers_wait(0.6); dist.barrier()").findings == ()


def test_a_large_loss_to_a_slow_rank_is_a_note(world):
    report = world.run("rank == 2 and let_peers_wait(5.5); dist.barrier()")
    assert [(each.kind, each.severity, each.ranks) for each in report.findings] == [("straggler", "info", (2,))]
