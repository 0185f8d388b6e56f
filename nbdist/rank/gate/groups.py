"""What the gate knows of each process group, and fresh twins for those that a failure spoiled."""

from __future__ import annotations

import datetime
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from nbdist.rank import torch_private
from nbdist.rank.recorder.groups import NotedGroup
from nbdist.records.signatures import digest_of

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack

_TWIN_SECONDS = 60


class Group(NotedGroup):
    def __init__(self, name: str, ranks: tuple[int, ...], rank: int, backends: dict[str, Any]) -> None:
        super().__init__(name, ranks, rank, {device: backend.name() for device, backend in backends.items()})
        self.backends = backends
        self.timeout = next(filter(None, map(torch_private.timeout_of, backends.values())), None)
        self.connected: set[int] = set()  # the lanes that have been agreed on once
        self.twin: Any = None  # boxed
        self.spoiled = False


class Groups:
    def __init__(self, rank: int, store: Any) -> None:
        self._rank, self._store = rank, store
        self._known: dict[Any, Group | None] = {}

    def of(self, process_group: Any) -> Group | None:
        """None for a group that the gate cannot follow: a fake one, or one unknown to torch's registry."""
        try:
            return self._known[process_group]
        except KeyError:
            group = None
            if process_group in torch_private.registered_groups():
                backends = torch_private.backends_of(process_group)
                if dist.get_backend(process_group) != "fake" and backends:
                    ranks = tuple(dist.get_process_group_ranks(process_group))
                    group = Group(process_group.group_name, ranks, self._rank, backends)
                self._known[process_group] = group
            return group

    def live(self) -> dict[Any, Group]:
        registered = torch_private.registered_groups()
        self._known = {known: group for known, group in self._known.items() if known in registered}
        return {known: group for known in registered if (group := self._try(known))}

    def _try(self, process_group: Any) -> Group | None:
        try:
            return self.of(process_group)
        except (KeyError, ValueError):  # an interrupt cut its creation short
            return None

    def begin_cell(self) -> None:
        for group in self.live().values():
            group.serials_before_cell = dict(group.serials)

    def sever(self, everything: bool = True) -> None:
        """Free any thread that is stuck in a backend. The groups then need twins."""
        for group in self.live().values():
            if group.peers and (everything or group.spoiled):
                group.spoiled = True
                for backend in {id(backend): backend for backend in group.backends.values()}.values():
                    torch_private.sever(backend)

    def renew(self, spoiled: Collection[str], generation: int) -> None:
        """Route each spoiled group to a twin. Users' objects keep the group that they were built on."""
        for process_group, group in sorted(self.live().items(), key=lambda item: item[1].key):
            group.serials.clear()
            if group.key in spoiled:
                name = f"nbdist-{generation}-{digest_of(group.key)}"
                twin = torch_private.make_twin(process_group, group.ranks, name, self._store, _TWIN_SECONDS)
                twin.set_timeout(datetime.timedelta(seconds=group.timeout or 1800))
                group.twin, group.backends = twin.boxed(), torch_private.backends_of(twin)
                group.connected.clear()
                group.spoiled = False
