"""One adapter for each framework: it explains hidden collectives, and repairs state after a failure.

No adapter imports its framework. It acts only once the user has.
"""

from __future__ import annotations

from nbdist.rank.frameworks import accelerate, ddp, deepspeed, fsdp, lightning, torch_distributed
from nbdist.rank.frameworks.ddp import non_finite_gradients
from nbdist.rank.frameworks.site import Explainer

__all__ = ["explainers_for", "non_finite_gradients", "prepare", "recover"]

_ADAPTERS = (accelerate, ddp, deepspeed, fsdp, lightning, torch_distributed)


def explainers_for(filename: str) -> dict[str, Explainer] | None:
    tables = (item for adapter in _ADAPTERS for item in adapter.EXPLAINERS.items())
    return next((functions for ending, functions in tables if filename.endswith(ending)), None)


def prepare(on_cpu: bool) -> None:
    """Make frameworks see a rank, not the notebook that it came from."""
    accelerate.prepare(on_cpu)
    lightning.prepare()


def recover() -> list[str]:
    """Let models that a failure stopped in mid-step train on. Returns what could not be done."""
    problems = []
    repairs = {"DDP": ddp, "FSDP": fsdp, "Accelerate": accelerate, "A pipeline schedule": torch_distributed}
    for name, adapter in repairs.items():
        try:
            adapter.recover()
        except Exception as error:
            problems.append(f"{name} could not be reset ({error}). Wrap the model again before training.")
    return problems
