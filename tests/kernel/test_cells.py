"""A distributed cell feels like any cell."""

import re

import pytest


@pytest.fixture(scope="module", autouse=True)
def used_before_the_start(kernel):
    kernel.ok("""
import logging, matplotlib.pyplot as plt
from tqdm.auto import tqdm
logging.basicConfig(format="%(levelname)s %(message)s")
plt.plot([1, 2])
for _ in tqdm(range(2)):
    pass
""")
    kernel.ok("%dist_init")


def test_the_last_expression_is_shown_and_equal_ones_merge(kernel):
    assert kernel.ok("%%distributed\nx = 3\nx + 1").displays == [{"text/plain": "[ranks 0-1] 4"}]
    assert [each["text/plain"] for each in kernel.ok("%%distributed\nrank").displays] == ["[rank 0] 0", "[rank 1] 1"]
    assert kernel.ok("%%distributed\nrank;").displays == []


def test_display_keeps_its_place_among_prints(kernel):
    result = kernel.ok("%%rank 0\nfrom IPython.display import HTML\nprint('a')\ndisplay(HTML('<b>b</b>'))\nprint('c')")
    shown = [c.get("text") or c["data"]["text/html"] for c in result.contents("stream", "display_data")]
    assert "".join(shown) == "[rank 0] a\n[rank 0]\n<b>b</b>[rank 0] c\n"


def test_each_rank_s_figure_is_shown_once(kernel):
    assert sum("image/png" in each for each in kernel.ok("%%distributed\nplt.plot([rank, 2]);").displays) == 2
    assert kernel.ok("%%distributed\npass").displays == []


def test_magics_shell_commands_and_await(kernel):
    result = kernel.ok(
        "%%distributed\nimport asyncio\n%time y = rank + 1\n!echo shell {y}\nawait asyncio.sleep(0, y * 7)"
    )
    assert "[rank 1] Wall time" in result.printed and "[rank 1] shell 2" in result.printed
    assert "[rank 1] 14" in result.text


@pytest.mark.parametrize(("cell", "line"), [("%%time\npass\n1 / 0", 4), ("\n\n!true\n%time 1 / 0", 5)])
def test_errors_under_magics_fail_the_cell_at_the_editor_s_line(kernel, cell, line):
    kernel.fails(f"%%distributed\n{cell}")
    exception = kernel.report()["ranks"][0]["exception"]
    assert (exception["type"], exception["frames"][0]["line"]) == ("ZeroDivisionError", line)


def test_logging_warnings_and_c_output_are_labelled(kernel):
    printed = kernel.ok("""%%rank 1
import ctypes, os, warnings
logging.warning("logged")
warnings.warn("warned")
ctypes.CDLL(None).printf(b"from C\\n")
os.write(2, b"raw \\xff\\n");
""").printed
    for text in ("WARNING logged", "UserWarning: warned", "from C", "raw \ufffd"):
        assert re.search(rf"^\[rank 1\] .*{text}", printed, re.MULTILINE), printed


def test_lines_stay_whole(kernel):
    printed = kernel.ok("""%%distributed
for _ in range(200):
    for _ in range(5):
        print(rank, end="", flush=True)
    print()
print("no newline", end="")
""").printed
    lines = {f"[rank {rank}] {text}" for rank in (0, 1) for text in (str(rank) * 5, "no newline")}
    assert set(printed.splitlines()) == lines and len(printed.splitlines()) == 402


def test_output_streams_while_the_cell_runs(kernel, tmp_path):
    go = tmp_path / "go"
    cell = f"%%rank 0\nimport os, time\nprint('waiting')\nwhile not os.path.exists({str(go)!r}):\n    time.sleep(0.01)"
    assert kernel.run(cell, on={"waiting": go.touch}).ok


def test_a_finished_bar_is_one_line_of_the_log(kernel):
    result = kernel.ok("""%%distributed
for step in tqdm(range(30), mininterval=0):
    for _ in tqdm(range(2), leave=False):
        pass
    if step == 15:
        tqdm.write("half way")
""")
    lines = sorted(line.split("|")[0] for line in result.printed.splitlines())
    assert lines == ["[rank 0] 100%", "[rank 0] half way", "[rank 1] 100%", "[rank 1] half way"]
    assert result.printed.count("30/30") == 2


def test_data_loader_workers_run_and_print(kernel):
    result = kernel.ok("""%%distributed
class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, i):
        if i == 3:
            print("in a worker")
        return i * i
total = int(sum(torch.utils.data.DataLoader(Squares(), num_workers=2)))
""")
    assert kernel.pull("total") == [14, 14] and "[rank 1] in a worker" in result.printed


def test_script_code_may_init_and_destroy_the_group(kernel):
    kernel.ok("from torch.distributed import destroy_process_group, init_process_group")
    kernel.ok("%%distributed\ninit_process_group('gloo')\ndestroy_process_group()\nassert not dist.is_initialized()")
    kernel.assert_healthy()
    assert "world_size=8, but here it is 2" in kernel.fails("%%distributed\ninit_process_group(world_size=8)").text


def test_a_future_import_lasts(kernel):
    kernel.ok("%%distributed\nfrom __future__ import annotations")
    kernel.ok("%%distributed\nclass Node:\n    def add(self, other: Node): ...")
    assert kernel.pull("Node.add.__annotations__") == [{"other": "Node"}] * 2


def test_log_dir_keeps_whole_logs(kernel, tmp_path):
    kernel.ok(f"%dist_reset --log-dir '{tmp_path}/my logs'")
    for cell in (1, 2):
        kernel.ok(f"%%distributed\nprint(rank, {cell})")
    assert (tmp_path / "my logs" / "rank-1.log").read_text() == "1 1\n1 2\n"
