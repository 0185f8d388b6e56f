"""Which of the kernel's variables the ranks lack: the latest assignment wins."""

from __future__ import annotations

import builtins
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from nbdist.errors import UsageError
from nbdist.records.parcels import Parcel
from nbdist.records.requests import Surroundings
from nbdist.records.words import name_ranks, quoted
from nbdist.wire.namespace import names, pickling

_ABSENT = object()

# Sends a parcel, with the ranks that are to take each of its names. Returns what went wrong, if anything.
Send = Callable[[Parcel, dict[str, tuple[int, ...]]], str]


class Pulled(list[Any]):
    """Values by rank. Never sent back unasked, so that `x = %dist_pull x` is safe."""


class Sync:
    def __init__(self, namespace: dict[str, Any], size: int, forked: bool) -> None:
        self._namespace, self._everyone, self._forked = namespace, frozenset(range(size)), forked
        self._seen: dict[str, Any] = {}
        self._stale: dict[str, frozenset[int]] = {}
        self._assigned: dict[str, frozenset[int]] = {}  # where a rank's own value stands
        self._bound: dict[str, bool] = {}
        self._delivered: set[str] = set()
        # What functions on the ranks read. Any cell may call them, through any object.
        self._latent: set[str] = set()
        self._inherited_code: list[Any] = []
        self._directory, self._path, self._environment = _directory(), set(sys.path), dict(os.environ)
        self._submodules: set[str] = set()
        self._dtype = str(torch.get_default_dtype())
        self._logs = _logging_set_up() if forked else None
        self.refresh()
        if forked:
            self._stale.clear()
            self._delivered.update(self._seen)
            self._inherited_code = [f.__code__ for value in self._seen.values() for f in self._functions(value)]

    def note_bound(self, bound: Iterable[str], pulled: bool) -> None:
        """These count as assigned in the kernel even if they hold the same object, unless they were `pulled`."""
        self._bound.update(dict.fromkeys(bound, pulled))

    def assigned_on_ranks(self) -> set[str]:
        return {name for name, ranks in self._assigned.items() if ranks}

    def refresh(self) -> None:
        """Notice the kernel's assignments."""
        bound, self._bound = self._bound, {}
        now = {name: value for name, value in list(self._namespace.items()) if names.is_variable(name)}
        for name, value in now.items():
            if bound.get(name) or name in names.RANK_NAMES or type(value) is Pulled:
                self._stale.pop(name, None)
            elif name in bound or self._seen.get(name, _ABSENT) is not value:
                self._stale[name] = self._everyone
        self._stale = {name: ranks for name, ranks in self._stale.items() if name in now and ranks}
        self._seen = now

    def note_assigned(self, rank: int, assigned: Iterable[str]) -> None:
        for name in assigned:
            self._assigned[name] = self._assigned.get(name, frozenset()) | {rank}
            if name in self._stale:
                self._stale[name] -= {rank}

    def surroundings(self, history: str) -> Surroundings | None:
        """What has changed since the last call."""
        directory, environment, dtype = _directory(), dict(os.environ), str(torch.get_default_dtype())
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        imported = re.findall(r"^\s*import\s+([\w., ]+)", history, re.MULTILINE)
        dotted = {name for line in imported for name in re.findall(r"\w+(?:\.\w+)+", line) if name in sys.modules}
        changes = Surroundings(
            directory if directory != self._directory else None,
            tuple(entry for entry in sys.path if entry not in self._path),
            tuple((name, environment.get(name)) for name in changed),
            tuple(sorted(dotted - self._submodules)),
            dtype if dtype != self._dtype else None,
            logs if (logs := _logging_set_up()) != self._logs else None,
        )
        self._directory, self._path, self._environment = directory, set(sys.path), environment
        self._submodules |= dotted
        self._dtype, self._logs = dtype, logs
        return None if changes == Surroundings() else changes

    def bring_up_to_date(self, usage: names.Usage, ranks: Collection[int], send: Send) -> list[str]:
        """Send what code with this usage may read. Returns notices; raises if a needed value cannot go."""
        self.refresh()
        self._latent |= usage.in_functions
        stale = {name for name, lacking in self._stale.items() if not lacking.isdisjoint(ranks)}
        if not stale:
            return []
        while self._inherited_code:
            self._latent |= names.globals_read(self._inherited_code.pop())
        needed = self._with_functions_globals(usage.needs)
        # A cell that names nothing of the user's can reach none of their functions.
        reaches = bool((usage.needs | usage.may_read | usage.in_functions) - {*vars(builtins), *names.RANK_NAMES})
        notices, tried = [], set[str]()
        while wanted := sorted((needed | usage.may_read | (self._latent if reaches else set())) & stale - tried):
            tried.update(wanted)
            notices += self._send(wanted, needed, ranks, send)
        return notices

    def push(self, values: Mapping[str, Any], ranks: Collection[int], send: Send) -> None:
        self.refresh()
        targets = dict.fromkeys(values, tuple(ranks))
        if problem := self._attempt(values, targets, None, send):
            culprits = [name for name, value in values.items() if isinstance(self._pack({name: value}, None), str)]
            raise UsageError(self._cannot_send(", ".join(culprits or values), problem))

    def _send(self, wanted: list[str], needed: set[str], ranks: Collection[int], send: Send) -> list[str]:
        targets = {name: tuple(self._stale[name].intersection(ranks)) for name in wanted}
        replaced = {name: self._assigned.get(name, frozenset()).intersection(targets[name]) for name in wanted}
        values = {name: self._seen[name] for name in wanted}
        renewed = {id(p) for name in wanted if name in self._delivered for p in pickling.shared_in(values[name])}
        notices = []
        # Together if possible, so that values which share objects still do.
        for name in wanted if self._attempt(values, targets, renewed, send) else ():
            if problem := self._attempt({name: values[name]}, targets, renewed, send):
                if name in needed:
                    raise UsageError(self._cannot_send(name, problem) + " Nothing was run.")
                notices.append(self._cannot_send(name, problem))
                self._stale[name], replaced[name] = frozenset(), frozenset()
        if lost := [name for name in wanted if replaced[name]]:
            where = name_ranks(frozenset().union(*replaced.values()))
            notices.append(f"The notebook's newer {quoted(lost)} replaced what {where} had assigned.")
        return notices

    def _pack(self, values: Mapping[str, Any], renewed: Collection[int] | None) -> Parcel | str:
        try:
            return pickling.pack(dict(values), self._namespace, replacing=renewed)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def _attempt(
        self,
        values: Mapping[str, Any],
        targets: dict[str, tuple[int, ...]],
        renewed: Collection[int] | None,
        send: Send,
    ) -> str:
        """Returns what went wrong, if anything."""
        parcel = self._pack(values, renewed)
        if isinstance(parcel, str):
            return parcel
        if problem := send(parcel, targets):
            return problem
        self._latent |= parcel.reads
        self._delivered.update(values)
        for name in values:
            for table in (self._stale, self._assigned):
                table[name] = table.get(name, frozenset()).difference(targets[name])
        return ""

    def _cannot_send(self, name: str, problem: str) -> str:
        fork = ", or %dist_reset to fork fresh ranks that inherit it" if self._forked else ""
        return f"`{name}` cannot be sent to the ranks ({problem[:300]}). Create it in a distributed cell{fork}."

    def _functions(self, value: Any) -> list[Any]:
        kind = type(value)
        holders = [value] if issubclass(kind, type) else [value, kind]
        own = (each for each in holders if not issubclass(type(each), type) or each.__module__ == "__main__")
        return [f for each in own for f in names.functions_in(each) if f.__globals__ is self._namespace]

    def _with_functions_globals(self, direct: Collection[str]) -> set[str]:
        found, pending = set(direct), list(direct)
        while pending:
            value = self._seen.get(pending.pop())
            functions = () if issubclass(type(value), type) else names.functions_in(value)
            reads = {
                name for f in functions if f.__globals__ is self._namespace for name in names.globals_read(f.__code__)
            }
            pending += reads - found
            found |= reads
        return found


def _logging_set_up() -> tuple[int, str] | None:
    """What `logging.basicConfig` leaves: the root's level, and the format of its console handler."""
    consoles = (each for each in logging.root.handlers if type(each) is logging.StreamHandler and each.formatter)
    return next(((logging.root.level, str(vars(each.formatter).get("_fmt"))) for each in consoles), None)


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None
