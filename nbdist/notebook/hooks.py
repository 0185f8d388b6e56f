"""What the kernel's shell does for the ranks between magics."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from nbdist.errors import DistributedError, UsageError
from nbdist.notebook.bindings import Bindings
from nbdist.notebook.session import Session
from nbdist.records.requests import Complete
from nbdist.wire.namespace import names

_STAYS_IN_KERNEL = re.compile(
    r"^\s*(%%(distributed|rank)\b|([\w\s,.\[\]()]+=\s*)?%dist_\w+|%(config|pdb|debug|\w*load_ext|autoreload|aimport)\b)"
    r"|\A\s*(%(pip|conda|reset)\b|%%(writefile|html|markdown|javascript|bash)\b|\?*%%?\w+\?+\s*\Z)",
    re.MULTILINE,
)
_COMPLETION_SECONDS = 0.5


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session, self._shell = session, session.shell
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        self._bindings = Bindings(session)
        self._running = False

    def install(self) -> None:
        shell = self._shell
        for event, callback in self._events.items():
            shell.events.register(event, callback)
        shell.input_transformers_cleanup.append(self._send_to_ranks)
        shell.Completer.custom_matchers.append(self._complete)
        shell.ast_transformers.append(self._bindings)
        shell.debugger = self._debugger

    def remove(self) -> None:
        shell = self._shell
        for event, callback in self._events.items():
            shell.events.unregister(event, callback)
        shell.input_transformers_cleanup.remove(self._send_to_ranks)
        shell.Completer.custom_matchers.remove(self._complete)
        shell.ast_transformers.remove(self._bindings)
        vars(shell).pop("debugger", None)

    def _before_cell(self, info: Any) -> None:
        self._running = True
        self._session.raw_cell = info.raw_cell

    def _after_cell(self, result: Any) -> None:
        self._running = False
        if world := self._session.world:
            world.sync.refresh()  # lets go of values that the cell deleted

    def _send_to_ranks(self, lines: list[str]) -> list[str]:
        text = "".join(lines)
        if not self._session.mode or self._running or not text.strip() or _STAYS_IN_KERNEL.search(text):
            return lines
        # A front end's own requests, such as a variable inspector's, are about the kernel.
        request = self._shell.kernel.get_parent().get("content", {}) if hasattr(self._shell, "kernel") else {}
        return lines if request.get("silent") else ["%%distributed\n", *lines]

    _send_to_ranks.has_side_effects = True  # type: ignore[attr-defined]  # keeps it out of is_complete

    def _debugger(self, force: bool = False) -> None:
        """%pdb and %debug open the ranks' frames after a distributed cell, where the kernel has only ours."""
        error, world = getattr(sys, "last_value", None), self._session.world
        if not hasattr(error, "_render_traceback_") or not isinstance(
            error, (DistributedError, UsageError, KeyboardInterrupt)
        ):
            type(self._shell).debugger(self._shell, force)
        elif world and (force or self._shell.call_pdb) and not isinstance(error, UsageError):
            try:
                world.debug()
            except UsageError as refusal:
                print(refusal, file=sys.stderr)
            except KeyboardInterrupt:
                pass

    @context_matcher()
    def _complete(self, context: CompletionContext) -> Any:
        world = self._session.world
        owner, dot, start = context.token.rpartition(".")
        found: set[str] = set()
        if world and not dot:
            found = {*names.RANK_NAMES, *(name for held in world.variable_names.values() for name in held)}
        elif world and world.job is None:
            holders = [rank for rank, held in world.variable_names.items() if owner.partition(".")[0] in held]
            with contextlib.suppress(UsageError):
                replies = (
                    world.probe(Complete(owner), ranks=holders[:1], timeout=_COMPLETION_SECONDS) if holders else {}
                )
                found = {name for done in replies.values() for name in done.value or ()}
        shown = sorted(name for name in found if name.startswith(start) and (start or name[0] != "_"))
        return {
            "completions": [SimpleCompletion(owner + dot + name, type="variable") for name in shown],
            "suppress": False,
        }
