"""`%dist_profile`'s timeline in JupyterLab."""

import pytest
from browsers import Notebook, Server, chromium, expect

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SETUP = """%%distributed -n 3
import time

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.2 if rank == 1 else 0.02)  # "><img src=x onerror='window.ran=1'>
        return torch.ones(4)

net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
kept = [torch.ones(10**6)[:2] for _ in range(3 * rank)]"""
TRAIN = """%%distributed
for batch in torch.utils.data.DataLoader(Rows()):
    time.sleep(0.1)
    net(batch).sum().backward()"""


def test_it_has_a_lane_for_each_rank_and_zooms(tmp_path):
    with chromium() as browser, Server(tmp_path) as server:
        notebook = Notebook(browser, server)
        notebook.run(SETUP)
        notebook.run(TRAIN)
        notebook.run("%dist_memory")
        cell = notebook.run("%dist_profile")
        expect(cell).to_contain_text("Rank 1 kept the others waiting")
        lanes = cell.locator(".lanes-lane")
        expect(lanes).to_have_count(3)
        expect(lanes.nth(1).locator("[title*='loading data'][title*='line 9']").first).to_be_visible()
        wait = lanes.nth(0).locator("[title*='waiting for rank 1'][title*='backward()']").first
        width = wait.bounding_box()["width"]
        notebook.photograph("profile", cell)
        cell.get_by_role("radio", name="16").check()
        assert wait.bounding_box()["width"] == pytest.approx(16 * width, rel=0.05)
        expect(cell.locator(".lanes-axis .z16").first).to_be_visible()
        assert notebook.page.evaluate("window.ran") is None
