"""A world's output in IPython."""

from __future__ import annotations

import contextlib
import functools
import threading
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from IPython.display import clear_output, display, publish_display_data

from nbdist.notebook import clicks, tracebacks
from nbdist.notebook.session import Session
from nbdist.records.messages import Displayed
from nbdist.records.words import name_ranks
from nbdist.report import Report
from nbdist.world.console.terminal import Console, labelled
from nbdist.world.console.transcript import Progress

if TYPE_CHECKING:
    from nbdist.notebook.dashboard import Dashboard
    from nbdist.notebook.inspector import Inspector
    from nbdist.world.supervise.cell_job import CellJob

_QUICK_SECONDS = 1.0  # a cell that ends sooner gets no dashboard


class NotebookConsole(Console):
    def __init__(self, shell: Any) -> None:
        self._has_frontend = hasattr(shell, "kernel")  # not IPython in a terminal
        self._bars: dict[int, str] = {}  # display ids, by rank
        self._prefix = uuid.uuid4().hex
        self._shell = shell
        self._dashboard: Dashboard | None = None
        self._offer: Inspector | None = None  # the button under the last failure
        self._widgets_work = True
        self._about_to_clear = False  # the next output will replace all that the cell shows

    def progress(self, update: Progress) -> None:
        if not self._has_frontend:
            return super().progress(update)
        known = update.rank in self._bars
        if update.text.strip():
            display_id = self._bars.setdefault(update.rank, uuid.uuid4().hex)
            text = labelled([update.rank], update.text).rstrip()
            self._publish({"text/plain": text}, {}, display_id, known)
        if update.final:
            self._bars.pop(update.rank, None)

    def display(self, ranks: Sequence[int], shown: Displayed) -> None:
        data = dict(shown.data)
        if "text/plain" in data:
            data["text/plain"] = labelled(ranks, str(data["text/plain"])).rstrip("\n")
        if data.keys() - {"text/plain"} and not shown.update and self._has_frontend:
            self.say(f"[{name_ranks(ranks)}]\n")
        # Ranks that use one display id each get a display of their own.
        display_id = shown.display_id and f"{self._prefix}-{ranks[0]}-{shown.display_id}"
        self._publish(data, shown.metadata, display_id, shown.update)

    def clear(self, wait: bool) -> None:
        self._bars.clear()
        self._about_to_clear = wait
        if self._dashboard:
            self._dashboard.on_page = False
        clear_output(wait)

    def watch(self, job: CellJob) -> None:
        if self._dashboard and self._dashboard.job is not job:
            self._close_dashboard("")
        if not self._dashboard and (job.seconds > _QUICK_SECONDS or job.prompts) and self._can_show_widgets():
            self._open_dashboard(job)
        if self._dashboard:
            if not (self._dashboard.on_page or self._about_to_clear):
                self._dashboard.show()
            self._dashboard.tick()

    def ask(self, prompt: str, password: bool = False) -> str:
        ask = functools.partial(super().ask, prompt, password)
        return self._dashboard.during_prompt(ask) if self._dashboard else ask()

    def finish(self, report: Report) -> None:
        self._bars.clear()
        self._about_to_clear = False
        self._close_dashboard("" if report.findings else repr(report))
        if report.findings:
            display(report)
        world = Session.of(self._shell).world
        if report.status != "ok" and world and world.console is self and self._can_show_widgets():
            self._offer_inspector()

    def shorten(self, error: BaseException, report: Report) -> BaseException:
        return tracebacks.in_short(error, report.findings[0].title if report.findings else "")

    def _print(self, stream: str, text: str) -> None:
        self._about_to_clear = False
        super()._print(stream, text)

    def _publish(self, data: dict[str, Any], metadata: dict[str, Any], display_id: str | None, update: bool) -> None:
        self._about_to_clear &= update
        transient = {"display_id": display_id} if display_id else None
        publish_display_data(data, metadata, transient=transient, update=update)

    def _can_show_widgets(self) -> bool:
        on_main = threading.current_thread() is threading.main_thread()
        return self._widgets_work and on_main and clicks.can_be_clicked(self._shell)

    @contextlib.contextmanager
    def _as_an_extra(self) -> Iterator[None]:
        """A widget that cannot be opened must not cost the user a cell, or its report."""
        try:
            yield
        except Exception as error:
            self._widgets_work = False
            self.notice(f"Going on without widgets ({type(error).__name__}: {error}).")

    def _open_dashboard(self, job: CellJob) -> None:
        with self._as_an_extra():
            from nbdist.notebook.dashboard import Dashboard

            self._dashboard = Dashboard(self._shell.kernel, job)
            # For a cell that ends with no report.
            self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, result: Any) -> None:
        self._close_dashboard("")

    def _close_dashboard(self, text: str) -> None:
        dashboard, self._dashboard = self._dashboard, None
        if dashboard:
            self._shell.events.unregister("post_run_cell", self._after_cell)
            dashboard.close(text)

    def _offer_inspector(self) -> None:
        with self._as_an_extra():
            from nbdist.notebook.inspector import Inspector, Question

            if self._offer:
                self._offer.close()
            self._offer = Inspector(self._shell, Question(), None)
