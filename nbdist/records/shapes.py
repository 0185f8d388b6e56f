"""What the shape inspector finds on a rank, and what it makes of all ranks together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nbdist.records.calls import Shape


# Named tuples, because a large model makes tens of thousands of each on every rank.
class Facts(NamedTuple):
    what: str  # a class's name, with a container's length; or why an expression has no value
    shape: Shape | None = None  # of the whole tensor, also when it is sharded
    dtype: str = ""
    device: str = ""
    requires_grad: bool = False
    elements: int | None = None  # of the whole tensor, or of a module's parameters
    bytes: int | None = None  # held by this rank
    local: Shape | None = None  # of this rank's shard
    sharding: str = ""  # must be equal on all ranks
    state: str = ""  # of the shard; may differ


class Entry(NamedTuple):
    name: str  # unique, and begins with its parent's
    parent: str | None
    facts: Facts
    optional: bool = False  # correct code may have it on some ranks only


@dataclass(frozen=True)
class Listing:
    entries: tuple[Entry, ...]  # each after its parent
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()  # the expressions that raised


class Variant(NamedTuple):
    ranks: tuple[int, ...]
    facts: Facts | None  # None: these ranks do not have it


class Item(NamedTuple):
    name: str
    parent: int | None  # an index into the inventory's items
    variants: tuple[Variant, ...]
    differs: tuple[str, ...]  # the fields that should be equal and are not, or "presence"


@dataclass(frozen=True)
class Inventory:
    ranks: tuple[int, ...]  # those that answered
    items: tuple[Item, ...]  # each followed by its descendants
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Values:
    """Of one rank's part of a tensor. The extremes and the mean are of its finite values."""

    count: int
    nan: int = 0
    infinite: int = 0
    minimum: float | None = None
    maximum: float | None = None
    mean: float | None = None
    histogram: tuple[int, ...] = ()
