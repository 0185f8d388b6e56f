"""Finding the tensors under a value.

Only stored attributes and the built-in containers' own methods are used. A property or an overridden
`__getitem__` may do anything: under ZeRO-3, looking a parameter up in its module gathers it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import types
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.rank.probes.shapes import describing
from nbdist.records.calls import Shape
from nbdist.records.shapes import Entry, Facts

_PLAIN = frozenset({int, float, bool, str, bytes, complex, type(None)})
_MOST_OF_A_LIST = 1_000
_MOST_OF_A_DICT = 50_000
_MOST_CONTAINERS = 20_000  # under one name
_MOST_ENTRIES = 200_000
_DEEPEST = 40

_Parameters = dict[int, Facts]  # by id, so that tied weights count once


class ShapeWalk:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.entries: list[Entry] = []
        self.tensors: dict[str, torch.Tensor] = {}
        self.notes: list[str] = []
        self._namespace = namespace
        self._taken: set[str] = set()
        self._known: dict[Facts, Facts] = {}  # equal facts become one object, which is pickled once
        self._flattened: dict[int, Shape] = {}
        self._above: set[int] = set()
        self._containers = 0
        self._optional = self._cut = False

    def add(self, name: str, value: Any, *, optional: bool = False, always: bool = False) -> None:
        """`always` lists a value even if it holds no tensor."""
        self._containers, self._cut, self._optional, before = 0, False, optional, len(self.entries)
        try:
            self._visit(name, None, value)
        except Exception as error:  # one odd object must not hide the others
            self.notes.append(f"`{name}` could not be read to its end ({type(error).__name__}).")
        if always and len(self.entries) == before:
            self.note(name, None, Facts(f"{type(value).__name__}, holds no tensor"))
        if (self._cut or self._containers > _MOST_CONTAINERS) and len(self.entries) > before:
            self.notes.append(f"Only a part of `{name}` is listed.")

    def note(self, name: str, parent: str | None, facts: Facts, optional: bool = False) -> None:
        # Keys that differ may print alike, and one expression may be a part of another.
        while name in self._taken:
            name += "\u200b"
        self._taken.add(name)
        self.entries.append(Entry(name, parent, self._known.setdefault(facts, facts), optional or self._optional))

    def _visit(self, name: str, parent: str | None, value: Any) -> _Parameters:
        kind = type(value)
        if kind in _PLAIN or id(value) in self._above:
            return {}
        if len(self.entries) >= _MOST_ENTRIES or len(self._above) > _DEEPEST:
            self._cut = True
            return {}
        if issubclass(kind, torch.Tensor):
            self._tensor(name, parent, value)
            return {}
        self._above.add(id(value))
        try:
            if issubclass(kind, Module):
                return self._module(name, parent, value)
            if optimizer := _optimizer_in(value):
                self._optimizer(name, parent, value, optimizer)
            elif self._containers <= _MOST_CONTAINERS:
                self._container(name, parent, value)
            return {}
        finally:
            self._above.discard(id(value))

    def _tensor(self, name: str, parent: str | None, tensor: torch.Tensor, role: str = "", of: Any = None) -> Facts:
        """`of` is the parameter whose sharding a gradient or an optimizer's state shares."""
        flattened = self._flattened.get(id(tensor if of is None else of))
        is_piece = flattened is not None and tensor.ndim > 0  # unlike an optimizer's step count
        facts = describing.describe(tensor, role, flattened if is_piece else None)
        # A rank with no piece of a flattened parameter has no gradient or state for it.
        self.note(name, parent, facts, optional=of is not None and flattened is not None)
        name = self.entries[-1].name
        self.tensors[name] = tensor
        if of is None and facts.requires_grad and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self._tensor(f"{name}.grad", name, tensor.grad, "gradient", of=tensor)
        return facts

    def _module(self, name: str, parent: str | None, module: Module) -> _Parameters:
        self._flattened |= describing.flattened_parameters(module)
        self.note(name, parent, Facts(type(module).__name__))
        place, name, parameters = len(self.entries) - 1, self.entries[-1].name, {}
        for key, tensor in _held(module, "_parameters"):
            parameters[id(tensor)] = self._tensor(f"{name}.{key}", name, tensor, "parameter")
        for key, tensor in _held(module, "_buffers"):
            self._tensor(f"{name}.{key}", name, tensor, "buffer")
        for key, child in _held(module, "_modules"):
            parameters |= self._visit(f"{name}.{key}", name, child)
        if parameters:
            elements = sum(facts.elements or 0 for facts in parameters.values())
            held = sum(facts.bytes or 0 for facts in parameters.values())
            total = Facts(type(module).__name__, elements=elements, bytes=held)
            self.entries[place] = self.entries[place]._replace(facts=self._known.setdefault(total, total))
        return parameters

    def _optimizer(self, name: str, parent: str | None, outer: Any, optimizer: Optimizer) -> None:
        self.note(name, parent, Facts(type(outer).__name__))
        name, held, was_optional = self.entries[-1].name, vars(optimizer), self._optional
        divided = type(outer).__name__ == "ZeroRedundancyOptimizer"  # each rank keeps other parameters' state
        groups = enumerate(held.get("param_groups", ()))
        places = {
            id(each): f"group {g}, parameter {p}" for g, group in groups for p, each in enumerate(group["params"])
        }
        for number, (parameter, state) in enumerate(list(dict.items(held.get("state", {})))):
            # ZeRO-3 keeps state for flat partitions that are in no module and, between steps, in no group.
            label = self._parameter_names.get(id(parameter)) or places.get(id(parameter), f"partition {number}")
            if issubclass(type(state), dict) and state:
                self._optional = was_optional or divided or id(parameter) in self._flattened
                self._state(f"{name}.state[{label}]", name, state, parameter)
        self._optional = was_optional

    def _state(self, name: str, parent: str, state: dict[Any, Any], parameter: Any) -> None:
        self.note(name, parent, Facts("state"))
        name = self.entries[-1].name
        for key, value in _by_key(state):
            if issubclass(type(value), torch.Tensor):
                self._tensor(name + key, name, value, "state", of=parameter)
            else:
                self._visit(name + key, name, value)

    @functools.cached_property
    def _parameter_names(self) -> dict[int, str]:
        found: dict[int, str] = {}
        pending = [(name, value) for name, value in self._namespace.items() if issubclass(type(value), Module)]
        pending.sort(key=lambda item: item[0], reverse=True)  # so that every rank picks the same of two names
        seen: set[int] = set()
        while pending:
            name, module = pending.pop()
            if id(module) not in seen:
                seen.add(id(module))
                self._flattened |= describing.flattened_parameters(module)
                for key, parameter in _held(module, "_parameters"):
                    found.setdefault(id(parameter), f"{name}.{key}")
                pending += [(f"{name}.{key}", child) for key, child in reversed(_held(module, "_modules"))]
        return found

    def _container(self, name: str, parent: str | None, value: Any) -> None:
        length, parts = _parts(value)
        self._containers += 1
        self.note(name, parent, Facts(type(value).__name__ + ("" if length is None else f" of {length}")))
        name, before, listed = self.entries[-1].name, len(self.entries), 0
        for key, part in parts:
            listed += 1
            self._visit(name + key, name, part)
        if len(self.entries) == before:
            self._taken.discard(self.entries.pop().name)
        elif length and listed < length:
            self.notes.append(f"Only the first {listed:,} items of `{name}` are listed.")


def _held(module: Module, attribute: str) -> list[tuple[str, Any]]:
    stored = vars(module).get(attribute, {})
    items = dict.items(stored) if isinstance(stored, dict) else stored.items()  # TorchScript has its own
    return [(key, value) for key, value in items if value is not None]


def _stored(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _optimizer_in(value: Any) -> Optimizer | None:
    """Accelerate, DeepSpeed and ZeroRedundancyOptimizer each wrap the one that has the state."""
    found = None
    for _ in range(4):
        if issubclass(type(value), Optimizer):
            found = value
        elif "Optimizer" not in type(value).__name__:
            break
        value = _stored(value).get("optimizer", _stored(value).get("optim"))
    return found


def _parts(value: Any) -> tuple[int | None, Iterable[tuple[str, Any]]]:
    """A container's length, and its parts with the text that selects each."""
    kind = type(value)
    if issubclass(kind, UserDict):  # such as BatchEncoding
        value = _stored(value).get("data")
        kind = type(value)
    if issubclass(kind, dict):
        return dict.__len__(value), _by_key(value)
    if base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        items = list(itertools.islice(base.__iter__(value), _MOST_OF_A_LIST))
        if _PLAIN.issuperset(map(type, items)):
            return None, ()
        fields = getattr(kind, "_fields", None)
        keys = (f".{field}" for field in fields) if fields else (f"[{index}]" for index in itertools.count())
        return base.__len__(value), zip(keys, items, strict=False)
    if kind is types.SimpleNamespace:
        return None, [(f".{key}", part) for key, part in vars(value).items()]
    if dataclasses.is_dataclass(kind):
        return None, [(f".{field.name}", _field(value, field.name)) for field in dataclasses.fields(kind)]
    return None, ()


def _by_key(mapping: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for place, (key, part) in enumerate(list(itertools.islice(dict.items(mapping), _MOST_OF_A_DICT))):
        simple = _PLAIN.issuperset(map(type, key if type(key) is tuple else (key,)))
        # Another key's repr may hold an address, which would differ on every rank.
        yield f"[{key!r:.200}]" if simple else f"[{type(key).__name__} {place}]", part


def _field(instance: Any, name: str) -> Any:
    found = inspect.getattr_static(instance, name, None)
    try:
        return found.__get__(instance) if type(found) is types.MemberDescriptorType else found
    except AttributeError:  # an empty slot
        return None
