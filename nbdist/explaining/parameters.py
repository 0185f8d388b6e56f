"""Which of a model's parameters an element count fits. Reads shapes only, so the model may be on the meta device."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.errors import UsageError
from nbdist.records.calls import Call, Shape
from nbdist.records.words import grouped, quoted
from nbdist.report import Report

_MOST_COUNTS = 3
_USUAL_SHARDS = (2, 4, 8, 16, 32, 64)
_SMALLEST_GUESS = 1024  # a smaller count fits some shard or run of parameters by chance


@dataclass(frozen=True)
class Unit:
    """What a framework may send as one tensor: a parameter, or all of a module's."""

    name: str
    shapes: tuple[Shape, ...]
    trained: bool = True

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes))

    def shard_counts(self, parts: int) -> set[int]:
        """Flattened and then padded, as by ZeRO and FSDP; or each padded by itself, flat or in rows, as by FSDP2."""
        flat = sum(_ceiling(math.prod(shape), parts) for shape in self.shapes)
        rows = sum(_ceiling(shape[0], parts) * math.prod(shape[1:]) for shape in self.shapes if shape)
        return {_ceiling(self.count, parts), flat, rows}


def of_model(model: Any) -> list[Unit]:
    if isinstance(model, type) or not callable(getattr(model, "named_parameters", None)):
        raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    # ZeRO-3 empties a parameter, and keeps its shape beside it.
    return [
        Unit(name, (tuple(getattr(each, "ds_shape", each.shape)),), each.requires_grad)
        for name, each in model.named_parameters()
    ]


def with_fits(report: Report, parameters: Sequence[Unit]) -> Report:
    if not report.findings:
        return report
    root, *others = report.findings
    counts = list(dict.fromkeys(filter(None, map(_count_and_parts, root.calls))))[:_MOST_COUNTS]
    said = [_fits(count, parts, parameters, report.world_size) for count, parts in counts]
    said = said or ["There is no element count to match with the model's parameters."]
    root = dataclasses.replace(root, message="\n".join([root.message, *said]))
    return dataclasses.replace(report, findings=(root, *others))


def _count_and_parts(call: Call) -> tuple[int, int] | None:
    """A rank's own elements, and into how many parts the whole is cut."""
    sizes = [sum(map(math.prod, shapes)) for shapes in (call.shapes, call.other_shapes)]
    if not any(sizes):
        return None
    own, whole = min(filter(None, sizes)), max(sizes)
    return (own, whole // own) if whole % own == 0 and call.primitive != "all_to_all" else (sizes[0] or own, 1)


def _fits(count: int, parts: int, parameters: Sequence[Unit], world_size: int) -> str:
    amount = f"{count} elements" if parts == 1 else f"{parts} parts of {count} elements"
    fit = next(_candidates(count, parts, parameters, world_size), None)
    return f"In the model, {amount} fit {fit}." if fit else f"In the model, {amount} fit no parameter or module."


def _candidates(count: int, parts: int, parameters: Sequence[Unit], world_size: int) -> Iterator[str]:
    """The plainest reading first."""
    for units, label in ((parameters, ""), (_modules(parameters), "the parameters of ")):
        if fitting := [unit for unit in units if count in unit.shard_counts(parts) and unit.count >= count]:
            yield label + _described(fitting, count, parts)
    if count < _SMALLEST_GUESS:
        return
    if run := _run_of(count * parts, [each for each in parameters if each.trained]):
        yield f"the {len(run)} neighbours from `{run[0].name}` to `{run[-1].name}`, as in one bucket of gradients"
    for guess in dict.fromkeys((max(world_size, 2), *_USUAL_SHARDS)) if parts == 1 else ():
        if fitting := [each for each in parameters if count in each.shard_counts(guess)]:
            yield _described(fitting, count, guess)
        elif fitting := [each for each in parameters if count in {n * guess for n in each.shard_counts(guess)}]:
            yield f"{quoted([each.name for each in fitting], 4)}, padded to split evenly over {guess} ranks"


def _described(units: Sequence[Unit], count: int, parts: int) -> str:
    exact = [unit for unit in units if unit.count == count * parts]
    units = exact or units
    names = quoted([unit.name for unit in units], 4)
    if parts == 1:
        return f"{names}, whole"
    padding = "" if exact else f" and padded from {units[0].count} to {count * parts}"
    return f"{names}, sharded over {parts} ranks{padding}"


def _modules(parameters: Sequence[Unit]) -> list[Unit]:
    held: dict[str, list[Unit]] = {"the whole model": list(parameters)}
    for each in parameters:
        for owner in itertools.accumulate(each.name.split(".")[:-1], lambda outer, inner: f"{outer}.{inner}"):
            held.setdefault(owner, []).append(each)
    # FSDP's root holds what is left once the numbered layers have been wrapped.
    held["the model outside its layers"] = [p for p in parameters if not any(map(str.isdigit, p.name.split(".")))]
    held["the trained part of the model"] = [each for each in parameters if each.trained]
    distinct = grouped(held, lambda name: tuple(each.name for each in held[name]))
    return [Unit(names[0], tuple(each.shapes[0] for each in held[names[0]])) for names in distinct.values()]


def _run_of(count: int, parameters: Sequence[Unit]) -> Sequence[Unit]:
    """The last consecutive parameters that add up to `count`: backward reaches those first."""
    totals = list(itertools.accumulate((each.count for each in parameters), initial=0))
    index_of = {total: index for index, total in enumerate(totals)}
    ends = (end for end in reversed(range(len(totals))) if totals[end] - count in index_of)
    end = next(ends, None)
    return [] if end is None else parameters[index_of[totals[end] - count] : end]


def _ceiling(count: int, parts: int) -> int:
    return -(-count // parts)
