"""Starting, stopping and addressing ranks."""

import psutil
import pytest
from kernels import Kernel


def test_ranks_have_their_names_and_environment(kernel):
    kernel.ok("%%distributed\nimport os")
    assert kernel.pull("(rank, local_rank, world_size, str(device), dist.get_backend())") == [
        [0, 0, 2, "cpu", "gloo"],
        [1, 1, 2, "cpu", "gloo"],
    ]
    environment = kernel.pull("dict(os.environ)")[1]
    assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] == list("1122")
    assert environment["MASTER_ADDR"] == "127.0.0.1" and environment["MASTER_PORT"].isdigit()
    assert environment.get("FORK_LAUNCHED") == ("1" if kernel.method == "fork" else None)
    assert kernel.method in kernel.ok("%dist_status").printed


@pytest.mark.parametrize("magic", ["%%rank 1", "%%rank [1]", "%%distributed --ranks 1-1"])
def test_a_cell_runs_on_the_chosen_ranks(kernel, magic):
    assert kernel.ok(f"{magic}\nprint('here')").printed == "[rank 1] here\n"
    assert [each["state"] for each in kernel.report()["ranks"]] == ["idle", "ok"]


def test_a_collective_on_some_ranks_names_the_idle_one(kernel):
    assert "rank 1 is not running this cell" in kernel.fails("%%rank 0\ndist.barrier()").text
    assert kernel.report()["findings"][0]["ranks"] == [1]
    kernel.assert_healthy()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%%distributed -n 3\nmark = 2", "%dist_reset -n 3"),
        ("%%distributed -n two\nmark = 2", "'two' is not a number of ranks"),
        ("%%distributed --rank 0\nmark = 2", "unrecognized arguments: --rank"),
        ("%%distributed --timeout soon\nmark = 2", "'soon' is not a time"),
        ("%%distributed --timeout 0\nmark = 2", "'0' is not a time"),
        ("%%rank 0, 5\nmark = 2", "There is no rank 5"),
        ("%%rank first\nmark = 2", "'first' is not a list of numbers"),
        ("%%rank\nmark = 2", "required: ranks"),
        ("%%distributed\nmark = 2\n\nif mark\n    pass", "line 4: expected ':'"),
        ("%%distributed\nmark = 2\nreturn", "line 3: 'return' outside function"),
        ("%dist_reset -n 0", "'0' is not a number of ranks"),
        ("%dist_reset -n 1000", "at most 128"),
        ("%dist_init -n 4", "%dist_reset -n 4"),
        ("%dist_push nothing_", "no variable `nothing_`"),
        ("%dist_pull mark = 2", "Give one expression"),
        ("%dist_mode maybe", "invalid choice"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(kernel, cell, cause):
    kernel.ok("%%distributed\nmark = 1")
    result = kernel.fails(cell)
    assert cause in result.traceback and len(result.traceback.splitlines()) <= 3
    assert kernel.pull("mark") == [1, 1]


def test_mode_sends_plain_cells_to_the_ranks(kernel):
    kernel.ok("%dist_mode on")
    try:
        kernel.ok("in_mode = rank * 2")
        kernel.ok("from_mode = %dist_pull in_mode")
        assert "line 2\n      1 / 0" in kernel.fails("pass\n1 / 0").text
    finally:
        kernel.ok("%dist_mode off")
    assert kernel.value("(from_mode, 'in_mode' in globals())") == [[0, 2], False]


@pytest.mark.parametrize("request_", [{"store_history": False}, {"silent": True}], ids=["VS Code", "silent"])
def test_mode_leaves_an_editor_s_own_requests_in_the_kernel(kernel, request_):
    kernel.ok("%dist_init\n%dist_mode on")
    try:
        kernel.ok("ran_in = __import__('os').getpid()", **request_)
    finally:
        kernel.ok("%dist_mode off")
    assert kernel.value("globals().pop('ran_in', None) == __import__('os').getpid()")


def test_a_plain_cell_s_name_error_says_that_the_ranks_have_the_name(kernel):
    kernel.ok("%%rank 1\nonly_on_one = 1")
    result = kernel.fails("only_on_one + 1")
    assert result.error == "NameError"
    assert "`only_on_one` is on rank 1" in result.printed and "%dist_pull only_on_one" in result.printed
    assert "Start the cell with %%distributed." in kernel.fails("print(world_size)").printed
    assert kernel.fails("nowhere_at_all").printed == ""
    assert "ran in the kernel" not in kernel.fails("%%rank 0\nonly_on_one").text


def test_parse_args_in_a_cell_returns_its_defaults(kernel):
    kernel.ok("""%%distributed
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.5)
parser.add_argument("-f", "--file")
""")
    assert kernel.pull("vars(parser.parse_args())") == [{"lr": 0.5, "file": None}] * 2
    assert "-f" in kernel.value("__import__('sys').argv")


def test_names_on_the_ranks_complete(kernel):
    kernel.ok("%%distributed\nonly_on_ranks = torch.nn.Linear(1, 1)")
    assert "only_on_ranks" in kernel.complete("%%distributed\nonly_on_r")
    assert any(match.endswith("weight") for match in kernel.complete("%%distributed\nonly_on_ranks.wei"))


def test_every_magic_s_help_starts_with_an_example(kernel):
    helps = kernel.value(
        "{name: magic.__doc__ for kind in get_ipython().magics_manager.magics.values() "
        "for name, magic in kind.items() if name.startswith(('dist', 'rank'))}"
    )
    assert len(helps) >= 15
    assert [name for name, text in helps.items() if f"%{name}" not in text.strip().splitlines()[0]] == []


def test_reset_and_shutdown_end_the_processes():
    with Kernel() as kernel:
        assert "No ranks" in kernel.ok("%dist_shutdown").printed
        assert "No ranks" in kernel.fails("%dist_pull 1").traceback
        kernel.ok("%%distributed -n 3\nold = 1")
        kernel.ok("%dist_init -n 3")  # as when the notebook is run again
        first = [each["pid"] for each in kernel.report()["ranks"]]
        kernel.ok("%dist_reset")
        assert not any(map(psutil.pid_exists, first))
        assert kernel.pull("'old' in globals()") == [False] * 3
        kernel.ok("%dist_shutdown")
        assert psutil.Process(kernel.value("__import__('os').getpid()")).children(recursive=True) == []


def test_options_come_from_environment_then_config_then_flags():
    with Kernel(env={"NBDIST_NUM_PROCESSES": "3", "NBDIST_TIMEOUT": "7m"}) as kernel:
        assert "3 ranks" in kernel.ok("%dist_init").printed
        assert "7 min" in kernel.ok("%dist_status").printed
        kernel.ok("%dist_shutdown")
        kernel.ok("%config DistributedMagics.num_processes = 1")
        assert "1 rank " in kernel.ok("%dist_init").printed
        assert "2 ranks" in kernel.ok("%dist_reset -n 2").printed
        kernel.ok("%env NBDIST_TIMEOUT=never")
        assert "NBDIST_TIMEOUT" in kernel.fails("%%distributed\npass").traceback


def test_forking_works_after_the_kernel_ran_parallel_code():
    with Kernel(env={"OMP_NUM_THREADS": "2"}) as kernel:
        kernel.ok("import torch\nbig = torch.ones(900, 900, requires_grad=True)\n(big @ big).exp().sum().backward()")
        kernel.ok("%%distributed --timeout 60\ntotal = (big @ big).tanh().sum().item()")
        assert kernel.pull("(total, torch.get_num_threads())") == [[810000, 2]] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_generators_differ_by_rank_unless_the_user_seeded_them(method):
    draws = "(torch.rand(1).item(), np.random.rand(), random.random())"
    with Kernel(env={"NBDIST_START_METHOD": method}) as kernel:
        kernel.ok("import random, torch, numpy as np\nnp.random.rand()\n%dist_init")
        assert all(a != b for a, b in zip(*kernel.pull(draws), strict=True))
        kernel.ok("torch.manual_seed(1); np.random.seed(1); random.seed(1)")
        kernel.ok("%dist_reset")
        assert kernel.pull(draws) == [kernel.value(draws)] * 2
