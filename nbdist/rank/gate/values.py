"""Checks on a call's tensors that warn and do not refuse."""

from __future__ import annotations

import torch

from nbdist.records.signatures import digest_of

# gloo copies these operations' memory as it lies, which is right only for dense tensors in the same order.
_BY_MEMORY_ORDER = ("broadcast", "all_reduce", "reduce")
# These it gets wrong unless the tensor is contiguous.
_CONTIGUOUS_ONLY = ("scatter",)


def stride_check(primitive: str, tensors: list[torch.Tensor]) -> tuple[str, int]:
    """On gloo: what is wrong with the tensors' strides, and a layout for members to compare."""
    for tensor in tensors:
        if tensor.is_sparse or tensor.is_contiguous():
            continue
        order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
        dense = tensor.permute(order).is_contiguous()
        if primitive in _CONTIGUOUS_ONLY or (primitive in _BY_MEMORY_ORDER and not dense):
            return f"strides {list(tensor.stride())}", 0
        if primitive in _BY_MEMORY_ORDER:
            return "", digest_of([dim for dim in order if tensor.shape[dim] > 1])
    return "", 0


def contribution(
    primitive: str, is_root: bool, own: list[torch.Tensor], other: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The tensors whose values this rank brings to a call. The rest are buffers, and may hold anything."""
    if primitive == "recv" or (primitive == "broadcast" and not is_root):
        return []
    return other if "scatter" in primitive else own


def non_finite(tensors: list[torch.Tensor]) -> str:
    """Such as `2 NaN and 1 infinite of 8 values`, or nothing. Synchronises the device."""
    for tensor in tensors:
        if not tensor.is_floating_point() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            continue
        values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach()
        values = values.float() if values.element_size() == 1 else values
        if not bool(values.isfinite().all()):
            counts = ((int(values.isnan().sum()), "NaN"), (int(values.isinf().sum()), "infinite"))
            found = " and ".join(f"{count} {kind}" for count, kind in counts if count)
            return f"{found} of {values.numel()} values"
    return ""
