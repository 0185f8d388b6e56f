"""Statistics of a tensor's values, taken a piece at a time so that they need little memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from nbdist.records.shapes import Values

_BINS = 16
_PIECE = 1 << 22


@torch.no_grad()
def summarise(tensor: torch.Tensor) -> Values:
    count = nan = finite = 0
    extremes: list[float] = []
    means: list[tuple[float, int]] = []
    for piece in _pieces(tensor):
        good = piece[piece.isfinite()]
        count, nan, finite = count + piece.numel(), nan + int(piece.isnan().sum()), finite + good.numel()
        if good.numel():
            extremes += [good.min().item(), good.max().item()]
            means.append(((good / good.numel()).sum().item(), good.numel()))  # a plain sum may overflow
    if not finite:
        return Values(count, nan, count - nan)
    mean = sum(each * (size / finite) for each, size in means)
    return Values(count, nan, count - nan - finite, min(extremes), max(extremes), mean)


@torch.no_grad()
def histogram(tensor: torch.Tensor, low: float, high: float) -> tuple[int, ...]:
    counts = torch.zeros(_BINS, dtype=torch.long)
    for piece in _pieces(tensor):
        share = (piece[piece.isfinite()] / 2 - low / 2) / (high / 2 - low / 2 or 1)
        counts += torch.bincount((share * _BINS).long().clamp(0, _BINS - 1), minlength=_BINS)
    return tuple(counts.tolist())


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Flat float64 copies on the CPU: the device may be full, which is often why one is looking."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.numel() > _PIECE:
        for half in tensor.chunk(2, max(range(tensor.ndim), key=tensor.size)):
            yield from _pieces(half)
        return
    tensor = tensor.cpu().dequantize() if tensor.is_quantized else tensor.cpu()
    yield (tensor.abs() if tensor.is_complex() else tensor).to(torch.float64).reshape(-1)
