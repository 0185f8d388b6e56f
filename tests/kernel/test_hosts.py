"""A kernel as Slurm, Colab and Kaggle start it. `make test-oldest` runs these on the packages of the last two."""

import pytest
from kernels import Kernel

VIEW = "application/vnd.jupyter.widget-view+json"
OF_THE_KERNEL = {
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "OMPI_COMM_WORLD_SIZE": "1",
    "PMI_RANK": "0",
    "NODE_RANK": "3",
}
# A front end that loads a third party's widget only if the display's metadata asks for that.
COLAB = f"""
import sys, types
def ask_for_custom_widgets(message):
    if {VIEW!r} in message["content"].get("data", {{}}):
        message["content"]["metadata"]["custom"] = True
    return message
colab = sys.modules["google.colab.output"] = types.ModuleType("google.colab.output")
colab.enable_custom_widget_manager = lambda: get_ipython().display_pub.register_hook(ask_for_custom_widgets)
"""


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("hosted"), {**OF_THE_KERNEL, "SLURM_JOB_ID": "7"}, load=False) as kernel:
        kernel.ok("def before():\n    return 1 / 0")
        kernel.ok("%load_ext nbdist")
        kernel.ok("def after():\n    before()")
        kernel.ok(f"import ipywidgets, os\ninherited = ipywidgets.IntSlider(){COLAB}")
        yield kernel


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=[pytest.mark.slow, pytest.mark.core])])
def test_ranks_have_the_job_s_variables_but_not_the_kernel_s_rank(hosted, method):
    hosted.ok(f"%dist_reset --start-method {method}")
    for environment in hosted.pull("dict(os.environ)"):
        assert environment["SLURM_JOB_ID"] == "7" and environment.keys().isdisjoint(OF_THE_KERNEL)
    assert hosted.value("os.environ['SLURM_NTASKS']") == "1"

    text = hosted.fails("%%distributed\nafter()").text
    assert "Cell In[1], line 2" in text and "Cell In[3], line 2" in text and "return 1 / 0" in text


def test_a_widget_on_a_rank_sends_nothing_through_the_kernel_s_sockets(hosted):
    hosted.ok("%dist_reset --start-method fork")
    cell = "inherited.value = 5\nmade = ipywidgets.IntSlider()\nmade.value = 6"
    watch = "from jupyter_client.session import Session\nsent = []\nSession.send = lambda *args, **_: sent.append(args)"
    hosted.ok(f"%%distributed\n{watch}\n{cell}")
    assert hosted.pull("len(sent)") == [0, 0]


def test_colab_is_asked_to_load_our_widgets(hosted):
    hosted.ok("%%distributed\nx = torch.ones(1)")
    shown = hosted.ok("%dist_shapes x", answers=[]).contents("display_data")
    assert [each["metadata"].get("custom") for each in shown if VIEW in each["data"]] == [True]


def test_a_semicolon_hides_the_last_value(hosted):
    assert hosted.ok("%%distributed\n40 + 2;  # quiet").displays == []
    assert "42" in hosted.ok("%%distributed\n40 + 2  # loud;").text


def test_arguments_that_the_user_set_reach_the_ranks(hosted):
    hosted.ok("sys.argv = ['train.py', '--lr', '3']\n%dist_reset --start-method fork")
    assert hosted.pull("sys.argv") == [["train.py", "--lr", "3"]] * 2


def test_a_torch_newer_than_any_tested_is_named_once(hosted):
    hosted.ok("import torch\nfrom nbdist.world.launch import versions\nversions._said = False")
    hosted.ok("versions.NEWEST_TESTED_TORCH = tuple(map(int, torch.__version__.split('.')[:2]))")
    assert "newer" not in hosted.ok("%dist_reset").printed
    hosted.ok("versions.NEWEST_TESTED_TORCH = (2, 9)")
    assert "is newer than any that was tested (2.9)" in hosted.ok("%dist_reset").printed
    assert "newer" not in hosted.ok("%dist_reset").printed
