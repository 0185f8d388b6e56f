"""The functions of torch.distributed that the dispatcher does not show: groups' creation, and batches."""

from __future__ import annotations

import datetime
import inspect
from typing import Any

import torch.distributed as dist

from nbdist.rank import torch_private
from nbdist.rank.gate.groups import Groups
from nbdist.rank.gate.intercept import Interceptor

UNINTERRUPTIBLE = True  # a stop waits until no frame of this module is on the stack


class DefaultGroup:
    """Lets code from a script call init_process_group and destroy_process_group."""

    def __init__(self, groups: Groups, interceptor: Interceptor, namespace: dict[str, Any]) -> None:
        self._group: Any = dist.group.WORLD
        self._groups, self._interceptor = groups, interceptor
        self._first_timeout = getattr(groups.of(self._group), "timeout", None)
        self._init_signature = inspect.signature(dist.init_process_group)
        destroy, batch = dist.destroy_process_group, dist.batch_isend_irecv

        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._join(self._init_signature.bind(*args, **kwargs).arguments)

        def destroy_process_group(group: Any = None) -> None:
            if group is None or group is self._group:
                torch_private.set_default_group(None)  # only hidden, so that users' models stay valid
                self._set_timeout(None)
            else:
                destroy(group)

        def batch_isend_irecv(p2p_op_list: list[Any]) -> list[Any]:
            well_formed = isinstance(p2p_op_list, list) and all(isinstance(each, dist.P2POp) for each in p2p_op_list)
            return interceptor.run_batch(batch, p2p_op_list) if well_formed else batch(p2p_op_list)

        torch_private.replace_function("batch_isend_irecv", batch_isend_irecv, namespace)
        torch_private.replace_function("init_process_group", init_process_group, namespace)
        torch_private.replace_function("destroy_process_group", destroy_process_group, namespace)

    def restore(self) -> None:
        if not dist.is_initialized():
            torch_private.set_default_group(self._group)

    def gate_new_groups(self) -> list[str]:
        """Returns what cannot be checked on this torch."""
        if lacking := torch_private.missing("new_group"):
            return [f"new_group is not checked: this torch has no {lacking[0]}."]
        create = torch_private.c10d._new_process_group_helper
        signature, rank = inspect.signature(create), self._group.rank()

        def create_once_agreed(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            ranks, timeout = tuple(given.get("global_ranks_in_group", ())), given.get("timeout")
            # As in plain torch, a rank outside the group does not wait.
            if rank in ranks and given.get("backend") != "fake":
                seconds = timeout.total_seconds() if timeout else None
                self._interceptor.agree_on_new_group(str(given.get("group_name")), ranks, seconds)
            return create(*args, **kwargs)

        torch_private.replace_function("_new_process_group_helper", create_once_agreed, {})
        return []

    def _join(self, given: dict[str, Any]) -> None:
        for name, actual in (("world_size", self._group.size()), ("rank", self._group.rank())):
            if given.get(name, -1) not in (-1, None, actual):
                raise ValueError(
                    f"init_process_group was given {name}={given[name]}, but here it is {actual}. "
                    f"Leave {name} out, or start as many ranks as the code expects."
                )
        self.restore()
        self._set_timeout(given.get("timeout"))

    def _set_timeout(self, timeout: Any) -> None:
        if group := self._groups.of(self._group):
            group.timeout = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else self._first_timeout
