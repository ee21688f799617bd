"""DDP and FSDP2 in a group of one rank, over NCCL on a real GPU. tests/ranks has the scenarios for two."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import safetrain
from safetrain._step.gradients import local
from safetrain.lightning import _windows
from tests import standin
from tests.gpu.tools import CUDA, ConvGan, counting_waits, images
from tests.step.tools import sgd, weights

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _group(tmp_path):
    backend = "gloo" if standin.is_active() else "nccl"
    dist.init_process_group(backend, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 0.1}, {"accumulate": 2}, {"nonfinite": "ignore"}, {"scaler": True}]
)
@pytest.mark.parametrize("guarded", [False, True])
def test_a_phase_waits_twice_under_ddp(options, guarded):
    gan, (x, real) = ConvGan(depth=1, norm=nn.BatchNorm2d), images()
    gan.G.register_parameter("unused", nn.Parameter(torch.ones(1, device=CUDA)))
    gan.opt_g.add_param_group({"params": [gan.G.unused, nn.Parameter(torch.ones(1, device=CUDA))]})
    gan.G, gan.D = map(nn.parallel.DistributedDataParallel, (gan.G, gan.D))
    options = {"scaler": torch.amp.GradScaler("cuda")} if "scaler" in options else options
    step = safetrain.oom_guard(gan.G, gan.D)(gan.step) if guarded else gan.step
    step(x, real, **options)
    for _ in range(2):
        with counting_waits() as waits:
            step(x, real, **options)
        assert waits.count == 2 * 2 + guarded  # the ranks also meet as a guarded call ends


class LikeNccl(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor comes back as its local calls
        if "c10d" in func.namespace:
            self.count += 1
            given = torch.utils._pytree.tree_leaves(args)
            assert all(t.is_cuda for t in given if isinstance(t, torch.Tensor)), f"{func} got a CPU tensor"
        return func(*args, **(kwargs or {}))


def test_fsdp2_with_parameters_on_the_host():
    right, x = nn.Linear(4, 4).to(CUDA), torch.randn(8, 4, device=CUDA)
    policy = CPUOffloadPolicy(pin_memory=not standin.is_active())
    network = fully_shard(copy.deepcopy(right), mesh=init_device_mesh("cuda", (1,)), offload_policy=policy)
    right(x).sin().mean().backward()
    norm = nn.utils.clip_grad_norm_(right.parameters(), 0.01)
    sgd(right).step()
    optimizer = sgd(network)
    with LikeNccl() as nccl:
        for half in x.chunk(2):
            report = safetrain.gan_step(
                net=(network(half).sin().mean(), optimizer), clip_norm=0.01, accumulate=2
            )
            trainer = mock.Mock(optimizers=[optimizer], precision_plugin=None)
            if held := _windows.save(trainer):
                _windows.load(trainer, held)
    assert nccl.count and all(local(p).is_cpu for p in network.parameters())
    torch.testing.assert_close(report.grad_norms["net"], norm, check_device=False)
    torch.testing.assert_close([local(p) for p in network.parameters()], weights(right), check_device=False)
