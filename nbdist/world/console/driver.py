"""The user's thread while a job runs: show output, answer prompts, pass interrupts on."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbdist.records import messages
from nbdist.world.console.debugger import Debugger
from nbdist.world.console.terminal import Console
from nbdist.world.console.transcript import Lines, Progress
from nbdist.world.rank_set import RankSet
from nbdist.world.supervise.cell_job import CellJob
from nbdist.world.supervise.job import Job

_TICK_SECONDS = 0.05


@contextlib.contextmanager
def on_interrupt(handler: Callable[..., Any]) -> Iterator[None]:
    """A KeyboardInterrupt could land on any line of ours. A handler cannot."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)


class Driver:
    def __init__(self, rank_set: RankSet, console: Console) -> None:
        self._rank_set, self.console = rank_set, console
        self._noticed: set[str] = set()
        self._flushed_at = 0.0
        self._unflushed = False

    def drive(self, job: Job, until: threading.Event, first_rank: int | None = None) -> None:
        def pump(seconds: float) -> None:
            self.show_events(seconds)
            if isinstance(job, CellJob) and until is job.answered and not until.is_set():
                self.console.watch(job)

        def ask(prompt: str, password: bool) -> str:
            for transcript in self._rank_set.transcripts:
                transcript.flush()
            pump(0)
            self.console.flush()
            with on_interrupt(signal.default_int_handler):
                return self.console.ask(prompt, password)

        debugger = Debugger(job, self.console, ask, pump)
        debugger.selected = first_rank
        self._noticed.clear()
        try:
            while not until.is_set():
                pump(_TICK_SECONDS)
                if job.prompts and not (job.stopping or job.interrupts):
                    debugger.attend()
        except BaseException:
            job.interrupt()  # nobody is watching it any more
            raise
        self.show_events(0, everything=True)

    def show_events(self, wait: float, everything: bool = False) -> None:
        with contextlib.suppress(queue.Empty):
            self._show(self._rank_set.events.get(timeout=wait) if wait else None)
            deadline = time.monotonic() + _TICK_SECONDS
            for _ in range(self._rank_set.events.qsize()):
                self._show(self._rank_set.events.get_nowait())
                if not everything and time.monotonic() > deadline:
                    break
        if everything or time.monotonic() - self._flushed_at > 0.1:
            self._flushed_at = time.monotonic()
            for transcript in self._rank_set.transcripts:
                transcript.draw_progress()
            if self._unflushed:
                self._unflushed = False
                self.console.flush()

    def _show(self, event: Any) -> None:
        self._unflushed |= event is not None
        match event:
            case Lines():
                self.console.write(event)
            case Progress():
                self.console.progress(event)
            case (rank, messages.Displayed() as shown):
                self.console.display([rank], shown)
            case (_, messages.Cleared(wait)):
                self.console.clear(wait)
            case (_, messages.Notice(text)) if text not in self._noticed:
                self._noticed.add(text)
                self.console.notice(text)
