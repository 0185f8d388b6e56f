"""A group with a backend for the CPU and one for a GPU, and ranks that share a card, on described devices."""

import types

import pytest
import torch
import torch.distributed as dist

from nbdist.diagnosis import silent
from nbdist.rank.frameworks import shared_card
from nbdist.rank.gate.patches import place_barrier
from nbdist.rank.status import Observer
from nbdist.records.calls import Call
from nbdist.records.outcome import Finding, Outcome, RankOutcome
from nbdist.records.summary import Summary, Suspicion
from nbdist.views.report.timeline import timeline


def call(rank, backend, op="all_reduce", time=0.0):
    return Call(rank, op, (0, 1), 1, primitive=op, serial=1, backend=backend, time=time)


def test_the_timeline_gives_equally_numbered_calls_of_two_backends_a_column_each():
    recent = [(call(rank, "gloo", "broadcast"), call(rank, "nccl", time=1.0)) for rank in (0, 1)]
    ranks = tuple(RankOutcome(rank, 1, "released", recent=recent[rank]) for rank in (0, 1))
    drawn = timeline(Outcome("error", 2, (Finding("exception", "error", (0,), ""),), ranks))
    assert [column.label for column in drawn.columns] == ["gloo call 1", "nccl call 1"]
    assert [step.op for step in drawn.lanes[0].steps] == ["broadcast", "all_reduce"]


def test_a_warning_does_not_take_them_for_one_call():
    calls = [call(0, "gloo"), call(1, "nccl", time=1.0)]
    summaries = {each.rank: Summary(suspicions=(Suspicion("non_finite", each, "1 NaN"),)) for each in calls}
    assert silent.explain(summaries)[0].ranks == (0,)


@pytest.mark.parametrize(
    ("named", "streamed", "expected"),
    [("cuda:3", None, "cuda:0"), ("cpu", None, "cpu"), ("cpu", "cuda:0", "cuda:0"), ("cuda:3", "cuda:0", "cuda:0")],
)
def test_a_barrier_goes_to_the_rank_s_own_card(named, streamed, expected):
    options = dist.BarrierOptions()
    options.device = torch.device(named)
    place_barrier(options, torch.device("cuda:0"), streamed and torch.device(streamed))
    assert (str(options.device), options.device_ids) == (expected, [] if expected == "cpu" else [0])


def test_deepspeed_is_given_the_shared_card(monkeypatch):
    class Accelerator:
        device = device_name = set_device = lambda self, device_index=None: device_index

    module = types.SimpleNamespace(CUDA_Accelerator=Accelerator)
    monkeypatch.setattr(shared_card, "when_imported", lambda name, adapt: adapt(module))
    shared_card.prepare(local_rank=3, card=0)
    accelerator = Accelerator()
    assert [accelerator.set_device(3), accelerator.device_name("3"), accelerator.device_name()] == [0, 0, None]


def test_the_dashboard_reads_the_rank_s_own_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device=None: torch.device(device or "cuda:0").index)
    observer = Observer(
        1, types.SimpleNamespace(open_tickets=list, backlogged=False, progress=0), types.SimpleNamespace(count=0)
    )
    observer.device = torch.device("cuda:1")
    assert observer.status(deep=False).device_memory == 1
