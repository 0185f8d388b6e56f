"""Backward graphs, and the ranks' graphs merged."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.records.calls import Shape

Names = tuple[tuple[str, str], ...]  # (variable, full name) for each variable that holds a tensor, best first


@dataclass(frozen=True)
class Node:
    op: str  # "" for a leaf tensor
    inputs: tuple[int, ...] = ()  # earlier nodes
    shape: Shape | None = None
    names: Names = ()
    parameter: bool = False
    gradient: str = ""  # of a leaf: none, zero, set or not finite


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # inputs before their users, in an order that depends on structure alone
    variables: frozenset[str] = frozenset()  # those that hold tensors
    unused: tuple[Names, ...] = ()  # trainable parameters outside the graph, of the models that are in it


@dataclass(frozen=True)
class MergedNode:
    label: str
    leaf: bool
    ranks: tuple[int, ...]
    # Each distinct value with the ranks that have it:
    inputs: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    shapes: tuple[tuple[Shape | None, tuple[int, ...]], ...]
    gradients: tuple[tuple[str, tuple[int, ...]], ...]
    oddity: str = ""  # partial, rewired or gradient


@dataclass(frozen=True)
class MergedGraph:
    ranks: tuple[int, ...]
    nodes: tuple[MergedNode, ...]
    empty: tuple[int, ...] = ()  # the ranks whose tensor has no graph
    unused: tuple[str, ...] = ()  # on every rank
