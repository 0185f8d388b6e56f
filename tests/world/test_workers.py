"""`torch.multiprocessing.spawn` on the ranks."""

import subprocess
import sys

import pytest

import nbdist

WORKERS = """
import os
import torch.multiprocessing as mp
from torch.distributed import init_process_group as join_group

def with_a_group(index):
    try:
        if not dist.is_initialized():
            dist.init_process_group("gloo", rank=index, world_size=2)
    except Exception:
        pass
    dist.barrier()

def by_another_name(index):
    join_group("gloo", rank=index, world_size=2)

class Settings:
    factor = 10

def without(index, settings, shared, queue):
    shared += settings.factor
    queue.put((index, os.environ["RANK"]))

def failing(index):
    os._exit(3)
"""
SCRIPT = """
import os, sys
import torch, torch.multiprocessing as mp
from torch.distributed import all_reduce, init_process_group

def worker(rank, world_size):
    init_process_group("gloo", rank=rank, world_size=world_size)
    all_reduce(torch.ones(1 + rank))

if __name__ == "__main__":
    if "as-advised" in sys.argv:
        worker(int(os.environ["RANK"]), 2)
    else:
        mp.spawn(worker, args=(2,))
"""
METHODS = ["fork", pytest.param("spawn", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def world(worlds):
    worlds(2).run(WORKERS)
    return worlds(2)


@pytest.mark.parametrize(
    "call",
    [
        "mp.start_processes(with_a_group, nprocs=2, start_method='fork')",
        "mp.start_processes(by_another_name, start_method='fork', join=False).join()",
        pytest.param("mp.spawn(with_a_group)", marks=pytest.mark.slow),
    ],
)
def test_workers_that_want_a_group_are_refused_with_the_way_out(world, call):
    with pytest.raises(nbdist.DistributedError, match="Call the worker function in place of mp\\.spawn"):
        world.run(call)
    world.run("dist.barrier()")


@pytest.mark.parametrize("method", METHODS)
def test_other_workers_run_and_share_their_arguments(world, method):
    world.run(f"shared, queue = torch.ones(1).share_memory_(), mp.get_context({method!r}).SimpleQueue()")
    world.run(f"mp.start_processes(without, (Settings(), shared, queue), start_method={method!r})")
    assert world.pull("(shared.item(), queue.get())") == [(11, (0, "0")), (11, (0, "1"))]


def test_another_exit_status_stays_torch_s_own_error(world):
    with pytest.raises(nbdist.DistributedError, match=r"ProcessExitedException.*exit code 3"):
        world.run("mp.start_processes(failing, start_method='fork')")


@pytest.mark.slow
def test_a_script_is_refused_and_the_way_out_runs_checked(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "nbdist", "run", "-n", "2", "train.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)

    (tmp_path / "train.py").write_text(SCRIPT)
    refused = run()
    assert refused.returncode == 1 and 'worker(int(os.environ["RANK"]), *args)' in refused.stderr
    assert "Shape mismatch in all_reduce" in run("as-advised").stderr
