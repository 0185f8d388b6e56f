"""Where ranks' values differ: first by digests, then by the numbers of only those tensors whose digests do."""

from __future__ import annotations

import cmath
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nbdist.records.diff import SHARDED, Difference, Gap, Piece, Side, Survey, Tolerance, ValueDiff, ValuePart
from nbdist.records.words import grouped

BATCH = 1 << 20  # elements that travel at once
_SETTINGS = ("mode", "attribute")  # roles

Gaps = Mapping[tuple[str, int], Sequence[Gap]]  # by path and rank, one for each piece


@dataclass(frozen=True)
class Comparison:
    """Pieces to take from one rank and hold against those of others."""

    reference: int
    others: tuple[int, ...]
    pieces: tuple[Piece, ...]


def by_digest(surveys: Mapping[int, Survey]) -> ValueDiff:
    """Its differences are provisional until `settle`."""
    tables = {rank: {entry.path: entry for entry in surveys[rank].entries} for rank in sorted(surveys)}
    paths = dict.fromkeys(path for table in tables.values() for path in table)
    parents = {entry.parent for table in tables.values() for entry in table.values()}
    differences, reordered, compared, settings = [], [], 0, 0
    caveats: dict[str, list[str]] = {}
    for path in paths:
        held = {rank: table[path] for rank, table in tables.items() if path in table}
        first = next(iter(held.values()))
        absent = _lacking(held, tables, surveys)
        cohorts = list(grouped(held, lambda rank: held[rank].cohort).values())  # noqa: B023
        if len({bool(entry.cohort) for entry in held.values()}) > 1:
            cohorts = [list(held)]  # spread on some ranks only
        alone = len(held) > 1 and len(cohorts) == len(held)
        caveat = SHARDED if alone else next((entry.caveat for entry in held.values() if entry.caveat), "")
        if caveat:
            caveats.setdefault(caveat, []).append(path)
        found = []
        for ranks in [list(held)] if alone else cohorts:
            blind = alone or any(_is_blind(held[rank]) for rank in ranks)
            alike = grouped(ranks, lambda rank: held[rank].form if blind else _likeness(held[rank]))  # noqa: B023
            sides = [Side(tuple(same), _bare(held[same[0]]) if blind else held[same[0]]) for same in alike.values()]
            if absent:
                sides.append(Side(absent, None))
            if len(sides) > 1:
                found.append(Difference(path, _ordered(sides)))
        differences += found
        has_content = path not in parents or first.elements is not None
        was_compared = has_content and len(held) > 1 and not alone and not _is_blind(first)
        if was_compared and not found and first.role in _SETTINGS and first.elements is None:
            settings += 1
        else:
            compared += bool(found) or was_compared
        if first.order and len({entry.order for entry in held.values()}) > 1:
            reordered.append(path)
    # A sharded model must not be called equal on the strength of its training flag and its layers' sizes.
    if not compared and not caveats:
        compared = settings
    other_keys = {side.entry.parent for each in differences if _has_absence(each) for side in each.sides if side.entry}
    return ValueDiff(
        tuple(tables),
        compared,
        tuple(differences),
        caveats=tuple((caveat, tuple(paths)) for caveat, paths in caveats.items()),
        reordered=tuple(path for path in reordered if path not in other_keys),
        whole=all(survey.whole for survey in surveys.values()),
    )


def _lacking(
    held: Mapping[int, ValuePart], tables: Mapping[int, Mapping[str, ValuePart]], surveys: Mapping[int, Survey]
) -> tuple[int, ...]:
    """The ranks whose lack of an entry is news: no difference in its container has said so already."""
    holder, entry = next(iter(held.items()))
    if len(held) == len(tables) or entry.parent is None:
        return ()
    form = tables[holder][entry.parent].form
    containers = {rank: table.get(entry.parent) for rank, table in tables.items() if rank not in held}
    return tuple(
        rank
        for rank, each in containers.items()
        if each and each.form == form and not each.caveat
        if surveys[rank].whole
    )


def _has_absence(difference: Difference) -> bool:
    return any(side.entry is None for side in difference.sides)


def _is_blind(entry: ValuePart) -> bool:
    return bool(entry.caveat) and not entry.digest


def _bare(entry: ValuePart) -> ValuePart:
    return dataclasses.replace(entry, text="", elements=None)


def _likeness(entry: ValuePart) -> tuple[object, ...]:
    number = entry.number
    return entry.form, entry.digest, "NaN" if number != number else number


def _ordered(sides: Iterable[Side]) -> tuple[Side, ...]:
    return tuple(sorted(sides, key=lambda side: (side.entry is None, -len(side.ranks), side.ranks)))


def comparisons(diff: ValueDiff) -> Iterator[Comparison]:
    """One rank stands for each side, and only tensors of one shape and dtype are measured."""
    wanted: dict[tuple[int, tuple[int, ...]], list[tuple[str, int]]] = {}
    for difference in diff.differences:
        reference, *rest = difference.sides
        if (entry := reference.entry) and entry.elements:
            alike = [side for side in rest if side.entry and side.entry.form == entry.form and side.entry.elements]
            if others := tuple(side.ranks[0] for side in alike):
                wanted.setdefault((reference.ranks[0], others), []).append((difference.path, entry.elements))
    for (rank, others), tensors in wanted.items():
        batch: list[Piece] = []
        size = 0
        for path, elements in tensors:
            for start in range(0, elements, BATCH):
                batch.append(Piece(path, start, min(start + BATCH, elements)))
                size += batch[-1].stop - start
                if size >= BATCH:
                    yield Comparison(rank, others, tuple(batch))
                    batch, size = [], 0
        if batch:
            yield Comparison(rank, others, tuple(batch))


def settle(diff: ValueDiff, gaps: Gaps, tolerance: Tolerance) -> ValueDiff:
    """Sides whose numbers are the reference's after all, as -0.0 is 0.0, join it."""
    differences = []
    for difference in diff.differences:
        reference, *rest = difference.sides
        measured = [dataclasses.replace(side, gap=_gap(side, reference, gaps, tolerance)) for side in rest]
        agreeing = [rank for side in measured if side.gap and not side.gap.count for rank in side.ranks]
        if others := [side for side in measured if not side.gap or side.gap.count]:
            joined = Side(tuple(sorted([*reference.ranks, *agreeing])), reference.entry)
            differences.append(Difference(difference.path, (joined, *others)))
    tolerated = len(diff.differences) - len(differences) if tolerance != Tolerance() else 0
    return dataclasses.replace(diff, differences=tuple(differences), tolerated=tolerated)


def _gap(side: Side, reference: Side, gaps: Gaps, tolerance: Tolerance) -> Gap | None:
    if not side.entry or not reference.entry:
        return None
    own, other = side.entry.number, reference.entry.number
    if own is not None and other is not None and bool not in (type(own), type(other)):
        finite = cmath.isfinite(own) and cmath.isfinite(other)
        # Unequal numbers stay so where the subtraction rounds, as between a large integer and a float.
        distance = (abs(own - other) or math.ulp(0)) if finite else math.inf
        allowed = tolerance.absolute + tolerance.relative * abs(other)
        return Gap() if finite and distance <= allowed else Gap(1, distance, (), repr(own), repr(other))
    if pieces := gaps.get((side.entry.path, side.ranks[0])):
        return dataclasses.replace(max(pieces, key=lambda gap: gap.largest), count=sum(gap.count for gap in pieces))
    return None
