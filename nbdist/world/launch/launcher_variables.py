"""The numbers that a scheduler or MPI gave the kernel. They are not those of a rank that the kernel starts."""

from __future__ import annotations

import os

# Frameworks that find one of these believe it rather than RANK and WORLD_SIZE.
_NAMES = frozenset(
    {
        *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NNODES"),
        *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"),
        *("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
        *("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
        *("NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    }
)
# Also those by which mpi4py would try to join the kernel's MPI job in the kernel's name.
_PREFIXES = ("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "MV2_COMM_WORLD_", "PMI_", "PMIX_", "JSM_NAMESPACE_", "TORCHELASTIC_")


def to_hide() -> tuple[str, ...]:
    """What describes the job, such as SLURM_JOB_ID or SLURM_TMPDIR, stays."""
    return tuple(name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES))
