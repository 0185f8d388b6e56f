"""Which of an optimizer's parameters should be copies, and on which ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbdist.rank.frameworks import ddp
from nbdist.rank.training import fingerprints
from nbdist.rank.training.scene import Scene
from nbdist.rank.training.traffic import Traffic
from nbdist.rank.training.wrappers import Wrapper, Wrappers
from nbdist.records.training import Bond

# Megatron and DeepSpeed mark the parameters that each rank has its own of.
_LOCAL_MARKS = {"tensor_model_parallel": True, "allreduce": False, "expert": True, "is_expert": True}


@dataclass(frozen=True, slots=True)
class Tie:
    """Why one parameter is a copy, and of which ranks' own."""

    bond: Bond
    peers: tuple[int, ...]
    shard: tuple[int, ...] = ()
    wrapper: Wrapper | None = None
    name: str = ""  # in its DDP model


@dataclass(frozen=True)
class Naming:
    """What the user calls an optimizer's parameters, by their ids."""

    model: str
    names: dict[int, str]
    left_out_of_sharding: frozenset[int]  # FSDP2's `ignored_params`


def name_parameters(parameters: Sequence[Any], scene: Scene) -> Naming:
    """After the visible module that holds the most of them. The rest get their own module's variable in front."""
    wanted = set(map(id, parameters))
    held = [
        (module, {id(each): name for name, each in torch.nn.Module.named_parameters(module) if id(each) in wanted})
        for module in scene.modules()
    ]
    held = sorted((item for item in held if item[1]), key=lambda item: (-len(item[1]), not scene.name_of(item[0])))
    names: dict[int, str] = {id(each): name for each in parameters if (name := scene.name_of(each))}
    for module, own in reversed(held[1:]):
        names |= {key: f"{scene.label(module)}.{name}" for key, name in own.items()}
    names |= held[0][1] if held else {}
    sharded = [inner for module, _ in held for inner in module.modules() if hasattr(type(inner), "_get_fsdp_state")]
    plain = (each for inner in sharded for each in inner.parameters() if not fingerprints.is_dtensor(each))
    return Naming(scene.label(held[0][0]) if held else "", names, frozenset(map(id, plain)))


def find_ties(parameters: Sequence[Any], naming: Naming, wrappers: Wrappers, traffic: Traffic) -> dict[int, Tie]:
    """By position among `parameters`."""
    in_ddp, declared_local = _wrapped_parameters(wrappers)
    declared_local |= naming.left_out_of_sharding
    spans = [in_ddp[id(each)].peers for each in parameters if id(each) in in_ddp]
    meshes = {each.device_mesh for each in parameters if fingerprints.is_dtensor(each)}
    ranks_of = {mesh: tuple(sorted(mesh.mesh.flatten().tolist())) for mesh in meshes}
    spans += ranks_of.values()
    widest = max(spans, key=lambda ranks: (len(ranks), ranks), default=())
    # Code that syncs by hand has no way to declare a layer local, so there only a layer's other parameters count.
    named = (
        (naming.names[id(each)], traffic.summed_over(each.grad)) for each in parameters if id(each) in naming.names
    )
    summed_layers = {_layer_of(name): ranks for name, ranks in named if ranks and _layer_of(name)}
    ties = {}
    for position, parameter in enumerate(parameters):
        key = id(parameter)
        if fingerprints.is_dtensor(parameter):
            tie = _on_mesh(parameter, ranks_of[parameter.device_mesh], widest)
        elif key in in_ddp:
            tie = in_ddp[key]
        elif key in naming.names and (ranks := traffic.summed_over(parameter.grad)):
            tie = Tie(Bond.BY_HAND, ranks)  # only by name: ranks may each hold other layers of one model
        elif key in declared_local or _is_marked_local(parameter) or not parameter.requires_grad:
            tie = None
        else:
            tie = Tie(Bond.COMPANION, widest or summed_layers.get(_layer_of(naming.names.get(key, "")), ()))
        may_be_an_expert = tie is not None and tie.bond is Bond.COMPANION and traffic.routes_tokens
        if tie and len(tie.peers) > 1 and not may_be_an_expert:
            ties[position] = tie
    return ties


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _wrapped_parameters(wrappers: Wrappers) -> tuple[dict[int, Tie], set[int]]:
    """The newest wrapper of a parameter decides."""
    ties: dict[int, Tie] = {}
    local: set[int] = set()
    for wrapper, model in wrappers.living():
        kept_equal = {} if ddp.lets_replicas_differ(model) else dict(ddp.parameters(model))
        for name, parameter in model.module.named_parameters():
            if name in kept_equal and (bond := wrapper.bond_of(parameter)):
                ties[id(parameter)] = Tie(bond, wrapper.ranks, (), wrapper, name)
            else:
                ties.pop(id(parameter), None)
                local.add(id(parameter))
    return ties, local


def _on_mesh(parameter: Any, ranks: tuple[int, ...], widest: tuple[int, ...]) -> Tie | None:
    mesh, placements = parameter.device_mesh, parameter.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(each.is_partial() for each in placements):
        return None
    shard = tuple(index for index, each in zip(coordinate, placements, strict=True) if not each.is_replicate())
    if len(ranks) < len(widest):  # such as a norm that FSDP shards, and that tensor parallel leaves whole
        return Tie(Bond.COMPANION, widest, shard)
    replicated = any(each.is_replicate() and mesh.size(dim) > 1 for dim, each in enumerate(placements))
    return Tie(Bond.MESH, ranks, shard) if replicated else None


def _is_marked_local(parameter: Any) -> bool:
    marks = vars(parameter)
    return any(marks.get(name) is value for name, value in _LOCAL_MARKS.items())
