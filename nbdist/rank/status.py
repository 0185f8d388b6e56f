"""Answers polls from the control thread, whatever the main thread is doing."""

from __future__ import annotations

import gc
import re
import sys
import threading
import time
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import psutil
import torch

from nbdist.rank import stacks
from nbdist.rank.gate.agreement import Gate, OpenTicket
from nbdist.rank.recorder.ledger import Ledger, NotedCall
from nbdist.records.calls import Wait
from nbdist.records.frames import ThreadStack
from nbdist.records.status import Status
from nbdist.wire import sources
from nbdist.wire.namespace import names

# Names whose use suggests that a function communicates.
_COMMUNICATION = re.compile(
    r"(all_|monitored_)?(barrier|broadcast|gather|scatter|reduce|to_all)(_\w+)?|i?(send|recv)(_object_list)?"
    r"|batch_isend_irecv|new_group|backward|full_tensor|wait_for_everyone|save_(state|checkpoint)|dcp|checkpoint"
)
# How long a thread that probably will not communicate is still given to do so.
_BENEFIT_OF_DOUBT_SECONDS = 5.0


class Observer:
    def __init__(self, rank: int, gate: Gate, ledger: Ledger) -> None:
        self._rank, self._gate, self._ledger = rank, gate, ledger
        self._main = threading.get_ident()
        self._process = psutil.Process()
        self._reading = threading.Lock()
        self.finished_at: float | None = 0.0  # None while a task runs

    def status(self, deep: bool) -> Status:
        # Before Python 3.12, reading another thread's frames may start a collection, whose finalisers may
        # let that thread run and free the very frame that is being read. That crashes the process.
        with self._reading:
            collecting = gc.isenabled()
            gc.disable()
            try:
                return self._status(deep)
            finally:
                if collecting:
                    gc.enable()

    def _status(self, deep: bool) -> Status:
        tickets = self._gate.open_tickets()
        frames = sys._current_frames()
        threads = {thread.ident: thread for thread in threading.enumerate()}
        joined = _joined_thread(frames.get(self._main))
        waits = tuple(self._wait(each, joined, frames if deep else {}) for each in tickets or ())
        blocked = {each.blocked_thread for each in tickets or ()}
        others = {
            ident: frame
            for ident, frame in frames.items()
            if ident != self._main and not _is_housekeeping(threads.get(ident))
        }
        main_waits = [wait.seconds for wait in waits if wait.main and wait.blocking]
        idle_for = max(main_waits, default=time.monotonic() - (self.finished_at or time.monotonic()))
        running = self.finished_at is None and not main_waits
        background = not running and any(
            _may_communicate(threads.get(ident), frame, idle_for)
            for ident, frame in others.items()
            if ident not in blocked
        )
        return Status(
            self._rank,
            running=running,
            background=background or tickets is None or self._gate.backlogged,
            waits=waits,
            progress=self._gate.progress,
            collectives=self._ledger.count,
            stack=stacks.stack_of(frames.get(self._main), not deep) if self.finished_at is None else (),
            threads=tuple(
                ThreadStack(getattr(threads.get(ident), "name", "a backend thread"), stacks.stack_of(frame))
                for ident, frame in (others.items() if deep else ())
            ),
            memory=self._process.memory_info().rss,
            device_memory=torch.cuda.memory_allocated() if torch.cuda.is_initialized() else None,
        )

    def _wait(self, found: OpenTicket, joined: int | None, frames: dict[int, FrameType]) -> Wait:
        ticket = found.ticket
        entry: NotedCall = ticket.note
        if not entry.names and not entry.site.purpose and found.blocked_thread in frames:
            entry.names = _variables_holding(entry.tensor_ids, frames[found.blocked_thread])
        blocker = found.blocked_thread
        return Wait(
            self._ledger.call(entry),
            found.missing,
            lane=ticket.lane,
            first=found.first,
            any_of=ticket.choices is not None,
            blocking=blocker is not None,
            main=blocker in (self._main, joined or self._main) or (ticket.main and blocker in (None, ticket.thread)),
            refused=ticket.refused,
            seconds=time.perf_counter() - ticket.since,
            limit=entry.limit,
        )


def _variables_holding(tensor_ids: tuple[int, ...], frame: FrameType) -> tuple[str, ...]:
    for each in stacks.frames_from(frame):
        if sources.is_users(each.f_code.co_filename):
            line = sources.frame_at(each.f_code.co_filename, each.f_lineno, "").source
            holding = [name for name, value in list(each.f_locals.items()) if id(value) in tensor_ids]
            return tuple([name for name in holding if name in line and name.strip("_")][:1])
    return ()


def _is_housekeeping(thread: threading.Thread | None) -> bool:
    """One of nbdist's own threads, unless it is running a future's callback for the user."""
    return thread is not None and thread.name.startswith("nbdist-") and thread.name != "nbdist-future"


def _joined_thread(frame: FrameType | None) -> int | None:
    for each in stacks.frames_from(frame):
        if each.f_code.co_filename != threading.__file__:
            break
        if each.f_code.co_name == "join" and each.f_locals.get("timeout") is None:
            return int(each.f_locals["self"].ident)
    return None


def _may_communicate(thread: threading.Thread | None, frame: FrameType, idle_for: float) -> bool:
    """A wrong yes only delays a diagnosis, while a wrong no is a false alarm."""
    frames = list(stacks.frames_from(frame))
    users = [(each.f_code, each.f_globals) for each in frames if sources.is_users(each.f_code.co_filename)]
    # Not the frames' locals: reading those of a running function is unsafe, and keeps its tensors alive.
    target = getattr(thread, "_target", None)
    given = [thread, target.__self__ if type(target) is MethodType else None, *getattr(thread, "_args", ())]
    timer: Any = getattr(thread, "function", None) if isinstance(thread, threading.Timer) else None
    if type(timer) is FunctionType:
        users.append((timer.__code__, timer.__globals__))
    likely = any("torch/distributed/" in each.f_code.co_filename for each in frames)
    likely = likely or any(_mentions_communication(code, variables, given, set()) for code, variables in users)
    code = frame.f_code
    asleep = code.co_filename == threading.__file__ and frame.f_locals.get("timeout", 0) is None
    if likely and not asleep:
        return True
    return idle_for < _BENEFIT_OF_DOUBT_SECONDS and (likely or bool((users or timer) and not asleep))


def _mentions_communication(code: CodeType, variables: dict[str, Any], given: list[Any], seen: set[int]) -> bool:
    """In itself, or in the user's functions and methods that it names."""
    if id(code) in seen:
        return False
    seen.add(id(code))
    if any(map(_COMMUNICATION.fullmatch, code.co_names)):
        return True
    values = [*given, *(variables.get(name) for name in code.co_names)]
    values += [each for value in values for each in _attributes(value, code.co_names)]
    classes = {id(cls): cls for value in values for cls in type(value).__mro__}.values()
    values += [vars(cls).get(name) for cls in classes for name in (*code.co_names, "__call__", "forward")]
    called = (function.__code__ for value in values for function in names.functions_in(value))
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    inner += [each for each in called if sources.is_users(each.co_filename)]
    return any(_mentions_communication(each, variables, given, seen) for each in inner)


def _attributes(value: Any, wanted: tuple[str, ...]) -> list[Any]:
    """Read without running any of the user's code."""
    try:
        held = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return []
    return [held[name] for name in wanted if name in held]
