"""After a failure: hand over the evidence, then return to a clean slate."""

from __future__ import annotations

import dataclasses
import traceback
from types import FrameType

from nbdist.rank import frameworks, torch_private
from nbdist.rank.branches import rewriting
from nbdist.rank.frameworks import ddp
from nbdist.rank.gate import work
from nbdist.rank.runtime import Rank
from nbdist.records.evidence import Evidence
from nbdist.records.recovery import GiveEvidence, Recover

_RECENT = 48


def evidence(rank: Rank, request: GiveEvidence) -> Evidence:
    open_calls = request.open_calls
    rank.gate.drain(patience=1.0)
    rank.groups.sever(everything=False)
    groups = rank.groups.live().values()
    # With no gate in the way, any group may hold a call that was never answered.
    unchecked = not rank.interceptor.checks.collectives
    facts = Evidence(
        groups=frozenset(group.key for group in groups),
        spoiled_groups=frozenset(group.key for group in groups if group.spoiled or unchecked),
        group_count=torch_private.group_count(),
        buffer_syncs=ddp.buffer_syncs(),
    )
    if not request.took_part:
        return facts
    taken = dict(rewriting.taken)
    functions = {frame.f_code.co_name for frame in _failure_frames(rank)}
    # A backward pass that was stopped leaves parameters without gradients too, and they are not unused.
    stopped_in_backward = "_engine_run_backward" in functions
    in_a_model = stopped_in_backward or "_call_impl" in functions or ddp.is_any_mid_step()
    return dataclasses.replace(
        facts,
        open_calls=tuple(map(ddp.name_bucket, open_calls)),
        recent=tuple(call for call in rank.ledger.calls(_RECENT) if call.cell == rank.ledger.cell),
        branches={key: rewriting.known[key] for key in taken if key in rewriting.known},
        taken=taken,
        mid_step=in_a_model or any(call.origin for call in open_calls),
        tallies=rank.ledger.tallies(open_calls),
        unused_parameters=() if stopped_in_backward else ddp.unused_parameters(),
    )


def _failure_frames(rank: Rank) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(rank.failure.__traceback__)] if rank.failure else []


def recover(rank: Rank, plan: Recover) -> None:
    rank.gate.reopen(plan.generation)
    work.let_go()
    torch_private.forget_open_coalescing()
    torch_private.set_group_count(plan.group_count)
    # Only if needed: after a typo between forward and backward, that backward must still sync gradients.
    for problem in frameworks.recover() if plan.mid_step else ():
        rank.notice(problem)
    if plan.mid_step or plan.unequal_syncs:
        ddp.agree_on_buffer_sync()
    ddp.restart_ordinals(plan.generation)
    if plan.twins:
        rank.interceptor.install()  # it is what routes calls to a twin
    rank.groups.renew(plan.twins, plan.generation)
