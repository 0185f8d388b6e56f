"""The two requests that follow a failure."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.records.asking import Request
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence


@dataclass(frozen=True)
class GiveEvidence(Request[Evidence]):
    """Sent once the user's frames have unwound."""

    open_calls: tuple[Call, ...]
    took_part: bool


@dataclass(frozen=True)
class Recover(Request[None]):
    """Return to a clean slate, as all ranks together have decided."""

    generation: int
    twins: frozenset[str]  # the keys of the groups to replace
    group_count: int
    mid_step: bool
    unequal_syncs: bool
