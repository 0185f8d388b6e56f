"""The headline ratios, from fewer rounds."""

from __future__ import annotations

import os
from collections.abc import Iterator

from benchmarks import overhead, steady
from benchmarks.figures import Row


def measure() -> Iterator[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"
    with overhead.checked(2) as ours, overhead.torchrun(2) as plain:
        yield overhead.added_to_all_reduce(2, ours, plain, 11)
        yield from overhead.steps(ours, plain, 11)
    yield steady.counted_loop()
