"""The magics that compare ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.display import display

from nbdist.diagnosis.compare import diff_output, diff_values, graph, trace
from nbdist.errors import UsageError
from nbdist.notebook.magics.flags import Flags
from nbdist.notebook.session import Session
from nbdist.notebook.tracebacks import briefly
from nbdist.records import probes
from nbdist.records.asking import Probe
from nbdist.records.diff import Gap, Tolerance, ValueDiff
from nbdist.records.messages import Done
from nbdist.records.requests import Cell
from nbdist.records.words import duration, grouped, name_ranks, sentence
from nbdist.views.compare.diff import diff_view
from nbdist.views.compare.diff_output import output_view
from nbdist.views.compare.graph import graph_view
from nbdist.views.compare.sheet import Sheet, clipped
from nbdist.views.compare.stacks import failure_view
from nbdist.views.compare.trace import trace_view
from nbdist.world import cells, options

if TYPE_CHECKING:
    from nbdist.world.coordinator import Coordinator

_EVALUATION_SECONDS = 20.0
_MOST_TRACED = 100_000  # calls, shared among the ranks
_LEADING_FLAGS = re.compile(
    r"""(?:\s*--(?:(?:ranks|atol|rtol|timeout|rows|ignore|context)[ =]\s*(?:\[.*?\]|'.*?'|".*?"|\S+)|[a-z]\S*))*"""
)


@magics_class
class CompareMagics(Magics):
    @line_magic
    @briefly
    def dist_stacks(self, line: str) -> None:
        """%dist_stacks

        Show where every rank was at the last failure, as one tree: the odd rank is the odd branch. Includes
        other threads, and ranks that were stuck in C or died.
        """
        Flags("%dist_stacks").read(line)
        world = self._world()
        if world.last_failure is None:
            print("No cell has failed on these ranks, so there are no stacks to show.")
        else:
            display(failure_view(world.last_failure, latest=world.failure is not None))

    @line_magic
    @briefly
    def dist_trace(self, line: str) -> None:
        """%dist_trace

        Line up the ranks' recent collectives, across cells and failures, with repeated steps folded and each
        cell's first difference marked.

        --ranks 0,2-3  Only these ranks.
        --rows N       Show the latest N steps (30), or every one with --all.
        """
        flags = _flags("%dist_trace").read(line)
        world = self._world()
        replies = world.probe(probes.ReadHistory(_MOST_TRACED // world.size), ranks=flags.get("ranks"))
        histories, notes = _answers(world, flags, replies, "Reading the history", needed=1)
        if not all(history.whole for history in histories.values()):
            notes.append(f"Older calls are forgotten: {max(len(h.calls) for h in histories.values()):,} are kept.")
        if not world.options.check:
            notes.append("Calls made under `--no-check` are not recorded.")
        findings = world.last_failure.findings if world.last_failure else ()
        display(trace_view(trace.line_up(histories, findings), histories, _most(flags, 30), notes))

    @line_magic
    @no_var_expand
    @briefly
    def dist_diff(self, line: str) -> None:
        """%dist_diff model
        %dist_diff --atol 1e-6 optimizer
        %dist_diff --output

        Show where a tensor, module, optimizer or any nested value differs between ranks. Flags go first.

        --atol X, --rtol X  Let numbers differ by atol + rtol * |reference|. Both are 0 by default.
        --grads             Compare gradients too.
        --ranks 0,2-3       Only these ranks.
        --rows N            Show N differences (20), or every one with --all.
        --timeout T         Limit the time that the expression may take (20s).

        With --output, show the first line where the last cell's printed output parts.

        --ignore REGEX      Also ignore what this matches. May be repeated.
        --exact             Do not ignore rank numbers, devices, pids, addresses and times.
        --context N         Show N lines before and after (3).
        """
        given, expression = _split(line)
        flags = _flags("%dist_diff")
        if re.search(r"(^|\s)--output\b", given):
            flags.add_argument("--output", action="store_true")
            flags.add_argument("--exact", action="store_true")
            flags.add_argument("--ignore", action="append")
            flags.add_argument("--context", type=count)
            display(_compare_output(self._world(), flags.read(line)))
            return
        for flag in ("--atol", "--rtol"):
            flags.add_argument(flag, type=tolerance)
        flags.add_argument("--grads", action="store_true")
        flags.add_argument("--timeout")
        chosen = flags.read(given)
        if not expression:
            raise UsageError("Give an expression to compare, as in `%dist_diff model`, or use `%dist_diff --output`.")
        display(_compare_values(self._world(), expression, chosen))

    @line_magic
    @no_var_expand
    @briefly
    def dist_graph(self, line: str) -> None:
        """%dist_graph loss

        Show the backward graph under a tensor, with its leaves' names, shapes and gradients, and mark what
        only some ranks have. Flags go first.

        --ranks 0,2-3  Only these ranks.
        --rows N       Show N nodes (40), or every one with --all.
        --timeout T    Limit the time that it may take (20s).
        """
        given, expression = _split(line)
        parser = _flags("%dist_graph")
        parser.add_argument("--timeout")
        flags = parser.read(given)
        if not expression:
            raise UsageError("Give a tensor, as in `%dist_graph loss`.")
        graphs, notes = _evaluate(self._world(), probes.ReadGraph, expression, flags, needed=1)
        display(graph_view(expression, graph.merge(graphs), _most(flags, 40), notes))

    def _world(self) -> Coordinator:
        return Session.of(self.shell).running()


# argparse quotes the names of these two in its refusals.


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _flags(magic: str) -> Flags:
    flags = Flags(magic)
    flags.add_argument("--ranks")
    flags.add_argument("--rows", type=count)
    flags.add_argument("--all", action="store_true")
    return flags


def _most(flags: Mapping[str, Any], default: int) -> int | None:
    return None if flags["all"] else max(flags.get("rows", default), 1)


def _split(line: str) -> tuple[str, str]:
    """The flags, and the expression exactly as it was typed."""
    match = _LEADING_FLAGS.match(line)
    assert match
    expression = line[match.end() :].strip()
    # Python would read `model --all` as a subtraction.
    if late := re.search(r"\s(--(?:all|grads|atol|rtol|ranks|rows|timeout))\b[^'\"]*$", expression):
        raise UsageError(f"Put {late.group(1)} before the expression.")
    return match.group(), expression


def _answers(
    world: Coordinator,
    flags: Mapping[str, Any],
    replies: Mapping[int, Done],
    subject: str,
    needed: int,
    limit: float = 0,
) -> tuple[dict[int, Any], list[str]]:
    """The values that came, and why others did not. With fewer than `needed`, that is an error."""

    def trouble(rank: int) -> str:
        done = replies.get(rank)
        if done and done.exception:
            message = clipped(done.exception.message.strip().partition("\n")[0], 240).rstrip(".")
            return f"failed on {{}}: {done.exception.type}: {message}"
        return f"did not finish in {duration(limit)} on {{}}. --timeout allows more" if limit else "was stopped on {}"

    values = {rank: done.value for rank, done in replies.items() if done.state == "ok"}
    unanswered = set(_asked(world, flags)) - set(values)
    dead = unanswered & set(world.rank_set.dead)
    others = grouped(sorted(unanswered - dead), trouble)
    notes = [f"{subject} {text.replace('{}', name_ranks(ranks), 1)}." for text, ranks in others.items()][:4]
    notes += [f"{sentence(name_ranks(dead, 'is', 'are'))} dead, and left out."] if dead else []
    if len(values) < needed:
        raise UsageError(" ".join(notes) or "There is only one rank, and so nothing to compare it with.")
    return values, notes


def _asked(world: Coordinator, flags: Mapping[str, Any]) -> Collection[int]:
    return options.parse_numbers(flags["ranks"]) if "ranks" in flags else range(world.size)


def _evaluate(
    world: Coordinator, ask: Callable[[Cell], Probe[Any]], expression: str, flags: Mapping[str, Any], needed: int
) -> tuple[dict[int, Any], list[str]]:
    try:
        prepared = cells.prepare_expression(expression)
    except UsageError as error:
        raise UsageError(str(error).partition("\n")[0]) from None  # the rest is about cells
    limit = options.override(world.options, {"timeout": flags.get("timeout", _EVALUATION_SECONDS)}).timeout
    replies = world.probe(ask(prepared.cell), ranks=flags.get("ranks"), timeout=limit, uses=prepared.usage)
    # Asking anything more would wait for a rank that is still busy.
    needed = world.size + 1 if world.job else needed
    return _answers(world, flags, replies, f"`{clipped(expression, 80)}`", needed, limit or 0)


def _compare_values(world: Coordinator, expression: str, flags: Mapping[str, Any]) -> Sheet:
    allowed = Tolerance(flags.get("atol", 0.0), flags.get("rtol", 0.0))
    try:
        ranks, notes = _evaluate(
            world, lambda cell: probes.HoldValue(cell, flags["grads"]), expression, flags, needed=2
        )
        diff = _measured(world, diff_values.by_digest(_from_each(world, ranks, probes.SurveyValue())), allowed)
    finally:
        if world.job is None and world.rank_set.alive:
            world.probe(probes.ReleaseValue())
    return diff_view(expression, diff, _most(flags, 20), notes)


def _measured(world: Coordinator, diff: ValueDiff, allowed: Tolerance) -> ValueDiff:
    """The kernel only passes pieces on: it holds one at a time, and computes nothing with torch."""
    gaps: dict[tuple[str, int], list[Gap]] = {}
    for comparison in diff_values.comparisons(diff):
        parcel = _from_each(world, [comparison.reference], probes.ExportPieces(tuple(comparison.pieces)))[
            comparison.reference
        ]
        for rank, found in _from_each(
            world, comparison.others, probes.MeasurePieces(tuple(comparison.pieces), parcel, allowed)
        ).items():
            for piece, gap in zip(comparison.pieces, found, strict=True):
                gaps.setdefault((piece.path, rank), []).append(gap)
    return diff_values.settle(diff, gaps, allowed)


def _from_each(world: Coordinator, ranks: Collection[int], probe: Probe[Any]) -> dict[int, Any]:
    chosen = tuple(ranks)
    replies = world.probe(probe, ranks=chosen)
    return _answers(world, {"ranks": chosen}, replies, "The comparison", len(chosen))[0]


def _compare_output(world: Coordinator, flags: Mapping[str, Any]) -> Sheet:
    try:
        patterns = tuple(map(re.compile, flags.get("ignore", ())))
    except re.error as error:
        raise UsageError(f"--ignore needs a regular expression: {error}.") from None
    asked = _asked(world, flags)
    if unknown := [rank for rank in asked if rank >= world.size]:
        raise UsageError(f"There is no rank {unknown[0]}: the world has {name_ranks(range(world.size))}.")
    transcripts = {rank: world.rank_set.transcripts[rank] for rank in world.last_ranks if rank in asked}
    printed = {rank: list(zip(each.streams, each.lines, strict=False)) for rank, each in transcripts.items()}
    leniency = diff_output.Leniency(
        flags["exact"], patterns, {rank: world.rank_set.ready[rank].pid for rank in printed}
    )
    return output_view(diff_output.compare(printed, leniency, flags.get("context", 3)))
