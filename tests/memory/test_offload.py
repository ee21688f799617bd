"""Most of these offload from the CPU to itself, which takes the same path as from a GPU."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain._memory.activations import offload
from safetrain._memory.activations.offload import can_offload, offloading
from safetrain._memory.activations.recompute import recomputing
from tests.memory import test_recompute as scenarios
from tests.memory.recompute_models import AWKWARD, ORDINARY, stateful

CPU = torch.device("cpu")
GIB = 2**30


@pytest.fixture(autouse=True)
def _roomy_host(monkeypatch):
    monkeypatch.setattr(offload, "host_room", lambda: 8 * GIB)


@contextmanager
def offloaded(context, device=CPU):
    with offloading(device), context:
        yield


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["stateful", "unet", "pix2pix", "views", "drifting", "channels last"])
@pytest.mark.parametrize(
    "scenario", [scenarios.three_passes_then_leave, scenarios.retained, scenarios.penalty]
)
def test_exact(name, scenario, recompute):
    make = (ORDINARY | AWKWARD)[name]
    found = scenarios.outcome(make, lambda model, context: scenario(model, offloaded(context)), recompute)
    torch.testing.assert_close(found, scenarios.outcome(make, scenario, False), rtol=0, atol=0)


def test_an_activation_is_moved_once_and_weights_stay():
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.ones(32, 64, requires_grad=True)
    with Allocations() as memory, offloading(CPU):
        hidden = first(x).tanh()
        original = weakref.ref(hidden.untyped_storage())
        loss = second(hidden).sum()
        del hidden
        assert original() is None
        assert memory.live == 2 * x.nbytes + loss.nbytes


@pytest.mark.parametrize("rows", [1, 64])
def test_a_change_in_place_raises_even_after_the_tensor_has_gone(rows):
    with offloading(CPU):
        loss = torch.ones(rows, 64, requires_grad=True).exp().add_(1).sum()
    with pytest.raises(safetrain.StaleGraphError, match=rf"\[{rows}, 64\].*inplace operation"):
        loss.backward()


def test_gan_step_frees_the_host_copies():
    G, D = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 0.01) for net in (G, D))
    with Allocations() as memory, offloading(CPU):
        score = D(G(torch.ones(32, 64))).mean()
        safetrain.gan_step(D=(score.square(), opt_d), G=((1 - score).square(), opt_g))
        assert memory.live < 100


def test_it_stops_when_the_host_is_full(monkeypatch):
    x, originals = torch.ones(64, 64, requires_grad=True), []
    rooms = iter([GIB + 2 * x.nbytes, GIB, GIB])
    monkeypatch.setattr(offload, "host_room", lambda: next(rooms))
    with offloading(CPU):
        out = x
        for _ in range(4):
            out = out.tanh()
            originals.append(weakref.ref(out.untyped_storage()))
    out = out.sum()
    assert [original() is None for original in originals] == [True, True, False, False]
    torch.testing.assert_close(
        torch.autograd.grad(out, x), torch.autograd.grad(x.tanh().tanh().tanh().tanh().sum(), x)
    )


def test_a_refused_host_allocation_leaves_the_tensor_where_it_is():
    x = torch.zeros(64, 64, requires_grad=True)
    with Allocations(fail_at={2}) as memory, offloading(CPU):
        x.exp().sum().backward()
    assert memory.failures == 1 and x.grad.eq(1).all()


def test_can_offload(monkeypatch):
    assert can_offload(torch.device("cuda:0"))
    assert not can_offload(CPU)
    assert not can_offload(torch.device("mps"))  # it shares the host's memory
    monkeypatch.setattr(offload, "host_room", lambda: GIB // 2)
    assert not can_offload(torch.device("cuda:0"))


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_on_cuda(recompute):
    def run(move):
        torch.manual_seed(0)
        model, x = stateful(8).cuda(), torch.randn(64, 4, 64, 64, device="cuda")
        context = recomputing([model] if recompute else [])
        before = torch.cuda.memory_allocated()
        with offloaded(context, x.device) if move else context:
            loss = model(x).square().mean()
        held = torch.cuda.memory_allocated() - before
        return torch.autograd.grad(loss, list(model.parameters())), held

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        (expected, plain), (gradients, held) = run(False), run(True)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert held < plain / 4
