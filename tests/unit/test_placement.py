"""Placement on machines that are only described, and the fork trial on this one."""

import dataclasses
import os

import psutil
import pytest

import nbdist
from nbdist.errors import UsageError
from nbdist.records.backends import OWN_HOST_ID
from nbdist.world import options
from nbdist.world.launch import fork_check, hardware, placement
from nbdist.world.launch.hardware import Gpu, Machine
from nbdist.world.launch.placement import Seat

CPU = Machine(physical_cores=8, usable_cores=tuple(range(8)), backends={"gloo": ("cpu", "cuda")})


def with_gpus(count, name="NVIDIA A100", **facts):
    gpus = tuple(Gpu(name, f"GPU-{index}") for index in range(count))
    cuda = {"accelerator": "cuda", "gpu_backend": "nccl", "backends": {**CPU.backends, "nccl": ("cuda",)}}
    return dataclasses.replace(CPU, **{**cuda, "gpus": gpus, "driver": "560.35.03", **facts})


XPU = with_gpus(2, accelerator="xpu", gpu_backend="xccl", backends={**CPU.backends, "xccl": ("xpu",)})
MAC = with_gpus(1, accelerator="mps", gpu_backend="gloo", backends=CPU.backends, platform="darwin", usable_cores=())


def asking(**given):
    return options.override(options.Options(), given)


def plan(facts, **given):
    return placement.plan_for(asking(**given), facts)


@pytest.mark.parametrize(
    ("facts", "given", "devices", "backend"),
    [
        (CPU, {}, "cpu cpu", "gloo"),
        (with_gpus(0), {}, "cpu cpu", "gloo"),
        (with_gpus(1), {}, "cuda:0", "cpu:gloo,cuda:nccl"),
        (with_gpus(3), {}, "cuda:0 cuda:1 cuda:2", "cpu:gloo,cuda:nccl"),
        (with_gpus(3), {"num_processes": 2}, "cuda:0 cuda:1", "cpu:gloo,cuda:nccl"),
        (with_gpus(2), {"num_processes": 3}, "cuda:0 cuda:1 cuda:0", "gloo"),
        (with_gpus(2), {"backend": "nccl"}, "cuda:0 cuda:1", "cpu:gloo,cuda:nccl"),
        (with_gpus(2), {"backend": "GLOO"}, "cuda:0 cuda:1", "gloo"),
        (with_gpus(2), {"backend": "cuda:nccl"}, "cuda:0 cuda:1", "cuda:nccl"),
        (with_gpus(2, backends=CPU.backends), {}, "cuda:0 cuda:1", "gloo"),
        (XPU, {}, "xpu:0 xpu:1", "cpu:gloo,xpu:xccl"),
        (XPU, {"gpus": 1}, "xpu:1", "cpu:gloo,xpu:xccl"),
        (MAC, {}, "cpu cpu", "gloo"),
    ],
)
def test_devices_and_backend(facts, given, devices, backend):
    planned = plan(facts, **given)
    assert (" ".join(planned.devices), planned.backend) == (devices, backend)
    assert planned.reasons.keys() == {"backend", "start method", "devices", "threads"}
    assert all(planned.reasons.values())


def test_sharing_is_announced():
    assert "share" in plan(with_gpus(1), num_processes=4).notices[0]
    assert plan(with_gpus(4)).notices == ()


@pytest.mark.parametrize(
    ("visible", "narrowed"), [(None, "2,0"), ("4, 5, 7", "7,4"), ("GPU-a,GPU-b,GPU-c", "GPU-c,GPU-a")]
)
def test_chosen_gpus_are_numbered_by_local_rank(visible, narrowed):
    planned = plan(with_gpus(3, environment={"CUDA_VISIBLE_DEVICES": visible} if visible else {}), gpus="2,0")
    assert planned.devices == ("cuda:0", "cuda:1")
    assert planned.environment["CUDA_VISIBLE_DEVICES"] == narrowed


@pytest.mark.parametrize(
    ("facts", "given", "message"),
    [
        (CPU, {"gpus": 0}, "none is visible"),
        (with_gpus(2, environment={"CUDA_VISIBLE_DEVICES": "4,5"}), {"gpus": 4}, "no GPU 4.*'4,5'"),
        (CPU, {"backend": "nccl"}, "no backend 'nccl'. It has gloo"),
        (CPU, {"backend": "gloo,gloo"}, "is not a backend"),
        (CPU, {"backend": "cpu:gloo,cpu:gloo"}, "is not a backend"),
        (CPU, {"backend": ":gloo"}, "is not a backend"),
        (with_gpus(2), {"backend": "cpu:nccl"}, "is not a backend"),
        (with_gpus(0), {"backend": "nccl"}, "no GPU is visible"),
        (XPU, {"backend": "xccl", "num_processes": 3}, "two ranks on one GPU"),
        (XPU, {"num_processes": 3}, "cannot share xpu"),
        (with_gpus(2, gpu_in_use=True), {"start_method": "fork"}, "initialised CUDA.*spawn"),
        (MAC, {"cpu_affinity": True}, "needs Linux"),
        (CPU, {"num_processes": 129}, "at most 128"),
    ],
)
def test_refusals(facts, given, message):
    with pytest.raises(UsageError, match=message):
        plan(facts, **given)


@pytest.mark.parametrize(
    ("facts", "method", "notice"),
    [
        (CPU, "fork", ""),
        (with_gpus(2), "fork", ""),
        (with_gpus(2, gpu_in_use=True), "spawn", "initialised CUDA"),
        (dataclasses.replace(CPU, has_process_group=True), "spawn", "process group"),
        (with_gpus(2, rocm=True), "spawn", ""),
        (XPU, "spawn", ""),
        (MAC, "spawn", ""),
    ],
)
def test_start_method(facts, method, notice):
    planned = plan(facts)
    assert planned.start_method == method
    assert [notice in each for each in planned.notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    ("name", "count", "driver", "environment", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", 2, "550.40.06", {}, {"NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"}),
        ("NVIDIA GeForce RTX 4070 Ti", 2, "535.129.03", {"NCCL_P2P_DISABLE": "0"}, {"NCCL_IB_DISABLE"}),
        ("NVIDIA GeForce RTX 4090", 2, "550.40.07", {}, set()),
        ("NVIDIA GeForce RTX 4090", 2, "550.120", {}, set()),
        ("NVIDIA GeForce RTX 4090", 2, "", {}, set()),
        ("NVIDIA GeForce RTX 4090", 1, "535.129.03", {}, set()),
        ("NVIDIA GeForce RTX 3090", 2, "535.129.03", {}, set()),
        # Accelerate refuses to start on these too unless both are set.
        ("NVIDIA RTX 4000 Ada Generation", 2, "535.129.03", {}, {"NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"}),
    ],
)
def test_rtx_4000_series(name, count, driver, environment, expected):
    planned = plan(with_gpus(count, name, driver=driver, environment=environment))
    assert {variable for variable in planned.environment if variable.endswith("_DISABLE")} == expected
    assert all(f"{variable}=1" in planned.notices[0] for variable in expected)


def test_the_users_variables_stand():
    assert plan(with_gpus(2)).environment == {
        "OMP_NUM_THREADS": "4",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    }
    own = dict.fromkeys(plan(with_gpus(2)).environment, "3")
    assert plan(with_gpus(2, environment=own)).environment == {}


@pytest.mark.parametrize(("given", "count", "threads"), [("3", 2, 3), ("6,2", 2, 6), ("many", 2, 4), ("0", 16, 1)])
def test_threads(given, count, threads):
    facts = dataclasses.replace(CPU, environment={"OMP_NUM_THREADS": given})
    assert plan(facts, num_processes=count).threads == threads


def test_ranks_divide_the_cores_nearest_their_gpus():
    near, far = (0, 1, 2, 3), (4, 5, 6, 7, 99)
    facts = with_gpus(3, gpus=(Gpu(cores=near), Gpu(cores=near), Gpu(cores=far)))
    assert plan(facts, cpu_affinity=True).cores == ((0, 2), (1, 3), (4, 5, 6, 7))
    assert plan(facts, cpu_affinity=True, gpus=2).cores == ((4, 5, 6, 7),)
    assert plan(facts).cores == ()
    assert all(plan(CPU, cpu_affinity=True, num_processes=11).cores)


def test_the_drivers_list_is_followed_through_cuda_visible_devices(tmp_path):
    (tmp_path / "0000:af:00.0").mkdir()
    (tmp_path / "0000:af:00.0" / "local_cpulist").write_text("0-1,8\n")
    listed = "535.1, GPU-aa11, 00000000:3B:00.0, Card A\n535.1, GPU-bb22, 00000000:AF:00.0, Card B, rev 2\nnoise\n"
    driver, cards = hardware.parse_cards(listed, tmp_path)
    assert (driver, cards) == ("535.1", (Gpu("Card A", "GPU-aa11"), Gpu("Card B, rev 2", "GPU-bb22", (0, 1, 8))))
    assert hardware.visible_gpus(cards, None, 2) == cards
    assert hardware.visible_gpus(cards, "1,0", 2) == cards[::-1]
    assert hardware.visible_gpus(cards, "GPU-bb", 1) == cards[1:]
    assert hardware.visible_gpus(cards, "MIG-1", 1) == (Gpu(),)


def attached(*seats):
    return placement.plan_attached(asking(attach="file", num_processes=len(seats)), seats, one_host=False)[0]


def test_attached_ranks_take_the_gpu_of_their_local_rank():
    other = with_gpus(2, gpus=(Gpu(), Gpu()))
    planned = attached(
        *(Seat(host, facts, i, 2) for host, facts in (("a", with_gpus(2)), ("b", other)) for i in (0, 1))
    )
    assert planned.devices == ("cuda:0", "cuda:1") * 2
    assert (planned.backend, planned.start_method) == ("cpu:gloo,cuda:nccl", "attach")
    assert "GLOO_SOCKET_IFNAME" not in planned.environment


def test_attached_ranks_that_each_see_one_gpu_share_only_if_it_is_the_same():
    first, second = (with_gpus(1, gpus=(Gpu(uuid=uuid),)) for uuid in ("GPU-a", "GPU-b"))
    assert attached(Seat("a", first, 0, 2), Seat("a", second, 1, 2)).backend == "cpu:gloo,cuda:nccl"
    assert attached(Seat("a", first, 0, 2), Seat("a", first, 1, 2)).backend == "gloo"
    with pytest.raises(UsageError, match="those on b have none"):
        attached(Seat("a", first, 0, 1), Seat("b", CPU, 0, 1))


def test_a_fork_that_cannot_use_its_device_becomes_a_spawn():
    planned, children = plan(CPU), psutil.Process().children()
    assert fork_check.settle(planned, "meta", "auto", lambda: None) is planned
    settled = fork_check.settle(planned, "cuda:99", "auto", lambda: None)
    assert settled.start_method == "spawn"
    assert settled.notices[0].startswith("The ranks are spawned, not forked: a forked process could not use cuda:99 (")
    assert "\n" not in settled.notices[0]
    with pytest.raises(UsageError, match="cannot be forked"):
        fork_check.settle(planned, "cuda:99", "fork", lambda: None)
    assert psutil.Process().children() == children


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_real_ranks_are_pinned():
    planned = placement.plan(asking(num_processes=2, cpu_affinity=True))
    pinned = nbdist.launch(lambda: tuple(sorted(os.sched_getaffinity(0))), num_processes=2, cpu_affinity=True)
    assert tuple(pinned) == planned.cores


def test_nccl_that_is_asked_for_shares_a_card_by_giving_each_rank_a_host():
    planned = plan(with_gpus(1, environment={"NCCL_HOSTID": "one for all"}), backend="nccl", num_processes=2)
    assert (planned.devices, planned.backend) == (("cuda:0", "cuda:0"), "cpu:gloo,cuda:nccl")
    assert {"NCCL_HOSTID": OWN_HOST_ID, "NCCL_IB_DISABLE": "1"}.items() <= planned.environment.items()
    assert "experimental" in planned.notices[0]
    assert "NCCL_HOSTID" not in plan(with_gpus(2), backend="nccl").environment


def test_no_watchdog_or_monitor_may_end_a_rank_unless_the_user_says_so():
    names = ["ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "RETHROW_CUDA_ERRORS"]
    assert [plan(with_gpus(2)).environment[f"TORCH_NCCL_{name}"] for name in names] == ["0"] * 4
    chosen = with_gpus(2, environment={"TORCH_NCCL_ENABLE_MONITORING": "1"})
    assert "TORCH_NCCL_ENABLE_MONITORING" not in plan(chosen).environment


@pytest.mark.parametrize(("launcher", "expected"), [({"TORCHELASTIC_RUN_ID": "none"}, ("0", 4)), ({}, (None, 1))])
def test_torchrun_s_own_defaults_are_not_the_user_s_choice(launcher, expected):
    machine = with_gpus(2, environment={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "OMP_NUM_THREADS": "1", **launcher})
    planned = attached(Seat("a", machine, 0, 2), Seat("a", machine, 1, 2))
    assert (planned.environment.get("TORCH_NCCL_ASYNC_ERROR_HANDLING"), planned.threads) == expected
