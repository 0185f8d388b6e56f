"""Runs torch's own tests of torch.distributed on three checked CPU ranks: `python torch_suite.py RESULTS [NAME...]`.

A process of its own, since importing torch's test utilities changes global settings.
"""

import json
import os
import sys
import tempfile
import unittest
from pathlib import Path

os.environ.update(BACKEND="gloo", WORLD_SIZE="3")

from torch.testing._internal.distributed import distributed_test as suite

import nbdist

# What torch's own runner does around each test.
RUN = """
import datetime, os, warnings
warnings.simplefilter("ignore")
os.environ["TEMP_DIR"] = folder
suite.Barrier.barrier_id = 0
torch.manual_seed(0)
case = Tests(name)
case.rank, case.file_name = rank, os.path.join(folder, "store")
dist.group.WORLD.set_timeout(datetime.timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)))
try:
    getattr(Tests, name)(case)
    outcome = "passed"
except (SystemExit, unittest.SkipTest) as stop:
    outcome = "skipped" if getattr(stop, "code", 1) else "passed"
"""


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    world_size = 3


def outcome(world, name):
    """`passed`, `skipped`, or the first finding."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir"):
            Path(folder, part).mkdir()
        try:
            report = world.run(f"folder, name = {folder!r}, {name!r}{RUN}")
        except nbdist.DistributedError as error:
            report = error.report
    serious = [each for each in report.findings if each.severity != "info"]
    return f"{serious[0].kind}: {serious[0].message}" if serious else world.pull("outcome")[0]


def main(results, *chosen):
    names = [name for name in dir(Tests) if name.startswith("test")]
    names = chosen or [name for name in names if not getattr(getattr(Tests, name), "__unittest_skip__", False)]
    outcomes = {}
    namespace = {"__name__": "__main__", "suite": suite, "Tests": Tests, "unittest": unittest}
    with nbdist.World(3, namespace=namespace, timeout=120, start_method="fork") as world:
        for name in names:
            outcomes[name] = outcome(world, name)
            if "barrier" in name and outcomes[name] != "skipped":
                # As in plain torch, a timeout that was caught leaves its group broken. A failed cell replaces that.
                with unittest.TestCase().assertRaises(nbdist.DistributedError):
                    world.run("raise ValueError")
    Path(results).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
