"""Lightning and torchmetrics."""

from __future__ import annotations

import sys
from types import FrameType

from nbdist.rank.frameworks.site import Explainers, Site, during


def _syncing_logged_value(frame: FrameType, site: Site, primitive: str, direct: bool) -> None:
    name = frame.f_locals["self"].meta.name
    site.mean("key", f"Lightning's sync of the logged `{name}`", (name,))


def _syncing_metric(frame: FrameType, site: Site, primitive: str, direct: bool) -> None:
    site.mean("metric", f"torchmetrics' sync of `{type(frame.f_locals['self']).__name__}` in compute()")


EXPLAINERS: Explainers = {
    "logger_connector/result.py": {"update": _syncing_logged_value, "compute": _syncing_logged_value},
    "trainer/trainer.py": {"save_checkpoint": during("save")},
    "torchmetrics/metric.py": {"_sync_dist": _syncing_metric},
}


def prepare() -> None:
    """Lightning refuses strategy="ddp" in an interactive session, and many of its modules remember one."""
    vars(sys).pop("ps1", None)
    for name, module in list(sys.modules.items()):
        if name.startswith(("lightning", "pytorch_lightning")) and "_IS_INTERACTIVE" in vars(module):
            vars(module)["_IS_INTERACTIVE"] = False
