"""What a rank knows of activation checkpointing under DDP."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Checkpointing:
    """Reentrant checkpointing runs a backward pass of its own, which DDP cannot see into."""

    reentrant: bool = False  # it was used in this run
    cut_off: bool = False  # and once with no input that needs a gradient, which leaves the block without any
    marked_twice: tuple[str, ...] = ()  # the parameter of which DDP complained
