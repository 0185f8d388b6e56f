"""What the comparing probes share: an expression's value, and the names that the notebook has for tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nbdist.rank.execution import variables
from nbdist.rank.runtime import Rank
from nbdist.records.parcels import Source
from nbdist.records.requests import Cell
from nbdist.wire import sources

_LONGEST_CONTAINER = 2000


def evaluate(rank: Rank, cell: Cell) -> Any:
    sources.register(Source(cell.filename, cell.label, cell.code))
    variables.provide_names(rank)
    return eval(compile(cell.code.strip(), cell.filename, "eval", dont_inherit=True), rank.namespace)


def holdings(namespace: dict[str, Any]) -> dict[str, list[tuple[str, torch.Tensor]]]:
    """Each variable's named tensors, the fullest variable first: a model before the loop variable `layer`."""
    found = {}
    for variable, value in list(namespace.items()):
        if isinstance(variable, str) and not variable.startswith("_"):
            with contextlib.suppress(Exception):  # such as a module whose __init__ failed
                if tensors := list(_named(variable, value, 2)):
                    found[variable] = tensors

    def merit(variable: str) -> tuple[int, int, int, str]:
        # Then `model` before its wrapper `ddp.module` and its alias `m`. Never by age, which differs by rank.
        return -len(found[variable]), len(found[variable][0][0]) - len(variable), -len(variable), variable

    return {variable: found[variable] for variable in sorted(found, key=merit)}


def _named(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        yield from torch.nn.Module.named_parameters(value, name)
    elif issubclass(kind, torch.Tensor):
        if value.requires_grad and value.is_leaf:
            yield name, value
    elif depth and kind in (list, tuple, dict) and len(value) <= _LONGEST_CONTAINER:
        if kind is not dict and value and type(value[0]) in (int, float):
            return  # a data set's rows
        for key, item in value.items() if kind is dict else enumerate(value):
            if type(key) in (str, int):
                yield from _named(f"{name}[{key!r}]", item, depth - 1)
    elif depth and kind.__module__ == "__main__":  # the user's own trainer class
        for key, item in list(getattr(value, "__dict__", {}).items()) if kind.__dictoffset__ else ():
            yield from _named(f"{name}.{key}", item, depth - 1)
