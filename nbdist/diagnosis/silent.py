"""Warnings about wrong numbers, and lost time, in calls that went through."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from nbdist.diagnosis.describe import doing, minority, sides
from nbdist.records.calls import Call
from nbdist.records.outcome import Finding
from nbdist.records.setting import Setting
from nbdist.records.summary import Replica, Summary, Suspicion
from nbdist.records.words import duration, grouped, name_ranks, quoted, sentence

_LONG_CELL_SECONDS = 5.0
_LARGE_SHARE = 0.3


def explain(summaries: Mapping[int, Summary]) -> list[Finding]:
    suspicions = [each for rank in sorted(summaries) for each in summaries[rank].suspicions]
    by_kind = grouped(suspicions, lambda each: each.kind)
    return [
        *_non_finite(by_kind.get("non_finite", [])),
        *_identities(by_kind.get("identity_mismatch", [])),
        *_strides(by_kind.get("strided_tensor", [])),
        *_drift(summaries),
    ]


def _meeting(call: Call) -> tuple[object, ...]:
    return call.group_name, call.group[0], call.serial, call.rank if call.is_point_to_point else None


def _non_finite(suspicions: Sequence[Suspicion]) -> list[Finding]:
    if not suspicions:
        return []
    earliest = min(suspicions, key=lambda each: each.call.time)
    calls = [each.call for each in suspicions if _meeting(each.call) == _meeting(earliest.call)]
    call, ranks = earliest.call, tuple(each.rank for each in calls)
    tensor = quoted(call.names, 3) or "its tensor"
    message = f"Rank {call.rank} brought the first into {doing(call)} (call {call.seq}): {tensor}, {earliest.detail}."
    hint = f"Look at the inputs of {name_ranks(ranks)} in that step. Later non-finite values may only be copies."
    title = f"NaN or infinity entered {call.op} from {name_ranks(ranks)}"
    return [Finding("non_finite", "warning", ranks, message, hint, title, tuple(calls))]


def _identities(suspicions: Sequence[Suspicion]) -> list[Finding]:
    findings: dict[object, Finding] = {}
    for suspected in grouped(suspicions, lambda each: _meeting(each.call)).values():
        met = [each.call for each in suspected]
        first = met[0]
        if len({call.identity for call in met}) < 2 or (first.origin == "key" and _keys_may_differ(suspected)):
            continue
        shared = set.intersection(*(set(call.identity) for call in met))
        reordered = all(set(call.identity) == shared for call in met)

        def passes(call: Call, shared: set[str] = shared, reordered: bool = reordered) -> str:
            own = [name for name in call.identity if reordered or name not in shared]
            return quoted(own, 4) or "no more than the others"

        message = sentence(sides(met, passes, "passed", "passed")) + "."
        if first.origin == "key":
            what, hint = "dictionary keys", "Loop over the same keys in the same order on every rank: `sorted(d)`."
        elif first.origin == "ddp.setup":
            what, hint = "parameters", "Build the same model, in the same order, on every rank before wrapping it."
        else:
            what, hint = (
                "layers",
                "A sharded model must run the same layers on every rank. Broadcast any random choice.",
            )
        title = f"Different {what} were combined in {first.op}"
        finding = Finding(
            "identity_mismatch", "warning", minority(met, lambda c: c.identity), message, hint, title, tuple(met)
        )
        cause = (first.file, first.line) if first.origin in ("key", "ddp.setup") else first.origin.partition(".")[0]
        findings.setdefault(cause, finding)
    return list(findings.values())


def _keys_may_differ(suspected: Sequence[Suspicion]) -> bool:
    """Different code may name one quantity differently, and ranks that share no key each hold their own things."""
    calls = [each.call for each in suspected]
    if sum(len(each.keys) for each in suspected) == len(frozenset().union(*(each.keys for each in suspected))):
        return True
    anonymous = {re.sub(rf"(?<!\d)0*{call.rank}(?!\d)", "#", call.identity[0]) for call in calls}
    return len({(call.file, call.line) for call in calls}) > 1 or len(anonymous) == 1


def _strides(suspicions: Sequence[Suspicion]) -> list[Finding]:
    findings = []
    for same in grouped(suspicions, lambda each: (each.call.file, each.call.line)).values():
        call, ranks = same[0].call, tuple(each.call.rank for each in same)
        tensor = quoted(call.names) or "a tensor"
        message = (
            f"On {name_ranks(ranks)}, {tensor} is not contiguous ({same[0].detail}). "
            f"gloo's {call.primitive} ignores strides, so it reads and writes the wrong elements."
        )
        hint = "Pass a `.contiguous()` copy, and copy the result back if you need it in place."
        title = f"A non-contiguous tensor went to {call.op}"
        findings.append(
            Finding("strided_tensor", "warning", ranks, message, hint, title, tuple(each.call for each in same))
        )
    return findings


def _drift(summaries: Mapping[int, Summary]) -> list[Finding]:
    held = [(rank, replica) for rank in sorted(summaries) for replica in summaries[rank].replicas]
    findings = []
    for copies in grouped(held, lambda item: (item[1].group_name, item[1].group[0], item[1].ordinal)).values():
        replicas: dict[int, Replica] = dict(copies)
        first = copies[0][1]
        checksums = {rank: replica.checksums for rank, replica in copies}
        versions = sorted(grouped(replicas, checksums.__getitem__).values(), key=len, reverse=True)
        if len(versions) < 2 or not any(replica.changed for replica in replicas.values()):
            continue
        tables = [dict(replicas[ranks[0]].checksums) for ranks in versions]
        names = [name for name in tables[0] if any(table.get(name) != tables[0][name] for table in tables)]
        odd = versions[0 if len(versions[0]) == len(versions[1]) else 1 :]
        model = f"`{first.name}`" if first.name else "a DDP model"
        if any(replica.synced for replica in replicas.values()):
            hint = "Look for an update that only some ranks make: a skipped optimizer step, or unequal learning rates."
        else:
            hint = "No gradient was synced here. Train through the DDP wrapper, not `.module`, on every rank."
        findings.append(
            Finding(
                "replica_drift",
                "warning",
                tuple(sorted(rank for ranks in odd for rank in ranks)),
                f"{quoted(names)} {'differs' if len(names) == 1 else 'differ'} between {name_ranks(replicas)}.",
                f"{hint} To make them equal again, broadcast each parameter.",
                title=f"The replicas of {model} have drifted apart",
            )
        )
    return findings


def straggler(summaries: Mapping[int, Summary], seconds: float, setting: Setting = Setting.CELL) -> list[Finding]:
    losses = [(lost, slow, rank) for rank, each in summaries.items() for slow, lost in each.lost_to.items()]
    large = [loss for loss in losses if loss[0] >= _LARGE_SHARE * seconds]
    if seconds < _LONG_CELL_SECONDS or not large:
        return []
    lost, slow, _ = max(large)
    # Ranks that take turns to be late, as in a pipeline, have no straggler.
    if sum(summaries[slow].lost_to.values()) > lost / 2 if slow in summaries else False:
        return []
    waiting = name_ranks(rank for _, other, rank in large if other == slow)
    message = (
        f"{sentence(waiting)} waited {duration(lost)} of this {setting.noun}'s {duration(seconds)} for rank {slow}."
    )
    hint = "This is no fault. If it is unexpected, compare the ranks' data and the work that only one does."
    return [Finding("straggler", "info", (slow,), message, hint, f"Rank {slow} kept the others waiting")]
