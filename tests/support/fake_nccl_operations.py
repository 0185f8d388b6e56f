"""What each of c10d's collectives computes, from every member's inputs. For the stand-in for NCCL."""

import functools
from collections import namedtuple

import torch
import torch.distributed as dist

# `compute` takes the inputs of each member, and gives a value for each of `outputs`.
Collective = namedtuple("Collective", "inputs outputs compute algorithm", defaults=["ring"])

_OPS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}
_COMBINE = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}


def flat(values):
    if isinstance(values, (list, tuple)):
        return [tensor for each in values for tensor in flat(each)]
    return [values] if isinstance(values, torch.Tensor) else []


def _dense(values):
    tensors = flat(values)
    if not all(each.is_contiguous() for each in tensors):
        raise ValueError("Tensors must be contiguous")
    return tensors


def _reduced(given, parts):
    op = _OPS[given["reduce_op"].op()] if "reduce_op" in given else "SUM"
    totals = [functools.reduce(_COMBINE[op], same) for same in zip(*parts, strict=True)]
    return [total / len(parts) for total in totals] if op == "AVG" else totals


def _pair(given):
    """The output and the input, which come first in every schema that has both."""
    outputs, inputs, *_ = given.values()
    return flat(outputs), flat(inputs)


def _all_reduce(given, rank, size):
    return Collective(_dense(given["tensors"]), given["tensors"], functools.partial(_reduced, given))


def _reduce(given, rank, size):
    call = _all_reduce(given, rank, size)
    return call if rank == given["root_rank"] else call._replace(outputs=[], compute=lambda parts: [])


def _broadcast(given, rank, size):
    root, tensors = given["root_rank"], _dense(given["tensors"])
    return Collective(tensors, [], lambda parts: []) if rank == root else Collective([], tensors, lambda p: p[root])


def _gather_into_lists(given, rank, size):
    outputs, inputs = _pair(given)
    algorithm = "direct" if "root_rank" in given else "ring"
    return Collective(inputs, outputs, lambda parts: flat(parts) if outputs else [], algorithm)


def _gather_into_tensors(given, rank, size):
    outputs, inputs = _pair(given)
    return Collective(inputs, outputs, lambda parts: [torch.stack(same) for same in zip(*parts, strict=True)])


def _scatter(given, rank, size):
    outputs, inputs = _pair(given)
    return Collective(inputs, outputs, lambda parts: [parts[given["root_rank"]][rank]], "direct")


def _reduce_scatter_lists(given, rank, size):
    outputs, inputs = _pair(given)
    return Collective(inputs, outputs, lambda parts: [_reduced(given, parts)[rank]])


def _reduce_scatter_tensors(given, rank, size):
    outputs, inputs = _pair(given)
    return Collective(
        inputs, outputs, lambda parts: [each.flatten().chunk(size)[rank] for each in _reduced(given, parts)]
    )


def _all_to_all(given, rank, size):
    outputs, inputs = _pair(given)
    return Collective(inputs, outputs, lambda parts: [each[rank] for each in parts], "direct")


def _all_to_all_single(given, rank, size):
    outputs, (whole,) = _pair(given)
    pieces = whole.split(given["input_split_sizes"] or [len(whole) // size] * size)
    return Collective(pieces, outputs, lambda parts: [torch.cat([each[rank] for each in parts])], "direct")


COLLECTIVES = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _gather_into_lists,
    "allgather_coalesced_": _gather_into_lists,
    "gather_": _gather_into_lists,
    "_allgather_base_": _gather_into_tensors,
    "allgather_into_tensor_coalesced_": _gather_into_tensors,
    "scatter_": _scatter,
    "reduce_scatter_": _reduce_scatter_lists,
    "_reduce_scatter_base_": _reduce_scatter_tensors,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_tensors,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "barrier": lambda given, rank, size: Collective([], [], lambda parts: []),
}
