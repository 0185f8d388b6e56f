"""What ranks print, display and draw, on its way to the user."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nbdist.records.messages import Displayed

# From a rank, beside `Printed`, `Displayed` and `Cleared`


@dataclass(frozen=True)
class PrintedBlock:
    """Printed text that the other ranks are likely to print too: a table or a warning."""

    stream: str
    text: str


@dataclass(frozen=True)
class BarDrawn:
    """The whole of a progress bar as it looks now. Rich's may have several lines."""

    key: str  # tells the bars of one rank apart
    text: str
    leave: bool = True  # its last drawing stays in the log
    closed: bool = False


# From a transcript, to the user's thread

LinesKind = Literal["log", "block", "bar"]  # a bar's are its last drawing


@dataclass(frozen=True)
class Lines:
    """Whole lines that some ranks printed."""

    ranks: tuple[int, ...]
    stream: str
    lines: tuple[str, ...]
    kind: LinesKind = "log"


@dataclass(frozen=True)
class Shown:
    """A display of some ranks."""

    ranks: tuple[int, ...]
    display: Displayed


@dataclass(frozen=True)
class Wiped:
    """A rank has called `clear_output`."""

    ranks: tuple[int]
    wait: bool


OutputEvent = Lines | Shown | Wiped


class OpenBar(NamedTuple):
    """A bar that is still being redrawn."""

    rank: int
    text: str


@dataclass(frozen=True)
class Printout:
    """The lines that one rank printed in a cell, each with its stream."""

    lines: tuple[tuple[str, str], ...]
    cut: bool = False  # it printed more than this
