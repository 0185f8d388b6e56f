"""The live dashboard of one running cell."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from IPython.display import publish_display_data

from nbdist.errors import UsageError
from nbdist.notebook.clicks import Clicks, while_blocked
from nbdist.records.frames import ThreadStack
from nbdist.records.status import Status
from nbdist.records.words import duration
from nbdist.views import live
from nbdist.views.compare.stacks import MAIN_THREAD, StackView
from nbdist.views.widgets import Widget
from nbdist.world.options import parse_duration

if TYPE_CHECKING:
    from nbdist.world.supervise.cell_job import CellJob

_REDRAW_SECONDS = 0.25
_DISMISSAL_SECONDS = 1.0
_WITHOUT_WIDGETS = "The ranks are running. Interrupt the kernel to stop them."


class Dashboard:
    """All methods are for the main thread."""

    def __init__(self, kernel: Any, job: CellJob) -> None:
        self.job = job
        self.on_page = False  # False again once the cell's output has been cleared
        self._widget = Widget("dashboard", self._snapshot(), self._obey)
        self._clicks = Clicks(kernel, self._widget.comm)
        self._display_id = ""
        self._drawn_at = time.monotonic()
        self._stacks: Future[dict[int, Status]] | None = None

    def show(self) -> None:
        self.on_page, self._display_id = True, uuid.uuid4().hex
        publish_display_data(self._widget.bundle(_WITHOUT_WIDGETS), transient={"display_id": self._display_id})

    def tick(self) -> None:
        self._clicks.deliver()
        if self._stacks and self._stacks.done():
            self._show_stacks(self._stacks.result())
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            self._widget.snapshot = self._snapshot()

    def close(self, text: str) -> None:
        """`text` takes the widget's place, so that a saved notebook refers to no widget."""
        self._clicks.close()
        if self._display_id:
            publish_display_data({"text/plain": text}, transient={"display_id": self._display_id}, update=True)
        self._widget.close()

    def during_prompt(self, ask: Callable[[], str]) -> str:
        """Stay live while `ask` blocks. Raises KeyboardInterrupt if a click ends the cell."""
        give_up_at = math.inf

        def tick() -> None:
            nonlocal give_up_at
            self.tick()
            if self.job.interrupts and give_up_at == math.inf:
                # JupyterLab runs no cell while it believes a prompt to be open, so the page must answer this one.
                self._widget.detail = {"dismiss_prompt": True}
                give_up_at = time.monotonic() + _DISMISSAL_SECONDS
            if time.monotonic() > give_up_at:
                raise KeyboardInterrupt

        if not self.job.interrupts:
            self._widget.snapshot = self._snapshot()
            with while_blocked(tick):
                answer = ask()
        if self.job.interrupts:
            raise KeyboardInterrupt
        return answer

    def _snapshot(self) -> dict[str, Any]:
        return live.snapshot(self.job.live(), prompting=bool(self.job.prompts))

    def _obey(self, request: dict[str, Any]) -> None:
        self._drawn_at = 0.0
        match request:
            case {"action": "interrupt"}:
                self.job.interrupt()
            case {"action": "kill"}:
                self.job.kill()
            case {"action": "stacks"}:
                self._stacks = self.job.request_stacks()
            case {"action": "timeout", "text": str(text)}:
                self._set_timeout(text.strip())

    def _set_timeout(self, text: str) -> None:
        try:
            seconds = None if text.lower() in ("", "none") else parse_duration(text.removeprefix("+"))
        except UsageError as refusal:
            self._widget.detail = {"problem": str(refusal)}
        else:
            self.job.set_timeout(seconds and seconds + self.job.seconds * text.startswith("+"))
            self._widget.detail = {}

    def _show_stacks(self, statuses: dict[int, Status]) -> None:
        self._stacks = None
        stacks = {rank: [ThreadStack(MAIN_THREAD, each.stack), *each.threads] for rank, each in statuses.items()}
        view = StackView(stacks, title=f"{duration(self.job.seconds)} into the cell")
        self._widget.detail = {"html": view._repr_html_()}
