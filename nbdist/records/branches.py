"""Branches in the user's code, and how often ranks took them."""

from __future__ import annotations

from dataclasses import dataclass

Span = tuple[int, int]  # first and last line


@dataclass(frozen=True)
class Branch:
    file: str
    line: int
    source: str
    kind: str  # "jump" (an arm that ends in continue, break or return), "arm", "choice" (a part of a line) or "loop"
    body: Span  # runs when the branch is taken
    skips: Span | None = None  # does not run when it is taken
    whole: Span | None = None  # the statement with all of its arms
    loop: int | None = None  # the key of the innermost enclosing loop
    condition: str = ""


@dataclass(frozen=True)
class Parting:
    """A branch that ranks took a different number of times."""

    line: int
    source: str
    counts: tuple[int, ...]  # by rank
    file: str = ""
    kind: str = "arm"  # its bearing on the calls: jump, loop, arm, decision, lag or harmless
    condition: str = ""
