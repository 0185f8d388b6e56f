"""Optimizer steps, which a stop must leave whole and equal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbdist.records.asking import Request

Sharing = Literal["replicated", "sharded", "partitioned"]  # as by DDP, FSDP and ZeRO
Unfinished = Literal["pipeline set-up", "pipeline step", "deepspeed step"]


@dataclass(frozen=True)
class Brake:
    """Tells a rank to begin no step beyond `limit`, or beyond those that it has begun. Answered with Pace."""

    job: int
    limit: int = 0


@dataclass(frozen=True)
class Pace:
    """How far a rank has come in this cell. A step is one turn of each optimizer that the loop uses."""

    job: int
    begun: int = 0
    whole: bool = True  # the last step that it began has ended
    moving: bool = True  # it is held neither by the brake nor at the gate
    progress: int = 0  # of its gate
    peers: frozenset[int] = frozenset()  # those that it has made calls with; none under Join
    updating: bool = False
    rescheduled: bool = False  # its learning rate has changed since its last step


@dataclass(frozen=True)
class Steps:
    """Where a cell left a rank's optimizers."""

    finished: int = 0  # calls of `step` that returned, on a model that ranks train together
    peers: frozenset[int] = frozenset()  # those that it shares gradients with, itself included; none under Join
    sharing: Sharing = "replicated"
    optimizers: int = 0  # that made those calls
    rescheduled: bool = False  # its learning rate has changed since the last of them
    in_update: bool = False  # it left in the middle of a parameter update
    in_backward: bool = False
    model: str = ""  # their names, where the cell has any
    optimizer: str = ""


@dataclass(frozen=True)
class DropUnfinished(Request[list[str]]):
    """Reset what drives a step, where any rank was stopped inside it. Answers with what could not be reset."""

    left: frozenset[Unfinished]
