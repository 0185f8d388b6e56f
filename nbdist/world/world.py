"""A set of persistent ranks: what the magics and launchers drive."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from nbdist import report as reports
from nbdist.errors import DistributedError, UsageError
from nbdist.records.messages import Checks, Done, Task
from nbdist.records.words import grouped, name_ranks, rank_ranges, sentence
from nbdist.report import Report
from nbdist.wire.namespace import names, pickling
from nbdist.wire.namespace.pickling import Parcel
from nbdist.world import cells, host, options
from nbdist.world.console.driver import Driver, on_interrupt
from nbdist.world.console.terminal import Console, default_console
from nbdist.world.launch import placement, start
from nbdist.world.options import Options
from nbdist.world.rank_set import RankSet
from nbdist.world.supervise.cell_job import CellJob
from nbdist.world.supervise.job import Job
from nbdist.world.sync import Pulled, Sync

Ranks = int | str | Collection[int] | None


class World:
    """Ranks that share a process group and keep their variables until `close`.

    >>> with World(2) as world:
    ...     world.run("x = torch.ones(1); dist.all_reduce(x)")
    ...     world.pull("x.item()")

    Keyword options are those of `%dist_init`, with underscores. The ranks see `namespace`, which by default
    is the notebook's or the main script's.
    """

    def __init__(self, n: int | None = None, *, namespace: dict[str, Any] | None = None, **settings: Any) -> None:
        self._open(options.resolve(settings, {"num_processes": n}), namespace, default_console())

    @classmethod
    def _with(cls, settings: Options, namespace: dict[str, Any] | None, console: Console) -> World:
        world = cls.__new__(cls)
        world._open(settings, namespace, console)
        return world

    def _open(self, settings: Options, namespace: dict[str, Any] | None, console: Console) -> None:
        self._options, self._console = settings, console
        self._namespace = host.namespace() if namespace is None else namespace
        self._plan = placement.plan(settings)
        self._rank_set = RankSet(len(self._plan.devices), settings.log_dir)
        self._driver = Driver(self._rank_set, console)
        self._job: Job | None = None
        self._cells = self._flags = 0
        self._names: dict[int, tuple[str, ...]] = {}  # each rank's variables, for completion
        self._failure: Report | None = None  # while the ranks still hold its frames
        self._last_failure: Report | None = None
        self._last_ranks: tuple[int, ...] = ()
        self._busy = threading.Lock()
        self._closed, self._pid = False, os.getpid()
        self._interrupted = False
        atexit.register(self.close)
        try:
            with self._turn():
                self._start()
        except BaseException:
            self._close(gently=False)
            raise

    def _start(self) -> None:
        def meanwhile() -> None:
            self._driver.show_events(0)
            if self._interrupted:
                raise KeyboardInterrupt

        self._plan = start.start(self._rank_set, self._options, self._plan, self._namespace, self._console, meanwhile)
        self._sync = Sync(self._namespace, self.size, forked=self._plan.start_method == "fork")
        for notice in dict.fromkeys(
            [*self._plan.notices, *(n for r in self._rank_set.ready.values() for n in r.notices)]
        ):
            self._console.notice(notice)
        if settings := host.autoreload():
            self._ask("execution.cells:prepare_autoreload", (settings,), self._rank_set.alive)

    @property
    def size(self) -> int:
        return self._rank_set.size

    def run(
        self,
        code: str,
        *,
        ranks: Ranks = None,
        timeout: float | str | None = None,
        check: bool | None = None,
        check_finite: bool | None = None,
    ) -> Report:
        """Run a cell. Raises DistributedError if it fails, or KeyboardInterrupt."""
        settings = options.override(self._options, {"timeout": timeout, "check": check, "check_finite": check_finite})
        return self._run(cells.prepare(code), ranks, settings)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a function on every rank, and return the results by rank."""
        with self._turn():
            ranks = self._select(None)
            try:
                parcel = pickling.pack((function, args, kwargs), self._namespace)
            except Exception as error:
                raise UsageError(f"The function or an argument cannot be sent to the ranks: {error}.") from None
            self._update(names.Usage(needs=set(parcel.reads), in_functions=set(parcel.reads)), ranks)
            return self._results(
                self._execute("execution.cells:function", (parcel,), ranks, self._options), "The result"
            )

    def push(self, *variables: str | Mapping[str, Any], **values: Any) -> None:
        """Set variables on the living ranks: by their names in the namespace, as a mapping, or as keywords."""
        for each in variables:
            if isinstance(each, str) and each not in self._namespace:
                raise UsageError(f"There is no variable `{each}` to push.")
            values |= {each: self._namespace[each]} if isinstance(each, str) else dict(each)
        with self._turn():
            ranks = self._select(self._rank_set.alive)
            self._follow_surroundings()
            self._sync.push(values, ranks, self._deliver)

    def pull(self, expression: str, *, ranks: Ranks = None) -> list[Any]:
        """An expression's value on each rank, with tensors on the CPU. A dead rank's is None."""
        prepared = cells.prepare_expression(expression)
        with self._turn():
            chosen = self._select(self._rank_set.alive if ranks is None else ranks)
            self._update(prepared.usage, chosen)
            job = self._execute("execution.cells:expression", (prepared.cell,), chosen, self._options, is_cell=False)
            values = dict(zip(chosen, self._results(job, f"`{expression.strip()}`"), strict=True))
            if ranks is None and len(chosen) < self.size:
                self._console.notice(f"{sentence(name_ranks(self._rank_set.dead, 'is', 'are'))} dead, and gave None.")
            return Pulled(values.get(rank) for rank in (range(self.size) if ranks is None else chosen))

    def interrupt(self) -> None:
        """Stop what is running, from any thread. A second call kills ranks that have not stopped."""
        self._interrupted = True
        if (job := self._job) and not job.finished.is_set():
            job.interrupt()

    def close(self) -> None:
        """Stop the ranks. Harmless when they are stopped already."""
        self._close(gently=self._job is None or self._job.finished.is_set())

    def __enter__(self) -> World:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<World of {self.size} ranks{', closed' * self._closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a World stays in the process that started it")

    # For the rest of nbdist

    def _run(self, prepared: cells.Prepared, ranks: Ranks, settings: Options) -> Report:
        with self._turn():
            chosen = self._select(ranks)
            self._update(prepared.usage, chosen)
            self._flags |= prepared.cell.flags | host.future_flags()
            cell = dataclasses.replace(prepared.cell, autoreload=host.autoreload(), flags=self._flags)
            job = self._execute("execution.cells:cell", (cell,), chosen, settings)
            assert job.report
            return job.report

    def _probe(
        self,
        action: str,
        *args: Any,
        ranks: Ranks = None,
        timeout: float | None = None,
        uses: names.Usage | None = None,
    ) -> dict[int, Done]:
        """Call `nbdist.rank.<module>:<function>(rank, *args)` on idle ranks, where it may issue no collective.

        A rank that died, or is still busy after `timeout`, is missing from the result.
        """
        with self._turn():
            chosen = self._select(self._rank_set.alive if ranks is None else ranks)
            if uses:
                self._update(uses, chosen)
            return self._ask(action, args, chosen, timeout)

    def _debug(self) -> None:
        """Post-mortem on the last failure, starting at the blamed rank."""
        with self._turn():
            failure = self._failure
            held = (
                [r.rank for r in failure.ranks if r.state in ("raised", "released", "interrupted")] if failure else []
            )
            held = [rank for rank in held if rank not in self._rank_set.dead]
            if not failure or not held:
                raise UsageError("There is no failure to debug: no rank was stopped in the last distributed cell.")
            blamed = [rank for finding in failure.findings[:1] for rank in finding.ranks if rank in held]
            for done in self._ask("execution.prompts:post_mortem", (), held, first_rank=(blamed or held)[0]).values():
                if done.exception:
                    raise UsageError(done.exception.message)

    # Internals

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One request at a time, with SIGINT passed on to it."""
        if self._closed or os.getpid() != self._pid:
            raise UsageError(
                "These ranks have been shut down." if self._closed else "A rank cannot drive its own world."
            )
        try:
            with on_interrupt(lambda *_: self.interrupt()), self._exclusively():
                self._await_late_ranks()
                yield
        except DistributedError as error:
            if self._interrupted:  # it must not be lost because the cell failed at the same moment
                raise KeyboardInterrupt from error
            raise
        if self._interrupted:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise UsageError("The ranks are busy with another request. Wait for it, or interrupt it.")
        try:
            self._interrupted = False
            yield
        finally:
            if self._job and self._job.finished.is_set():
                self._job = None  # with the values that it carried
            self._busy.release()

    def _await_late_ranks(self) -> None:
        """The last request may have been answered while a rank was still stopping."""
        if job := self._job:
            if not job.finished.wait(0.2):
                late = name_ranks(job.unfinished or self._rank_set.alive)
                self._console.notice(f"Waiting for {late} to stop. An interrupt kills it, which loses its variables.")
                self._driver.drive(job, job.finished)
            self._note_variables(job)

    def _select(self, ranks: Ranks) -> tuple[int, ...]:
        dead = self._rank_set.dead.copy()
        nobody = ranks is not None and not isinstance(ranks, (int, str)) and not ranks and len(dead) == self.size
        chosen = tuple(range(self.size)) if ranks is None or nobody else tuple(sorted(options.parse_numbers(ranks)))
        if unknown := [rank for rank in chosen if rank >= self.size]:
            raise UsageError(f"There is no {name_ranks(unknown[:1])}: the world has {name_ranks(range(self.size))}.")
        if lost := [rank for rank in chosen if rank in dead]:
            living = rank_ranges(self._rank_set.alive).replace(" ", "")
            survivors = f"Run on the living with --ranks {living}, or start" if living else "Start"
            raise UsageError(
                f"{sentence(name_ranks(lost, 'is', 'are'))} dead (rank {lost[0]} {dead[lost[0]].reason}). "
                f"{survivors} a whole world again with %dist_reset."
            )
        return chosen

    def _follow_surroundings(self) -> None:
        if changes := self._sync.surroundings(host.history()):
            self._ask("execution.variables:follow_kernel", (changes,), self._rank_set.alive)

    def _update(self, usage: names.Usage, ranks: Collection[int]) -> None:
        self._follow_surroundings()
        for notice in self._sync.bring_up_to_date(usage, ranks, self._deliver):
            self._console.notice(notice)

    def _deliver(self, parcel: Parcel, targets: dict[str, tuple[int, ...]]) -> str:
        ranks = sorted({rank for each in targets.values() for rank in each})
        replies = self._ask("execution.variables:receive", (parcel, targets), ranks)
        errors = [done.exception for done in replies.values() if done.exception]
        self._select(ranks)  # names any that died of it
        return f"{errors[0].type}: {errors[0].message}" if errors else ""

    def _ask(
        self,
        action: str,
        args: tuple[Any, ...],
        ranks: Collection[int],
        timeout: float | None = None,
        first_rank: int | None = None,
    ) -> dict[int, Done]:
        job = Job(self._rank_set, Task(self._rank_set.next_job(), action, args), ranks, timeout)
        self._drive(job, first_rank)
        if self._interrupted:
            raise KeyboardInterrupt
        return dict(sorted(job.done.copy().items()))

    def _execute(
        self, action: str, args: tuple[Any, ...], ranks: Collection[int], settings: Options, is_cell: bool = True
    ) -> CellJob:
        self._cells += is_cell
        checks = Checks(settings.check, settings.check_finite, settings.count_branches and settings.check)
        task = Task(self._rank_set.next_job(), action, args, checks, self._cells * is_cell)
        job = CellJob(self._rank_set, task, ranks, settings.timeout, settings.collective_timeout)
        for transcript in self._rank_set.transcripts if is_cell else ():
            transcript.begin_cell()
        self._drive(job)
        assert job.report
        report = job.report = self._worded(job.report)
        self._note_variables(job)
        if action == "execution.cells:cell":
            self._show_last_values(job)
        if is_cell:
            self._failure = None if report.status == "ok" else report
            self._last_failure, self._last_ranks = self._failure or self._last_failure, job.ranks
            reports.remember(report)
        self._console.finish(report)
        if report.status == "interrupted":
            raise self._console.shorten(KeyboardInterrupt(), report)
        if report.status != "ok":
            raise self._console.shorten(DistributedError(repr(report), report), report)
        return job

    def _worded(self, report: Report) -> Report:
        """For a launcher, whose ranks do not live on."""
        return report

    def _drive(self, job: Job, first_rank: int | None = None) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._job = job
        job.start()
        self._driver.drive(job, job.answered, first_rank)
        if job.error:
            raise DistributedError(f"nbdist itself failed, and ended the ranks: {job.error!r}") from job.error

    def _note_variables(self, job: Job) -> None:
        for rank, done in job.done.copy().items():
            self._sync.note_assigned(rank, done.summary.assigned)
            if done.summary.names is not None:
                self._names[rank] = done.summary.names

    def _show_last_values(self, job: CellJob) -> None:
        values = {rank: done.value for rank, done in sorted(job.done.copy().items()) if done.value is not None}
        for ranks in grouped(values, lambda rank: repr(values[rank].data)).values():
            self._console.display(ranks, values[ranks[0]])

    def _results(self, job: CellJob, what: str) -> list[Any]:
        results = []
        for rank in job.ranks:
            parcel = job.done[rank].value
            try:
                if isinstance(parcel, str):
                    raise TypeError(parcel)
                results.append(parcel and pickling.unpack(parcel, self._namespace))
            except Exception as error:
                raise UsageError(
                    f"{what} cannot be brought back from rank {rank} ({str(error)[:300]}). "
                    "Ask for plain data instead, such as tensors or a model's state_dict()."
                ) from None
        return results

    def _close(self, gently: bool) -> None:
        if not self._closed and os.getpid() == self._pid:
            self._closed = True
            atexit.unregister(self.close)
            self._rank_set.close(gently)
            with contextlib.suppress(OSError, ValueError):  # at exit, the streams may be closed
                self._driver.show_events(0, everything=True)
