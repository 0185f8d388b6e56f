"""A world's output in IPython."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

from IPython.display import clear_output, display, publish_display_data

from nbdist.notebook import tracebacks
from nbdist.records.messages import Displayed
from nbdist.records.words import name_ranks
from nbdist.report import Report
from nbdist.world.console import Console, labelled
from nbdist.world.transcript import Progress


class NotebookConsole(Console):
    def __init__(self, shell: Any) -> None:
        self._has_frontend = hasattr(shell, "kernel")  # not IPython in a terminal
        self._bars: dict[int, str] = {}  # display ids, by rank
        self._prefix = uuid.uuid4().hex

    def progress(self, update: Progress) -> None:
        if not self._has_frontend:
            return super().progress(update)
        known = update.rank in self._bars
        if update.text.strip():
            display_id = self._bars.setdefault(update.rank, uuid.uuid4().hex)
            text = labelled([update.rank], update.text).rstrip()
            publish_display_data({"text/plain": text}, transient={"display_id": display_id}, update=known)
        if update.final:
            self._bars.pop(update.rank, None)

    def display(self, ranks: Sequence[int], shown: Displayed) -> None:
        data = dict(shown.data)
        if "text/plain" in data:
            data["text/plain"] = labelled(ranks, str(data["text/plain"])).rstrip("\n")
        if data.keys() - {"text/plain"} and not shown.update and self._has_frontend:
            self.say(f"[{name_ranks(ranks)}]\n")
        # Ranks that use one display id each get a display of their own.
        transient = {"display_id": f"{self._prefix}-{ranks[0]}-{shown.display_id}"} if shown.display_id else None
        publish_display_data(data, shown.metadata, transient=transient, update=shown.update)

    def clear(self, wait: bool) -> None:
        self._bars.clear()
        clear_output(wait)

    def finish(self, report: Report) -> None:
        self._bars.clear()
        if report.findings:
            display(report)

    def shorten(self, error: BaseException, report: Report) -> BaseException:
        return tracebacks.in_short(error, report.findings[0].title if report.findings else "")
