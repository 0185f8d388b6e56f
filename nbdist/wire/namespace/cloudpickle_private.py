"""Every use of cloudpickle's private API. Without it data still travels, but no function or class of a notebook."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

_internals: Any = getattr(cloudpickle, "cloudpickle", None)
_NEEDED = (
    "_DYNAMIC_CLASS_TRACKER_BY_CLASS",
    "_DYNAMIC_CLASS_TRACKER_BY_ID",
    "_get_or_create_tracker_id",
    "_class_setstate",
)


def missing() -> list[str]:
    """The private names that are needed to send a class, and that this cloudpickle lacks."""
    return [name for name in _NEEDED if not hasattr(_internals, name)]


def require() -> None:
    if lacking := missing():
        raise _unsupported("classes", f"has no {', '.join(lacking)}")


def tracked_classes() -> set[type]:
    return set() if missing() else set(_internals._DYNAMIC_CLASS_TRACKER_BY_CLASS)


def track(cls: type) -> str:
    """The id by which both sides know a class."""
    return str(_internals._get_or_create_tracker_id(cls))


def tracked_class(tracker_id: str) -> type | None:
    found: type | None = _internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker_id)
    return found


def class_state_setter() -> Callable[[type, Any], None]:
    setter: Callable[[type, Any], None] = _internals._class_setstate
    return setter


def with_globals(reduced: Any, stand_in: object) -> Any:
    """What cloudpickle made of a function, with `stand_in` for its globals and no copy of their values."""
    match reduced:
        case make, (code, dict(), *rest), (attributes, {"__globals__": _} as slots), *tail:
            return make, (code, stand_in, *rest), (attributes, {**slots, "__globals__": {}}), *tail
    raise _unsupported("functions", "pickles them in a form that nbdist does not know")


def _unsupported(what: str, why: str) -> pickle.PicklingError:
    return pickle.PicklingError(
        f"a notebook's {what} cannot be sent with cloudpickle {cloudpickle.__version__}, which {why}; "
        "install cloudpickle 3.1"
    )
