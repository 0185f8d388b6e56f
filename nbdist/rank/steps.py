"""Keeps a stop out of optimizer steps, and holds a rank between two while its peers catch up."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbdist.log import logged
from nbdist.rank.frameworks import ddp
from nbdist.rank.recorder.ledger import Ledger
from nbdist.rank.stacks import frames_from
from nbdist.records.steps import Pace, Sharing, Steps

_STEP = ("torch/optim/optimizer.py", "wrapper")  # around every optimizer's `step`, and calls the hooks
_DEEPSPEED_STEP = ("deepspeed/runtime/engine.py", "_take_model_step")
_SHARING_UPDATES = (("deepspeed/runtime/utils.py", "all_gather_dp_groups"),)
# Not to be cut either, though a rank that is released from a call in them has updated nothing yet.
_OTHER_UPDATES = (("torch/optim/lr_scheduler.py", "step"), _DEEPSPEED_STEP)
_SHARING: dict[str, Sharing] = {
    "zero.gradients": "partitioned",  # the hardest to mend first
    "fsdp.gradients": "sharded",
    "ddp.gradients": "replicated",
    "ddp.hook": "replicated",
}
# What follows a step at once belongs with it: a scheduler, zero_grad, the loop's own counter.
_TAIL_SECONDS = 0.1


class StepKeeper:
    """Follows the main thread's optimizer steps through torch's global hooks."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._main = threading.get_ident()
        self._shared: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # this cell's optimizers
        self._stop_is_due: Callable[[], bool] = lambda: False
        self.begin_cell()

    def install(self, stop_is_due: Callable[[], bool]) -> None:
        """`stop_is_due` ends a hold, and may raise to do so."""
        self._stop_is_due = stop_is_due
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    def begin_cell(self) -> None:
        self._begun = self._whole = self._finished = 0
        self._limit: int | None = None
        self._held = False
        self._updating = False  # when a stop last tried to land
        self._ended_at = 0.0
        self._last: tuple[Callable[[], Any], list[float]] = (lambda: None, [])  # the last to step, and at what rates
        self._turn: set[int] = set()  # the optimizers that have begun this step
        self._owed: set[int] = (
            set()
        )  # those that took part in the last step, or have begun, and have not ended this one
        self._shared.clear()
        self._sharing = 0  # how many of them update a model that ranks train together

    def brake(self, job: int, limit: int, at_gate: bool, progress: int) -> Pace:
        """From the control thread. The limit is set before the count is read, so no step slips between them."""
        self._limit = max(limit, self._limit or 0)
        peers = frozenset(rank for ranks in self._groups().values() for rank in ranks)
        return Pace(
            job,
            self._begun,
            self._whole == self._begun,
            not (self._held or at_gate),
            progress,
            peers,
            self._updating,
            self._is_rescheduled(),
        )

    def must_not_stop(self, frame: FrameType | None) -> bool:
        if self._held:
            return False
        self._updating = _is_updating(frames_from(frame), _OTHER_UPDATES)
        return self._updating or time.monotonic() - self._ended_at < _TAIL_SECONDS

    def account(self, failure: BaseException | None, namespace: dict[str, Any]) -> Steps:
        frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)] if failure else []
        shared = {origin: ranks for origin, ranks in self._groups().items() if origin in _SHARING}
        if not shared and not self._begun:
            return Steps()
        variables = [(name, value) for name, value in list(namespace.items()) if not name.startswith("_")]
        return Steps(
            self._finished,
            frozenset(rank for ranks in shared.values() for rank in ranks),
            next((_SHARING[origin] for origin in _SHARING if origin in shared), "replicated"),
            optimizers=self._sharing,
            rescheduled=self._is_rescheduled(),
            in_update=not (self._held or _ended_before_update(frames))
            and _is_updating(reversed(frames), _SHARING_UPDATES),
            in_backward=any(frame.f_code.co_name == "_engine_run_backward" for frame in frames),
            model=next((n for n, v in variables if issubclass(type(v), torch.nn.parallel.DistributedDataParallel)), ""),
            optimizer=next(
                (n for n, v in variables if any(v is each and self._shared[each] for each in self._shared)), ""
            ),
        )

    def _is_rescheduled(self) -> bool:
        reference, rates = self._last
        optimizer = reference()
        return optimizer is not None and _rates(optimizer) != rates

    def _groups(self) -> dict[str, set[int]]:
        """The members of this cell's recent calls, by origin. Join lets ranks take unequal numbers of steps."""
        found: dict[str, set[int]] = {}
        cell = self._ledger.cell
        for origin, ranks in {(c.site.origin, c.group.ranks) for c in list(self._ledger.history) if c.cell == cell}:
            found.setdefault(origin, set()).update(ranks)
        return {} if "ddp.join" in found else found

    def _follows(self, optimizer: Any, step: FrameType) -> bool:
        """Beside a shared model, one rank's own probe or critic may take any number of steps."""
        if threading.get_ident() != self._main or _is_nested(step):
            return False
        if optimizer not in self._shared:
            self._shared[optimizer] = False
            with logged("looking at an optimizer"):
                self._shared[optimizer] = _is_shared(optimizer, step)
            if self._shared[optimizer] and not self._sharing:  # the steps so far were this rank's own
                self._begun, self._whole, self._turn, self._owed = 0, 0, set(), set()
            self._sharing += self._shared[optimizer]
        return self._shared[optimizer] or not self._sharing

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._follows(optimizer, sys._getframe(1)):
            return
        if id(optimizer) in self._turn or not self._turn:
            self._begun += 1  # first, so that a brake which comes now counts this step or holds it
            if self._limit is not None and self._begun > self._limit:
                self._hold()
            self._turn, self._owed = set(), self._turn
        self._whole = self._begun - 1
        self._turn.add(id(optimizer))
        self._owed.add(id(optimizer))

    def _hold(self) -> None:
        self._begun -= 1
        self._whole = self._begun  # an optimizer that is still owed has dropped out of the loop
        self._held = True  # stays set if the stop lands here, before any update
        while self._begun >= (self._limit or 0) and not self._stop_is_due():
            time.sleep(0.001)
        self._held = False
        self._begun += 1

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self._follows(optimizer, sys._getframe(1)):
            return
        self._finished += self._shared[optimizer]
        self._updating = False
        self._ended_at = time.monotonic()
        if self._shared[optimizer]:
            self._last = weakref.ref(optimizer), _rates(optimizer)
        self._owed.discard(id(optimizer))
        if not self._owed:
            self._whole = self._begun


def _is(frame: FrameType, place: tuple[str, str]) -> bool:
    return frame.f_code.co_name == place[1] and frame.f_code.co_filename.endswith(place[0])


def _ended_before_update(frames: list[FrameType]) -> bool:
    return any("BEFORE_UPDATE" in frame.f_globals for frame in frames)


def _rates(optimizer: Any) -> list[float]:
    """Not those held in tensors, which could not be read without waiting for the device."""
    return [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)]


def _is_shared(optimizer: Any, step: FrameType) -> bool:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if any(type(each).__name__ == "DTensor" or hasattr(each, "_fsdp_flattened") for each in parameters):
        return True
    return any(_is(frame, _DEEPSPEED_STEP) for frame in frames_from(step)) or ddp.syncs_any(parameters)


def _is_nested(step: FrameType) -> bool:
    """Whether this step is part of another's, as of a wrapper's or a subclass's."""
    return any(frame.f_code is step.f_code for frame in frames_from(step.f_back))


def _is_updating(innermost_first: Iterable[FrameType], also: Iterable[tuple[str, str]]) -> bool:
    """A closure only computes the loss and its gradients, so a stop may land there."""
    inner: set[CodeType] = set()
    for frame in innermost_first:
        if _is(frame, _STEP):
            given = [*frame.f_locals.get("args", ())[1:], *frame.f_locals.get("kwargs", {}).values()]
            return not any(_code_of(each) in inner for each in given if callable(each))
        if any(_is(frame, place) for place in also):
            return True
        inner.add(frame.f_code)
    return False


def _code_of(closure: Any) -> CodeType | None:
    while isinstance(closure, functools.partial):
        closure = closure.func
    function = closure if inspect.isroutine(closure) else type(closure).__call__
    return getattr(function, "__code__", None)
