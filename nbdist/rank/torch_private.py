"""Every use of torch's private API outside the framework adapters."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

c10d: Any = dist.distributed_c10d
_C: Any = torch._C

_NEEDED = {
    "collectives": (
        "_C._dispatch_get_all_op_names",
        "_C._dispatch_keyset_full_after",
        "_C._current_graph_task_id",
        "distributed.ProcessGroup.unbox",
        "distributed.Work.unbox",
        "distributed.Work.boxed",
        "distributed.distributed_c10d._world",
    ),
    "new_group": ("distributed.distributed_c10d._new_process_group_helper",),
}


def missing(feature: str) -> list[str]:
    """The private names that `feature` needs and this torch lacks."""

    def resolve(path: str) -> Any:
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        return found

    return [f"torch.{path}" for path in _NEEDED[feature] if resolve(path) is None]


def c10d_operators() -> Iterator[tuple[str, Any, list[str], int]]:
    """Name, overload, parameter names and number of results."""
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::") and "." not in qualified:
            overload = getattr(torch.ops.c10d, qualified[6:]).default
            schema = overload._schema
            yield qualified[6:], overload, [each.name for each in schema.arguments], len(schema.returns)


def keys_below_the_gate() -> Any:
    return _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)


def meta_key() -> Any:
    return _C.DispatchKey.Meta


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Keep torch.compile out of these functions and all that they call, without importing it."""
    with contextlib.suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, skip)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def when_backward_ends(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def registered_groups() -> list[Any]:
    return list(c10d._world.pg_map)


def group_count() -> int:
    return int(c10d._world.group_count)


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


def set_default_group(group: Any) -> None:
    c10d._update_default_pg(group)


def is_coalescing(group: Any) -> bool:
    return group in c10d._world.pg_coalesce_state


def forget_open_coalescing() -> None:
    """`_coalescing_manager` has no `finally`: after an exception it would swallow every later call."""
    c10d._world.pg_coalesce_state.clear()


def backends_of(group: Any) -> dict[str, Any]:
    return {device.type: group._get_backend(device) for device in group._device_types}


def timeout_of(backend: Any) -> float | None:
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return timeout.total_seconds() if timeout else None


def sever(backend: Any) -> None:
    """Make every call that is pending in a backend fail, here and on its peers."""
    if backend.name() != "gloo":
        with contextlib.suppress(RuntimeError):
            backend.abort()
        return
    # gloo's abort() does nothing, but a receive that times out closes all of the group's connections.
    for peer in set(range(backend.size())) - {backend.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv([torch.empty(1, device="cpu")], peer, 0x6E62).wait(datetime.timedelta(milliseconds=1))


def make_twin(group: Any, ranks: tuple[int, ...], name: str, store: Any, timeout: float) -> Any:
    """A new group with the same members and backends, kept out of torch's registry."""
    world = c10d._world
    make = getattr(c10d._new_process_group_helper, "__wrapped__", c10d._new_process_group_helper)
    backend, limit = world.pg_map[group][0], datetime.timedelta(seconds=timeout)
    twin, _ = make(len(ranks), group.rank(), list(ranks), backend, store, name, timeout=limit)
    for table in (world.pg_map, world.pg_names, world.pg_backend_config):
        table.pop(twin, None)
    world.tags_to_pg.pop(world.pg_to_tag.pop(twin, None), None)
    world.tags_to_pg[""] = [other for other in world.tags_to_pg.get("", []) if other is not twin]
    c10d._unregister_process_group(name)
    return twin


def replace_function(name: str, replacement: Callable[..., Any], namespace: dict[str, Any]) -> None:
    """Replace a function of torch.distributed, also where it was imported by name before the fork."""
    original = getattr(c10d, name)
    functools.update_wrapper(replacement, original)
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and vars(module).get(name) is original:
            setattr(module, name, replacement)
    namespace.update({alias: replacement for alias, value in namespace.items() if value is original})
