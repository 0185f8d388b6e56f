"""What checking adds to a collective among more ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator

from benchmarks.figures import Row
from benchmarks.overhead import added_to_all_reduce, checked, torchrun


def measure() -> Iterator[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"
    for size in (4, 8, 16):
        with checked(size) as ours, torchrun(size) as plain:
            yield added_to_all_reduce(size, ours, plain, 5)
