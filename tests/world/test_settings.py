"""A report's words come from facts, and suit where it is read."""

import os
import signal

import pytest

import nbdist


def findings_of(function):
    with pytest.raises(nbdist.DistributedError) as raised:
        nbdist.launch(function, num_processes=2)
    return raised.value.report.findings


@pytest.mark.parametrize(("name", "hint"), [("SIGTERM", "told the process to end"), ("SIGSEGV", "Native code crashed")])
def test_a_death_is_explained_by_its_signal(name, hint):
    (crash,) = findings_of(lambda: os.environ["RANK"] == "1" and os.kill(os.getpid(), signal.Signals[name]))
    assert (crash.kind, crash.ranks) == ("crash", (1,)) and hint in crash.hint


def test_a_launch_keeps_a_hint_that_quotes_the_user_s_words():
    def train():
        import torch.distributed as dist

        variables = dist.get_rank()
        if variables:
            dist.barrier()

    root = findings_of(train)[0]
    assert "`if variables:`" in root.hint and "has finished the function" in root.message
