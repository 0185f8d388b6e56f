"""A world for one function or one script, whose ranks end with it."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.report import Report
from nbdist.wire.namespace import names
from nbdist.world import host
from nbdist.world.console.terminal import Console, default_console
from nbdist.world.options import Options
from nbdist.world.world import World

# Sentences that offer ranks which will be gone by the time that they are read.
_ABOUT_LIVING_RANKS = re.compile(r"%dist_|--ranks|\bvariables\b|still usable|next cell|Until then")
# Launches on two threads would swap their calls. By process, since a rank inherits its launch's lock held.
_starting: dict[int, threading.Lock] = {}


class SingleUse(World):
    _noun = "function"

    def _worded(self, report: Report) -> Report:
        def reword(text: str) -> str:
            # Quoted text is the user's own code.
            return re.sub(r"`[^`]*`|\b(the|this|The) cell\b", lambda m: f"{m[1]} {self._noun}" if m[1] else m[0], text)

        def advice(text: str) -> str:
            sentences = re.split(r"(?<=\.) ", re.sub(r"; %dist_[^.]*", "", text))
            return reword(" ".join(each for each in sentences if not _ABOUT_LIVING_RANKS.search(each)))

        findings = tuple(
            dataclasses.replace(each, hint=advice(each.hint))
            if each.kind == "exception"
            else dataclasses.replace(
                each, title=reword(each.title), message=reword(each.message), hint=advice(each.hint)
            )
            for each in report.findings
        )
        return dataclasses.replace(report, findings=findings, aftermath=advice(report.aftermath))


def call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Options,
    environment: Mapping[str, str],
) -> list[Any]:
    namespace = host.namespace()
    with _starting.setdefault(os.getpid(), threading.Lock()):
        namespace[names.FORKED_CALL] = (function, args, kwargs)
        try:
            world = SingleUse._with(settings, namespace, default_console())
        finally:
            del namespace[names.FORKED_CALL]
    with world:
        if environment:
            world._probe("execution.scripts:set_environment", dict(environment))
        if world._plan.start_method != "fork":
            return world.call(function, *args, **kwargs)
        with world._turn():
            return world._results(
                world._execute("execution.cells:function", (None,), range(world.size), settings), "The result"
            )


class ScriptWorld(SingleUse):
    _noun = "script"

    def __init__(self, settings: Options, console: Console) -> None:
        self._open(settings, {"__name__": "__main__"}, console)

    def run_script(self, command: list[str], is_module: bool) -> None:
        with self._turn():
            self._execute("execution.scripts:run", (command, is_module), range(self.size), self._options)
