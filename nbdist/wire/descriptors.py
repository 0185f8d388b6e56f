"""Descriptors that forked children must not keep.

Each end of a world learns of the other's death when a pipe or socket closes. A DataLoader worker, or a
rank of another world, that inherited a copy would hide that.
"""

from __future__ import annotations

import os
import tempfile

_private: set[int] = set()


def keep_private(descriptor: int) -> int:
    _private.add(descriptor)
    return descriptor


def forget(descriptor: int) -> None:
    """Call before closing a private descriptor, whose number will be used again."""
    _private.discard(descriptor)


def close_private(descriptor: int) -> None:
    forget(descriptor)
    os.close(descriptor)


def anonymous_file() -> int:
    """A file with no name: other users cannot open it, and no crash leaves it behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("nbdist")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _disown() -> None:
    # Pointed at /dev/null, not closed: the objects that own these numbers may still close them.
    if _private:
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in _private:
            os.dup2(null, descriptor, inheritable=False)
        os.close(null)
        _private.clear()


os.register_at_fork(after_in_child=_disown)
