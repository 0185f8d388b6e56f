"""The numbers that torchrun, mpirun or srun gave this process."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.errors import UsageError

# Rank, world size and local rank. Innermost launcher first: srun may start torchrun or mpirun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Allocation:
    """The place that a launcher has given a process."""

    rank: int
    world_size: int
    local_rank: int | None  # None: the launcher does not say
    node: str  # torchrun's number for its node; several may be on one machine
    master_addr: str
    master_port: int


def read(environment: Mapping[str, str]) -> Allocation:
    def number(name: str) -> int:
        if not re.fullmatch(r"\d{1,9}", text := environment.get(name, "").strip(), re.ASCII):
            raise UsageError(f"{name} is {text!r}, which is not a number." if text else f"{name} is not set.")
        return int(text)

    names = next((each for each in _LAUNCHERS if environment.get(each[0])), None)
    if names is None:
        raise UsageError(
            "No launcher has given this process a rank. Start it with torchrun, srun or mpirun, "
            "or set RANK and WORLD_SIZE."
        )
    rank, size = number(names[0]), number(names[1])
    local = number(names[2]) if environment.get(names[2]) else None
    if rank >= size:
        raise UsageError(f"{names[0]} is {rank}, but {names[1]} is only {size}.")
    if local is not None and local >= size:
        raise UsageError(f"{names[2]} is {local}, but {names[1]} is only {size}.")
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environment.get(name)]:
        raise UsageError(
            f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set. On every node, export "
            "MASTER_ADDR as the address of rank 0's machine, and MASTER_PORT as a free port there."
        )
    if not 0 < (port := number("MASTER_PORT")) < 65536:
        raise UsageError(f"MASTER_PORT is {port}, which is not a port.")
    return Allocation(rank, size, local, environment.get("GROUP_RANK", ""), environment["MASTER_ADDR"], port)
