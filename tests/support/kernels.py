"""The doctor's kernel driver, with the assertions that tests share."""

import os
import sys

from nbdist.doctor import kernel
from nbdist.doctor.kernel import PATIENCE, Result

__all__ = ["HEALTH_CHECK", "PATIENCE", "Kernel", "Result"]


class Kernel(kernel.Kernel):
    def __init__(self, cwd=None, env=None, python=sys.executable, load=True):
        """`env` is added to this process's environment."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        super().__init__(cwd, {**inherited, **(env or {})}, python)
        if load:
            self.ok("%load_ext nbdist")

    def ok(self, code, **options):
        result = self.run(code, **options)
        assert result.ok, result.text
        return result

    def fails(self, code, **options):
        result = self.run(code, **options)
        assert not result.ok, result.text
        return result

    def pull(self, expression):
        return self.value(f"get_ipython().run_line_magic('dist_pull', {expression!r})")

    def assert_healthy(self):
        """Nothing stale pairs with the next cell's collectives or transfers."""
        self.ok(HEALTH_CHECK)
        assert self.report()["findings"] == []


HEALTH_CHECK = """%%distributed
ones_ = torch.ones(1)
dist.all_reduce(ones_)
assert ones_.item() == world_size, ones_
token_ = torch.tensor([40.0 + rank])
if rank == 0:
    dist.recv(token_, src=1)
    assert token_.item() == 41, token_
elif rank == 1:
    dist.send(token_, dst=0)
"""
