"""NCCL's habits, as read from the source of torch and NCCL, played on CPU tensors. It imports nothing of nbdist's.

- Each communicator runs its calls in order, on a stream of its own. `wait()` holds up the device's stream. CPU code
  reads tensors at once, so the host then waits as for `.item()`, deaf to signals, unless inside `queued()`.
- Synchronous calls, and calls in a coalescing block, give a null Work. An expired `wait(timeout)` aborts.
- "nccl" creates a communicator at its first use, which blocks until every member has come. Plain transfers have
  one for each pair, unless the group has `device_id=`. "nccl2" binds and connects at creation and has one
  communicator; "nccl-lazy" is the same with one for each pair.
- Each algorithm, and each direction between two ranks, connects at its first use, so that launch blocks.
- There are no tags and no receive from any rank. A small send is buffered, and a large one waits for its receive.
- An abort is local. Its calls end with garbage and raise nothing, and what was queued behind them runs. It returns
  only when every member has aborted and no graph holds the communicator. Nobody notices a death.
- Backward runs on autograd's device thread. A captured call runs only when its graph is replayed, past the dispatcher.
- What would have killed or hung a real job is noted in `violations`.
"""

import contextlib
import functools
import pickle
import queue
import signal
import threading
import time
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from fake_nccl_operations import COLLECTIVES, flat

violations = []
launched = []  # the names of calls that reached the backend, but for the gate's own
events = []  # "abort", "empty_cache" and "create", in order
abort_batches = []  # how many backends were aborted together, each time
graphs = []  # those that have not been freed
fail_next_launch = []  # exceptions
has_device_thread = False

GARBAGE = 77
_BUFFERED_BYTES = 4096
_PATIENCE = 60
_kept = []  # C++ holds only the base of a Python subclass
_state = threading.local()
_modes = {"queued": False, "graph": None}


def _block(until, patience=None):
    """As C code blocks: no signal handler runs meanwhile."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    started = time.monotonic()
    try:
        while not until():
            waited = time.monotonic() - started
            if patience and waited > patience:
                return False
            time.sleep(min(max(waited / 10, 2e-4), 0.01))
        return True
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Stream:
    def __init__(self):
        self._work, self.last = queue.SimpleQueue(), threading.Event()
        self.last.set()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, function):
        done = self.last = threading.Event()
        self._work.put((function, done))
        return done

    def _run(self):
        while True:
            function, done = self._work.get()
            try:
                with torch.inference_mode():
                    function()
            except Exception as error:
                violations.append(repr(error))
            done.set()
            del function


_device_stream = functools.cache(Stream)


def enqueue(function):
    """Stands for launching a kernel."""
    _device_stream().put(function)


def synchronize():
    """Stands for `.item()`."""
    _block(_device_stream().last.is_set)


@contextlib.contextmanager
def queued():
    """The host runs ahead of the device, so tensors may be touched only through `enqueue`."""
    _modes["queued"] = True
    try:
        yield
    finally:
        _modes["queued"] = False


class Graph:
    def __init__(self):
        self.calls = []

    def __enter__(self):
        _modes["graph"] = self
        graphs.append(self)
        return self

    def __exit__(self, *error):
        _modes["graph"] = None

    def replay(self):
        for call in self.calls:
            call().wait()


class Event(torch.cpu.Event):
    def record(self, stream=None):
        self.reached = _device_stream().last

    def query(self):
        return getattr(self, "reached", None) is None or self.reached.is_set()


class Work(dist.Work):
    def __init__(self, backend, done, outputs, blocks=False):
        super().__init__()
        self.backend, self.done, self.outputs, self.blocks = backend, done, outputs, blocks

    def wait(self, timeout=None):
        if timeout and not _block(self.done.is_set, timeout.total_seconds()):
            violations.append("wait(timeout) expired, which aborts the communicator")
            self.backend.aborted = True
        enqueue(self.done.wait)
        if self.blocks or not _modes["queued"]:
            synchronize()
        return True

    def is_completed(self):
        return self.done.is_set()

    def get_future(self):
        """Complete at once, since its users' work is queued behind the call."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future

    def result(self):
        return self.outputs


class Communicator:
    def __init__(self, backend, name, members):
        self.backend, self.store, self.name, self.members = backend, backend.store, name, members
        self.me, self.stream, self.counts, self.connected = backend.rank(), Stream(), Counter(), set()
        events.append("create")
        if not _block(self._meeting(["create"], {"create": members}), _PATIENCE):
            violations.append(f"not every member came to create {name}")

    def _meeting(self, topics, members):
        for topic in topics:
            self.store.set(f"{self.name}/meet/{topic}/{self.me}", "")
        keys = [f"{self.name}/meet/{topic}/{member}" for topic in topics for member in members[topic]]
        return lambda: self._has(keys)

    def _has(self, keys):
        try:
            return self.store.check(keys)
        except RuntimeError:  # the store's rank has died
            return False

    def launch(self, calls):
        """`calls` are (connection, its members, a function that starts the call and returns its steps)."""
        fresh = {connection: members for connection, members, _ in calls if connection not in self.connected}
        met = self._meeting(list(fresh), fresh)
        if fresh:
            _block(lambda: self.backend.aborted or met())
        if self.backend.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        self.connected.update(fresh)
        steps, ready = [start() for _, _, start in calls], _device_stream().last
        limit = self.backend.options._timeout.total_seconds()
        return self.stream.put(functools.partial(self._run, steps, ready, limit))

    def _run(self, steps, ready, limit):
        ready.wait()
        awaited = [] if self.backend.aborted else [key for publish, _, _ in steps for key in publish()]

        def is_over():
            return self.backend.aborted or not awaited or self._has(awaited)

        if not _block(is_over, limit):
            violations.append("the watchdog would have ended this rank")
            _block(is_over)
        for _, finish, outputs in steps:
            if not self.backend.aborted:
                finish()
            for tensor in outputs if self.backend.aborted else ():
                tensor.detach().fill_(GARBAGE)

    def _key(self, lane):
        self.counts[lane] += 1
        return f"{self.name}/{lane}/{self.counts[lane]}"

    def _read(self, key):
        return pickle.loads(self.store.get(key))

    def collective(self, name, call):
        def start():
            key = self._key("all")
            keys = [f"{key}/{member}" for member in self.members]

            def publish():
                self.store.set(f"{key}/{self.me}", pickle.dumps((name, _values(call.inputs))))
                return keys

            def finish():
                names, parts = zip(*map(self._read, keys), strict=True)
                assert len(set(names)) == 1, f"different calls met in the backend: {names}"
                for tensor, value in zip(call.outputs, call.compute([_tensors(each) for each in parts]), strict=True):
                    tensor.detach().copy_(value.reshape(tensor.shape))

            return publish, finish, call.outputs

        return call.algorithm, self.members, start

    def transfer(self, tensor, sender, receiver):
        def start():
            key = self._key(f"{sender}>{receiver}")

            def send():
                self.store.set(key, pickle.dumps(_values([tensor])))
                return [] if tensor.nbytes <= _BUFFERED_BYTES else [f"{key}/taken"]

            def announce():
                self.store.set(f"{key}/taken", "")
                return [key]

            def receive():
                tensor.detach().copy_(_tensors(self._read(key))[0].reshape(tensor.shape))

            return (send, int, []) if sender == self.me else (announce, receive, [tensor])

        return f"{sender}>{receiver}", (sender, receiver), start


def _values(tensors):
    return [(each.dtype, each.shape, each.detach().reshape(-1).clone().view(torch.uint8).numpy()) for each in tensors]


def _tensors(values):
    return [
        torch.from_numpy(data).view(dtype).reshape(shape) if data.size else torch.empty(shape, dtype=dtype)
        for dtype, shape, data in values
    ]


class Backend(dist.ProcessGroupGloo):
    """gloo's class only so that torch takes it for a backend."""

    supports_coalescing = supports_splitting = True
    kind = ""

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self.store, self.communicators = dist.PrefixStore("stand-in", store.clone()), {}
        self.bound = self.aborted = False
        self.block = None
        _kept.append(self)
        if self.kind != "nccl":
            self.eager_connect_single_device(None)

    def name(self):
        return self.kind

    def eager_connect_single_device(self, device):
        self.bound = True
        self._communicator()

    def _communicator(self, peer=None):
        in_pairs = self.kind == "nccl-lazy" or not self.bound
        pair = peer is not None and self.block is None and in_pairs
        members = tuple(sorted((self.rank(), peer))) if pair else tuple(range(self.size()))
        name = f"pair{members}" if pair else "group"
        if name not in self.communicators:
            self.communicators[name] = Communicator(self, name, members)
        return self.communicators[name]

    def _start(self, communicator, calls, outputs, blocks=False):
        def start():
            return Work(self, communicator.launch(calls), outputs, blocks)

        if self.block is not None:
            self.block += calls
            return None
        if _modes["graph"]:
            _modes["graph"].calls.append(start)
            return None
        return start()

    def run(self, name, call):
        communicator = self._communicator()
        return self._start(communicator, [communicator.collective(name, call)], call.outputs, name == "barrier")

    def allreduce(self, tensors):
        return self.run("allreduce_", COLLECTIVES["allreduce_"]({"tensors": tensors}, self.rank(), self.size()))

    def send(self, tensors, peer, tag):
        communicator = self._communicator(peer)
        return self._start(communicator, [communicator.transfer(tensors[0], self.rank(), peer)], [])

    def recv(self, tensors, peer, tag):
        communicator = self._communicator(peer)
        return self._start(communicator, [communicator.transfer(tensors[0], peer, self.rank())], tensors)

    def _start_coalescing(self):
        if self.block is not None:
            violations.append("a coalescing block was left open")
        self.block = []
        _state.aborting = []

    def _end_coalescing(self):
        calls, self.block = self.block, None
        self._group_end()
        return self._start(self._communicator(), calls, []) if calls else None

    def _group_end(self):
        backends, _state.aborting = _state.aborting, None
        _abort(backends)

    def abort(self):
        together = getattr(_state, "aborting", None)
        _abort([self]) if together is None else together.append(self)


def _abort(backends):
    if not backends:
        return
    events.append("abort")
    abort_batches.append(len(backends))
    for backend in backends:
        backend.aborted = True
        with contextlib.suppress(RuntimeError):
            backend.store.set(f"aborted/{backend.rank()}", "")
    for backend in backends:
        keys = [f"aborted/{member}" for member in range(backend.size())]
        with contextlib.suppress(RuntimeError):
            if not _block(functools.partial(backend.store.check, keys), 5):
                violations.append("not every member aborted")
    _block(lambda: not graphs)


def _kernel(name, original):
    schema = getattr(torch.ops.c10d, name).default._schema
    parameters = [each.name for each in schema.arguments]

    def kernel(keys, *args):
        given = dict(zip(parameters, args, strict=False))
        backend = dist.ProcessGroup.unbox(given["process_group"])._get_backend(flat(args[:2])[0].device)
        if not isinstance(backend, Backend):
            return original.call_boxed(keys, *args)
        if fail_next_launch:
            raise fail_next_launch.pop()
        if name == "recv_any_source_":
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        launched.append(name)
        if name in COLLECTIVES:
            work = backend.run(name, COLLECTIVES[name](given, backend.rank(), backend.size()))
        else:
            work = getattr(backend, name.strip("_"))(given["tensors"], given.get("dst", given.get("src")), 0)
        if work is not None and not given.get("async_op", True):
            work.wait()
            work = None
        _kept.append(work)
        return dist.Work.boxed(work) if len(schema.returns) == 1 else (args[0], dist.Work.boxed(work))

    return kernel


def on_device(shape):
    """A tensor that holds no data, on a device that has an autograd thread."""
    return torch._C._acc.create_empty_tensor(tuple(shape), torch.float32)


class _Across(torch.autograd.Function):
    forward = staticmethod(lambda context, x: on_device(()))
    backward = staticmethod(lambda context, grad: torch.ones(()))


def _run_into(results, errors, function, grad):
    """An exception that crossed a device written in Python would end the process."""
    try:
        results.append(function())
    except BaseException as error:
        errors.append(error)


# On CUDA there is no frame here at all, so this one passes for one of torch's own plain wrappers.
_run_into.__code__ = _run_into.__code__.replace(co_filename="<stand-in>/distributed/c10d_logger.py")


class _Engine:
    """Runs each backward pass inside one on the device, and so on the device's thread."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def on_device_thread(self, function):
        results, errors = [], []
        with torch.enable_grad():
            outer = _Across.apply(torch.ones((), requires_grad=True))
        outer.register_hook(functools.partial(_run_into, results, errors, function))
        self._engine.run_backward((outer,), (on_device(()),), False, False, (), True, True)
        if errors:
            raise errors.pop()
        return results[0]

    def run_backward(self, *args, **kwargs):
        return self.on_device_thread(functools.partial(self._engine.run_backward, *args, **kwargs))


def _add_device():
    global has_device_thread
    from torch.utils import backend_registration

    # The engine needs it to be torch's accelerator. To Python code, which would put models there, there is none.
    torch._C._rename_privateuse1_backend("toy")
    vars(torch._C).update(
        _get_accelerator=lambda *_, **__: torch.device("cpu"), _accelerator_getAccelerator=lambda: None
    )
    torch._register_device_module("toy", backend_registration._DummyBackendModule())
    _kept.extend([backend_registration._DummyPrivateUse1Hook(), backend_registration._DummyDeviceGuard()])
    torch._C._acc.register_python_privateuseone_hook(_kept[-2])
    torch._C._acc.register_python_privateuseone_device_guard(_kept[-1])
    engine = _Engine(torch.autograd.Variable._execution_engine)
    # Autograd starts its threads once: not for this device if the ranks' parent has run a backward pass.
    with contextlib.suppress(RuntimeError):
        has_device_thread = engine.on_device_thread(threading.get_ident) != threading.get_ident()
        torch.autograd.Variable._execution_engine = engine


def _replace(name, wrapper):
    original = getattr(dist.distributed_c10d, name)
    replacement = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    for module in (dist, dist.distributed_c10d):
        setattr(module, name, replacement)


def _init(original, backend=None, **options):
    is_first = not any(isinstance(each, Backend) for each in _kept)
    return original("standin" if is_first else backend, **options)


def _make_group(original, *args, device_id=None, **options):
    """torch before 2.16 binds only accelerators."""
    group, store = original(*args, **options)
    backend = group._get_backend(torch.device("cpu")) if isinstance(group, dist.ProcessGroup) else None
    if isinstance(backend, Backend) and (device_id is not None or backend.bound):
        group.bound_device_id = torch.device("cpu", 0)
        backend.eager_connect_single_device(device_id)
    return group, store


def _split(parent, ranks, timeout=None, group_name=None, **options):
    """A call of all of the parent's members, on its own communicator."""
    backend, store = parent._get_backend(torch.device("cpu")), parent.get_group_store()
    backend.allreduce([torch.zeros(1)]).wait()
    if parent.rank() not in ranks:
        return None
    store = dist.PrefixStore(f"split/{backend._communicator().counts['all']}/{ranks}", store)
    group = dist.ProcessGroup(store, ranks.index(parent.rank()), len(ranks))
    made = Backend(store, group.rank(), group.size(), timeout)
    made.eager_connect_single_device(None)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, made)
    group._set_group_name(group_name)
    return group


def install(name):
    Backend.kind = name
    _add_device()
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    if name == "nccl":
        Backend._group_start = lambda self: setattr(_state, "aborting", [])
    dist.Backend.register_backend("standin", Backend, devices=["cpu", "toy"])
    library = torch.library.Library("c10d", "IMPL")
    _kept.append(library)
    for operator in (*COLLECTIVES, "send", "recv_", "recv_any_source_"):
        kernel = _kernel(operator, torch.library.get_kernel(f"c10d::{operator}", "CPU"))
        library.impl(operator, kernel, "CPU", with_keyset=True, allow_override=True)
    library.impl("barrier", _kernel("barrier", None), "PrivateUse1", with_keyset=True, allow_override=True)
    _kept.append(torch.library.Library("aten", "IMPL"))
    _kept[-1].impl("empty.memory_format", lambda size, **_: on_device(size), "PrivateUse1")
    dist.ProcessGroup.split_group = _split
    _replace("init_process_group", _init)
    _replace("_new_process_group_helper", _make_group)
    vars(torch.cpu).update(
        Event=Event,
        empty_cache=lambda: events.append("empty_cache"),
        is_current_stream_capturing=lambda: _modes["graph"] is not None,
    )
