"""The static HTML of real reports, and of reports that somebody has tampered with."""

import copy
import dataclasses
import json
import random
import re
from html.parser import HTMLParser

import pytest

import nbdist
from nbdist.errors import UsageError
from nbdist.records.status import Live, LiveRank
from nbdist.views import live, marks
from nbdist.views.report import timeline, wait_graph

FAILURES = {
    "mismatch": "x = torch.ones(1, 2, 5) if rank == 1 else torch.ones(1, 5)\ndist.broadcast(x, src=0)",
    "exception": """
def forward(batch):
    return torch.nn.Linear(3, 3)(batch)
print("batch", min(rank, 1))
if rank:
    try:
        forward(torch.ones(4))
    except RuntimeError as error:
        kept = torch.ones(rank)
        raise ValueError("<img src=none onerror=alert(1)>" * (kept is not None)) from error
dist.barrier()""",
    "cycle": "dist.recv(torch.ones(1), src=(rank + 1) % 3)",
    "skip": """
x = torch.ones(1)
for step in range(3):
    if rank == 2 and step == 2:
        continue
    dist.all_reduce(x)
dist.all_reduce(x * 2)""",
}


@pytest.fixture(scope="module")
def reports(worlds):
    found = {}
    for name, code in FAILURES.items():
        with pytest.raises(nbdist.DistributedError) as caught:
            worlds(3).run(code)
        found[name] = caught.value.report
    return found


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(re.sub("<style>.*?</style>", "", html))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}
        self.text += " " * (tag in ("td", "th", "div", "pre"))

    def handle_data(self, data):
        self.text += data


def test_cause_comes_first_with_the_differing_dimension_marked(reports):
    html = reports["mismatch"]._repr_html_()
    finding, text = reports["mismatch"].findings[0], Document(html).text
    assert text.startswith(f"✕ {finding.title}") and finding.message in text and finding.hint in text
    assert re.findall("<mark>(.*?)</mark>", html) == ["2"]
    assert len(html) < 10_000


@pytest.mark.parametrize(
    ("own", "other", "pieces"),
    [
        ((8, 96), (8, 128), ("[8, ", "96", "]")),
        ((1, 2, 5), (1, 5), ("[1, ", "2", ", 5]")),
        ((1, 5), (1, 2, 5), ("[1, 5]",)),
        ((3,), (), ("[", "3", "]")),
        ((), (3,), ("[]",)),
    ],
)
def test_marked_dimensions(own, other, pieces):
    assert marks.shape(own, [own, other]) == pieces


def test_equal_exceptions_merge_and_keep_their_own_shapes(reports):
    html = reports["exception"]._repr_html_()
    text = Document(html).text
    assert text.count("That was the cause of") == 1
    assert "rank 1: kept [1] float32 cpu rank 2: kept [2] float32 cpu" in text
    assert "batch [4] float32 cpu" in text
    assert re.search(r"<summary[^>]*>\d+ library frames", html)
    assert "Rank 0 waits in barrier for ranks 1-2." in text
    assert text.endswith("rank 0 batch 0 rank 1-2 batch 1")
    assert "<img src=none" in text and "img" not in Document(html).names


def test_cycle_is_drawn_in_order(reports):
    picture = wait_graph.picture(reports["cycle"].findings[0], reports["cycle"])
    assert [box.name for box in picture.boxes] == ["rank 0", "rank 1", "rank 2"]
    assert len(picture.arrows) == 3 and picture.caption.endswith("Rank 2 waits in recv for rank 0.")


def test_timeline_marks_the_call_that_paired_wrongly_before_the_one_that_hung(reports):
    drawn = timeline.timeline(reports["skip"])
    assert [column.parted for column in drawn.columns] == [False, False, True, False]
    lines = [[step and step.line for step in lane.steps] for lane in drawn.lanes]
    assert lines == [[6, 6, 6, 7], [6, 6, 6, 7], [6, 6, 7, None]]


def test_the_report_draws_every_recent_call_on_an_axis_that_zooms(reports):
    html = reports["skip"]._repr_html_()
    assert (html.count('class="lanes-lane"'), html.count('type="radio"')) == (3, 4)
    assert html.count(" 0v1") == sum(len(rank.recent) for rank in reports["skip"].ranks)


def test_many_ranks_are_merged_into_ranges(reports):
    small = reports["mismatch"]

    def like(each, rank):
        return dataclasses.replace(each[rank == 127], rank=rank)

    calls = [dataclasses.replace(like(small.findings[0].calls, rank), group=tuple(range(256))) for rank in range(256)]
    ranks = [dataclasses.replace(like(small.ranks, rank), recent=(calls[rank],)) for rank in range(256)]
    finding = dataclasses.replace(small.findings[0], calls=tuple(calls), ranks=(127,))
    html = dataclasses.replace(small, world_size=256, findings=(finding,), ranks=tuple(ranks))._repr_html_()
    assert html.count("0-126, 128-255") == 2 and len(html) < 10_000


def test_dashboard_merges_many_ranks_and_shows_device_memory():
    ranks = [
        LiveRank(rank, "waiting", op="barrier", waiting_for=(127,), device_memory=2 * 10**9) for rank in range(256)
    ]
    ranks[127] = LiveRank(127, "running", answering=False)
    snapshot = live.snapshot(Live(tuple(ranks), 61, timeout=300), prompting=False)
    assert [(row["rank"], row["detail"], row["device"]) for row in snapshot["rows"]] == [
        ("0-126, 128-255", "in barrier for rank 127", "2.0 GB"),
        ("127", "not answering", ""),
    ]
    assert (snapshot["clock"], snapshot["timeout"], snapshot["left"]) == ("1:01", "5m", "3:59 left")


def test_saved_page_stands_alone(reports, tmp_path):
    reports["skip"].save(tmp_path / "report.html")
    document = Document((tmp_path / "report.html").read_text())
    assert "svg" in document.names and document.names.isdisjoint({"script", "link", "src", "href"})
    assert reports["skip"].findings[0].title in document.text


def places(value):
    for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
        yield value, key
        if isinstance(item, (dict, list)):
            yield from places(item)


@pytest.mark.parametrize("name", FAILURES)
def test_tampered_reports_inject_nothing_and_always_render(reports, name, tmp_path):
    odd = {
        str: ["\"'><evil evil=1>`<evil>`\x1b[2J\ud800", "", "exception", "crash", "shape_mismatch", "idle", "recv"],
        int: [-1, 0, 1, 10**400],
        float: [-1e300, 1e300],
        list: [[]],
        dict: [None],
    }
    chance, original, rendered = random.Random(name), reports[name].to_dict(), 0
    for attempt in range(60):
        data = copy.deepcopy(original)
        for holder, key in places(data):
            if key not in ("status", "format") and (choices := odd.get(type(holder[key]))):
                if attempt == 0 and isinstance(holder[key], str) and key != "kind":
                    holder[key] = choices[0]
                elif attempt and chance.random() < ({dict: 0.002, list: 0.03}.get(type(holder[key]), 0.1)):
                    holder[key] = chance.choice(choices)
        (tmp_path / "report.json").write_text(json.dumps(data))
        try:
            report = nbdist.load_report(tmp_path / "report.json")
        except UsageError:
            continue
        report.save(tmp_path / "report.html")
        for html in (report._repr_html_(), (tmp_path / "report.html").read_text()):
            assert "evil" not in Document(html).names and b"\x1b" not in html.encode()
        rendered += 1
    assert rendered > 30
