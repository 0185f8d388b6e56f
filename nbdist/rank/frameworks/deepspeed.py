"""DeepSpeed ZeRO."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

from nbdist.rank.frameworks.site import Explainers, Site, during, means
from nbdist.rank.imports import when_imported
from nbdist.records.steps import Unfinished
from nbdist.records.words import quoted

_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def _gathering(frame: FrameType, site: Site, primitive: str, direct: bool) -> None:
    if site.origin:
        return
    local = frame.f_locals
    parameters = list(local.get("params") or local.get("param_list") or [local["param"]])
    if "sequential" in frame.f_code.co_name:
        parameters = [local["param"]]
    name_of = sys.modules["deepspeed.utils.debug"].debug_param2name
    names = tuple(name for name in map(name_of, parameters) if name != "unknown")
    site.mean("zero.gather", f"ZeRO-3 gather of {quoted(names, 3) or 'parameters'}", names)


def _reducing(frame: FrameType, site: Site, primitive: str, direct: bool) -> None:
    stage = 2 if frame.f_locals["self"].partition_gradients else 1
    site.mean("zero.gradients", f"ZeRO-{stage} gradient reduction in backward")


_GATHERS = ("_all_gather_dtype", "_all_gather_sequential", "_all_gather_coalesced", "all_gather_coalesced")
_GATHERS_FOR_USE = ("_allgather_param", "_allgather_params_coalesced", "_allgather_params_sequential")
_STEP = means("zero.step", "DeepSpeed's optimizer step")
EXPLAINERS: Explainers = {
    "zero/partition_parameters.py": dict.fromkeys((*_GATHERS, *_GATHERS_FOR_USE, "_all_gather"), _gathering),
    "zero/stage_1_and_2.py": {"average_tensor": _reducing, "allreduce_bucket": _reducing, "step": _STEP},
    "zero/stage3.py": {
        "__reduce_and_partition_ipg_grads": means("zero.gradients", "ZeRO-3 gradient reduction in backward"),
        "step": _STEP,
    },
    "deepspeed/runtime/engine.py": {
        "allreduce_bucket": means("zero.gradients", "DeepSpeed gradient sync in backward"),
        "_broadcast_model": means("zero.setup", "DeepSpeed copying parameters at initialize"),
        "save_checkpoint": during("save"),
        "save_16bit_model": during("save"),
        "_zero3_consolidated_16bit_state_dict": during("save"),
        "load_checkpoint": during("load"),
    },
}


def prepare() -> None:
    when_imported("deepspeed.runtime.engine", _track_engines)


def _track_engines(module: Any) -> None:
    construct = module.DeepSpeedEngine.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _engines.add(self)

    module.DeepSpeedEngine.__init__ = __init__


def unfinished(stopped_in: Collection[CodeType]) -> set[Unfinished]:
    functions = {code.co_name for code in stopped_in if code.co_filename.endswith("deepspeed/runtime/engine.py")}
    return set() if functions.isdisjoint(("forward", "backward", "step", "_backward_epilogue")) else {"deepspeed step"}


def reset(left: Collection[Unfinished]) -> list[str]:
    problems = []
    for engine in _engines if "deepspeed step" in left else ():
        if _can_be_reset(engine):
            _drop_unfinished_step(engine)
        else:
            problems.append(
                f"A DeepSpeed engine (ZeRO stage {int(engine.zero_optimization_stage())}) was stopped in mid-step and "
                "is not reset: build it again before you train on."
            )
    return problems


def _can_be_reset(engine: Any) -> bool:
    """Only the set-ups that the tests compare with a clean run."""
    optimizer = engine.optimizer
    plain = type(optimizer).__name__ == "DeepSpeedZeroOptimizer" and not optimizer.cpu_offload
    return plain and engine.gradient_accumulation_steps() == 1 and hasattr(optimizer, "_backward_hook_state")


def _drop_unfinished_step(engine: Any) -> None:
    """ZeRO 1 and 2 hold gradients in buckets during backward, and in partitions until the step."""
    optimizer = engine.optimizer
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear()
    optimizer.params_already_reduced[:] = [False] * len(optimizer.params_already_reduced)
    for gradients in (optimizer.averaged_gradients, optimizer.all_grad_tensors):
        gradients.update(dict.fromkeys(gradients))
    optimizer.extra_large_param_to_reduce.clear()
    optimizer._release_ipg_buffers()
    optimizer.zero_grad()
    optimizer.micro_step_id = -1
    optimizer._backward_hook_state.reset_for_new_step()
    optimizer._backward_hook_state.backward_active_depth = optimizer._backward_hook_state.remaining_grad_acc_hooks = 0
    engine._running_engine_step = False
    for timers in (engine.timers, optimizer.timers):  # one that was left running refuses to start
        for timer in getattr(timers, "timers", {}).values():
            timer.reset()
