"""The kernel's requests that keep a rank's copies of its variables true."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.records.asking import Request
from nbdist.records.parcels import Parcel


@dataclass(frozen=True)
class FindChanged(Request[list[str]]):
    """Answers with those of `names` that the rank has changed or bound since it got them."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Refill(Request[None]):
    """Change a variable in place, as the kernel has changed its own. Follows a FindChanged that did not name it."""

    name: str
    kinds: tuple[str, ...]  # of the containers that the variable was made of
    parcel: Parcel  # what each now holds


@dataclass(frozen=True)
class Tie:
    """Two tensors that share memory in the kernel, and came to the rank apart."""

    view: str
    base: str
    offset: int  # in elements, from the base's first
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base_shape: tuple[int, ...]
    base_strides: tuple[int, ...]
    view_is_newer: bool  # so its values are the ones to keep


@dataclass(frozen=True)
class TieViews(Request[list[Tie]]):
    """Answers with the ties that could not be made."""

    ties: tuple[Tie, ...]
