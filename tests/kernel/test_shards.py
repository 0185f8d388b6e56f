"""FSDP2's shards on each kind of device: in the inspector, in %dist_diff, and after a failure."""

import pytest
from kernels import Kernel

pytestmark = pytest.mark.timeout(300)

MODEL = """%%distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh(device.type, (world_size,))
def build():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).to(device)
    for module in (*net, net):
        fully_shard(module, mesh=mesh)
    return net
def backward(net):
    net(torch.full((2, 4), rank + 1.0, device=device)).square().sum().backward()
def gradients(net):
    return [each.grad.full_tensor().cpu() for each in net.parameters()]
net, clean = build(), build()
backward(clean)
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.core]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def sharded(request, tmp_path_factory):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if request.param == "cpu" else {}
    with Kernel(tmp_path_factory.mktemp("shards"), hidden) as kernel:
        kernel.device = request.param
        kernel.ok("%dist_init -n 2")
        kernel.ok(MODEL)
        yield kernel


def test_the_inspector_shows_the_whole_shape_and_the_shard(sharded):
    text = sharded.ok("%dist_shapes net").text
    assert [part for part in ("[6, 4]", "[3, 4]", "Shard(dim=0)", sharded.device) if part not in text] == []
    assert not sharded.value("__import__('torch').cuda.is_initialized()")


def test_diff_finds_a_changed_copy_and_takes_no_shard_for_one(sharded):
    sharded.ok("%%distributed\nnet.register_buffer('scale', torch.ones(3, device=device))\nnet.scale[2] += rank")
    text = sharded.ok("%dist_diff net").text
    assert "`net` differs" in text and "net.scale" in text and "4 entries are sharded" in text
    assert not sharded.value("__import__('torch').cuda.is_initialized()")


def test_a_failure_drops_unreduced_gradients_and_keeps_reduced_ones(sharded):
    sharded.fails("""%%distributed
backward(net)
net.set_requires_gradient_sync(False)
backward(net)
with net[0].register_forward_hook(lambda *_: None if rank == 0 else 1 / 0):
    backward(net)
""")
    result = sharded.ok("""%%distributed
torch.testing.assert_close(gradients(net), gradients(clean))
net.set_requires_gradient_sync(True)
net.zero_grad()
backward(net)
torch.testing.assert_close(gradients(net), gradients(clean))
""")
    assert "could not be reset" not in result.text
