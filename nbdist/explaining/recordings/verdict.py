"""What happened to one recorded run, decided here and put into words by the diagnosis of a checked one."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence

from nbdist.diagnosis import run as diagnosis
from nbdist.diagnosis import verdict, waits
from nbdist.diagnosis.describe import doing, whereabouts
from nbdist.explaining.account import Account, Certainty
from nbdist.explaining.recordings import evidence, runs
from nbdist.explaining.recordings.pairing import Meeting, Pairing
from nbdist.explaining.recordings.standing import Standing, is_effect, standing_of
from nbdist.records.calls import Wait
from nbdist.records.outcome import Finding, RankOutcome
from nbdist.records.setting import Setting
from nbdist.records.status import Absence, Cause, Status
from nbdist.records.words import duration, grouped, name_ranks, sentence

SOURCE = "the recording"

_LONG_WAIT_SECONDS = 1.5
_LONG_SILENCE_SECONDS = 60.0  # where nobody is known to wait, as while all load their data
_USUAL_GAPS = 3  # a wait is long once it is this many times the longest between a rank's recent calls
_OUTLIVED_SECONDS = 1.5  # a launcher ends all ranks within this
_AT_ONCE_SECONDS = 0.05
_NEARLY = 0.95
_MOST_PLACES = 6


def account_of(run: runs.Run) -> Account:
    pairing = Pairing(run)
    standings = {rank: standing_of(file, pairing.unanswered(rank)) for rank, file in run.items()}
    statuses = {rank: each.status for rank, each in standings.items()}
    size = next(iter(run.values())).state.process.world_size
    refusal = pairing.first_disagreement()
    raised, masked = _raised(standings, refusal)
    crashed = [] if refusal or raised else _crashed(standings)
    cause = _cause(standings, refusal, raised, crashed)
    if refusal and cause == "refusal":
        statuses = {rank: Status(rank, False, waits=(_refused(refusal, rank, pairing),)) for rank in refusal}
    found = {
        rank: evidence.evidence_of(
            file, [wait.call for wait in statuses.get(rank, Status(rank)).waits], (refusal or {}).get(rank)
        )
        for rank, file in run.items()
    }
    known = {rank: evidence.outcome_of(each, found[rank].recent if cause else ()) for rank, each in standings.items()}
    ranks = tuple(known.get(rank) or RankOutcome(rank, 0, "idle") for rank in range(size))
    failure = None
    if cause:
        gone: dict[int, Absence] = {rank: "finished" for rank, each in standings.items() if each.fate == "finished"}
        statuses = {rank: each for rank, each in statuses.items() if rank not in masked}
        failure = verdict.Failure(cause, ranks, statuses, gone, crashed, raised, found, setting=Setting.SCRIPT)
    summaries = evidence.summaries_of(run, pairing.unlike_identities())
    findings = diagnosis.outcome_of(diagnosis.Run(ranks, failure, summaries, setting=Setting.SCRIPT)).findings
    certainty = Certainty.RECORDED
    if not failure:
        certainty, unproven = _without_a_cause(standings, size)
        findings = (unproven, *findings) if unproven.severity == "error" else (*findings, unproven)
    elif crashed:
        # A log may hold the reason, and the signal.
        certainty = Certainty.TRACED
    seconds = max(file.facts.written - file.state.process.started for file in run.values())
    remarks = _remarks(standings, size, refusal)
    return Account(SOURCE, certainty, findings, tuple(known.values()), size, remarks, runs.started(run), seconds)


def _cause(
    standings: Mapping[int, Standing], refusal: Meeting | None, raised: Sequence[int], crashed: Sequence[int]
) -> Cause | None:
    if raised:
        return "exception"
    if refusal:
        return "refusal"
    hopeless = waits.hopeless_waits({rank: each.status for rank, each in standings.items()}, ())
    # Only a rank that stayed in its wait shows a hang. One that was killed on its way may just have been early.
    if any(wait.seconds > 0.5 or standings[wait.call.rank].fate != "alive" for wait in hopeless):
        return "hang"
    return "crash" if crashed else None


def _raised(standings: Mapping[int, Standing], refusal: Meeting | None) -> tuple[list[int], list[int]]:
    """The ranks that failed by themselves, in order, and those of them that are held up while cleaning up."""
    raised, masked = [], []
    for rank, each in sorted(standings.items(), key=lambda item: item[1].file.state.time):
        error = each.file.state.exception
        if error is None or each.fate in ("cut off", "interrupted") or is_effect(error, bool(each.status.waits)):
            continue
        if each.fate != "raised":
            is_stuck = each.is_blocked or rank in (refusal or {})
            masked += [rank] if is_stuck else []
        elif rank not in (refusal or {}):  # otherwise the calls that differed came first
            raised.append(rank)
    return [*masked, *raised], masked


def _refused(meeting: Meeting, rank: int, pairing: Pairing) -> Wait:
    return Wait(meeting[rank].call(), pairing.missing(meeting[rank]), lane=1, refused=True)


def _crashed(standings: Mapping[int, Standing]) -> list[int]:
    """Ranks that died by themselves, as opposed to those that a watchdog, a launcher or a scheduler then ended."""
    dead = {rank: each.file for rank, each in standings.items() if each.fate == "died" and not _timed_out(each)}
    by_signal = [rank for rank, file in dead.items() if file.facts.signal]
    if by_signal or not dead:
        return by_signal
    others = [each for rank, each in standings.items() if rank not in dead]
    if any(_has_waited_long(each) and each.fate != "alive" for each in standings.values()):
        earliest = min(file.facts.written for file in dead.values())
        if all(each.file.facts.written < earliest + _OUTLIVED_SECONDS for each in standings.values()):
            return []  # all were ended together, after a stall
    # A peer that lost its connection, or that lived on, shows that these were not ended with the rest.
    lost = [each.file.state.time for each in others if each.fate == "cut off" and not _timed_out(each)]
    latest = max(each.file.facts.written for each in standings.values())
    margin = _OUTLIVED_SECONDS + max(file.facts.pause for file in dead.values())
    early = [rank for rank, file in dead.items() if file.facts.written < latest - margin]
    first = [rank for rank in _first_to_die(standings) if rank in dead]
    return early or [rank for rank in first if lost and dead[rank].facts.written < min(lost) + _OUTLIVED_SECONDS]


def _first_to_die(standings: Mapping[int, Standing]) -> list[int]:
    deaths = {rank: each.file.facts.written for rank, each in standings.items() if each.fate == "died"}
    first = min(deaths.values(), default=0.0)
    return [rank for rank, when in deaths.items() if when < first + _AT_ONCE_SECONDS]


def _timed_out(standing: Standing) -> bool:
    """Its watchdog or its backend gave up on a peer."""
    limits = [made.form.limit for made in standing.file.calls[-1:] if made.form.limit]
    if any(wait.limit and wait.seconds >= _NEARLY * wait.limit for wait in standing.status.waits):
        return True
    return any(standing.file.quiet_seconds >= _NEARLY * limit for limit in limits)


def _has_waited_long(standing: Standing) -> bool:
    return standing.is_blocked and (_timed_out(standing) or _is_stalled(standing))


def _is_stalled(standing: Standing) -> bool:
    times = [made.time for made in standing.file.calls]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    # The longest may be a start-up, which says nothing of a step.
    usual = statistics.quantiles(gaps, n=20, method="inclusive")[-1] if len(gaps) >= 20 else 0.0
    return standing.file.quiet_seconds > max(_LONG_WAIT_SECONDS, _USUAL_GAPS * usual)


def _is_long_silent(standing: Standing) -> bool:
    return standing.file.quiet_seconds > _LONG_SILENCE_SECONDS or _timed_out(standing)


def _without_a_cause(standings: Mapping[int, Standing], size: int) -> tuple[Certainty, Finding]:
    """The calls agree, and no wait is proven endless."""
    everyone = list(standings.values())
    working = [each for each in everyone if each.fate != "finished"]
    calls = max(each.file.facts.made for each in everyone)
    agreed = f"The recorded calls agree, up to {calls:,} on a rank. Results were not checked."
    if not working:
        return Certainty.NO_FAULT, Finding(
            "no_fault", "info", (), agreed, title="The job finished, and no fault was seen"
        )
    waiting = [each for each in working if _has_waited_long(each)]
    blocked = waits.one_per_rank([wait for each in waiting for wait in each.status.waits if wait.blocking])
    awaited = {peer for wait in blocked for peer in wait.missing}
    late = tuple(sorted(rank for rank in awaited if rank in standings and not standings[rank].is_blocked))
    places = _places(working, blocked)
    is_running = all(each.fate == "alive" for each in working)
    stalled = bool(waiting) or all(_is_stalled(each) and _is_long_silent(each) for each in working)
    if is_running:
        if not stalled:
            return Certainty.NO_FAULT, Finding("no_fault", "info", (), agreed, title="The job is running, and healthy")
        who = sentence(name_ranks(late, "is", "are")) if late else "The job is"
        hint = "Nothing shows a hang. If it stays at the same line, look there."
        title = f"{who} only slow, so far"
        return Certainty.NO_FAULT, Finding("no_fault", "info", (), f"{places}\n{agreed}", hint, title, suspects=late)
    cut_off = [each for each in working if each.fate == "cut off"]
    if not stalled and not cut_off:
        title = "The job was healthy when it was stopped from outside"
        first = tuple(_first_to_die(standings))
        is_known = all(each.file.facts.exited for each in working) and 0 < len(first) <= len(working) / 2
        hint = f"{sentence(name_ranks(first))} ended first. If nobody stopped the job, look for an out-of-memory kill."
        finding = Finding("no_fault", "info", (), f"{agreed}\n{places}", title=title)
        return Certainty.NO_FAULT, dataclasses.replace(finding, hint=hint, suspects=first) if is_known else finding
    unrecorded = tuple(rank for rank in range(size) if rank not in standings)
    if cut_off and not stalled and not any(map(_timed_out, cut_off)):
        error = cut_off[0].file.state.exception
        message = f"{places}\n{error.message.partition(chr(10))[0][:300] if error else ''}"
        title = f"{sentence(name_ranks(each.file.rank for each in cut_off))} lost a connection"
        hint = "No recorded rank died first. Check the network, and the launcher's log."
        return Certainty.SYMPTOM, Finding("network", "error", (), message, hint, title, suspects=unrecorded)
    if late:
        title = f"{sentence(name_ranks(late))} kept the others waiting for {duration(max(w.seconds for w in blocked))}"
        hint = (
            "The ranks were in step. Look at what that line waits for. If it is only slow, raise the group's timeout."
        )
    else:
        title = f"No rank made a call for {duration(min(each.file.quiet_seconds for each in working))}"
        hint = "No recorded rank is missing from a call. Look at those lines, and then at the network and the GPUs."
    called, edges = tuple(wait.call for wait in blocked), waits.edges_of(blocked)
    suspects = () if late else unrecorded
    finding = Finding("timeout", "error", late, places, hint, title, called, edges=edges, suspects=suspects)
    return Certainty.TRACED if late else Certainty.SYMPTOM, finding


def _places(working: Sequence[Standing], blocked: Sequence[Wait]) -> str:
    waiting = {wait.call.rank: wait for wait in blocked}

    def activity(standing: Standing) -> str:
        if wait := waiting.get(standing.file.rank):
            place = f" at {wait.call.file}, line {wait.call.line}" if wait.call.file else ""
            return f"waiting for {name_ranks(wait.missing)} in {doing(wait.call)}{place}"
        return whereabouts(standing.file.stack)

    groups = sorted(grouped(working, activity).items(), key=lambda item: item[1][0].file.rank in waiting)
    lines = [
        sentence(f"{name_ranks((each.file.rank for each in same), 'was', 'were')} {what}.") for what, same in groups
    ]
    more = [f"And {len(lines) - _MOST_PLACES} more places."] if len(lines) > _MOST_PLACES else []
    return "\n".join([*lines[:_MOST_PLACES], *more])


def _remarks(standings: Mapping[int, Standing], size: int, refusal: Meeting | None) -> tuple[str, ...]:
    told = []
    if unrecorded := [rank for rank in range(size) if rank not in standings]:
        told.append(f"{sentence(name_ranks(unrecorded))} left no recording here, so nothing is known of their calls.")
    ends = [each.file.facts.written for each in standings.values() if each.fate == "died"]
    if stale := [r for r, e in standings.items() if e.fate == "alive" and e.file.facts.written < max(ends, default=0)]:
        told.append(f"{sentence(name_ranks(stale, 'has', 'have'))} not written since. Explain again in a few seconds.")
    if refusal and any(standings[rank].file.calls[-1] is not made for rank, made in refusal.items()):
        told.append("The ranks went on after these calls, so branches are counted up to a later moment.")
    return tuple(told)
