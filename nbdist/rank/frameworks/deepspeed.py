"""DeepSpeed ZeRO."""

from __future__ import annotations

import sys
from types import FrameType

from nbdist.rank.frameworks.site import Explainers, Site, during, means
from nbdist.records.words import quoted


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
