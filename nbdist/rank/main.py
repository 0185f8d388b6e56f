"""The entry point of a rank's process, forked or spawned."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import datetime
import faulthandler
import gc
import io
import multiprocessing
import multiprocessing.context
import os
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nbdist.rank import exceptions, frameworks, late_signals, tasks
from nbdist.rank.execution import prompts
from nbdist.rank.runtime import Rank
from nbdist.records.messages import Descriptors, Ready, Setup
from nbdist.wire import descriptors
from nbdist.wire.channel import Channel
from nbdist.wire.namespace import inheritance, pickling

_MEETING_TIME = datetime.timedelta(minutes=30)  # the kernel watches the start, and can be interrupted
_WATCHDOG_TIME = datetime.timedelta(days=7)


def run_forked(setup: Setup, files: Descriptors, namespace: dict[str, Any]) -> NoReturn:
    os.setsid()  # Jupyter interrupts the kernel's whole process group
    gc.freeze()  # a collection would write to, and so copy, every page shared with the kernel
    asyncio.set_event_loop(None)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    late_signals.watch()
    pickling.after_fork()
    live_as_rank(setup, files, Channel(socket.socket(fileno=files.channel)), namespace)


def run_spawned(channel_descriptor: int) -> NoReturn:
    os.set_inheritable(channel_descriptor, False)
    channel = Channel(socket.socket(fileno=channel_descriptor))
    setup, files = channel.receive()
    main = sys.modules["__main__"] = type(sys)("__main__")
    live_as_rank(setup, files, channel, vars(main))


def live_as_rank(setup: Setup, files: Descriptors, channel: Channel, namespace: dict[str, Any]) -> NoReturn:
    leave = os._exit
    try:
        os.environ.update(setup.environment)
        _dump_stack_at_death(files.dump)
        rank = Rank(setup, files, channel, namespace)
        try:
            notices = _join(rank, files)
        except Exception as error:
            rank.send(Ready(os.getpid(), socket.gethostname(), error=exceptions.record(error)))
            leave(1)
        rank.send(Ready(os.getpid(), socket.gethostname(), tuple(notices)))
        tasks.serve(rank)
        tasks.wind_down(rank)
        _flush_open_files()
        leave(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    leave(1)  # never return into the kernel's code, or run its exit handlers


def _join(rank: Rank, files: Descriptors) -> list[str]:
    setup = rank.setup
    atexit._clear()
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        _ = rank.shell  # the kernel's shell would display through the kernel's sockets
    if setup.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, setup.cores)
    torch.set_num_threads(setup.threads)
    inheritance.apply(setup.inherited)
    _fork_workers_by_default()
    if rank.device.type != "cpu":
        torch.accelerator.set_device_index(rank.device.index)
    if setup.store_port is None:
        store = next(dist.rendezvous("env://", setup.rank, setup.world_size, timeout=_MEETING_TIME))[0]
    else:
        hosting: dict[str, Any] = {"is_master": files.store is not None, "master_listen_fd": files.store}
        store = dist.TCPStore("127.0.0.1", setup.store_port, timeout=_MEETING_TIME, wait_for_workers=False, **hosting)
    store = dist.PrefixStore("nbdist", store)
    dist.init_process_group(setup.backend, store=store, rank=setup.rank, world_size=setup.world_size)
    if rank.device.type != "cpu":
        dist.all_reduce(torch.zeros(1, device=rank.device))  # creates the communicator while all are here
    rank.adopt_default_group(store)
    if "nccl" in setup.backend:
        _outlast_breakpoints(rank)
    prompts.install(rank)
    frameworks.prepare(on_cpu=rank.device.type == "cpu")
    return rank.default_group.gate_new_groups()


def _fork_workers_by_default() -> None:
    """Python 3.14's default, a fork server, gives DataLoader workers no class that a cell has defined."""
    # Not set_start_method("fork"), after which the user's own call of it would raise.
    default: Any = vars(multiprocessing.context)["_default_context"]
    if multiprocessing.get_all_start_methods()[0] == "forkserver":
        default._default_context = multiprocessing.get_context("fork")
        if multiprocessing.get_start_method(allow_none=True) == "forkserver":  # settled by its use in the kernel
            multiprocessing.set_start_method(None, force=True)


def _outlast_breakpoints(rank: Rank) -> None:
    """NCCL's watchdog would time a call whose peer is in the debugger. The gate keeps the usual limit."""
    group: Any = dist.group.WORLD
    rank.groups.of(group)  # notes that limit
    group.set_timeout(_WATCHDOG_TIME)


def _flush_open_files() -> None:
    """As the end of a script would. Files inherited through a fork are frozen, and so not listed."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


def _dump_stack_at_death(dump: int) -> None:
    os.set_inheritable(dump, False)
    descriptors.keep_private(dump)
    faulthandler.enable(dump, all_threads=True)
    # Works with the GIL held. Only the thread that the signal stops: reading running ones could crash.
    faulthandler.register(signal.SIGUSR2, dump, all_threads=False)
    faulthandler.register(signal.SIGTERM, dump, all_threads=True, chain=True)
    pid, leave, kill = os.getpid(), os._exit, os.kill

    # No handler runs for these two, but the caller's line is the very thing that the user will ask for.
    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(dump, all_threads=True)
        leave(status)

    def kill_after_dump(target: int, number: int, /) -> None:
        if target == os.getpid() == pid and number == signal.SIGKILL:
            faulthandler.dump_traceback(dump, all_threads=True)
        kill(target, number)

    vars(os).update(_exit=_exit, kill=kill_after_dump)
