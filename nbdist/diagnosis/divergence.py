"""Where ranks parted: of the branches that they took unequally, which explains the unequal calls?"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nbdist.records.branches import Branch, Parting, Span
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence, Tally
from nbdist.records.frames import Stack
from nbdist.records.outcome import Finding
from nbdist.records.words import grouped, listing, name_ranks

_MOST_LINES = 5
# Likeliest first. A "decision" encloses no call, but may set a flag that does. The last two explain nothing.
_ROLES = ("jump", "loop", "arm", "decision", "lag", "harmless")


def explain(evidence: Mapping[int, Evidence], open_calls: Sequence[Call], world_size: int) -> Finding | None:
    """`evidence` is from the ranks that ran the cell. None unless some branch bears on a collective."""
    if len(evidence) < 2:
        return None
    scene = _Scene(evidence, open_calls)
    known = {key: branch for each in evidence.values() for key, branch in each.branches.items()}
    roles = {key: scene.role(key, branch) for key, branch in known.items() if len(set(scene.taken(key))) > 1}
    order = sorted(roles, key=lambda key: scene.rating(key, known[key], roles[key]))
    if not order or roles[order[0]] in ("lag", "harmless"):
        return None
    lines = []
    for key in order[:_MOST_LINES]:
        branch = scene.pointed_at(known[key])
        counts = tuple(evidence[r].taken.get(key, 0) if r in evidence else 0 for r in range(world_size))
        lines.append(Parting(branch.line, branch.source, counts, branch.file, roles[key], branch.condition))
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


def _unbalanced(evidence: Mapping[int, Evidence], transfers_matter: bool) -> Iterator[tuple[int, Tally]]:
    """Leaves out calls from different lines that have only ever paired with each other, as a root's and a leaf's do."""
    tallies = [(rank, tally) for rank, each in evidence.items() for tally in each.tallies]
    for same_kind in grouped(tallies, lambda item: (item[1].group_name, item[1].group[0], item[1].primitive)).values():
        sample = same_kind[0][1]
        if sample.primitive in ("send", "recv"):
            yield from same_kind if transfers_matter else ()
            continue
        members = [rank for rank in sample.group if rank in evidence]
        stacks = sorted(
            grouped(same_kind, lambda item: item[1].lines).values(), key=lambda s: min(t.first for _, t in s)
        )
        pending: list[tuple[int, Tally]] = []
        totals: Counter[int] = Counter()
        for stack in stacks:
            if len(stack) == len(evidence) and len({tally.count for _, tally in stack}) == 1:
                yield from stack
                continue
            pending += stack
            totals.update({rank: tally.count for rank, tally in stack})
            if len({totals[rank] for rank in members}) == 1 and not any(tally.is_open for _, tally in pending):
                pending = []
        yield from pending


class _Scene:
    def __init__(self, evidence: Mapping[int, Evidence], open_calls: Sequence[Call]) -> None:
        self._evidence = evidence
        self.ranks = sorted(evidence)
        self._frames = {frame for call in open_calls for frame in call.stack}
        self._stopped_at = {call.rank: call.stack for call in open_calls}
        self._routine: set[tuple[str, int]] = set()  # transfers from here have been answered before
        column = {rank: index for index, rank in enumerate(self.ranks)}
        counts: dict[tuple[str, int], list[int]] = defaultdict(lambda: [0] * len(column))
        for rank, tally in _unbalanced(evidence, any(call.is_point_to_point for call in open_calls)):
            if tally.primitive in ("send", "recv") and tally.count > tally.is_open:
                self._routine.update(tally.lines)
            for place in set(tally.lines):
                counts[place][column[rank]] += tally.count
        self._calls = grouped(counts.items(), lambda item: item[0][0])

    def taken(self, key: int) -> list[int]:
        return [self._evidence[rank].taken.get(key, 0) for rank in self.ranks]

    def role(self, key: int, branch: Branch) -> str:
        most, least = self._extremes(key)
        # A rank that is rounds ahead has made up some of the calls that it skipped.
        lead = max(self._lead(branch, most, least), 0)
        skipped = self._calls_in(branch.file, branch.skips)
        if any(calls[most] < calls[least] + lead * bool(calls[most]) for calls in skipped):
            return "jump"
        inner = self._calls_in(branch.file, branch.body)
        if branch.kind == "choice":  # the calls on its line may be the other side's
            own = (calls for calls in inner if self.taken(key)[least] or not calls[least])
            return "arm" if any(calls[most] > calls[least] for calls in own) else "harmless"
        guards = any(calls[most] > calls[least] for calls in inner)
        if branch.kind == "loop":
            inside = any(f.file == branch.file and _within(f.line, branch.body) for f in self._stack(least))
            is_behind = inside and self._lead(branch, least, most) <= 0
            return "lag" if is_behind else "loop" if guards else "harmless"
        if guards:
            return "arm"
        return "decision" if self.taken(key)[least] and not self._follows_from_lead(key, branch) else "harmless"

    def rating(self, key: int, branch: Branch, role: str) -> tuple[bool, bool, int, int]:
        """Lower is likelier."""
        routine = role == "arm" and any(f == branch.file and _within(n, branch.body) for f, n in self._routine)
        explained_away = routine or self._arms_make_up_for_each_other(branch) or self._follows_from_lead(key, branch)
        # Of loops the innermost, and of the rest the first.
        position = branch.body[1] - branch.body[0] if role == "loop" else branch.line
        return role in ("lag", "harmless"), explained_away, _ROLES.index(role), position

    def pointed_at(self, branch: Branch) -> Branch:
        """An arm is shown by its line that communicates."""
        inside = [f for f in self._frames if f.file == branch.file and _within(f.line, branch.body)]
        if branch.kind != "arm" or not inside:
            return branch
        frame = min(inside, key=lambda each: each.line)
        return dataclasses.replace(branch, line=frame.line, source=frame.source)

    def _extremes(self, key: int) -> tuple[int, int]:
        taken = self.taken(key)
        return taken.index(max(taken)), taken.index(min(taken))

    def _stack(self, index: int) -> Stack:
        return self._stopped_at.get(self.ranks[index], ())

    def _calls_in(self, file: str, span: Span | None) -> list[list[int]]:
        return [counts for (_, line), counts in self._calls.get(file, ()) if _within(line, span)]

    def _lead(self, branch: Branch, ahead: int, behind: int) -> int:
        """In rounds of the loop around the branch."""
        rounds = self.taken(branch.loop) if branch.loop is not None else None
        return rounds[ahead] - rounds[behind] if rounds else 0

    def _arms_make_up_for_each_other(self, branch: Branch) -> bool:
        """`if rank == 0: send else: recv`, long since done."""
        is_open = any(f.file == branch.file and _within(f.line, branch.whole) for f in self._frames)
        if branch.kind not in ("arm", "choice") or is_open:
            return False
        return len({sum(column) for column in zip(*self._calls_in(branch.file, branch.whole), strict=True)}) == 1

    def _follows_from_lead(self, key: int, branch: Branch) -> bool:
        """Whether the rank that took it more often is simply further on in the loop around it."""
        taken, (most, least) = self.taken(key), self._extremes(key)
        if branch.loop is None or not taken[least]:
            return False
        not_there_yet = any(frame.file == branch.file and frame.line < branch.body[0] for frame in self._stack(least))
        lead = self._lead(branch, most, least) + not_there_yet
        rounds = max(self.taken(branch.loop)[least], 1)
        return taken[most] - taken[least] <= math.ceil(taken[least] / rounds * lead)
