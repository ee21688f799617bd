"""Moving activations away and back: from a CPU to a file, and from a GPU to the host."""

import errno
import math
import random
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain._memory import offload
from safetrain._memory.recompute import recomputing
from safetrain._memory.store import Store
from tests.gpu.tools import limit_for
from tests.memory import test_recompute as scenarios
from tests.memory.recompute_models import AWKWARD, ORDINARY, stateful


@contextmanager
def offloaded(context=None):
    store = Store(wanted=math.inf)
    with store.hooked(), context or torch.enable_grad():
        yield store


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
    with offloaded() as store:
        hidden = first(x).tanh()
        original = weakref.ref(hidden.untyped_storage())
        hidden = second(hidden).tanh()
        loss = hidden.sin().sum()
        assert original() is None and store.away == x.nbytes
    loss.backward()
    assert store.here == store.away == 0


@pytest.mark.parametrize("rows", [1, 64])
def test_a_change_in_place_raises_even_after_the_tensor_has_gone(rows):
    with offloaded():
        loss = torch.ones(rows, 64, requires_grad=True).exp().add_(1).neg().exp().sum()
    with pytest.raises(safetrain.StaleGraphError, match=rf"\[{rows}, 64\].*inplace operation"):
        loss.backward()


def test_gan_step_frees_the_copies():
    G, D = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 0.01) for net in (G, D))
    with Allocations() as memory, offloaded() as store:
        score = D(G(torch.ones(32, 64))).mean()
        safetrain.gan_step(D=(score.square(), opt_d), G=((1 - score).square(), opt_g))
        assert memory.live < 100 and store.most_away and not store.away


def test_the_file_reuses_its_gaps():
    file, dice, held = offload.File(), random.Random(0), []
    for _ in range(500):
        data = torch.randint(256, (dice.randint(1, 1000),), dtype=torch.uint8)
        held.append((file.take(data), data))
        if len(held) > 10:
            copy, data = held.pop(dice.randrange(10))
            copy.read_into(found := torch.empty_like(data))
            assert torch.equal(found, data)
    assert file._end < 20_000


def starve(device, room):
    """A chain that needs to move most of its activations. `room` is a context that allows about five."""
    x = torch.ones(2**21, device=device, requires_grad=True)
    with room(5 * x.nbytes):
        y = x
        for _ in range(12):
            y = y.tanh()


@contextmanager
def simulated(size):
    with Allocations(size), safetrain.oom_guard():
        yield


@pytest.mark.parametrize("fault", ["nearly full", "fills up", "read-only", "tmpfs"])
def test_a_disk_without_room_gives_a_clear_error_and_leaves_no_file(fault, tmp_path, monkeypatch):
    def refuse(code):
        def call(*_, **__):
            raise OSError(code, errno.errorcode[code])

        return call

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(offload, "_is_in_memory", lambda _: fault == "tmpfs")
    if fault == "nearly full":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    elif fault == "fills up":
        monkeypatch.setattr(offload.File, "_transfer", refuse(errno.ENOSPC))
    elif fault == "read-only":
        monkeypatch.setattr("tempfile.TemporaryFile", refuse(errno.EROFS))
    with pytest.raises(safetrain.OutOfMemoryError, match=rf"{tmp_path}.*TMPDIR"):
        starve("cpu", simulated)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_host_without_room_gives_a_clear_error(monkeypatch):
    def capped(size):
        return safetrain.oom_guard(memory_limit=limit_for(size))

    starve("cuda", capped)
    monkeypatch.setattr(offload, "host_room", lambda: 2**30)
    with pytest.raises(safetrain.OutOfMemoryError, match="The host has no room for more"):
        starve("cuda", capped)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_on_cuda(recompute):
    def run(move):
        torch.manual_seed(0)
        model, x = stateful(8).cuda(), torch.randn(64, 4, 64, 64, device="cuda")
        context = recomputing([model] if recompute else [])
        before = torch.cuda.memory_allocated()
        with offloaded(context) if move else context:
            loss = model(x).square().mean()
        held = torch.cuda.memory_allocated() - before
        return torch.autograd.grad(loss, list(model.parameters())), held

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        (expected, plain), (gradients, held) = run(False), run(True)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert held < plain / 4
