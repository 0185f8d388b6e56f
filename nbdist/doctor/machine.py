"""The versions and devices that a bug report needs. None of it names the user or the host."""

from __future__ import annotations

import importlib.metadata
import platform
from collections import Counter

import torch

import nbdist
from nbdist.world.launch.hardware import Machine
from nbdist.world.launch.placement import Plan

_NOTEBOOK = ("ipython", "ipykernel", "jupyter_client", "ipywidgets", "anywidget")
_FRAMEWORKS = ("accelerate", "deepspeed", "lightning", "transformers")


def describe(machine: Machine, plan: Plan) -> dict[str, str]:
    """Initialises no GPU."""
    return {
        "nbdist": nbdist.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": ", ".join(_torch_build()),
        "notebook": _installed(_NOTEBOOK),
        "frameworks": _installed(_FRAMEWORKS),
        "devices": _devices(machine),
        "backend": f"{plan.backend} ({plan.reasons['backend']})",
    }


def _torch_build() -> list[str]:
    parts = [str(torch.__version__)]
    if torch.version.cuda:
        parts.append(f"CUDA {torch.version.cuda}")
    if torch.version.hip:
        parts.append(f"ROCm {torch.version.hip}")
    if torch.distributed.is_nccl_available():
        parts.append("NCCL " + ".".join(map(str, torch.cuda.nccl.version())))
    return parts


def _installed(names: tuple[str, ...]) -> str:
    found = []
    for name in names:
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return ", ".join(found) or "none"


def _devices(machine: Machine) -> str:
    cards = Counter(gpu.name or machine.accelerator for gpu in machine.gpus)
    parts = [f"{count} x {name}" for name, count in cards.items()] or ["no GPU"]
    if machine.driver:
        parts.append(f"driver {machine.driver}")
    return ", ".join([*parts, f"physical cores: {machine.physical_cores}"])
