"""A skipped step leaves the networks' buffers as the last good step left them."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step
from tests.step.tools import sgd

pytestmark = pytest.mark.filterwarnings(
    "ignore::safetrain.NonFiniteWarning", "ignore::safetrain.GradientSpikeWarning"
)


class Average(nn.Module):
    """A running mean of the user's own, as in a VQ codebook or StyleGAN's mapping network."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = self.mean.lerp(x.detach().mean(), 0.1)
        return x - self.mean


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "no parameters": lambda: nn.BatchNorm1d(4, affine=False),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "frozen block": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).requires_grad_(False),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 1)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Conv1d(4, 4, 1)),
    "own": Average,
}


class Player:
    def __init__(self, layer="batch norm"):
        self.net = nn.Sequential(nn.Conv1d(4, 4, 1), LAYERS[layer](), nn.Conv1d(4, 4, 1))
        self.optimizer = torch.optim.SGD([p for p in self.net.parameters() if p.requires_grad], 0.01)

    def step(self, size=1.0, weight=1.0, **options):
        return gan_step(net=(weight * self.net(batch(size)).square().mean(), self.optimizer), **options)

    def buffers(self):
        return [buffer.clone() for buffer in self.net.buffers()]


def batch(size=1.0):
    return size * torch.randn(8, 4, 3)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_skipped_batch_leaves_no_trace(layer, bad):
    player = Player(layer)
    for _ in range(2):
        player.step()
        before = player.buffers()
        assert player.step(bad).skipped == player.step(bad).skipped == ("net",)
        assert_same(player.buffers(), before)


def test_so_do_a_spike_and_a_nan_that_raises():
    player = Player()
    player.step()
    before = player.buffers()
    assert player.step(1e6, weight=1e8).skipped == ("net",)
    with pytest.raises(safetrain.NonFiniteError):
        player.step(math.nan, nonfinite="raise")
    assert_same(player.buffers(), before)


@pytest.mark.parametrize("layer", ["batch norm", "instance norm", "spectral norm", "old spectral norm"])
def test_statistics_that_the_very_first_step_ruins_start_again(layer):
    player = Player(layer)
    weights = [p.detach().clone() for p in player.net.parameters()]
    for parameter in player.net.parameters():
        parameter.data.fill_(math.nan)
    assert player.step().skipped == ("net",)
    for parameter, weight in zip(player.net.parameters(), weights, strict=True):
        parameter.data.copy_(weight)
    assert player.step().stepped == ("net",)
    assert player.net.eval()(batch()).isfinite().all()


def test_a_generator_that_ran_under_no_grad_is_mended_too():
    G, D = Player(), Player()
    G.step()
    before = G.buffers()
    with torch.no_grad():
        fake = G.net(batch(math.nan))
    assert gan_step(D=(D.net(fake).mean(), D.optimizer)).skipped == ("D",)
    assert_same(G.buffers(), before)


def test_and_so_is_one_whose_first_turn_comes_after_the_bad_batch():
    G, D = Player(), Player()
    gan_step(D=(D.net(G.net(batch(math.nan))).mean(), D.optimizer))
    G.step()
    assert G.net.eval()(batch()).isfinite().all()


def test_a_later_phase_still_steps_and_keeps_its_statistics():
    G, D = Player(), Player()
    G.step(), D.step()
    twin, x = copy.deepcopy(G.net), batch()
    fake, _ = G.net(x), twin(x)
    report = gan_step(
        D=(D.net(batch(math.nan)).mean(), D.optimizer), G=(lambda: D.net(fake).square().mean(), G.optimizer)
    )
    assert (report.skipped, report.stepped) == (("D",), ("G",))
    assert_same(G.buffers(), list(twin.buffers()))
    assert all(buffer.isfinite().all() for buffer in D.buffers())


def test_good_steps_move_the_buffers_as_a_plain_loop_does():
    player = Player()
    twin = copy.deepcopy(player.net)
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for x in batch(), batch():
        gan_step(net=(player.net(x).square().mean(), player.optimizer))
        optimizer.zero_grad()
        twin(x).square().mean().backward()
        optimizer.step()
    assert_same(player.buffers(), list(twin.buffers()))


def test_what_the_user_has_set_since_the_last_step_stays():
    player = Player()
    player.net.register_buffer("fade", torch.zeros(()))
    player.net.register_buffer("mask", torch.zeros(2))
    player.step()
    player.net.fade.fill_(0.5)
    player.net.mask[0] = -math.inf
    player.net[1].eval().running_mean.fill_(3.0)
    before = player.buffers()
    player.step(math.nan)
    assert_same(player.buffers(), before)


def test_a_network_may_change_its_dtype_or_join_later():
    player, joined = Player(), nn.BatchNorm1d(4).double()
    player.step()
    player.net.double()
    player.optimizer.add_param_group({"params": joined.parameters()})
    for size in 1.0, math.nan:
        before = [*player.buffers(), joined.running_var.clone()]
        gan_step(net=(joined(player.net(batch(size).double())).sin().mean(), player.optimizer))
    assert_same([*player.buffers(), joined.running_var], before)


def test_a_network_is_found_after_gc_freeze():
    player = Player()
    gc.freeze()
    player.step()
    before = player.buffers()
    player.step(math.nan)
    assert_same(player.buffers(), before)


def test_a_model_that_owns_its_optimizer_is_freed():
    model = nn.BatchNorm1d(4)
    model.optimizer = sgd(model)
    gan_step(net=(model(batch()).sin().mean(), model.optimizer))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_large_codebook_stays_sound():
    net = nn.Linear(1100, 1100)
    net.register_buffer("codebook", torch.zeros(1000, 1100))
    optimizer = sgd(net)
    for size in (1.0, math.nan):
        before, codes = net.codebook.clone(), net(size * torch.randn(2, 1100))
        net.codebook.data.lerp_(codes.detach()[0], 0.1)
        gan_step(net=(codes.mean(), optimizer))
    assert before.any() and torch.equal(net.codebook, before)
