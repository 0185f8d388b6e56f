"""From the calls that collided back to their cause, which then takes the headline."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nbdist.diagnosis import divergence, mismatch, remedies
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence
from nbdist.records.outcome import Finding

_UNEQUAL_ARGUMENTS = ("shape_mismatch", "dtype_mismatch", "argument_mismatch")


def trace_back(
    root: Finding, evidence: Mapping[int, Evidence], world_size: int, background: Sequence[Call] = ()
) -> list[Finding]:
    """`root` with its cause and remedy, and where the ranks parted. `background`: open calls of other threads."""
    if root.kind in ("interrupt", "timeout"):  # there, a lower count is only lag
        return [root]
    in_step = _is_in_step(root)
    parted = divergence.explain(evidence, root.calls, world_size, in_step=in_step)
    if in_step and (parted is None or root.kind == "dtype_mismatch"):
        return [root]
    parting = parted.finding.lines[0] if parted else None
    headline = parted.headline if parted else ""
    if parted and parted.in_own_arms and root.kind != "op_mismatch" and not mismatch.serve_other_purposes(root.calls):
        parting, headline = None, ""  # the branch only says where each rank's call is written
    if _has_own_remedy(root):
        headline = headline if parting and parting.kind in ("jump", "loop", "flag", "filter") else ""
    elif not (in_step and "gather" in root.calls[0].primitive):  # whose parts may differ, once they are padded
        remedy = remedies.for_unused_parameters_in(evidence) or remedies.for_falling_out_of_step(
            root.calls, parting, background
        )
        root = dataclasses.replace(root, hint=remedy or root.hint)
    if headline:
        root = dataclasses.replace(root, title=headline, message=f"{root.title}.\n{root.message}")
    return [root, parted.finding] if parted else [root]


def _is_in_step(root: Finding) -> bool:
    """Whether the calls were meant to meet, and differ only in what they carry."""
    if root.kind not in _UNEQUAL_ARGUMENTS:
        return False
    first = root.calls[0]
    if first.primitive == "new_group" or mismatch.serve_other_purposes(root.calls):
        return False
    # Calls on different lines are usual for a root or a sender, and say nothing there.
    return first.root is not None or first.is_point_to_point or len({call.stack for call in root.calls}) == 1


def _has_own_remedy(root: Finding) -> bool:
    return any(call.primitive == "new_group" or call.is_point_to_point for call in root.calls)
