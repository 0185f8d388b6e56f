"""Where ranks parted: of the branches that they took unequally, which explains the unequal calls?"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from nbdist.records.branches import Branch, Parting, Span
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence
from nbdist.records.outcome import Finding
from nbdist.records.words import grouped, listing, name_ranks

_MOST_LINES = 5
_KINDS = ("jump", "arm", "loop")  # a jump or a guard decides; a loop's count mostly follows from them


def explain(evidence: Mapping[int, Evidence], open_calls: Sequence[Call], world_size: int) -> Finding | None:
    """`evidence` is from the ranks that ran the cell. None unless some branch bears on a collective."""
    if len(evidence) < 2:
        return None
    scene = _Scene(evidence, open_calls)
    known = {key: branch for each in evidence.values() for key, branch in each.branches.items()}
    unequal = {key: branch for key, branch in known.items() if len(set(scene.taken(key))) > 1}
    order = sorted((scene.rating(key, branch), key) for key, branch in unequal.items())
    if not order or order[0][0][0]:
        return None
    lines = []
    for _, key in order[:_MOST_LINES]:
        branch = scene.pointed_at(unequal[key])
        counts = tuple(evidence[r].taken.get(key, 0) if r in evidence else 0 for r in range(world_size))
        lines.append(Parting(branch.line, branch.source, counts, branch.file, branch.kind, branch.condition))
    top = lines[0]
    by_count = sorted(grouped(scene.ranks, top.counts.__getitem__).items(), reverse=True)
    tally = listing([f"{_times(count)} on {name_ranks(ranks)}" for count, ranks in by_count])
    code = top.source.partition("  #")[0]
    subject = f"The loop `{code}`" if top.kind == "loop" else f"`{code}`"
    largest = max(len(ranks) for _, ranks in by_count)
    fewer = sorted(rank for _, ranks in by_count if len(ranks) < largest for rank in ranks)
    tied = sum(len(ranks) == largest for _, ranks in by_count) > 1
    return Finding(
        "divergent_path",
        "warning",
        tuple(scene.ranks if tied else fewer),
        f"{subject} at line {top.line} ran {tally}.",
        "Make this decision the same on every rank.",
        title=f"The ranks parted at {top.file}, line {top.line}",
        lines=tuple(lines),
    )


def _times(count: int) -> str:
    return {0: "never", 1: "once"}.get(count, f"{count} times")


def _within(line: int, span: Span | None) -> bool:
    return span is not None and span[0] <= line <= span[1]


class _Scene:
    def __init__(self, evidence: Mapping[int, Evidence], open_calls: Sequence[Call]) -> None:
        self._evidence = evidence
        self.ranks = sorted(evidence)
        self._frames = {frame for call in open_calls for frame in call.stack}
        self._stopped_at = {call.rank: call.stack for call in open_calls}
        lines = {place for each in evidence.values() for place in each.calls_by_line}
        counts = {place: [evidence[r].calls_by_line.get(place, 0) for r in self.ranks] for place in lines}
        self._calls = grouped(counts.items(), lambda item: item[0][0])

    def taken(self, key: int) -> list[int]:
        return [self._evidence[rank].taken.get(key, 0) for rank in self.ranks]

    def rating(self, key: int, branch: Branch) -> tuple[bool, bool, bool, int, int]:
        """Lower is likelier. The first item is true for a branch with no bearing on any collective."""
        taken = self.taken(key)
        most, least = taken.index(max(taken)), taken.index(min(taken))
        guards = any(calls[most] > calls[least] for calls in self._calls_in(branch.file, branch.body))
        skips = any(calls[most] < calls[least] for calls in self._calls_in(branch.file, branch.skips))
        if branch.kind == "jump" and not skips:
            # Only the other ranks' lag can have hidden the calls that it left out.
            lead = self._lead(branch, most, least)
            skips = lead > 0 and any(
                0 < calls[most] < calls[least] + lead for calls in self._calls_in(branch.file, branch.skips)
            )
        return (
            not (guards or skips),
            self._arms_make_up_for_each_other(branch),
            self._follows_from_lead(branch, taken, most, least),
            _KINDS.index(branch.kind if skips or branch.kind == "loop" else "arm"),
            # The innermost loop that differs, and the outermost guard.
            branch.body[1] - branch.body[0]
            if branch.kind == "loop" and self._is_level(branch.loop)
            else branch.line + 10**6,
        )

    def pointed_at(self, branch: Branch) -> Branch:
        """An arm is shown by its line that communicates, where a rank stopped if one did."""
        if branch.kind != "arm":
            return branch
        inside = [f for f in self._frames if f.file == branch.file and _within(f.line, branch.body)]
        if not inside:
            return branch
        frame = min(inside, key=lambda each: each.line)
        return Branch(branch.file, frame.line, frame.source, branch.kind, branch.body, condition=branch.condition)

    def _calls_in(self, file: str, span: Span | None) -> list[list[int]]:
        return [counts for (_, line), counts in self._calls.get(file, ()) if _within(line, span)]

    def _is_level(self, loop: int | None) -> bool:
        return loop is None or len(set(self.taken(loop))) == 1

    def _lead(self, branch: Branch, ahead: int, behind: int) -> int:
        rounds = self.taken(branch.loop) if branch.loop is not None else None
        return rounds[ahead] - rounds[behind] if rounds else 0

    def _arms_make_up_for_each_other(self, branch: Branch) -> bool:
        """`if rank == 0: send else: recv`, long since done."""
        if branch.kind != "arm" or any(f.file == branch.file and _within(f.line, branch.whole) for f in self._frames):
            return False
        return len({sum(column) for column in zip(*self._calls_in(branch.file, branch.whole), strict=True)}) == 1

    def _follows_from_lead(self, branch: Branch, taken: list[int], most: int, least: int) -> bool:
        """Whether the rank that took it more often is simply further on in the loop around it."""
        if branch.loop is None or not taken[least]:
            return False
        stack = self._stopped_at.get(self.ranks[least], ())
        not_there_yet = any(frame.file == branch.file and frame.line < branch.body[0] for frame in stack)
        lead = self._lead(branch, most, least) + not_there_yet
        rounds = max(self.taken(branch.loop)[least], 1)
        return taken[most] - taken[least] <= math.ceil(taken[least] / rounds * lead)
