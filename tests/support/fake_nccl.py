"""NCCL's habits, as read from torch's source, played by gloo beneath the gate on a CPU rank.

- A call is enqueued, and `wait()` returns without blocking. Only `synchronize()`, which stands for
  `.item()`, blocks the host.
- A lane's first call creates a communicator and blocks, so it must never be unanswered.
- `wait(timeout)` aborts the communicator when it expires, so the gate must never poll with it.
- A batch of transfers starts as one, and gives a single Work.
"""

import gc

import torch
import torch.distributed as dist

from nbdist.rank import torch_private
from nbdist.rank.runtime import Rank

launched = []  # (operation, was the rank's first on that lane)
violations = []
_stream, _kept, _connected = [], [], set()
_library = torch.library.Library("c10d", "IMPL")


class StreamWork(dist.Work):
    def __init__(self, future=None):
        super().__init__()
        self.future = future
        _kept.append(self)

    def wait(self, timeout=None):
        if timeout:
            violations.append("polled with a timeout")
        return True

    def get_future(self):
        return self.future


def synchronize():
    while _stream:
        _stream.pop(0).wait()


def _backend(boxed):
    return dist.ProcessGroup.unbox(boxed)._get_backend(torch.device("cpu"))


def _enqueue(name, lane, work):
    launched.append((name, lane not in _connected))
    _connected.add(lane)
    _stream.append(work)
    return StreamWork(work.get_future() if name == "all_reduce" else None).boxed()


def _all_reduce(tensors, group, *_):
    return tensors, _enqueue("all_reduce", id(_backend(group)), _backend(group).allreduce(tensors))


def _send(tensors, group, peer, tag):
    return _enqueue("send", ("to", peer), _backend(group).send(tensors, peer, 0))


def _recv(tensors, group, peer, tag):
    return _enqueue("recv", ("from", peer), _backend(group).recv(tensors, peer, 0))


def install():
    for name, kernel in (("allreduce_", _all_reduce), ("send", _send), ("recv_", _recv)):
        _library.impl(name, kernel, "CPU", allow_override=True)
    (rank,) = [each for each in gc.get_objects() if type(each) is Rank]
    for group in rank.groups.live().values():
        group.kinds["cpu"] = "nccl"
    sever = torch_private.sever

    def abort(backend):
        sever(backend)
        _stream.clear()

    torch_private.sever = abort
