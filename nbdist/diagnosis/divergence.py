"""Where ranks parted: of the branches that they took unequally, which explains the unequal calls?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbdist.diagnosis import headlines
from nbdist.diagnosis.scene import Scene, within
from nbdist.records.branches import Branch, Parting, Role
from nbdist.records.calls import Call
from nbdist.records.evidence import Evidence
from nbdist.records.outcome import Finding
from nbdist.records.words import grouped

_MOST_LINES = 5
_LIKELIEST_FIRST: tuple[Role, ...] = ("jump", "loop", "arm", "flag", "function", "decision", "filter")


@dataclass(frozen=True)
class Divergence:
    """A `divergent_path` finding, and how far its first line can be trusted."""

    finding: Finding
    headline: str  # empty unless the counts show that this branch is the cause
    to_mend: Parting  # the first line, or the loop that runs over what the first line has kept
    in_own_arms: bool  # each rank is stopped in another arm of it, where the calls may be meant to meet


@dataclass(frozen=True)
class _Candidate:
    key: int
    branch: Branch
    role: Role
    explained_away: bool

    def rating(self) -> tuple[bool, int, int, bool]:
        """Lower is likelier: of loops the innermost, and of the rest the first."""
        position = self.branch.body[1] - self.branch.body[0] if self.role == "loop" else self.branch.line
        return self.explained_away, _LIKELIEST_FIRST.index(self.role), position, self.branch.kind == "choice"


def explain(
    evidence: Mapping[int, Evidence], open_calls: Sequence[Call], world_size: int, *, in_step: bool = False
) -> Divergence | None:
    """`evidence` is from the ranks that ran the cell. None unless some branch bears on a collective.

    `in_step`: the ranks are at the same call, so only what picked its contents can be the cause.
    """
    if len(evidence) < 2:
        return None
    scene = Scene(evidence, open_calls)
    candidates = _candidates(scene, in_step)
    if not candidates:
        return None
    nearest = candidates[0]
    top = next((each for each in candidates if _fills(scene, each, nearest)), nearest)
    others = [each for each in candidates if each is not top]
    shown = [top, *(each for each in others if _is_independent(each, top))][:_MOST_LINES]
    lines = tuple(_parting(scene, each, world_size) for each in shown)
    finding = Finding(
        "divergent_path",
        "warning",
        _odd_ones(scene, top),
        headlines.counts(lines[0], scene.ranks),
        "Make this decision the same on every rank.",
        title=f"The ranks parted at {lines[0].file}, line {lines[0].line}",
        lines=lines,
    )
    cells = {call.stack[0].file for call in open_calls if call.stack}
    headline = headlines.headline(lines[0], scene.ranks, lines[0].file not in cells) if _is_sure(scene, top) else ""
    return Divergence(
        finding,
        headline,
        _parting(scene, nearest, world_size),
        top.role == "arm" and scene.holds_every_rank(top.branch),
    )


def _candidates(scene: Scene, in_step: bool) -> list[_Candidate]:
    roles = {key: scene.role(key) for key in scene.branches if scene.is_unequal(key)}
    found = [
        _Candidate(key, scene.branches[key], role, scene.is_explained_away(key, role))
        for key, role in roles.items()
        if role in _LIKELIEST_FIRST and (role == "filter" or not in_step)
    ]
    found.sort(key=_Candidate.rating)
    flags = [each for each in found if each.role == "flag"]
    # A flag of the user's own has a bearing only through the branch that reads it. Another object's may have any.
    found = [each for each in found if each.role != "flag" or each.branch.is_foreign]
    if found and (flag := next((each for each in flags if _steers(scene, each, found[0])), None)):
        return [flag, *(each for each in found if each is not flag)]
    return found


def _steers(scene: Scene, flag: _Candidate, reader: _Candidate) -> bool:
    """Whether `reader` only obeys a flag that another function has set."""
    if reader.role == "flag" or not flag.branch.names <= reader.branch.names:
        return False
    if (flag.branch.file, flag.branch.function) == (reader.branch.file, reader.branch.function):
        return False
    return reader.role == "loop" or reader.branch.name == "break" or scene.changes(flag.key)


def _fills(scene: Scene, picker: _Candidate, loop: _Candidate) -> bool:
    """Whether a loop runs unequally because a filter has kept unequally many items for it."""
    if (picker.role, loop.role) != ("filter", "loop") or picker.branch.file != loop.branch.file:
        return False
    is_unequal = len(set(scene.taken(picker.key))) > 1
    return is_unequal and picker.branch.line <= loop.branch.line and bool(picker.branch.names & loop.branch.names)


def _is_sure(scene: Scene, top: _Candidate) -> bool:
    if top.role == "decision":
        return scene.governs_an_open_call(top.branch)
    return not top.explained_away or (top.role == "function" and scene.is_passed_over(top.key))


def _is_independent(other: _Candidate, top: _Candidate) -> bool:
    """Whether a branch could have parted the ranks by itself. Most only differ because the first did."""
    first, branch = top.branch, other.branch
    if other.explained_away:
        return False
    if other.role == "function":  # it says whose call a decorator's branch has guarded
        return top.role != "function" and first.function != branch.function
    same_code = (first.file, first.function) == (branch.file, branch.function)
    if not same_code or other.role not in ("jump", "arm") or top.role not in ("jump", "arm", "loop"):
        return False
    if within(branch.line, first.whole) or within(first.line, branch.whole):
        return False
    if other.role == "arm" and (within(branch.line, first.skips) or within(branch.line, first.body)):
        return False
    return branch.line < first.line or (branch.loop is not None and branch.loop == first.loop)


def _parting(scene: Scene, candidate: _Candidate, world_size: int) -> Parting:
    branch = scene.pointed_at(candidate.branch)
    taken = dict(zip(scene.ranks, scene.taken(candidate.key), strict=True))
    counts = tuple(taken.get(rank, 0) for rank in range(world_size))
    return Parting(branch.line, branch.source, counts, branch.file, candidate.role, branch.condition, branch.name)


def _odd_ones(scene: Scene, top: _Candidate) -> tuple[int, ...]:
    taken = dict(zip(scene.ranks, scene.taken(top.key), strict=True))
    sides = grouped(scene.ranks, lambda rank: (taken[rank], scene.pattern(top.key, rank))).values()
    largest = max(map(len, sides))
    if sum(len(side) == largest for side in sides) > 1:
        return tuple(scene.ranks)
    return tuple(sorted(rank for side in sides if len(side) < largest for rank in side))
