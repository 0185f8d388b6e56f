"""Each rank's branch counts beside its counts of calls: what bearing does a branch have on the failure?"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nbdist.records.branches import Branch, Role, Span
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence, Tally
from nbdist.records.frames import Stack
from nbdist.records.words import grouped


def within(line: int, span: Span | None) -> bool:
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


class Scene:
    """Lists of counts are in the order of `ranks`. `most` and `least` are places in them."""

    def __init__(self, evidence: Mapping[int, Evidence], open_calls: Sequence[Call]) -> None:
        self._evidence = evidence
        self.ranks = sorted(evidence)
        self._frames = {frame for call in open_calls for frame in call.stack}
        self._stopped_at = {call.rank: call.stack for call in open_calls}
        self._is_one_sided = any(call.root is not None or call.is_point_to_point for call in open_calls)
        self._routine: set[tuple[str, int]] = set()  # transfers from here have been answered before
        column = {rank: index for index, rank in enumerate(self.ranks)}
        counts: dict[tuple[str, int], list[int]] = defaultdict(lambda: [0] * len(column))
        for rank, tally in _unbalanced(evidence, any(call.is_point_to_point for call in open_calls)):
            if tally.primitive in ("send", "recv") and tally.count > tally.is_open:
                self._routine.update(tally.lines)
            for place in set(tally.lines):
                counts[place][column[rank]] += tally.count
        self._calls = grouped(counts.items(), lambda item: item[0][0])
        known = {key: branch for each in evidence.values() for key, branch in each.branches.items()}
        self.branches = {key: self._copy_that_ran(branch) for key, branch in known.items()}

    def taken(self, key: int) -> list[int]:
        return [self._evidence[rank].taken.get(key, 0) for rank in self.ranks]

    def pattern(self, key: int, rank: int) -> int:
        branch = self._evidence[rank].branches.get(key)
        return branch.pattern if branch else 0

    def is_unequal(self, key: int) -> bool:
        if self.branches[key].kind == "filter":
            return len({self.pattern(key, rank) for rank in self.ranks}) > 1
        return len(set(self.taken(key))) > 1

    def role(self, key: int) -> Role:
        branch, (most, least) = self.branches[key], self._extremes(key)
        if branch.kind == "filter":
            return "filter" if self._feeds_an_open_call(branch) else "harmless"
        if branch.kind == "flag":
            return "flag" if self._is_raised_by_some(key) else "harmless"
        # A rank that is rounds ahead has made up some of the calls that it skipped.
        lead = max(self._lead(branch, most, least), 0)
        skipped = self._calls_in(branch.file, branch.skips)
        if any(calls[most] < calls[least] + lead * bool(calls[most]) for calls in skipped):
            return "jump"
        inner = self._calls_in(branch.file, branch.body)
        if branch.kind == "choice":  # the calls on its line may be the other side's
            reached = self._tested(key) if branch.loop is None else self.taken(branch.loop)
            if not reached[least]:
                return "harmless"
            inner = [calls for calls in inner if self.taken(key)[least] or not calls[least]]
        guards = any(calls[most] > calls[least] for calls in inner)
        if branch.kind == "function":
            return "function" if guards and not self.taken(key)[least] and not self._is_behind(key) else "harmless"
        if branch.kind == "loop":
            inside = any(f.file == branch.file and within(f.line, branch.body) for f in self._stack(least))
            if inside and self._lead(branch, least, most) <= 0:
                return "lag"
            return "loop" if guards else "harmless"
        if guards and not (branch.kind == "choice" and self.governs_an_open_call(branch)):
            return "arm"
        may_decide = self.governs_an_open_call(branch) or (branch.kind != "choice" and self.taken(key)[least])
        return "decision" if may_decide and not self._follows_from_lead(key) else "harmless"

    def is_explained_away(self, key: int, role: Role) -> bool:
        """Whether the difference would be there in a healthy run too, or may only be one rank's lead."""
        branch = self.branches[key]
        if role == "flag":
            return False
        if role == "filter":
            return self._may_only_have_seen_more(key)
        if role == "function":
            return not branch.condition
        routine = role == "arm" and any(f == branch.file and within(n, branch.body) for f, n in self._routine)
        return routine or self._arms_make_up_for_each_other(branch) or self._follows_from_lead(key)

    def changes(self, key: int) -> bool:
        """Of a flag: unlike `is_main = rank == 0`, it does not only say who a rank is."""
        return self.branches[key].is_fixed or self.taken(key + 1)[self._extremes(key)[0]] > 0

    def is_passed_over(self, key: int) -> bool:
        """Whether the rank that never ran a function has gone on beyond the line that leads to it."""
        ran, never = map(self._stack, self._extremes(key))
        return not never or (bool(ran) and ran[0].file == never[0].file and ran[0].line < never[0].line)

    def governs_an_open_call(self, branch: Branch) -> bool:
        return any(self._holds_an_open_call(branch.file, span) for span in branch.governs)

    def holds_every_rank(self, branch: Branch) -> bool:
        """Whether all are stopped inside the statement of this arm, each in its own."""
        return self._holds_every_rank(branch.file, branch.whole)

    def pointed_at(self, branch: Branch) -> Branch:
        """An arm is shown by its line that communicates."""
        inside = [f for f in self._frames if f.file == branch.file and within(f.line, branch.body)]
        if branch.kind != "arm" or not inside:
            return branch
        frame = min(inside, key=lambda each: each.line)
        return dataclasses.replace(branch, line=frame.line, source=frame.source)

    def _copy_that_ran(self, branch: Branch) -> Branch:
        """A model may outlive the cell that defined its class, when that cell is run again."""
        return next((each for each in (branch, *branch.copies) if self._calls_in(each.file, each.function)), branch)

    def _extremes(self, key: int) -> tuple[int, int]:
        taken = self.taken(key)
        return taken.index(max(taken)), taken.index(min(taken))

    def _stack(self, index: int) -> Stack:
        return self._stopped_at.get(self.ranks[index], ())

    def _calls_in(self, file: str, span: Span | None) -> list[list[int]]:
        return [counts for (_, line), counts in self._calls.get(file, ()) if within(line, span)]

    def _holds_an_open_call(self, file: str, span: Span | None) -> bool:
        return any(frame.file == file and within(frame.line, span) for frame in self._frames)

    def _feeds_an_open_call(self, branch: Branch) -> bool:
        if branch.name and self._is_one_sided:  # a sender's value and a receiver's placeholder
            return False
        if any(self._holds_an_open_call(branch.file, span) for span in branch.feeds):
            return True
        # What a helper returns to another cell or file cannot be followed.
        return branch.returned and all(frame.file != branch.file for frame in self._frames)

    def _tested(self, key: int) -> list[int]:
        """Of a test whose failures are counted too."""
        return [held + failed for held, failed in zip(self.taken(key), self.taken(key + 1), strict=True)]

    def _may_only_have_seen_more(self, key: int) -> bool:
        """Whether a filter's ranks may all have chosen alike, as far as each has come."""
        branch, tested, kept = self.branches[key], self._tested(key), self.taken(key)
        if len(set(tested)) == 1:
            return False
        if len(set(kept)) == 1 and any(self._holds_every_rank(branch.file, span) for span in branch.feeds):
            return False  # each is at its latest item, which is not the same one
        ahead, behind, dropped = tested.index(max(tested)), tested.index(min(tested)), self.taken(key + 1)
        return kept[ahead] >= kept[behind] and dropped[ahead] >= dropped[behind]

    def _holds_every_rank(self, file: str, span: Span | None) -> bool:
        stacks = map(self._stack, range(len(self.ranks)))
        return all(any(frame.file == file and within(frame.line, span) for frame in stack) for stack in stacks)

    def _is_raised_by_some(self, key: int) -> bool:
        """A rank that is only ahead has set a flag more often, but has not cleared it less often."""
        (most, least), cleared = self._extremes(key), self.taken(key + 1)
        if self.branches[key].is_fixed:
            return not self.taken(key)[least]
        return cleared[most] < cleared[least] or not self.taken(key)[least]

    def _is_behind(self, key: int) -> bool:
        """Whether the rank that never ran a function has yet to reach the line that leads to it."""
        ahead, behind = map(self._stack, self._extremes(key))
        return bool(ahead and behind) and ahead[0].file == behind[0].file and behind[0].line < ahead[0].line

    def _lead(self, branch: Branch, ahead: int, behind: int) -> int:
        """In rounds of the loop around the branch, or else in calls of its function."""
        rounds = self.taken(branch.loop) if branch.loop is not None else None
        return rounds[ahead] - rounds[behind] if rounds else 0

    def _arms_make_up_for_each_other(self, branch: Branch) -> bool:
        """`if rank == 0: send else: recv`, long since done."""
        if branch.kind not in ("arm", "choice") or self._holds_an_open_call(branch.file, branch.whole):
            return False
        return len({sum(column) for column in zip(*self._calls_in(branch.file, branch.whole), strict=True)}) == 1

    def _follows_from_lead(self, key: int) -> bool:
        """Whether the rank that took it more often is simply further on in the loop around it."""
        branch, taken, (most, least) = self.branches[key], self.taken(key), self._extremes(key)
        if branch.loop is None or not taken[least]:
            return False
        lead = self._lead(branch, most, least)
        if branch.kind != "choice":  # whose rounds are the times that it was reached
            lead += any(frame.file == branch.file and frame.line < branch.body[0] for frame in self._stack(least))
        rounds = max(self.taken(branch.loop)[least], 1)
        return taken[most] - taken[least] <= math.ceil(taken[least] / rounds * lead)
