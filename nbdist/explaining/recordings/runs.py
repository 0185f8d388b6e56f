"""Telling apart the runs whose files share a folder."""

from __future__ import annotations

from collections.abc import Iterable

from nbdist.explaining.recordings.files import RankFile
from nbdist.records.words import grouped

Run = dict[int, RankFile]

_CLOCKS_DIFFER_SECONDS = 120.0


def split(files: Iterable[RankFile]) -> list[Run]:
    """The latest first. Ranks cannot ask each other for a run's name, so a rank's second file begins another run."""
    runs: list[Run] = []
    newest_first = sorted(files, key=lambda each: -each.state.process.started)
    for launched in grouped(newest_first, lambda e: (e.state.process.launch, e.state.process.world_size)).values():
        run: Run = {}
        began = float("inf")
        for file in launched:
            if file.rank in run and run[file.rank].state.process == file.state.process:
                continue  # a copy
            if run and (file.rank in run or _ended_before(file, run, began)):
                runs.append(run)
                run = {}
            run[file.rank], began = file, file.state.process.started
        runs.append(run)
    # A process that only started the ranks, and never made a call itself, is no run.
    working = [
        run for run in runs if len(run) > 1 or any(f.calls or f.state.process.world_size > 1 for f in run.values())
    ]
    return [dict(sorted(run.items())) for run in sorted(working or runs, key=started, reverse=True)]


def started(run: Run) -> float:
    return min(file.state.process.started for file in run.values())


def _ended_before(file: RankFile, later: Run, began: float) -> bool:
    """A rank that made a call was alive together with all the others of its run."""
    if not file.calls:
        return file.facts.written + _CLOCKS_DIFFER_SECONDS < began
    same_host = next(reversed(later.values())).state.process.host == file.state.process.host
    return file.facts.written + (0 if same_host else _CLOCKS_DIFFER_SECONDS) < began
