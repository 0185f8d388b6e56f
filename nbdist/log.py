"""nbdist's own log, for faults that it carries on after. `NBDIST_LOG=debug` writes it to standard error."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator

logger = logging.getLogger("nbdist")
# Not through the root logger: a user's `basicConfig(level=DEBUG)` is about their own code.
logger.propagate = False
logger.addHandler(logging.NullHandler())
if os.environ.get("NBDIST_LOG"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("nbdist[%(process)d] %(levelname)s %(module)s: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.DEBUG)


@contextlib.contextmanager
def logged(doing: str, kind: type[BaseException] = Exception) -> Iterator[None]:
    """Carry on after an error, and leave a trace of it. `doing` completes "failed while ..."."""
    try:
        yield
    except kind:
        logger.warning("failed while %s", doing, exc_info=True, stacklevel=3)
