"""The shape inspector's probes. They issue no collective, gather nothing and change nothing."""

from __future__ import annotations

import traceback
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from nbdist.rank import exceptions
from nbdist.rank.execution import variables
from nbdist.rank.probes.shapes import describing, statistics
from nbdist.rank.probes.shapes.walking import ShapeWalk
from nbdist.rank.runtime import Rank
from nbdist.records.shapes import Facts, Listing, Values
from nbdist.wire import sources
from nbdist.wire.namespace import names


def listing(rank: Rank, expressions: Sequence[str]) -> Listing:
    """With no expressions: every variable, and the locals of the functions that the last failure stopped."""
    walk, failures = _walk(rank, expressions)
    return Listing(tuple(walk.entries), tuple(walk.notes), tuple(failures))


def values(
    rank: Rank, expressions: Sequence[str], name: str, span: tuple[float, float] | None = None
) -> Values | tuple[int, ...] | str:
    """Statistics of the listed tensor `name`, or its histogram over `span`, or why there are none."""
    tensor = _walk(rank, expressions)[0].tensors.get(name)
    if tensor is None:
        return "no such tensor here"
    local = describing.local_part(tensor)
    if local.is_meta:
        return "a meta tensor has no values"
    return statistics.histogram(local, *span) if span else statistics.summarise(local)


def _walk(rank: Rank, expressions: Sequence[str]) -> tuple[ShapeWalk, list[str]]:
    variables.provide_names(rank, replace=False)
    stopped = _stopped_functions(rank)
    walk, failures = ShapeWalk(rank.namespace), []
    if not expressions:
        for function, held in stopped.items():
            for name, value in held.items():
                walk.add(f"{function}(): {name}", value, optional=True)  # ranks stop in different places
        for name, value in list(rank.namespace.items()):
            if names.is_variable(name):
                walk.add(name, value)
    for expression in expressions:
        try:
            value = eval(expression, dict(ChainMap(rank.namespace, *stopped.values())))
        except Exception as error:
            failures.append(expression)
            walk.note(expression, None, Facts(f"{type(error).__name__}: {exceptions.record(error).message:.300}"))
        else:
            walk.add(expression, value, always=True)
    return walk, failures


def _stopped_functions(rank: Rank) -> dict[str, dict[str, Any]]:
    """The locals of the user's functions in the last failure, innermost first."""
    found: dict[str, dict[str, Any]] = {}
    for frame, _ in reversed(list(traceback.walk_tb(rank.failure.__traceback__ if rank.failure else None))):
        code = frame.f_code
        if code.co_name != "<module>" and sources.is_users(code.co_filename):
            found.setdefault(getattr(code, "co_qualname", code.co_name), dict(frame.f_locals))
    return found
