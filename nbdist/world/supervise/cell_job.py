"""Supervising the user's code: watch, stop, collect evidence, recover.

Interrupt, timeout, mismatch, exception and death all stop a cell in the same way.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from nbdist.diagnosis import waits
from nbdist.records import messages
from nbdist.records.calls import GoAhead
from nbdist.records.evidence import Evidence
from nbdist.records.frames import Stack
from nbdist.records.messages import Task
from nbdist.records.recovery import GiveEvidence, Recover
from nbdist.records.setting import Setting
from nbdist.records.status import Live, Status
from nbdist.records.words import name_ranks, sentence
from nbdist.report import Report
from nbdist.world.rank_set import RankSet
from nbdist.world.supervise import dumps, live, outcome
from nbdist.world.supervise.job import GRACE_SECONDS, Job

_POLL_SECONDS = 0.2
_LONG_CELL_SECONDS = 2.0  # from then on, polls come half as often
_HURRIED_POLL_SECONDS = 0.02
_STEADY_SECONDS = 0.15  # a hang must look the same in two polls this far apart
_PEERS_MAY_RAISE_SECONDS = 0.5
_LATECOMER_SECONDS = 0.7  # for the last members of a refused call, so that the minority can be told
_SNAPSHOT_SECONDS = 0.2
_TIMEOUT_KILL_SECONDS = 3.0
_RECOVERY_SECONDS = 5.0


class CellJob(Job):
    def __init__(
        self,
        rank_set: RankSet,
        task: Task,
        ranks: Collection[int],
        timeout: float | None,
        collective_timeout: float | None,
        setting: Setting,
    ) -> None:
        super().__init__(rank_set, task, ranks, timeout)
        self.report: Report | None = None
        self.began = time.time()
        self.setting = setting
        self.cause: Any = ""
        self.limit = 0.0
        self.statuses: dict[int, Status] = {}
        self.snapshot: dict[int, Status] = {}  # deep, from the moment of failure
        self.gone: dict[int, Any] = {}
        self.evidence: dict[int, Evidence] = {}
        self.asked_at: dict[int, float] = {}  # of the poll that each rank has yet to answer
        self.changed_at: dict[int, float] = {}
        self._collective_timeout = collective_timeout
        self._as_of: dict[int, float] = {}  # when the poll behind each status was sent
        self._deep: dict[int, Status] = {}
        self._mute: list[int] = []  # did not answer the last deep poll
        self._next_poll = self.started + _HURRIED_POLL_SECONDS
        self._first_seen: dict[str, float] = {}
        self._suspected: tuple[object, float] = (None, 0.0)
        self._tried: set[tuple[int, int]] = set()
        self._stack_requests: list[Future[dict[int, Status]]] = []

    def live(self) -> Live:
        """Safe on any thread."""
        return live.picture(self)

    def request_stacks(self) -> Future[dict[int, Status]]:
        """Every living rank's stacks and threads, without disturbing it. Safe on any thread."""
        request: Future[dict[int, Status]] = Future()
        self._stack_requests.append(request)
        if self.stopping or self.finished.is_set():
            self._answer_stack_requests(self.snapshot)
        self._wake()
        return request

    def _run(self) -> None:
        while not (cause := self._verdict()):
            if self._stack_requests:
                self._answer_stack_requests(self._take_snapshot())
            if time.monotonic() >= self._next_poll:
                self._poll()
            self._listen(min(self._next_poll - time.monotonic(), 0.1))
        if cause != "ok":
            self.cause = cause
            self._stop()
            self._recover()
        self._answer_stack_requests(self.snapshot)
        self._conclude()

    def _conclude(self) -> None:
        if not self.answered.is_set():
            for transcript in self.rank_set.transcripts:
                transcript.flush()
            self.report = outcome.report_of(self)

    def _answer_stack_requests(self, snapshot: dict[int, Status]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._stack_requests.pop().set_result(snapshot)

    # Watching

    def _handle(self, rank: int, message: Any) -> None:
        super()._handle(rank, message)
        now = time.monotonic()
        if isinstance(message, messages.Polled) and message.job == self.task.job:
            before = self.statuses.get(rank)
            if before and before.running != message.status.running and rank not in self.done:
                self.changed_at[rank] = now
            if message.deep:
                self._deep[rank] = message.status
            elif message.asked:
                self.statuses[rank], self._as_of[rank] = message.status, self.asked_at.pop(rank, 0.0)
            else:
                self._next_poll = now  # a call was refused
        elif isinstance(message, messages.Dumped) and rank not in self._deep:
            stack, threads = dumps.parse(message.dump)
            self._deep[rank] = Status(rank, stack=stack or self._last_stack(rank), threads=threads)
        elif isinstance(message, (messages.Done, messages.Prompt, messages.Exited)):
            self.changed_at[rank] = now
            self._next_poll = min(self._next_poll, now + _HURRIED_POLL_SECONDS)

    def _last_stack(self, rank: int) -> Stack:
        return self.statuses[rank].stack if rank in self.statuses else ()

    def _poll(self) -> None:
        now = time.monotonic()
        for rank in self.rank_set.alive:
            if rank not in self.asked_at:
                self.asked_at[rank] = now
                self.rank_set.send([rank], messages.Poll(self.task.job))
        brewing = (self._first_seen or self._suspected[0]) and not self.prompts
        usual = _POLL_SECONDS * (2 if now - self.started > _LONG_CELL_SECONDS else 1)
        self._next_poll = now + (2 * _HURRIED_POLL_SECONDS if brewing or not self.unfinished else usual)

    def _verdict(self) -> str:
        """Why the cell ends now, or nothing."""
        if any(rank in self.rank_set.dead and rank not in self.done for rank in self.ranks):
            return "crash"
        raised = any(done.state != "ok" for done in self.done.values())
        if not (self.unfinished or raised or self._has_open_calls()):
            return "ok"
        if self.interrupts:
            return "exception" if raised else "interrupt"
        if any(prompt.kind == "debugger" for prompt in list(self.prompts.values())):
            return ""  # a failure elsewhere must not end the user's session
        statuses = {rank: status for rank, status in self.statuses.items() if rank not in self.rank_set.dead}
        if raised:
            computing = [rank for rank in self.unfinished if self._is_computing(rank, self._since("raised"))]
            return (
                "" if computing and time.monotonic() - self._since("raised") < _PEERS_MAY_RAISE_SECONDS else "exception"
            )
        if refused := waits.refused_calls(statuses):
            expected = waits.absent_from(refused)
            late = expected & set(self.unfinished) or expected - set(refused[0].missing) - set(self.rank_set.dead)
            return "" if late and time.monotonic() - self._since("refused") < _LATECOMER_SECONDS else "refusal"
        if self._hang_is_certain(statuses) and not self._try_going_ahead(statuses):
            return "hang"
        return self._overdue(statuses)

    def _since(self, event: str) -> float:
        return self._first_seen.setdefault(event, time.monotonic())

    def _is_computing(self, rank: int, since: float) -> bool:
        """Unless a fresh status shows it waiting for a rank that has ended."""
        status = self.statuses.get(rank)
        fresh = status and self._as_of[rank] >= since
        return not (status and fresh and any(w.blocking and set(w.missing) & set(self.done) for w in status.waits))

    def _has_open_calls(self) -> bool:
        for rank, done in self.done.items():
            if done.open_calls and rank not in self.rank_set.dead:
                if self._as_of.get(rank, 0) < self.changed_at[rank]:
                    return True
                if any(w.refused or (w.main and not w.call.is_point_to_point) for w in self.statuses[rank].waits):
                    return True
        return False

    def _hang_is_certain(self, statuses: dict[int, Status]) -> bool:
        """Statuses are taken at different moments. Two equal rounds prove that they all held at once."""
        dead = set(self.rank_set.dead)
        if not waits.hopeless_waits(statuses, dead):
            self._suspected = (None, 0.0)
            return False
        halted = sorted(waits.halted_ranks(statuses, dead) - dead)
        picture = [(rank, statuses[rank].progress) for rank in halted] or True
        if picture != self._suspected[0]:
            self._suspected = (picture, time.monotonic())
        # A rank that has just raised looks finished until its Done arrives.
        settled = all(rank in self.done or rank not in self.ranks or statuses[rank].waits for rank in halted)
        return settled and all(self._as_of[rank] > self._suspected[1] + _STEADY_SECONDS for rank in halted)

    def _try_going_ahead(self, statuses: dict[int, Status]) -> bool:
        hopeless = waits.hopeless_waits(statuses, set(self.rank_set.dead))
        lanes = waits.lanes_worth_trying(hopeless)
        calls = {(wait.lane, wait.call.serial) for wait in hopeless if wait.lane in lanes}
        if calls <= self._tried:
            return False
        self._tried |= calls
        self._suspected = (None, 0.0)
        self.rank_set.send(self.rank_set.alive, GoAhead(lanes))
        return True

    def _overdue(self, statuses: dict[int, Status]) -> str:
        if self._past_timeout():
            self.limit = self.timeout or 0
            return "timeout"
        for wait in (wait for status in statuses.values() for wait in status.waits if wait.blocking and wait.missing):
            limit = self._collective_timeout or wait.limit
            counts = wait.main or not wait.call.is_point_to_point
            if counts and limit and min(wait.seconds, time.monotonic() - self._last_prompt) > limit:
                self.limit = limit
                return "collective_timeout"
        return ""

    def _take_snapshot(self) -> dict[int, Status]:
        def silent() -> list[int]:
            return [rank for rank in self.rank_set.alive if rank not in self._deep]

        def listen_for(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while silent() and time.monotonic() < deadline:
                self._listen(deadline - time.monotonic())

        self._deep = {}
        self.rank_set.send(self.rank_set.alive, messages.Poll(self.task.job, deep=True))
        listen_for(_SNAPSHOT_SECONDS)
        self._mute = silent()
        for rank in self._mute:
            self.rank_set.links[rank].request_dump()
        listen_for(_SNAPSHOT_SECONDS)
        return {rank: Status(rank, stack=self._last_stack(rank)) for rank in silent()} | self._deep

    # Stopping

    def _stop(self) -> None:
        rank_set, job = self.rank_set, self.task.job
        self.gone = {rank: "finished" if rank in self.ranks else "idle" for rank in range(rank_set.size)}
        self.gone = {rank: why for rank, why in self.gone.items() if rank not in self.unfinished}
        self.gone |= dict.fromkeys(list(rank_set.dead), "dead")
        self.snapshot = self._take_snapshot()
        if self.cause in ("hang", "refusal"):
            for rank in self._mute:  # the verdict rests on what they said last
                if rank in self.statuses:
                    self.snapshot[rank] = dataclasses.replace(self.statuses[rank], stack=self.snapshot[rank].stack)
        self.stopping = True
        self._answer_stack_requests(self.snapshot)
        rank_set.send(rank_set.alive, messages.Stop(job))
        given_up: set[int] = set()
        told = False

        def meanwhile(waited: float) -> None:
            nonlocal told
            gone = set(range(rank_set.size)) if waited > GRACE_SECONDS / 2 else {*rank_set.dead.copy(), *self._mute}
            if gone - given_up:
                given_up.update(gone)
                rank_set.send(rank_set.alive, messages.Gone(job, tuple(gone)))
            late = sentence(name_ranks(self.unfinished, "has", "have"))
            if self.cause.endswith("timeout"):
                if waited > GRACE_SECONDS / 2 and not told:
                    told = True
                    self._notice(f"Timed out. {late} not stopped, and will be killed.")
                if waited > _TIMEOUT_KILL_SECONDS:
                    self._kill(self.unfinished)
            elif self.cause != "interrupt":
                if waited > GRACE_SECONDS and not self._kill_wanted:
                    self._report_early()
            elif waited > GRACE_SECONDS and not told and not self._kill_wanted:
                told = True
                self._notice(f"{late} not stopped. Interrupt again to kill it, which loses its variables.")

        self._await(self.ranks, self.done, meanwhile)
        rank_set.send(rank_set.alive, messages.Gone(job, tuple(rank_set.dead.copy())))

    def _report_early(self) -> None:
        """The user gets the cause now. Recovery goes on when the late ranks stop."""
        if not self.answered.is_set():
            self._conclude()
            self._publish()

    def _recover(self) -> None:
        def meanwhile(waited: float) -> None:
            if waited > _RECOVERY_SECONDS:
                self._report_early()

        rank_set = self.rank_set
        calls = {rank: tuple(wait.call for wait in status.waits) for rank, status in self.snapshot.items()}
        asked = {rank: GiveEvidence(calls.get(rank, ()), rank in self.ranks) for rank in rank_set.alive}
        found: dict[int, Evidence] = self._values(self._ask_all(asked, meanwhile))
        self.evidence = {rank: each for rank, each in found.items() if rank in self.ranks}
        spoiled = {key for each in found.values() for key in each.spoiled_groups}
        # A twin needs every member, so none is made for a group that one lacks or has died in.
        twins = frozenset(key for key in spoiled if all(r in found and key in found[r].groups for r in _members(key)))
        rank_set.generation += 1
        count = max((each.group_count for each in found.values()), default=0)
        mid_step = any(each.mid_step for each in found.values())
        unequal_syncs = len({each.buffer_syncs for each in found.values()}) > 1
        renewal = dict.fromkeys(rank_set.alive, Recover(rank_set.generation, twins, count, mid_step, unequal_syncs))
        self._values(self._ask_all(renewal, meanwhile))

    def _values(self, replies: dict[int, messages.Done]) -> dict[int, Any]:
        for rank, reply in replies.items():
            if error := reply.exception:
                self._notice(f"Rank {rank} did not recover ({error.type}: {error.message}). Use %dist_reset.")
        return {rank: reply.value for rank, reply in replies.items() if reply.state == "ok"}


def _members(group_key: str) -> list[int]:
    return [int(rank) for rank in group_key.rpartition("/")[2].split(",")]
