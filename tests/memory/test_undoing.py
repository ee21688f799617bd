"""What is put back after an attempt, and what never is."""

import copy

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import fits, once, oom
from tests.step.tools import Game, assert_weights, data, descend, mlp, sgd, weights


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_layers():
    right = nn.Sequential(mlp(), nn.BatchNorm1d(4).double(), nn.Tanh(), mlp(), nn.Softsign())
    network, x = copy.deepcopy(right), data(8)
    network[1], network[2] = torch.jit.script(network[1]), torch.jit.script(network[2])
    network[3] = torch.jit.trace(network[3], x)
    network[4] = torch.jit.freeze(torch.jit.script(network[4].eval()))
    descend(torch.cat([right(part) for part in x.split(4)]).sin().mean(), right)
    optimizer, fail = sgd(network), once()

    @oom_guard(network, rungs=["split"])
    def step(x):
        loss = network(x).sin().mean()
        fail()
        gan_step(net=(loss, optimizer))

    with pytest.warns(safetrain.SplitWarning, match="running_mean` is updated by each piece"):
        step(x)
    torch.testing.assert_close(network.state_dict(), right.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("room", [5, 3])
def test_a_weight_that_was_frozen_when_the_call_began_keeps_its_step(room):
    game, right = Game(), Game()
    right.x, right.real = game.x, game.real = game.x, game.real[:1]
    for each in game, right:
        torch.manual_seed(0)
        each.G, each.D = mlp(), nn.utils.weight_norm(nn.Linear(4, 1).double())
    opt_g, opt_d, fail = sgd(game.G), sgd(game.D), once()

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(room, x)
        game.D.requires_grad_(True)
        gan_step(D=(game.d_loss(game.G(x)), opt_d))
        game.D.requires_grad_(False)
        fail()
        gan_step(G=(game.g_loss(game.G(x)), opt_g))

    game.D.requires_grad_(False)
    for _ in range(2):
        step(game.x)
        descend(right.d_loss(right.G(right.x)), right.D)
        descend(right.g_loss(right.G(right.x)), right.G)
    game.check(right.weights())


def test_an_optimised_argument_keeps_its_step():
    network, latent, room = mlp(), data(4).requires_grad_(), [4]
    right, wanted = copy.deepcopy(network), nn.ParameterList([latent.detach().clone()])
    opt_w, opt_g = torch.optim.SGD([latent], 1.0), sgd(network)

    @oom_guard(network, rungs=["split"])
    def step(w):
        fits(room[0], w)
        gan_step(w=(network(w).sin().mean(), opt_w), G=(lambda: network(w).sin().mean(), opt_g))

    for room[0] in 4, 2, 2:
        step(latent)
        descend(right(wanted[0]).sin().mean(), wanted)
        descend(right(wanted[0]).sin().mean(), right)
    torch.testing.assert_close((latent, weights(network)), (wanted[0], weights(right)))


def test_an_argument_that_the_function_steps_itself():
    network, latent = mlp(), data(4).requires_grad_()
    wanted, optimizer = nn.ParameterList([latent.detach().clone()]), torch.optim.SGD([latent], 1.0)
    for half in slice(2), slice(2, 4):
        descend(network(wanted[0][half]).sin().mean(), wanted)

    @oom_guard(network, rungs=["split"])
    def step(w):
        network(w).sin().mean().backward()
        fits(2, w)
        optimizer.step()
        optimizer.zero_grad()

    with pytest.warns(safetrain.SplitWarning, match="real step"):
        step(latent)
    torch.testing.assert_close(latent, wanted[0])


@pytest.mark.parametrize("room", [8, 4])
@pytest.mark.parametrize("trains_d", [False, True])
def test_a_skipped_phase_whose_forward_pass_ran_before_an_earlier_one(trains_d, room):
    G, other = (nn.Sequential(mlp(), nn.BatchNorm1d(4).double()) for _ in range(2))
    D, x, bad = mlp(4, 1), data(8), data(8)
    bad[0, 0] = torch.nan
    G.register_buffer("mask", torch.tensor(-torch.inf))
    right = copy.deepcopy((G, other))
    for part in x.split(room) if trains_d else ():
        right[0](part)
    opt_g, opt_d = sgd(G, other), sgd(D)

    @oom_guard(G, other, D, rungs=["split"])
    def step(x, bad):
        fits(room, x)
        fake, extra = G(x), other(bad)
        d_loss = D(fake).mean() if trains_d else None
        return gan_step(D=(d_loss, opt_d), G=(lambda: D(fake).mean() + extra.mean(), opt_g))

    with pytest.warns(safetrain.NonFiniteWarning):
        assert step(x, bad).skipped == ("G",)
    torch.testing.assert_close([G.state_dict(), other.state_dict()], [each.state_dict() for each in right])


def test_a_shortage_while_undoing():
    class Pool:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise oom()

    game, fail = Game(), once()
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)

    @oom_guard(game.G, game.D, rungs=["split"], state=[Pool()])
    def step(x):
        fake = game.G(x)
        gan_step(D=(game.d_loss(fake), game.opt_d), G=(lambda: fail() or game.g_loss(fake), game.opt_g))

    with pytest.raises(safetrain.OutOfMemoryError, match="while the guard copied state") as caught:
        step(game.x)
    assert caught.value.report.stepped == ("D",)
    game.check(right.weights())


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(4, dtype=torch.float64), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return x + self.mean


@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
@pytest.mark.parametrize("when", [0, 5])
def test_running_state_that_is_listed_is_put_back_after_a_skip(when):
    network = nn.Sequential(mlp(), Codebook())
    right, optimizer = copy.deepcopy(network), sgd(network[0])
    step = oom_guard(state=[network[1]])(lambda x: gan_step(net=(network(x).sin().mean(), optimizer)))
    for index in range(6):
        x = data()
        if index == when:
            x[0, 0] = torch.nan
        else:
            descend(right(x).sin().mean(), right[0])
        step(x)
    assert_weights(weights(right), network)


def test_an_average_that_a_steps_hook_keeps_raises_no_alarm():
    network = mlp()
    right, average, optimizer = (
        copy.deepcopy(network),
        copy.deepcopy(network).requires_grad_(False),
        sgd(network),
    )
    expected = weights(average)
    optimizer.register_step_post_hook(
        lambda *_: torch._foreach_lerp_([*average.parameters()], weights(network), 0.1) and None
    )
    step = oom_guard(network, average, rungs=["split"])(
        lambda x: fits(3, x) or gan_step(net=(network(x).mean(), optimizer))
    )
    for x in data(), data():
        step(x)
        descend(right(x).mean(), right)
        torch._foreach_lerp_(expected, weights(right), 0.1)
    assert_weights(expected, average)


def test_a_frozen_network_is_not_copied():
    vgg = nn.Linear(500, 500).requires_grad_(False)
    step, x = oom_guard(vgg)(vgg.forward), torch.zeros(1, 500)
    with Allocations() as memory:
        step(x)
    assert memory.peak < vgg.weight.nbytes / 10


@pytest.mark.parametrize("first_call", [0, 5])
def test_a_frozen_parameter_that_is_written_through_data_moves_once(first_call):
    layer, fail = nn.Linear(1, 1).requires_grad_(False), once()
    expected = layer.bias + 1

    @oom_guard(rungs=["split"])
    def step(x, moves):
        if moves:
            layer.bias.data += 1
            fail()

    for moves in [False] * first_call + [True]:
        step(data(), moves)
    assert layer.bias == expected
