"""Puts a stand-in for NCCL under forked CPU ranks. No real NCCL runs: see fake_nccl_backend.py for its habits.

with fake_nccl.under_new_ranks("nccl2"):
    world = nbdist.World(2)
world.run("import fake_nccl; nccl = fake_nccl.backend")
"""

import contextlib
import linecache
import os
import types
from pathlib import Path

NAMES = ("nccl", "nccl2", "nccl-lazy")

backend = None  # on a rank, the module of the stand-in
_wanted = None


def use(name):
    """For every rank that this process forks from now on, until `name` is None."""
    global _wanted
    _wanted = name


@contextlib.contextmanager
def under_new_ranks(name):
    use(name)
    try:
        yield
    finally:
        use(None)


def _install():
    global backend
    if _wanted and backend is None:
        # Under a name that is no file's, so that its frames count as a library's and not as the user's.
        source, filename = Path(__file__).with_name("fake_nccl_backend.py").read_text(), "<stand-in for NCCL>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        backend = types.ModuleType("fake_nccl_backend")
        exec(compile(source, filename, "exec"), vars(backend))
        backend.install(_wanted)


os.register_at_fork(after_in_child=_install)
