"""`nbdist record` under `accelerate launch` and `deepspeed`, started as the manual says."""

from pathlib import Path

import pytest
from recorded_jobs import Job, assert_gets_its_cause, has_failed

import nbdist

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("launch", [Job.accelerate, Job.deepspeed])]

FAULTY = Path(__file__).parents[1] / "cases" / "faulty"


def test_a_hang_gets_its_cause_while_it_lasts_and_after_sigkill(launch, tmp_path):
    path = FAULTY / "skip_then_validate.py"
    with launch(Job(tmp_path, path.read_text())) as job:
        live = job.explain_when(has_failed)
    assert_gets_its_cause(path, live)
    assert_gets_its_cause(path, nbdist.explain(job.recording))


def test_the_rank_that_raised_is_named_and_not_the_one_that_the_launcher_ended(launch, tmp_path):
    code = (
        "import threading\ndist.barrier()\nif rank == 1:\n    raise ValueError('bad batch')\nthreading.Event().wait()"
    )
    with launch(Job(tmp_path, code)) as job:
        assert job.wait() != [0]
    for sources in ([job.recording], [job.recording, job.log]):
        first = nbdist.explain(*sources).findings[0]
        assert (first.kind, first.ranks) == ("exception", (1,)) and "bad batch" in f"{first.title} {first.message}"
