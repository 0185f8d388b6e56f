"""Process-wide settings that a rank takes from the kernel, alike under fork and spawn."""

from __future__ import annotations

import os
import random
import re
import sys
from typing import Any

import torch

from nbdist.wire.namespace import seeds

_SEEDS_RANDOM = re.compile(r"\b(set_seed|seed_everything|set_random_seed)\(|(?<![.\w])random\.seed\(")


def capture(history: str) -> dict[str, Any]:
    """`history` is the code that the user has run."""
    state: dict[str, Any] = {"dtype": str(torch.get_default_dtype()), "argv": list(sys.argv)}
    # The seed that torch picks by itself has 53 or 64 random bits.
    seed = torch.initial_seed() if torch.initial_seed() < 2**32 else None
    if seed is not None:
        state["torch"] = (seed, bytes(torch.get_rng_state().tolist()))
    is_seeded = seeds.is_random_seeded()
    if is_seeded is None:
        is_seeded = bool(_SEEDS_RANDOM.search(history)) or (seed is not None and seeds.follows_from(seed))
    if is_seeded:
        state["random"] = random.getstate()
    if (numpy_random := sys.modules.get("numpy.random")) and seeds.is_numpy_seeded(numpy_random):
        state["numpy"] = numpy_random.get_state()
    return state


def apply(state: dict[str, Any]) -> None:
    """Generators that the user seeded go on from there; the others differ by rank, as under torchrun."""
    if "dtype" in state:
        torch.set_default_dtype(getattr(torch, state["dtype"].removeprefix("torch.")))
        sys.argv[:] = state["argv"]
    if "torch" in state:
        torch.manual_seed(state["torch"][0])
        torch.set_rng_state(torch.tensor(list(state["torch"][1]), dtype=torch.uint8))
    else:
        torch.default_generator.seed()
    if "random" in state:
        random.setstate(state["random"])
    if "numpy" in state:
        import numpy.random

        numpy.random.set_state(state["numpy"])
    elif "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(list(os.urandom(16)))
