"""Exceptions, deaths, interrupts and timeouts, as a notebook's user meets them."""

import json
import sys

import pytest


def states(report):
    return [each["state"] for each in report["ranks"]]


def test_an_exception_has_the_user_s_frames_and_releases_peers(kernel):
    count = kernel.ok("def parse(text):\n    return int(text)").reply["execution_count"]
    result = kernel.fails("""%%distributed
kept = rank
if rank == 1:
    try:
        parse("x")
    except ValueError as error:
        raise KeyError("bad row") from error
dist.barrier()
""")
    report = kernel.report()
    assert [(each["kind"], each["ranks"]) for each in report["findings"]] == [("exception", [1])]
    assert states(report) == ["released", "raised"] and report["ranks"][0]["exception"] is None
    exception = report["ranks"][1]["exception"]
    assert [(frame["file"], frame["line"]) for frame in exception["cause"]["frames"]] == [
        (f"Cell In[{count + 1}]", 5),
        (f"Cell In[{count}]", 2),
    ]
    assert result.traceback == "DistributedError: Rank 1 raised KeyError: 'bad row'"
    assert "nbdist/" not in json.dumps(report) and "return int(text)" in result.text
    assert kernel.pull("kept") == [0, 1]
    kernel.assert_healthy()


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ("finally:\n    dist.barrier()", "exception"),
        ("except ValueError:\n    dist.barrier()\n    raise", "exception"),
        ("except ValueError:\n    dist.barrier()", "op_mismatch"),
    ],
)
def test_a_collective_in_clean_up_code_does_not_hide_the_exception(kernel, ending, kind):
    kernel.fails(f"%%distributed\ntry:\n    rank and int('x')\n    dist.all_reduce(torch.ones(1))\n{ending}")
    kinds = [each["kind"] for each in kernel.report()["findings"]]
    assert kinds[0] == kind and (kind != "exception" or kinds == [kind])
    kernel.assert_healthy()


def test_equal_exceptions_are_shown_once(kernel):
    result = kernel.fails("%%distributed\nraise ValueError('same')")
    assert [each["ranks"] for each in kernel.report()["findings"]] == [[0, 1]]
    assert result.text.count("raise ValueError") == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_group_shows_its_members(kernel):
    result = kernel.fails("%%rank 0\nraise ExceptionGroup('both', [ValueError('first'), TypeError('second')])")
    assert "ValueError: first" in result.text and "TypeError: second" in result.text


def test_a_computing_peer_is_interrupted_and_not_blamed(kernel):
    kernel.fails("%%distributed\nassert rank\nwhile True:\n    pass")
    report = kernel.report()
    assert states(report) == ["raised", "interrupted"] and len(report["findings"]) == 1
    kernel.assert_healthy()


def test_the_user_s_signal_handler_runs_in_a_loop_that_only_computes(kernel):
    kernel.ok("""%%distributed --timeout 30
import signal
rung = []
signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
signal.setitimer(signal.ITIMER_REAL, 0.05)
while not rung:
    pass
""")


SLOW = "import time\nif rank == 1:\n    print('asleep')\n    time.sleep(600)\ndist.barrier()"


@pytest.mark.parametrize("flag", ["--timeout 0.5", "--collective-timeout 500ms"])
def test_a_timeout_says_what_each_rank_was_doing(kernel, flag):
    result = kernel.fails(f"%%distributed {flag}\n{SLOW}")
    report = kernel.report()
    assert (report["status"], report["findings"][0]["kind"], report["findings"][0]["ranks"]) == (
        "timeout",
        "timeout",
        [1],
    )
    assert "line 5: `time.sleep(600)`" in result.text and "waiting for rank 1 in barrier" in result.text
    assert states(report) == ["released", "interrupted"]
    kernel.assert_healthy()


def test_the_stop_button_ends_the_cell(kernel):
    result = kernel.fails(f"%%distributed\n{SLOW}", on={"asleep": kernel.interrupt})
    report = kernel.report()
    assert (result.error, report["status"], report["findings"][0]["kind"]) == (
        "KeyboardInterrupt",
        "interrupted",
        "interrupt",
    )
    assert "nbdist/" not in result.text
    kernel.assert_healthy()


def test_an_unchecked_hang_can_be_stopped_and_leaves_nothing_stale(kernel):
    kernel.fails("%%distributed --no-check --timeout 0.5\nif rank == 0:\n    dist.all_reduce(torch.full((1,), 100.0))")
    assert "dead" not in states(kernel.report())
    kernel.assert_healthy()
    kernel.ok("%%distributed --no-check\nx = torch.ones(1)\ndist.all_reduce(x)\nassert x == 2")


def test_a_second_interrupt_kills_a_rank_that_swallows_the_first(kernel):
    cell = """%%distributed
import time
kept = 7
while rank == 1:
    try:
        print("asleep")
        time.sleep(600)
    except KeyboardInterrupt:
        pass
"""
    result = kernel.fails(cell, on={"asleep": kernel.interrupt, "Interrupt again": kernel.interrupt})
    assert "The variables of rank 1 are lost" in result.text and states(kernel.report())[1] == "dead"
    assert kernel.pull("kept") == [7, None]
    kernel.ok("%dist_reset")


@pytest.mark.parametrize(
    ("fatal", "death"),
    [("ctypes.string_at(0)", "SIGSEGV"), ("os.kill(os.getpid(), 9)", "SIGKILL"), ("os._exit(3)", "status 3")],
)
def test_a_death_is_reported_and_survivors_answer(kernel, fatal, death):
    kernel.ok("%%distributed\npass")  # a fresh rank's first cell imports a shell, which would leave one far behind
    result = kernel.fails(f"%%distributed\nimport ctypes, os\nkept = 7\nif rank == 0:\n    {fatal}\ndist.barrier()")
    report = kernel.report()
    assert [(each["kind"], each["ranks"]) for each in report["findings"]] == [("crash", [0])]
    assert states(report) == ["dead", "released"]
    assert death in result.text and f"line 5\n      {fatal}" in result.text and "%dist_reset" in result.text
    assert kernel.ok("%%rank 1\nprint(kept)").printed == "[rank 1] 7\n"
    assert kernel.pull("kept") == [None, 7]
    assert "rank 0 is dead" in kernel.fails("%%rank 1\ndist.barrier()").text
    assert "--ranks 1" in kernel.fails("%%distributed\npass").traceback
    kernel.ok("%dist_reset")
    kernel.assert_healthy()
