"""Keeps an optimizer from queuing its update behind a call that may yet be aborted.

A peer can fail or die after a call was agreed. Its abort would let the update run on partly reduced
gradients, and nothing can take a kernel off a stream. So the update is queued only once those calls are done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.rank.gate import streams
from nbdist.rank.gate.aborts import Aborts
from nbdist.rank.gate.agreement import Gate
from nbdist.rank.gate.groups import Carrier

BEFORE_UPDATE = True  # a step that ends in this module has changed no parameter

Call = tuple[tuple[Any, ...], dict[str, Any]]


class UpdateGuard:
    """Hooks into optimizers only once a streamed backend is in use."""

    def __init__(self, gate: Gate, aborts: Aborts) -> None:
        self._gate, self._aborts = gate, aborts
        self._used: set[Carrier] = set()  # since the last update
        self._hook: Any = None

    def install(self) -> None:
        if self._hook is None:
            self._hook = register_optimizer_step_pre_hook(self._before_step)

    def expect(self, carrier: Carrier) -> None:
        """A call is about to be queued on this streamed backend."""
        self._used.add(carrier)
        self.install()

    def forget(self) -> None:
        self._used.clear()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if torch.compiler.is_compiling():
            return None
        self._await_calls()
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._followed_by_wait(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed_by_wait(args[1]), *args[2:]), kwargs
        return None

    def _followed_by_wait(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self._await_calls()
            return loss

        return run

    def _await_calls(self) -> None:
        used = list(self._used.copy())
        if not used or streams.is_capturing(used[0].device):
            return

        def is_unsafe(waited: float = 0.0) -> bool:
            return self._gate.closed and any(map(self._aborts.endangers, used))

        # Asked again at the end: a stream also moves on when its call is aborted, here or, over sockets, by a peer.
        if not streams.catch_up(used[0].device, is_unsafe) or is_unsafe():
            raise self._gate.turn_away(main=True)
        self._used.difference_update(used)
