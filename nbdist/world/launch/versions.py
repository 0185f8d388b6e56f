"""The newest torch that nbdist has been tested on. It uses private parts of torch, which any release may move."""

from __future__ import annotations

import torch

NEWEST_TESTED_TORCH = (2, 16)

_said = False


def notices_once() -> tuple[str, ...]:
    """For the first ranks that this process starts."""
    global _said
    major, minor = torch.__version__.split(".")[:2]
    if _said or (int(major), int(minor)) <= NEWEST_TESTED_TORCH:
        return ()
    _said = True
    tested = ".".join(map(str, NEWEST_TESTED_TORCH))
    return (f"torch {torch.__version__} is newer than any that was tested ({tested}). Try it with `nbdist doctor`.",)
