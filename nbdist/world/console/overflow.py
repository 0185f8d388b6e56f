"""How much of a rank's output a cell shows, and where the rest goes."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from typing import IO

from nbdist.records.words import byte_size

MOST_SPILLED = 2_000_000_000


class Allowance:
    """An amount for one cell, which grows as the cell goes on so that a steady output is never cut."""

    def __init__(self, at_first: float, per_second: float) -> None:
        self._at_first, self._per_second = at_first, per_second
        self._started = time.monotonic()
        self.used = 0

    @property
    def limit(self) -> float:
        return self._at_first + self._per_second * (time.monotonic() - self._started)


class Spill:
    """A private temporary file for text that is not shown. A log that holds the text already takes its place."""

    def __init__(self, rank: int, log: IO[str] | None = None) -> None:
        self.size = 0
        self.name = log.name if log else "no file: none could be made"
        self._file: IO[str] | None = None
        if not log:
            with contextlib.suppress(OSError):
                descriptor, self.name = tempfile.mkstemp(".log", f"nbdist-rank{rank}-")
                self._file = os.fdopen(descriptor, "w", encoding="utf-8", errors="replace")

    def write(self, text: str) -> None:
        if self._file and self.size < MOST_SPILLED:
            with contextlib.suppress(OSError):
                self._file.write(text)
        self.size += len(text)

    def close(self) -> str:
        """Says where the text is."""
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        if self._file and self.size > MOST_SPILLED:
            return f"the first {byte_size(MOST_SPILLED)} are in {self.name}"
        return f"it is in {self.name}"
