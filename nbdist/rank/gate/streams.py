"""The device's stream, as far as the gate must know it. Nothing here blocks in C, where a stop could not reach."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from nbdist.log import logged


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def is_capturing(device: torch.device) -> bool:
    """Calls are being recorded into a CUDA graph, and do not run."""
    return bool(getattr(_module(device), "is_current_stream_capturing", bool)())


def make_current(device: torch.device) -> None:
    """A new thread starts on device 0."""
    if device.index is not None:
        _module(device).set_device(device)


def free_cache(device: torch.device) -> None:
    """NCCL takes its memory from outside torch's cache."""
    with logged("emptying the device's cache"):
        _module(device).empty_cache()


def catch_up(device: torch.device, give_up: Callable[[float], bool]) -> bool:
    """Wait for all that this thread's stream holds. False once `give_up`, given the seconds so far, says so."""
    event, started = _module(device).Event(), time.perf_counter()
    event.record()
    while not event.query():
        waited = time.perf_counter() - started
        if give_up(waited):
            return False
        time.sleep(min(waited / 200, 0.005))
    return True


def drains(device: torch.device, patience: float) -> bool:
    """On any thread. False also for a device that a fault has spoiled."""
    with logged("waiting for the device", RuntimeError):
        make_current(device)
        return catch_up(device, lambda waited: waited > patience)
    return False
