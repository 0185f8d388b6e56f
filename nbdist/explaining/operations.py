"""torch's C++ names for operations and dtypes, in the words of `torch.distributed`."""

from __future__ import annotations

import functools

UNKNOWN = "unknown"
COALESCED = "coalesced"
TRANSFERS = ("send", "recv")
# Nobody finishes one of these unless every member has taken part.
SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")

# By the start of the name, without case or underscores. The first that fits: (start, op, primitive).
_OPERATIONS = (
    ("allreducebarrier", "barrier", "barrier"),
    ("allreduce", "all_reduce", "all_reduce"),
    ("sparseallreduce", "all_reduce", "all_reduce"),
    ("allgatherbase", "all_gather_into_tensor", "all_gather"),
    ("allgatherintotensor", "all_gather_into_tensor", "all_gather"),
    ("allgathersingle", "all_gather_into_tensor", "all_gather"),
    ("allgather", "all_gather", "all_gather"),
    ("reducescatterbase", "reduce_scatter_tensor", "reduce_scatter"),
    ("reducescattertensor", "reduce_scatter_tensor", "reduce_scatter"),
    ("reducescattersingle", "reduce_scatter_tensor", "reduce_scatter"),
    ("reducescatter", "reduce_scatter", "reduce_scatter"),
    ("alltoallbase", "all_to_all_single", "all_to_all"),
    ("alltoallsingle", "all_to_all_single", "all_to_all"),
    ("alltoall", "all_to_all", "all_to_all"),
    ("monitoredbarrier", "monitored_barrier", "barrier"),
    ("isend", "isend", "send"),
    ("irecv", "irecv", "recv"),
    *((name, name, name) for name in ("barrier", "broadcast", "reduce", "gather", "scatter", *TRANSFERS, COALESCED)),
)
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


@functools.lru_cache(maxsize=256)
def operation(name: str) -> tuple[str, str]:
    """`_ALLGATHER_BASE` as its `torch.distributed` name and its primitive. Others keep their name, with none."""
    plain = name.lower().replace("_", "")
    known = ((op, primitive) for start, op, primitive in _OPERATIONS if plain.startswith(start))
    return next(known, (name.lower()[:60] or UNKNOWN, ""))


def dtype(name: str) -> str:
    return _DTYPES.get(name, name.lower()[:40])
