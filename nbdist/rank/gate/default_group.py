"""Lets code from a script call init_process_group and destroy_process_group, though the ranks' group is ready."""

from __future__ import annotations

import datetime
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank import torch_private
from nbdist.rank.gate import twins, work
from nbdist.rank.gate.groups import Groups
from nbdist.rank.gate.intercept import Interceptor
from nbdist.records.backends import habits_of, names_in

_SECOND_WORLD_COUNT = 1_000_000


class DefaultGroup:
    """Destroying it only hides it, so that users' models stay valid. A script may then start a second world."""

    def __init__(self, groups: Groups, interceptor: Interceptor, namespace: dict[str, Any]) -> None:
        self._group: Any = dist.group.WORLD
        self._groups, self._interceptor = groups, interceptor
        known = groups.of(self._group)
        self._carriers = known.distinct if known else ()
        self._first_timeouts = [carrier.timeout for carrier in self._carriers]
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._init_signature = inspect.signature(self._init)
        self._group_count: int | None = None  # as it was before a second world
        self.second_world: list[Any] = []  # its groups
        self.asked_for_gloo = False  # by the script's own init_process_group

        def init_process_group(*args: Any, **kwargs: Any) -> None:
            given = self._init_signature.bind(*args, **kwargs).arguments
            if self.is_replaced or (not dist.is_initialized() and self._is_another_world(given)):
                self._start_second_world(args, kwargs)
            else:
                self._join(given)

        def destroy_process_group(group: Any = None) -> None:
            if group is not None and group is not self._group and group is not dist.group.WORLD:
                self._destroy(group)
                work.forget_latest()
                groups.forget_destroyed()
            else:
                self.end_second_world()
                torch_private.set_default_group(None)
                self.asked_for_gloo = False
                self._set_timeout(None)

        torch_private.replace_function("init_process_group", init_process_group, namespace)
        torch_private.replace_function("destroy_process_group", destroy_process_group, namespace)

    @property
    def is_replaced(self) -> bool:
        return self._group_count is not None

    def restore(self) -> None:
        if not dist.is_initialized():
            torch_private.set_default_group(self._group)

    def end_second_world(self) -> None:
        if self._group_count is None:
            return
        torch_private.set_default_group(self._group)  # destroying the default group would take all others along
        while self.second_world:
            if (group := self.second_world.pop()) in torch_private.registered_groups():
                self._destroy(group)
        self._groups.forget_destroyed()
        # Ranks that took no part must still give the next group the same name.
        torch_private.set_group_count(self._group_count)
        self._group_count = None

    def _is_another_world(self, given: dict[str, Any]) -> bool:
        def differs(name: str, actual: int) -> bool:
            value = given.get(name)
            return str(os.environ.get(name.upper(), actual) if value in (-1, None) else value) != str(actual)

        fake = given.get("backend") == "fake"
        return fake or differs("world_size", self._group.size()) or differs("rank", self._group.rank())

    def _start_second_world(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_replaced:
            self._init(*args, **kwargs)  # torch refuses a third
            return
        self._group_count = torch_private.group_count()
        # Its name comes from the count, and a rank that made more groups must not give it another.
        torch_private.set_group_count(_SECOND_WORLD_COUNT)
        try:
            self._init(*args, **kwargs)
        except BaseException:
            self.end_second_world()
            torch_private.set_default_group(None)
            raise

    def _join(self, given: dict[str, Any]) -> None:
        for name, actual in (("world_size", self._group.size()), ("rank", self._group.rank())):
            if given.get(name, -1) not in (-1, None, actual):
                raise ValueError(
                    f"init_process_group was given {name}={given[name]}, but here it is {actual}. "
                    f"Leave {name} out, or start as many ranks as the code expects."
                )
        self.restore()
        asked = names_in(str(given.get("backend") or ""))
        self.asked_for_gloo = any(habits_of(name.lower()).through_host_memory for name in asked)
        if given.get("device_id") is not None:
            self._bind()
        self._set_timeout(given.get("timeout"))

    def _bind(self) -> None:
        """A backend takes `device_id=` only when it is made, so the group gets a twin, on the rank's own card."""
        carrier = next((each for each in self._carriers if each.habits.streamed), None)
        if carrier is None and self._groups.device.type != "cpu":
            self._group.bound_device_id = self._groups.device  # gloo itself makes nothing of it
        if carrier is None or carrier.bound_device is not None:
            return
        device = torch.device(carrier.device.type, carrier.device.index or 0)
        self._interceptor.agree_on_new_group("device_id", carrier.group.ranks, carrier.timeout, "init_process_group")
        carrier.bound_device = device
        carrier.links.clear()
        twins.renew(self._groups, self._group, carrier, "nbdist-bound")
        self._group.bound_device_id = device

    def _set_timeout(self, timeout: Any) -> None:
        for carrier, first in zip(self._carriers, self._first_timeouts, strict=True):
            carrier.timeout = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else first
