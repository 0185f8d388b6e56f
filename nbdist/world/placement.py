"""How many ranks, on which devices, started how."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field

import psutil

from nbdist.errors import UsageError
from nbdist.world.options import MOST_LOCAL_RANKS, Options


@dataclass(frozen=True)
class Plan:
    devices: tuple[str, ...]  # by rank
    backend: str
    start_method: str
    threads: int
    environment: dict[str, str] = field(default_factory=dict)
    cores: tuple[tuple[int, ...], ...] = ()  # by rank, when pinned
    reasons: dict[str, str] = field(default_factory=dict)  # why each was chosen, for %dist_status
    notices: tuple[str, ...] = ()


def plan(options: Options) -> Plan:
    count = options.num_processes or 2
    if count > MOST_LOCAL_RANKS:
        raise UsageError(f"One machine runs at most {MOST_LOCAL_RANKS} ranks, not {count}.")
    method = options.start_method
    if method == "auto":
        method = "fork" if sys.platform == "linux" else "spawn"
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(1, (psutil.cpu_count(logical=False) or 1) // count))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": str(threads)}
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    return Plan(("cpu",) * count, options.backend or "gloo", method, threads, environment)
