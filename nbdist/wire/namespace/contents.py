"""What one container of plain data holds, taken out in the kernel and put into its copy on a rank."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

from nbdist.wire.namespace import snapshots


@dataclass(frozen=True)
class Contents:
    """One level only: a container inside is a part of its own."""

    items: Any
    attributes: dict[str, Any] | None


def of(part: Any) -> Contents:
    items: Any = None
    if isinstance(part, dict):
        items = dict(part.items())
    elif isinstance(part, (list, set, collections.deque, bytearray)):
        items = list(part)
    elif snapshots.is_array(part):
        items = part.copy()
    return Contents(items, snapshots.attributes_of(part))


def put(part: Any, contents: Contents) -> None:
    items = contents.items
    if isinstance(part, dict):
        if list(part) != list(items)[: len(part)]:
            part.clear()
        for key, value in items.items():
            part[key] = value
    elif isinstance(part, set):
        part.clear()
        part.update(items)
    elif isinstance(part, (list, collections.deque, bytearray)):
        part.clear()
        part.extend(items)
    elif snapshots.is_array(part):
        if (part.shape, part.dtype) != (items.shape, items.dtype):
            raise ValueError("an array's shape or dtype has changed")
        part[...] = items
    if contents.attributes is not None:
        _put_attributes(part, contents.attributes)


def _put_attributes(part: Any, attributes: dict[str, Any]) -> None:
    """Past any `__setattr__`: the kernel's has run already."""
    base: Any = type if isinstance(part, type) else object
    for name in (snapshots.attributes_of(part) or {}).keys() - attributes.keys():
        base.__delattr__(part, name)
    for name, value in attributes.items():
        if base is object and name in getattr(part, "__dict__", ()):
            vars(part)[name] = value
        else:
            base.__setattr__(part, name, value)
