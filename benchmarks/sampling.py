"""What the sampler behind `%dist_profile` costs a cell that never lets go of the GIL."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import nbdist
from benchmarks.figures import Row, spread, verdict

# While the sampler's thread runs it holds the GIL, so its CPU time is taken from the cell.
CELL = """
import threading, time

def busy(depth):
    if depth:
        return busy(depth - 1)
    thread = next(each for each in threading.enumerate() if each.name == "nbdist-sampler")
    clock = time.pthread_getcpuclockid(thread.ident)
    before, end = time.clock_gettime(clock), time.perf_counter() + 2
    while time.perf_counter() < end:
        pass
    return (time.clock_gettime(clock) - before) / 2

share = busy(60)
"""


def measure() -> Iterator[Row]:
    shares = []
    with nbdist.World(1, namespace={"__name__": "__main__"}) as world:
        for _ in range(5):
            world.run(CELL)
            shares += world.pull("share")
    figure = f"{spread(shares, 100, '%')}: {verdict(statistics.median(shares), 0.01)}"
    yield "The sampler's CPU time as a share of a cell's time, 60 frames deep", figure
