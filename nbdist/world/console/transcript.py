"""Ranks' printed output, cut into whole lines and kept within bounds."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from nbdist.records.words import byte_size

SHOWN_PER_CELL = 1_000_000  # characters, shared among the ranks
SHOWN_PER_SECOND = 2_000  # more for each rank as a cell goes on, so that a steady log is never cut
TAIL = 8_000
LONGEST_LINE = 20_000
MOST_SPILLED = 2_000_000_000
_CURSOR_MOVES = re.compile(r"\x1b\[\??\d*[ABKhl]")


@dataclass(frozen=True)
class Lines:
    rank: int
    stream: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Progress:
    """A line that redraws itself with carriage returns."""

    rank: int
    text: str
    final: bool = False


class Transcript:
    """One rank's output."""

    def __init__(self, rank: int, world_size: int, emit: Callable[[object], None], log: IO[str] | None) -> None:
        self._rank, self._emit, self._log = rank, emit, log
        self._allowance = max(SHOWN_PER_CELL // world_size, 4 * TAIL)
        self._lock = threading.Lock()
        self._partial = {"stdout": "", "stderr": ""}
        self._redrawing = {"stdout": False, "stderr": False}
        self._drawn_at, self._undrawn = 0.0, ""
        self._spill: IO[str] | None = None
        self._cut, self._tail = 0, ""
        self.begin_cell()

    def begin_cell(self) -> None:
        with self._lock:
            self.lines: list[str] = []  # what the cell has shown
            self.streams: list[str] = []  # of each line
            self._shown, self._started = 0, time.monotonic()

    def write(self, stream: str, text: str) -> None:
        with self._lock:
            if self._log:
                with contextlib.suppress(OSError, ValueError):
                    self._log.write(text)
                    self._log.flush()
            if self._cut:
                self._set_aside(text)
                return
            *whole, rest = (self._partial[stream] + text).split("\n")
            lines = [line for piece in whole for line in self._complete(stream, piece)]
            if "\r" in rest.removesuffix("\r") or (rest.endswith("\r") and not whole):
                rest = self._redraw(stream, rest)
            while len(rest) > LONGEST_LINE:
                lines.append(rest[:LONGEST_LINE])
                rest = rest[LONGEST_LINE:]
            self._partial[stream] = rest
            self._show(stream, lines)

    def draw_progress(self) -> None:
        """Show a redraw that came too soon after the one before."""
        with self._lock:
            self._draw(self._undrawn)

    def flush(self) -> None:
        """At a cell's end, or before a prompt."""
        with self._lock:
            for stream, rest in self._partial.items():
                self._partial[stream] = ""
                self._show(stream, self._complete(stream, rest) if rest else [])
            if self._cut:
                self._end_cut()

    def excerpt(self) -> str:
        text = "\n".join(self.lines)
        return text if len(text) <= 2 * TAIL else f"{text[:TAIL]}\n[...]\n{text[-TAIL:]}"

    def close(self) -> None:
        self.flush()
        if self._log:
            with contextlib.suppress(OSError):
                self._log.close()

    def _complete(self, stream: str, piece: str) -> list[str]:
        piece = piece.removesuffix("\r")
        if "\r" in piece or self._redrawing[stream]:
            piece = _last_drawing(piece)
            if self._redrawing[stream]:
                self._redrawing[stream], self._undrawn = False, ""
                self._emit(Progress(self._rank, piece[:1000], final=True))
                return []
        return [piece[start : start + LONGEST_LINE] for start in range(0, len(piece) or 1, LONGEST_LINE)]

    def _redraw(self, stream: str, rest: str) -> str:
        drawing = _last_drawing(rest)
        self._redrawing[stream] = bool(drawing.strip())  # a bar wipes itself before it lets a line through
        self._draw(drawing if self._redrawing[stream] else "")
        if not self._redrawing[stream]:
            return ""
        return drawing + "\r" if rest.endswith("\r") else drawing

    def _draw(self, text: str) -> None:
        self._undrawn = text
        if text and time.monotonic() - self._drawn_at > 0.1:
            self._drawn_at, self._undrawn = time.monotonic(), ""
            self._emit(Progress(self._rank, text[:1000]))

    def _show(self, stream: str, lines: list[str]) -> None:
        room = self._allowance + SHOWN_PER_SECOND * (time.monotonic() - self._started)
        for count, line in enumerate(lines):
            self._shown += len(line) + 10  # with its label
            if self._shown > room:
                self._set_aside("\n".join([*lines[count:], self._partial[stream]]))
                lines, self._partial[stream] = (
                    [*lines[:count], f"[too much output; it goes on in {self._spill_name}]"],
                    "",
                )
                break
        if lines:
            self._pass_on(stream, lines)

    def _pass_on(self, stream: str, lines: list[str]) -> None:
        self.lines += lines
        self.streams += [stream] * len(lines)
        self._emit(Lines(self._rank, stream, tuple(lines)))

    def _set_aside(self, text: str) -> None:
        if not self._cut:
            self._spill_name = self._log.name if self._log else "no file: none could be made"
            with contextlib.suppress(OSError):
                if not self._log:
                    descriptor, self._spill_name = tempfile.mkstemp(".log", f"nbdist-rank{self._rank}-")
                    self._spill = os.fdopen(descriptor, "w", encoding="utf-8", errors="replace")
        if self._spill and self._cut < MOST_SPILLED:
            with contextlib.suppress(OSError):
                self._spill.write(text)
        self._cut += len(text) or 1
        self._tail = (self._tail + text[-TAIL:])[-TAIL:]

    def _end_cut(self) -> None:
        if self._spill:
            with contextlib.suppress(OSError):
                self._spill.close()
        tail = self._tail.removesuffix("\n").split("\n")
        tail = tail[1:] if len(tail) > 1 and self._cut > TAIL else tail  # the first is only part of a line
        kept = f"the first {byte_size(MOST_SPILLED)} are" if self._spill and self._cut > MOST_SPILLED else "it is"
        lines = [f"[{byte_size(self._cut)} of output was cut; {kept} in {self._spill_name}. It ends:]", *tail]
        self._spill, self._cut, self._tail = None, 0, ""
        self._pass_on("stdout", lines)


def _last_drawing(text: str) -> str:
    return _CURSOR_MOVES.sub("", text.rstrip("\r").rpartition("\r")[2])
