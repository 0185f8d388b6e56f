"""A console for one of several runs that end in a single report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbdist.records.messages import Displayed
from nbdist.report import Report
from nbdist.world.console.terminal import Console
from nbdist.world.console.transcript import Lines, Progress

if TYPE_CHECKING:
    from nbdist.world.supervise.cell_job import CellJob


class Relay(Console):
    """Passes all but the run's findings on to `target`. A `quiet` one also drops what the run prints."""

    def __init__(self, target: Console, quiet: bool) -> None:
        self._target = target
        self._output = None if quiet else target

    def write(self, output: Lines) -> None:
        if self._output:
            self._output.write(output)

    def progress(self, update: Progress) -> None:
        if self._output:
            self._output.progress(update)

    def display(self, ranks: Sequence[int], shown: Displayed) -> None:
        if self._output:
            self._output.display(ranks, shown)

    def clear(self, wait: bool) -> None:
        if self._output:
            self._output.clear(wait)

    def notice(self, text: str) -> None:
        if self._output:
            self._output.notice(text)

    def say(self, text: str) -> None:
        self._target.say(text)

    def ask(self, prompt: str, password: bool = False) -> str:
        return self._target.ask(prompt, password)

    def watch(self, job: CellJob) -> None:
        self._target.watch(job)

    def finish(self, report: Report) -> None:
        if report.status == "interrupted":
            self._target.finish(report)
        elif report.status == "ok":
            self._target.finish(dataclasses.replace(report, findings=()))

    def shorten(self, error: BaseException, report: Report) -> BaseException:
        return self._target.shorten(error, report)

    def flush(self) -> None:
        self._target.flush()
