"""The live dashboard of one running cell."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from IPython.display import publish_display_data

from nbdist.errors import UsageError
from nbdist.notebook.clicks import Clicks
from nbdist.records.frames import ThreadStack
from nbdist.records.status import Status
from nbdist.records.words import duration
from nbdist.views import live
from nbdist.views.stacks import MAIN_THREAD, StackView
from nbdist.views.widgets import Widget
from nbdist.world.options import parse_duration

if TYPE_CHECKING:
    from nbdist.world.cell import CellJob

_REDRAW_SECONDS = 0.25
_TICK_SECONDS = 0.05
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

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        """For a prompt. Only a signal handler runs on the main thread while the kernel waits for an answer."""
        ended, in_tick = threading.Event(), threading.Lock()

        def handle(*_: object) -> None:
            if not ended.is_set() and in_tick.acquire(blocking=False):
                try:
                    self.tick()
                finally:
                    in_tick.release()
                if self.job.interrupts:
                    ended.set()
                    raise KeyboardInterrupt

        def nudge() -> None:
            while not ended.wait(_TICK_SECONDS):
                _thread.interrupt_main(signal.SIGURG)  # runs the handler, and sends no real signal

        self._widget.snapshot = self._snapshot()
        previous = signal.signal(signal.SIGURG, handle)
        wakeup = signal.set_wakeup_fd(-1)  # its event loop is not reading it now, so the nudges would fill it
        nudger = threading.Thread(target=nudge, name="nbdist-dashboard", daemon=True)
        try:
            nudger.start()
            yield
        finally:
            ended.set()
            nudger.join()
            signal.set_wakeup_fd(wakeup)
            signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _snapshot(self) -> dict[str, Any]:
        return live.snapshot(self.job.live(), prompting=bool(self.job.prompts))

    def _obey(self, request: dict[str, Any]) -> None:
        self._drawn_at = 0.0
        match request:
            # A second interrupt would kill, which a double click must not do.
            case {"action": "interrupt"} if not self.job.interrupts:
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
