"""A supervised cell's records, turned into its report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.diagnosis import silent, verdict
from nbdist.records.outcome import Finding, RankOutcome
from nbdist.records.status import Cause, Status
from nbdist.records.words import name_ranks, sentence
from nbdist.report import Report
from nbdist.world.supervise import dumps

if TYPE_CHECKING:
    from nbdist.world.supervise.cell_job import CellJob

_STATUS = {"": "ok", "timeout": "timeout", "collective_timeout": "timeout", "interrupt": "interrupted"}


def report_of(job: CellJob) -> Report:
    dead = job.rank_set.dead.copy()
    crashed = [rank for rank in job.ranks if rank in dead and rank not in job.killed and rank not in job.done]
    ranks = tuple(_rank(job, rank, bool(crashed)) for rank in range(job.rank_set.size))
    summaries = {rank: done.summary for rank, done in job.done.items()}
    findings: list[Finding] = []
    if job.cause:
        raised = [rank for rank in job.done if ranks[rank].exception]
        cause: Cause = "crash" if crashed and job.cause == "exception" else job.cause
        statuses = job.snapshot
        if cause in ("refusal", "hang") and (masked := [rank for rank in raised if job.done[rank].masked]):
            # Their calls were only clean-up after the real fault.
            cause, statuses = "exception", {rank: each for rank, each in statuses.items() if rank not in masked}
        findings = verdict.explain(
            verdict.Failure(cause, ranks, statuses, job.gone, crashed, raised, job.evidence, job.limit, job.setting)
        )
    findings += silent.explain(summaries)
    if not job.cause:
        findings += silent.straggler(summaries, job.seconds, job.setting)
    status = _STATUS.get(job.cause, "error")
    return Report(status, job.rank_set.size, tuple(findings), ranks, job.seconds, job.began, _aftermath(job, ranks))


def _rank(job: CellJob, rank: int, peer_crashed: bool) -> RankOutcome:
    ready, exited, done = job.rank_set.ready[rank], job.rank_set.dead.get(rank), job.done.get(rank)
    seen = job.snapshot.get(rank) or (job.statuses.get(rank) if job.cause else None) or Status(rank)
    stack, threads, exception = seen.stack, seen.threads, done.exception if done else None
    if exited:
        state = "dead"
        last, others = dumps.parse(exited.dump) if rank in job.ranks else ((), ())
        stack, threads = last or stack, others or threads
    elif rank not in job.ranks:
        state = "idle"
    elif done is None:
        state = "interrupted"
    elif exception and peer_crashed and exception.is_lost_connection():
        state, stack, exception = "released", exception.frames, None
    else:
        state, stack = done.state, exception.frames if exception else stack or done.stack
    return RankOutcome(
        rank,
        ready.pid,
        state,
        exception,
        ready.host,
        death=exited.reason if exited else "",
        signal=exited.signal if exited else "",
        lost=bool(exited and exited.lost),
        busy=rank in job.unfinished,
        stack=stack,
        threads=threads,
        collectives=done.summary.collectives if done else seen.collectives * (rank in job.ranks),
        recent=job.evidence[rank].recent if rank in job.evidence else (),
        output=job.rank_set.transcripts[rank].excerpt() if rank in job.ranks else "",
    )


def _aftermath(job: CellJob, ranks: tuple[RankOutcome, ...]) -> str:
    if not job.cause:
        return ""
    told = []
    if job.cause == "refusal" and not any(each.spoiled_groups for each in job.evidence.values()):
        told.append("No data was sent.")
    released = [each.rank for each in ranks if each.state == "released"]
    if released and job.cause in ("exception", "crash"):
        told.append(f"{sentence(name_ranks(released, 'was', 'were'))} waiting, and got released.")
    if job.killed:
        told.append(f"{sentence(name_ranks(job.killed))} did not stop and had to be killed.")
    if not job.setting.ranks_live_on:
        return " ".join(told)
    if busy := [each.rank for each in ranks if each.busy]:
        told.append(f"{sentence(name_ranks(busy, 'has', 'have'))} not stopped yet, and the next cell will wait.")
    dead = [each.rank for each in ranks if each.state == "dead"]
    living = [each.rank for each in ranks if each.state != "dead"]
    if not dead:
        told.append("All ranks are alive and keep their variables.")
        return " ".join(told)
    told.append(f"The variables of {name_ranks(dead)} are lost.")
    if living:
        keeps = name_ranks(living, "keeps its own and still answers", "keep their own and still answer")
        told.append(f"{sentence(keeps)} --ranks cells and %dist_pull.")
    return " ".join([*told, "%dist_reset starts a whole world again."])
