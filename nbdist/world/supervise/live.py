"""A running cell as one row for each rank."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from nbdist.diagnosis.describe import doing
from nbdist.records.frames import innermost_user_frame
from nbdist.records.status import Live, LiveRank, Status

if TYPE_CHECKING:
    from nbdist.world.supervise.cell_job import CellJob


def picture(job: CellJob) -> Live:
    return Live(tuple(_row(job, rank) for rank in range(job.rank_set.size)), job.seconds, job.timeout, job.stopping)


def _row(job: CellJob, rank: int) -> LiveRank:
    now = time.monotonic()
    status, done, prompt = job.statuses.get(rank) or Status(rank), job.done.get(rank), job.prompts.get(rank)
    wait = next((each for each in status.waits if each.blocking and each.main), None)
    stack, seconds = status.stack, now - job.changed_at.get(rank, job.started)
    if rank in job.rank_set.dead:
        state, wait = "dead", None
    elif rank not in job.ranks:
        state = "idle"
    elif done:
        state, wait = "done" if done.state == "ok" else done.state, None
        stack = done.exception.frames if done.exception else done.stack
    elif prompt and prompt.kind == "debugger":
        state, stack, wait = "debugging", prompt.stack, None
    else:
        state, seconds = ("waiting", wait.seconds) if wait else ("running", seconds)
    return LiveRank(
        rank,
        state,
        seconds,
        innermost_user_frame(stack),
        op=wait.call.op if wait else "",
        purpose=doing(wait.call) if wait else "",
        waiting_for=wait.missing if wait else (),
        collectives=done.summary.collectives if done else status.collectives * (rank in job.ranks),
        memory=status.memory,
        device_memory=status.device_memory,
        answering=now - job.asked_at.get(rank, now) < 1,
    )
