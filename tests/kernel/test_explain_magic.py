"""`%dist_explain` and `%%dist_explain`."""

from job_files import watchdog


def test_a_pasted_log_and_files_need_no_ranks(forking_kernel, tmp_path):
    kernel = forking_kernel
    kernel.ok("import torch\nmodel = torch.nn.Linear(3, 4, device='meta')")
    shown = kernel.ok(f"%%dist_explain --model model\n{watchdog(0)}").text
    assert "Rank 0 waited 10 min in all_reduce" in shown and "`weight`, whole" in shown
    assert kernel.report()["findings"][0]["kind"] == "timeout"

    (tmp_path / "node 0.log").write_text(watchdog(0))
    (tmp_path / "node 1.log").write_text(watchdog(1, op="BROADCAST"))
    shown = kernel.ok(f'%dist_explain --model torch.nn.Linear(3, 4) "{tmp_path}/node *.log"').text
    assert "Different collectives met" in shown and "`weight`, whole" in shown

    for line, reason in [
        ("%dist_explain", "Name a log"),
        ("%dist_explain absent.log", "No such file"),
        ("%dist_explain . --model", "needs an expression"),
        ("%dist_explain . --model nothing", "NameError"),
        ("%%dist_explain\nall is well", "Nothing recognisable"),
    ]:
        assert reason in kernel.fails(line).traceback
    assert "No ranks" in kernel.ok("%dist_shutdown").printed
