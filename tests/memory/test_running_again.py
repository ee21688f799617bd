"""A function that is run again computes what the first run did."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step, oom_guard
from tests.memory.games import Tape, fits, once
from tests.step.tools import Game, data, descend, mlp, sgd



def announced(words, *, expected=True):
    return pytest.warns(safetrain.SplitWarning, match=words) if expected else contextlib.nullcontext()


def alternate(game):
    """The weights after a plain step of D and then of G."""
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)), right.G)
    return right.weights()


@pytest.mark.parametrize("read", [torch.Tensor.item, float, torch.Tensor.tolist])
def test_a_number_from_before_a_step_that_weighs_a_later_loss(read):
    game, fail = Game(), once()
    right = game.twin()
    descend(weight := right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)) * weight.item(), right.G)

    @oom_guard(game.G, game.D)
    def step(x):
        fake = game.G(x)
        d_loss = game.d_loss(fake)
        weight = read(d_loss.detach())
        gan_step(D=(d_loss, game.opt_d), G=(lambda: fail() or game.g_loss(fake) * weight, game.opt_g))

    step(game.x)
    game.check(right.weights())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_replay_of_torchscript():
    game, fail = Game(), once()
    right = game.twin()
    descend(right.g_loss(fake := right.G(right.x)), right.G)
    descend(right.d_loss(fake.detach()), right.D)
    game.G = torch.jit.script(game.G)

    @oom_guard(game.G, game.D)
    def step(x):
        fake = game.G(x)
        gan_step(
            G=(game.g_loss(fake), game.opt_g), D=(lambda: fail() or game.d_loss(fake.detach()), game.opt_d)
        )

    step(game.x)
    game.check(right.weights())


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("read", [torch.Tensor.detach, torch.Tensor.item])
def test_a_value_from_before_a_step_that_is_returned_after_it(read, split):
    game, fail = Game(), once()
    expected, score = alternate(game), read(game.D(game.x).mean())

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(3 if split else 5, x)
        fake, score = game.G(x), game.D(x).mean()
        gan_step(
            D=(game.d_loss(fake), game.opt_d),
            G=(lambda: (None if split else fail()) or game.g_loss(fake), game.opt_g),
        )
        return read(score)

    torch.testing.assert_close(step(game.x), score)
    game.check(expected)


@pytest.mark.parametrize("watched", [True, False])
def test_early_pieces_see_the_new_weights_after_the_last_phase(watched, request):
    game = Game()
    right = game.twin()
    if not watched:
        request.getfixturevalue("unwatched")

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(3, x)
        gan_step(G=(game.g_loss(game.G(x)), game.opt_g))
        return game.G(x)

    for _ in range(2):
        descend(right.g_loss(right.G(right.x)), right.G)
        torch.testing.assert_close(step(game.x), right.G(right.x))


@pytest.mark.parametrize("where", ["dict", "module's dict", "argument", "closure", "out of reach"])
def test_a_network_that_is_not_named(where):
    network, x, fail = nn.Sequential(mlp(), nn.BatchNorm1d(4).double()), data(), once()
    right, optimizer, hidden = copy.deepcopy(network), sgd(network), Tape([network])
    descend(right(x).sin().mean(), right)
    closure = network if where == "closure" else None

    class Solver(nn.Module if where == "module's dict" else object):
        @oom_guard()
        def step(self, x, networks):
            loss = (closure or hidden[0])(x).sin().mean()
            fail()
            gan_step(net=(loss, optimizer))

    solver = Solver()
    solver.nets = {"G": network} if "dict" in where else {}
    with announced(
        "a BatchNorm1d in a network that oom_guard wasn't given", expected=where == "out of reach"
    ):
        solver.step(x, [network] if where == "argument" else [])
    if where != "out of reach":
        torch.testing.assert_close(network.state_dict(), right.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_network_out_of_reach_under_the_functions_own_backward(frozen):
    network, other = mlp(), nn.Sequential(mlp(), nn.BatchNorm1d(4).double()).eval().requires_grad_(not frozen)
    hidden = Tape([other])
    step = oom_guard(network, rungs=["split"])(
        lambda x: fits(3, x) or hidden[0](network(x)).mean().backward()
    )
    with announced("wasn't given", expected=not frozen):
        step(data())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_that_is_returned_keeps_its_value(reduction):
    game = Game()
    wanted = getattr(game.D(game.x).sin(), reduction)().detach()

    @oom_guard(game.G, game.D, rungs=["split"], reduction=reduction)
    def step(x):
        fits(3, x)
        d_loss = getattr(game.D(x).sin(), reduction)()
        gan_step(D=(d_loss, game.opt_d), G=(lambda: getattr(game.D(game.G(x)), reduction)(), game.opt_g))
        return d_loss, d_loss.item()

    torch.testing.assert_close(step(game.x), (wanted, wanted.item()))
