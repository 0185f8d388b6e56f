"""What a rank says of every cell at its end."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbdist.records.calls import Call


@dataclass(frozen=True)
class Suspicion:
    """A call that went through but may have given wrong numbers."""

    kind: str  # identity_mismatch, strided_tensor or non_finite
    call: Call
    detail: str = ""
    keys: frozenset[str] = frozenset()  # every dictionary key that its line passed in this cell


@dataclass(frozen=True)
class Summary:
    """Sent after every cell."""

    collectives: int = 0
    suspicions: tuple[Suspicion, ...] = ()
    lost_to: dict[int, float] = field(default_factory=dict)  # seconds, by the rank that came last
    assigned: tuple[str, ...] = ()
    names: tuple[str, ...] | None = None  # the whole namespace, when it changed
