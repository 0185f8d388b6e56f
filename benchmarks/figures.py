"""Alternating measurements, and how they are printed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Row = tuple[str, str]


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """One unrecorded round warms up, and the order turns round so that drift favours no side."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for index in range(rounds + 1):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            samples[name].append(sides[name]())
    return {name: values[1:] for name, values in samples.items()}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: Sequence[float], scale: float, unit: str) -> str:
    """The median, and the quartiles."""
    low, middle, high = (value * scale for value in statistics.quantiles(values, n=4, method="inclusive"))
    digits = 0 if abs(middle) >= 100 else 1 if abs(middle) >= 10 else 2
    return f"{middle:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f})"


def verdict(ratio: float, most: float) -> str:
    return f"{ratio:.3f}x, {'met' if ratio <= most else 'MISSED'} (at most {most:g}x)"


def compare(ours: Sequence[float], theirs: Sequence[float], scale: float, unit: str, most: float) -> str:
    ratio = statistics.median(ours) / statistics.median(theirs)
    return f"{spread(ours, scale, unit)} beside {spread(theirs, scale, unit)}: {verdict(ratio, most)}"
