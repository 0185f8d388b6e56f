"""What the ranks' profiles and memory figures mean."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from nbdist.records.outcome import Finding, RankOutcome
from nbdist.records.resources import LineTime, Profile, waits_by_peer
from nbdist.records.words import byte_size, duration, name_ranks, sentence

_NOTABLE_SHARE = 0.1  # of the cell
_NOTABLE_SECONDS = 0.25  # less is only a few samples
_FEWEST_SAMPLES = 6


def verdict(profiles: Mapping[int, Profile]) -> tuple[str, str]:
    """Why the cell took its time: a headline, and the line behind it."""
    seconds = max(each.seconds for each in profiles.values())
    lines = {rank: each.lines for rank, each in profiles.items()}
    if max(each.samples for each in profiles.values()) < _FEWEST_SAMPLES:
        return f"The cell took {duration(seconds)}, which is too short to profile", "Repeat its work in a loop."
    waited = {rank: sum(each.seconds for each in own if each.activity == "waiting") for rank, own in lines.items()}
    caused = _waits_caused(lines)
    late = [rank for rank, lost in caused.items() if lost >= max(_NOTABLE_SHARE * seconds, _NOTABLE_SECONDS)]
    if not late and len(profiles) == 1:
        return f"The cell took {duration(seconds)} on {name_ranks(profiles)}", _busiest(lines)
    if not late:
        return f"No rank kept the others waiting for long in this cell's {duration(seconds)}", _busiest(lines)
    # A rank that is late because it waited for another is not the slow one.
    slow = [rank for rank in sorted(late) if waited.get(rank, 0.0) <= caused[rank] / 2]
    if not slow:
        lost = duration(sum(waited.values()) / len(waited))
        headline = f"{name_ranks(late)} took turns being late, and each rank waited about {lost} of {duration(seconds)}"
        return sentence(headline), _busiest(lines)
    lost = duration(max(caused[rank] for rank in slow))
    headline = f"{name_ranks(slow)} kept the others waiting for {lost} of this cell's {duration(seconds)}"
    return sentence(headline), slow_line(lines, slow) or _busiest(lines)


def _waits_caused(lines: Mapping[int, Sequence[LineTime]]) -> dict[int, float]:
    """For each rank, the longest that any one peer waited for it."""
    caused: dict[int, float] = {}
    for own in lines.values():
        for peer, seconds in waits_by_peer(own).items():
            caused[peer] = max(caused.get(peer, 0.0), seconds)
    return caused


def slow_line(lines: Mapping[int, Sequence[LineTime]], slow: Sequence[int]) -> str:
    """Where the slow ranks lost most against the others."""
    others = [rank for rank in lines if rank not in slow]
    own, usual = _mean_by_line(lines, slow), _mean_by_line(lines, others)
    if not own:
        return ""
    line = max(own, key=lambda each: own[each] - usual.get(each, 0.0))
    against = f", against {duration(usual.get(line, 0.0))} on the others" if others else ""
    return sentence(f"{name_ranks(slow)} spent {duration(own[line])} {_doing(line)}{against}: `{line.source}`")


def annotated(
    findings: Sequence[Finding], ranks: Sequence[RankOutcome], busiest: Mapping[int, Sequence[LineTime]]
) -> list[Finding]:
    """A straggler's note with its slow line, and a killed rank's finding with its last memory figure."""
    results = []
    for finding in findings:
        if finding.kind == "straggler" and (line := slow_line(busiest, finding.ranks)):
            finding = dataclasses.replace(finding, message=f"{finding.message}\n{line}")
        elif finding.kind == "crash" and (figure := _last_memory([ranks[rank] for rank in finding.ranks])):
            finding = dataclasses.replace(finding, hint=f"{finding.hint} {figure}")
        results.append(finding)
    return results


def _last_memory(dead: Sequence[RankOutcome]) -> str:
    largest = max((each for each in dead if each.signal == "SIGKILL"), key=lambda each: each.memory, default=None)
    if largest is None or not largest.memory:
        return ""
    return f"When last asked, rank {largest.rank} held {byte_size(largest.memory)} of host memory."


def _busiest(lines: Mapping[int, Sequence[LineTime]]) -> str:
    means = _mean_by_line(lines, list(lines))
    if not means:
        return ""
    line = max(means, key=means.__getitem__)
    return f"The most time, {duration(means[line])} on an average rank, went on {_doing(line)}: `{line.source}`"


def _mean_by_line(lines: Mapping[int, Sequence[LineTime]], ranks: Sequence[int]) -> dict[LineTime, float]:
    means: dict[LineTime, float] = collections.defaultdict(float)
    for rank in ranks:
        for each in lines.get(rank, ()):
            if each.file and each.activity != "waiting":
                means[dataclasses.replace(each, seconds=0.0)] += each.seconds / len(ranks)
    return means


def _doing(line: LineTime) -> str:
    return f"{line.activity} at {line.file}, line {line.line}"
