"""What `nbdist record` adds to collectives and to training steps, beside plain torchrun."""

from __future__ import annotations

import functools
import operator
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Row, alternate, compare, spread, verdict
from benchmarks.overhead import torchrun


def measure() -> Iterator[Row]:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        with torchrun(2, "-m", "nbdist", "record", folder) as recorded, torchrun(2) as plain:
            sides = {"recorded": recorded, "plain": plain}
            with torchrun(2, TORCH_DISTRIBUTED_DEBUG="DETAIL") as detail:
                three = {**sides, "detail": detail}
                times = alternate({name: functools.partial(side, "all_reduce") for name, side in three.items()}, 15)
            ours, theirs = (list(map(operator.sub, times[name], times["plain"])) for name in ("recorded", "detail"))
            label = f"Added by recording to a {spread(times['plain'], 1e6, 'us')} all_reduce, beside DETAIL"
            yield label, compare(ours, theirs, 1e6, "us", 0.1)
            for label, name in (("DDP", "ddp_step"), ("FSDP2", "fsdp_step")):
                times = alternate({side: functools.partial(run, name) for side, run in sides.items()}, 31)
                ratio = statistics.median(map(operator.truediv, times["recorded"], times["plain"]))
                steps = f"{spread(times['recorded'], 1e3, 'ms')} beside {spread(times['plain'], 1e3, 'ms')}"
                yield f"Recorded {label} step, beside torchrun", f"{steps}: {verdict(ratio, 1.01)}"
        largest = max(path.stat().st_size for path in Path(folder).rglob("*.json"))
        yield "A rank's recording", f"{largest / 1e3:.0f} kB"
