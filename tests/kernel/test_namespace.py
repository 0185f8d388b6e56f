"""Variables between the notebook and the ranks: the latest assignment wins."""

import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def defined_before_the_start(kernel):
    kernel.ok("""
import dataclasses, enum, os.path, threading, torch, xml.dom.minidom
import torch.nn as nn
scale = 2
def scaled(x):
    return x * scale
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    x: int
    def norm(self):
        return abs(self.x) * scale
early = Point(-3)
early_model = nn.Linear(2, 1)
""")
    kernel.ok("%dist_init")


def test_ranks_see_imports_functions_classes_and_variables(kernel):
    kernel.ok("%%distributed\nseen = [scaled(rank), early.norm(), isinstance(early, Point), Colour.RED.value]")
    assert kernel.pull("seen") == [[0, 6, True, 1], [2, 6, True, 1]]
    assert kernel.pull("xml.dom.minidom.parseString('<a/>').firstChild.tagName") == ["a", "a"]


def test_classes_keep_their_identity_both_ways(kernel):
    kernel.ok("norm = Point.norm\nback = %dist_pull (Point(rank), Colour.RED)\nlate = Point(4)")
    assert kernel.value("[type(back[1][0]) is Point, back[1][1] is Colour.RED, Point.norm is norm]") == [True] * 3
    assert kernel.pull("type(late) is Point is type(early)") == [True, True]


def test_a_new_binding_arrives_directly_and_through_any_function(kernel):
    kernel.ok("factor = 1\ndef times(x):\n    return x * factor")
    kernel.ok("%%distributed\nclass Box:\n    def get(self):\n        return factor\nboxes = [Box()]")
    for factor in (3, 4):
        kernel.ok(f"factor = {factor}")
        assert kernel.pull("times(2)" if factor == 3 else "boxes[0].get() * 2") == [factor * 2] * 2


def test_replacing_a_rank_s_value_is_noticed_even_with_an_equal_object(kernel):
    kernel.ok("rate = 1")
    kernel.ok("%%distributed\nrate = rate + 10 + rank")
    assert (kernel.pull("rate"), kernel.value("rate")) == ([11, 12], 1)
    kernel.ok("rate = 1")
    assert "`rate` replaced what ranks 0-1 had assigned" in kernel.ok("%%distributed\nrate").printed
    assert kernel.pull("rate") == [1, 1]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("if True:\n    step = 0", 0),
        ("for step in range(1):\n    pass", 0),
        ("for step in range(0):\n    pass", 500),
        ("import contextlib\nwith contextlib.nullcontext(0) as step:\n    pass", 0),
        ("assert not (step := 0)", 0),
        ("match 0:\n    case step:\n        pass", 0),
        ("if False:\n    step = 0", 500),
        ("%%time\nstep = 0", 0),
        ("step = 0\n1 / 0", 0),
        ("1 / 0\nstep = 0", 500),
        ("step = 0\nget_ipython().run_cell_magic('distributed', '', 'step += 1')", 1),
        ("if True:\n    step, other = %dist_pull rank", 500),
    ],
)
def test_an_assignment_counts_exactly_when_it_runs(kernel, cell, expected):
    kernel.ok("step = 0")
    kernel.ok("%%distributed\nstep += 500")
    kernel.run(cell)
    assert kernel.pull("step") == [expected] * 2


def test_an_instance_can_be_pickled_on_a_rank(kernel):
    kernel.ok("class Settings:\n    pass\nchosen = Settings()")
    kernel.ok("%%distributed\nshared = [chosen]\ndist.broadcast_object_list(shared)")
    assert kernel.pull("type(shared[0]) is type(chosen)") == [True, True]


def test_a_later_assignment_on_one_rank_beats_the_kernel_s(kernel):
    kernel.ok("owner = 'kernel'")
    kernel.ok("%%distributed\nif rank == 1:\n    owner = 'rank'")
    assert kernel.pull("owner") == ["kernel", "rank"]


def test_a_change_in_place_arrives_unless_the_ranks_have_made_their_own(kernel):
    kernel.ok("settings = {'depth': 1}")
    assert kernel.pull("settings") == [{"depth": 1}] * 2
    kernel.ok("settings['depth'] = 2\nearly.x = -3.0")
    assert kernel.pull("(settings, repr(early.x))") == [[{"depth": 2}, "-3.0"]] * 2
    kernel.ok("%%rank 1\nsettings['depth'] = 7")
    kernel.ok("settings['depth'] = 3")
    assert "and on rank 1 too, so the copies differ" in kernel.ok("%%distributed\nsettings").printed
    assert kernel.pull("settings") == [{"depth": 2}, {"depth": 7}]
    kernel.ok("%dist_push settings")
    assert kernel.pull("settings") == [{"depth": 3}] * 2


def test_a_statement_that_changes_a_large_value_or_a_module_is_named(kernel, tmp_path):
    (tmp_path / "local_config.py").write_text("RATE = 1\n")
    kernel.ok(f"import sys; sys.path.append({str(tmp_path)!r})\nimport local_config\nrows = [0] * 50_000")
    assert kernel.ok("%%distributed\nrows[-1], local_config.RATE").printed == ""
    kernel.ok("rows[-1] = local_config.RATE = 2")
    printed = kernel.ok("%%distributed\nrows[-1], local_config.RATE").printed
    assert "`rows` was changed in place" in printed and "the module `local_config`" in printed
    assert kernel.ok("%%distributed\nrows[-1], local_config.RATE").printed == ""
    kernel.ok("import local_config as settings\nsettings.RATE = 3\nos.environ['KIND'] = 'x'\nsys.path.append('.')")
    assert kernel.ok("%%distributed\nsettings.RATE, os.name, sys.path").printed.count("an attribute") == 1


def test_pulled_values_and_the_six_names_are_never_sent(kernel):
    kernel.ok("%%distributed\nmine = first = rank + 5")
    kernel.ok("mine = %dist_pull mine\nfirst, second = %dist_pull first\nrank, device = 8, 'elsewhere'")
    assert kernel.pull("(mine, first, rank, str(device))") == [[5, 5, 0, "cpu"], [6, 6, 1, "cpu"]]


def test_a_value_that_cannot_be_sent_is_named_only_when_needed(kernel):
    kernel.ok("lock = threading.Lock()")
    message = kernel.fails("%%distributed\nran = True\nlock.acquire()").traceback
    assert "`lock` cannot be sent" in message and "Create it in a distributed cell" in message
    assert kernel.pull("'ran' in globals()") == [False, False]
    assert kernel.ok("%%distributed\nlock = threading.Lock()\nassert lock.acquire()").printed == ""
    assert "cannot be brought back from rank 0" in kernel.fails("%dist_pull lock").traceback


@pytest.mark.parametrize("model", ["early_model", "late_model"])
def test_an_optimizer_sent_after_its_model_still_trains_it(kernel, model):
    kernel.ok("late_model = nn.Linear(2, 1)")
    kernel.ok(f"%%distributed\n{model}(torch.ones(2)).backward()\nbefore = {model}.bias.item()")
    kernel.ok(f"optimizer = torch.optim.SGD({model}.parameters(), lr=1)")
    kernel.ok("%%distributed\noptimizer.step()")
    assert kernel.pull(f"round(before - {model}.bias.item(), 4)") == [1, 1]


def test_a_scheduler_or_loader_sent_later_keeps_its_tie(kernel):
    kernel.ok("""
stepper = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
sampler = torch.utils.data.DistributedSampler(range(4), 2, 0)
loader = torch.utils.data.DataLoader(range(4), sampler=sampler)
""")
    kernel.ok("%%distributed\nstepper.step(); len(loader)")
    kernel.ok("schedule = torch.optim.lr_scheduler.StepLR(stepper, 1, 0.5)")
    kernel.ok("%%distributed\nschedule.step(); sampler.set_epoch(3)")
    assert kernel.pull("(stepper.param_groups[0]['lr'], loader.sampler.epoch)") == [[0.5, 3]] * 2


def test_an_optimizer_made_after_a_change_in_place_trains_the_rank_s_model(kernel):
    kernel.ok("tuned = nn.Linear(1, 1)")
    kernel.ok("%%distributed\ntuned")
    kernel.ok("nn.init.zeros_(tuned.weight)\ntuner = torch.optim.SGD(tuned.parameters(), lr=1)")
    assert kernel.pull("(tuner.param_groups[0]['params'][0] is tuned.weight, tuned.weight.item())") == [[True, 0]] * 2


def test_a_new_model_never_gets_a_freed_one_s_weights(kernel):
    for attempt in range(6):
        kernel.ok(f"net{attempt} = nn.Sequential(*[nn.Linear(64, 64) for _ in range(20)])")
        assert kernel.pull(f"max(p.max().item() for p in net{attempt}.parameters()) < 7") == [True, True]
        kernel.ok(f"%%distributed\n[p.data.fill_(7) for p in net{attempt}.parameters()];")
        kernel.ok(f"del net{attempt}")


def test_a_name_that_a_cell_reads_through_a_function_and_then_binds_is_sent(kernel):
    kernel.ok("base, batch = 2, [1, 2]")
    kernel.ok(
        "%%distributed\ndef build():\n    return base * 10\nbase = build()\nbatch = [batch * 2 for batch in batch]"
    )
    assert kernel.pull("(base, batch)") == [[20, [2, 4]]] * 2


def test_sending_an_instance_leaves_the_rank_s_class_alone(kernel):
    kernel.ok("class Counter:\n    count = 0")
    kernel.ok("%%distributed\nCounter.count = 5")
    kernel.ok("counter = Counter()")
    assert kernel.pull("counter.count") == [5, 5]


def test_tensors_travel_whole(kernel):
    kernel.ok("""
odd = [torch.arange(6.).view(2, 3).t(), torch.arange(9)[::2], torch.ones(2, dtype=torch.bfloat16), torch.empty(0, 3),
       torch.tensor(True), torch.tensor([1j]).conj(), torch.ones(2, requires_grad=True) * 2, torch.eye(2).to_sparse()]
odd_back = %dist_pull odd
def same(a, b):
    return a.dtype == b.dtype and a.requires_grad == b.requires_grad and torch.equal(a.to_dense(), b.to_dense())
""")
    assert kernel.value("[same(a, b) for a, b in zip(odd, odd_back[1])]") == [True] * 8
    assert kernel.value("odd_back[0][0].stride()") == [1, 3]


def test_directory_environment_and_path_follow_the_kernel(kernel, tmp_path):
    (tmp_path / "late_module.py").write_text("VALUE = 7\n")
    kernel.ok(f"import sys\nsys.path.insert(0, {str(tmp_path)!r})\n%env FLAVOUR=mint\n%cd -q {tmp_path}")
    assert kernel.pull("(__import__('late_module').VALUE, os.environ['FLAVOUR'], os.getcwd())")[1] == [
        7,
        "mint",
        str(tmp_path),
    ]


def test_autoreload_reaches_the_ranks(kernel, tmp_path):
    module = tmp_path / "edited.py"
    module.write_text("def answer():\n    return 1\n")
    kernel.ok(f"import sys\nsys.path.insert(0, {str(tmp_path)!r})\n%load_ext autoreload\n%autoreload 2")
    kernel.ok("%%distributed\nfrom edited import answer\nassert answer() == 1")
    module.write_text("def answer():\n    return 22\n")
    os.utime(module, (module.stat().st_atime, module.stat().st_mtime + 5))
    kernel.ok("%%distributed\nassert answer() == 22")
