"""One optimizer's history, and samples of the parameters that it steps."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from nbdist.rank.training import bonds, fingerprints
from nbdist.rank.training.bonds import Naming, Tie
from nbdist.rank.training.scene import Scene
from nbdist.rank.training.stale import GradientWatch
from nbdist.rank.training.traffic import Traffic
from nbdist.rank.training.wrappers import Wrappers
from nbdist.records.frames import Frame
from nbdist.records.signatures import digest_of
from nbdist.records.training import Bond, Copy, Start, Stepping, Weights

FIRST_STEPS = 4
_LONGEST_GAP = 1024  # steps
_FIRST_SYNC_SAMPLED = 64
_PLAIN = (bool, int, float, str, type(None))


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_due(count: int) -> bool:
    """The first few, then each power of two, then one in 1,024."""
    return count <= FIRST_STEPS or count & (count - 1) == 0 or count % _LONGEST_GAP == 0


@dataclass
class Run:
    """An optimizer's steps in the current cell."""

    cell: int = 0
    place: Frame | None = None
    watched: bool = False
    key: int = 0
    steps: int = 0
    calls: int = -1  # the cell's collectives at the last step
    steps_since_call: int = 0
    syncs_before: int = 0  # the cell's gradient syncs before the last step
    syncs_after: int = 0
    unsynced: int = 0
    edits: int = 0
    held_back: bool = False
    writes: int = 0  # to its parameters, after the last step
    past_settings: dict[tuple[int, str], int] = field(default_factory=dict)
    ties: dict[int, Tie] = field(default_factory=dict)


class History:
    """What is known of an optimizer. It holds none of its tensors."""

    def __init__(self, optimizer: Any, serial: int, built: Frame | None) -> None:
        self.optimizer, self.serial, self.built = weakref.ref(optimizer), serial, built
        self.name = type(optimizer).__name__
        self.steps = 0
        self.run = Run()
        self.gradients = GradientWatch()
        self.naming = Naming("", {}, frozenset())
        self.noted_alone = self.after_failure = False
        self._most_trainable = 0
        self._ids: list[int] = []
        self._starts: dict[int, Start] = {}

    def count_step(self, optimizer: Any, traffic: Traffic) -> bool:
        """Whether to sample before this step."""
        run = self.run
        self.steps += 1
        run.steps += 1
        run.steps_since_call = run.steps_since_call + 1 if traffic.calls == run.calls else 0
        # Ranks that have taken different numbers of steps still agree on the number of syncs.
        doubled = traffic.syncs >= _FIRST_SYNC_SAMPLED and traffic.syncs.bit_length() > run.syncs_before.bit_length()
        run.calls, run.syncs_before = traffic.calls, traffic.syncs
        for index, group in enumerate(optimizer.param_groups):
            for key, value in group.items():
                if isinstance(value, float):
                    run.past_settings[index, key] = hash((run.past_settings.get((index, key), 0), value))
        parameters = parameters_of(optimizer)
        if run.ties and run.writes != sum(map(fingerprints.writes_to, parameters)):
            run.edits += 1
        trainable = sum(each.requires_grad for each in parameters)
        grown, self._most_trainable = trainable > self._most_trainable, max(trainable, self._most_trainable)
        return is_due(self.steps) or grown or doubled or self.after_failure

    def finish_step(self, parameters: list[Any], traffic: Traffic, held_back: bool) -> None:
        run = self.run
        if traffic.syncs == run.syncs_after:
            run.unsynced += 1
        run.held_back |= held_back
        run.syncs_after = traffic.syncs
        run.writes = sum(map(fingerprints.writes_to, parameters)) if run.ties else 0

    def is_edited(self, parameters: list[Any]) -> bool:
        return list(map(id, parameters)) != self._ids or self.run.writes != sum(map(fingerprints.writes_to, parameters))

    def survey(
        self, optimizer: Any, namespace: dict[str, Any], wrappers: Wrappers, traffic: Traffic, met: Counter[int]
    ) -> None:
        """Work out what its parameters are called and tied to. `met` counts this cell's optimizers by likeness."""
        parameters = parameters_of(optimizer)
        if list(map(id, parameters)) != self._ids:
            scene = Scene(namespace)
            self._ids, self.run.key = list(map(id, parameters)), 0
            self._starts = {key: self._starts[key] for key in self._ids if key in self._starts}
            self.name, self.naming = scene.label(optimizer), bonds.name_parameters(parameters, scene)
            wrappers.look_for(scene)
        ties = self.run.ties = bonds.find_ties(parameters, self.naming, wrappers, traffic)
        for tie in ties.values():
            if tie.wrapper:
                tie.wrapper.stepped = True
        if not self.run.key:
            wrapped = [(tie.wrapper.key, tie.name) for tie in ties.values() if tie.wrapper]
            likeness = digest_of(type(optimizer).__name__, wrapped or [tuple(each.shape) for each in parameters])
            met[likeness] += 1
            self.run.key = digest_of(likeness, met[likeness])

    def sample(self, optimizer: Any, traffic: Traffic, at_end: bool = False) -> Weights | None:
        run, parameters = self.run, parameters_of(optimizer)
        after_failure, self.after_failure = self.after_failure, False
        if not run.ties or (at_end and self.is_edited(parameters)):
            return None
        groups = [index for index, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        total = sum(each.numel() for each in parameters if each.requires_grad)
        copies = []
        for position, tie in run.ties.items():
            parameter = parameters[position]
            if (values := fingerprints.local(parameter)) is not None:
                name = tie.name or self.naming.names.get(id(parameter)) or f"parameter {position}"
                checksum, sketch, start = self._read(id(parameter), values, tie)
                if tie.bond is Bond.COMPANION and start and start.constant and values.dim() > 1:
                    continue  # a table of zeros, such as codes for this rank's own samples, never was a copy
                gradient = _glance(parameter.grad)
                state = optimizer.state.get(parameter, {})
                glances = {str(key): seen for key, value in state.items() if (seen := _glance(value)) is not None}
                place = (name, tie.bond, tie.peers, tie.shard)
                averaged = traffic.combines(values, total)
                copies.append(Copy(*place, checksum, averaged, sketch, start, groups[position], gradient, glances))
        wrapper = next((tie.wrapper for tie in run.ties.values() if tie.wrapper), None)
        moment: tuple[int, int] | Literal["end"] = "end" if at_end else (run.calls, run.steps_since_call)
        model = (wrapper.name if wrapper else "") or self.naming.model
        keys, stepping = (run.key, wrapper.key if wrapper else run.key), self._stepping(optimizer, at_end)
        return Weights(*keys, moment, model, run.place, tuple(copies), stepping, after_failure=after_failure)

    def _read(self, key: int, values: torch.Tensor, tie: Tie) -> tuple[int, tuple[float, ...], Start | None]:
        checksum = fingerprints.checksum(values)
        if tie.bond not in (Bond.MESH, Bond.COMPANION):
            return checksum, (), None
        sketch = fingerprints.sketch(values)
        if key not in self._starts:
            self._starts[key] = Start(checksum, sketch, fingerprints.is_constant(values))
        return checksum, sketch, self._starts[key]

    def _stepping(self, optimizer: Any, at_end: bool) -> Stepping:
        settings = tuple(
            {key: text for key, value in group.items() if (text := _setting(value))} for group in optimizer.param_groups
        )
        past: tuple[dict[str, int], ...] = tuple({} for _ in settings)
        for (index, key), digest in self.run.past_settings.items():
            if index < len(past):
                past[index][key] = digest
        begun = 0 if at_end else 1
        steps = (self.steps - begun, self.run.steps - begun)
        return Stepping(self.name, *steps, settings, past, self.run.unsynced, self.run.edits, self.run.held_back)


def _glance(value: Any) -> int | None:
    if isinstance(value, (int, float)):
        return digest_of(value)
    values = fingerprints.local(value)
    return None if values is None else fingerprints.glance(values)


def _setting(value: Any) -> str:
    if type(value) is torch.Tensor and value.numel() == 1:
        value = value.item()
    if isinstance(value, float):
        return f"{value:.12g}"
    plain = type(value) in _PLAIN or (type(value) is tuple and all(type(each) in _PLAIN for each in value))
    return repr(value)[:80] if plain else ""
