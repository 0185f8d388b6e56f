"""The usual cures for ranks that fall out of step, each offered only on its evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdist.records.branches import Parting
from nbdist.records.calls import Call
from nbdist.records.words import grouped, name_ranks, quoted

_SHARDED = ("fsdp.", "zero.", "dtensor")


def for_unused_parameters(unused: Mapping[int, tuple[str, ...]]) -> str:
    cases = grouped((rank for rank, names in unused.items() if names), unused.__getitem__)
    told = [f"On {name_ranks(ranks)}, {quoted(names)} got no gradient." for names, ranks in cases.items()]
    cure = "Pass find_unused_parameters=True to DDP, or let every parameter reach the loss in every step."
    return " ".join([*told[:3], cure]) if told else ""


def for_falling_out_of_step(calls: Sequence[Call], parting: Parting | None) -> str:
    origins = {call.origin for call in calls}
    saving = [call for call in calls if call.purpose.endswith(("during save", "during state_dict"))]
    if saving and len(saving) < len(saving[0].group):
        sharded = "a sharded model " if any(call.origin.startswith(_SHARDED) for call in saving) else ""
        return (
            f"Saving {sharded}here is a collective, and only {name_ranks(call.rank for call in saving)} entered it. "
            "Call it on every rank, and guard only the writing of the file."
        )
    if parting is None:
        return ""
    if parting.kind == "decision":
        return f"Make every rank decide `{parting.condition}` alike: broadcast or all_reduce what it depends on."
    if parting.kind == "arm":
        if "ddp.buffers" in origins or "ddp.buckets" in origins:
            return "DDP's forward is a collective. To evaluate on some ranks only, call `model.module(x)`."
        if "metric" in origins:
            return "Call compute() on every rank, or build the metric with sync_on_compute=False."
        return f"Move the collective out of `{parting.condition}`, or make every rank take that branch."
    if parting.kind == "jump" and not parting.source.startswith("break"):
        return "Agree on the skip: all_reduce a flag with ReduceOp.MAX, and let every rank skip when any must."
    if parting.kind == "loop" and origins & {"ddp.gradients", "ddp.buffers", "ddp.hook"}:
        return "The inputs are uneven. Train inside `with model.join():` (Join), or give all ranks as many batches."
    if "key" in origins:
        return "Give every rank the same keys, with zeros for those that it has no value for."
    return (
        "Run the loop equally often on every rank: even out the batches, or all_reduce a flag to decide when all stop."
    )
