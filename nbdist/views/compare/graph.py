"""A merged backward graph as a table, from the tensor down to its leaves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from nbdist.records.graph import MergedGraph, MergedNode
from nbdist.records.words import grouped, listing, name_ranks, quoted, sentence
from nbdist.views.sheet import Grid, Remark, Row, Sheet, around, clipped, counted, with_gaps

_HEADER = ("node", "operation or leaf", "shape", "inputs", "gradient", "only on")
_MOST_VALUES = 3


def graph_view(expression: str, graph: MergedGraph, most: int | None, notes: Sequence[str] = ()) -> Sheet:
    subject, nodes = f"`{clipped(expression, 80)}`", graph.nodes[::-1]
    if not nodes:
        return Sheet(f"{subject} has no backward graph: it is detached, or was made under `no_grad`.", *notes)
    odd = [index for index, node in enumerate(nodes) if node.oddity]
    leaves = sum(node.leaf for node in nodes)
    size = f"{counted(len(nodes) - leaves, 'operation')}, {counted(leaves, 'leaf', 'leaves')}"
    if any(nodes[index].oddity != "gradient" for index in odd):
        title = f"The graph under {subject} differs between {name_ranks(graph.ranks)}"
    elif len(graph.ranks) > 1:
        title = f"The graph under {subject} is the same on {name_ranks(graph.ranks)}"
    else:
        title = f"The graph under {subject} on {name_ranks(graph.ranks)}"
    rows: list[Row | Remark] = []
    for index in with_gaps(len(nodes), _shown(len(nodes), odd, most or len(nodes))):
        if isinstance(index, range):
            hidden = sum(bool(nodes[each].oddity) for each in index)
            which = f", {hidden:,} of them with differences" if hidden else ""
            rows.append(Remark(f"... {counted(len(index), 'node')} not shown{which}; --all shows them"))
        else:
            rows.append(_row(nodes[index], index, graph))
    if graph.unused:
        notes = [f"In no rank's graph, and so given no gradient by it: {quoted(graph.unused)}.", *notes]
    return Sheet(f"{title} ({size})", *_explanation(graph), Grid(_HEADER, tuple(rows)), *notes)


def _shown(count: int, odd: Sequence[int], most: int) -> set[int]:
    if count <= most:
        return set(range(count))
    if not odd:
        return {*range(most - most // 3), *range(count - most // 3, count)}
    return {*range(3), *sorted(around(count, odd[:most], 3))[:most]}


def _explanation(graph: MergedGraph) -> Iterator[str]:
    if graph.empty:
        yield f"On {name_ranks(graph.empty)} the tensor has no graph: it is detached, or was made under `no_grad`."
    partial = grouped((node for node in graph.nodes if node.oddity == "partial"), lambda node: node.ranks)
    lacks = [(set(graph.ranks) - set(ranks) - set(graph.empty), nodes) for ranks, nodes in partial.items()]
    for lacking, nodes in [lack for lack in lacks if lack[0]][:5]:
        leaves = [f"`{node.label}`" for node in nodes if node.leaf]
        ops = Counter(node.label for node in nodes if not node.leaf)
        what = [listing(leaves, 4)] if leaves else []
        if ops:
            what.append(f"{counted(sum(ops.values()), 'operation')} ({listing(list(ops), 4)})")
        yield f"{sentence(name_ranks(lacking, 'lacks', 'lack'))} {', with '.join(what)}."
    if rewired := [node.label for node in graph.nodes if node.oddity == "rewired"]:
        yield f"The inputs of {listing(rewired, 4)} differ between ranks."
    if unlike := [node.label for node in graph.nodes if node.oddity == "gradient"]:
        yield f"The gradient of {quoted(unlike, 4)} is missing or not finite on only some ranks."


def _row(node: MergedNode, index: int, graph: MergedGraph) -> Row:
    def numbers(inputs: Sequence[int]) -> str:
        shown = ", ".join(str(len(graph.nodes) - each) for each in inputs[:6])
        return f"{shown}, ..." if len(inputs) > 6 else shown

    cells = (
        str(index + 1),
        clipped(f"* {node.label}" if node.leaf else node.label, 160),
        _shape(node),
        _varying([(numbers(inputs), ranks) for inputs, ranks in node.inputs]),
        _varying(node.gradients),
        name_ranks(node.ranks) if node.oddity == "partial" else "",
    )
    return Row(cells, odd=bool(node.oddity))


def _shape(node: MergedNode) -> str:
    """`[2..4, 8]` where ranks have their own batch sizes."""
    shapes = [shape for shape, _ in node.shapes if shape is not None]
    if len({len(shape) for shape in shapes}) != 1:
        return _varying([("" if shape is None else str(list(shape)), ranks) for shape, ranks in node.shapes])
    sizes = ((min(each), max(each)) for each in zip(*shapes, strict=True))
    return f"[{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in sizes)}]"


def _varying(values: Sequence[tuple[str, tuple[int, ...]]]) -> str:
    if len(values) == 1:
        return values[0][0]
    shown = [f"{value or 'nothing'} ({name_ranks(ranks)})" for value, ranks in values[:_MOST_VALUES]]
    if len(values) > _MOST_VALUES:
        shown.append("...")
    return "; ".join(shown)
