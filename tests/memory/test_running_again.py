"""What running a function several times changes is announced, and nothing else is."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step, oom_guard
from tests.memory.games import fits, once
from tests.step.tools import Game, data, descend, mlp, sgd

pytestmark = pytest.mark.usefixtures("quick_guard")


def announced(words, *, expected=True):
    return pytest.warns(safetrain.SplitWarning, match=words) if expected else contextlib.nullcontext()


def alternate(game):
    """The weights after a plain step of D and then of G."""
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)), right.G)
    return right.weights()


@pytest.mark.parametrize(("how", "quiet"), [("no loss", 1), ("no loss", 40), ("no term", 15), ("no step", 1)])
def test_a_rebuilt_tensor_that_the_first_batches_do_not_use(how, quiet):
    game = Game()

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x, uses):
        fits(3, x)
        fake = game.G(x)
        gan_step(G=(game.g_loss(fake), game.opt_g), accumulate=2 if how == "no step" else 1)
        loss = game.d_loss(fake.detach() if uses or how == "no step" else x)
        gan_step(D=(None if how == "no loss" and not uses else loss, game.opt_d))

    for _ in range(quiet):
        step(game.x, False)
    with announced("comes from the new weights"):
        for _ in range(2):
            step(game.x, True)


@pytest.mark.parametrize("read", [torch.Tensor.item, float, torch.Tensor.tolist])
@pytest.mark.parametrize("used", [False, True])
def test_a_rebuilt_number(read, used):
    game, fail = Game(), once()
    expected = alternate(game)

    @oom_guard(game.G, game.D)
    def step(x):
        fake = game.G(x)
        d_loss = game.d_loss(fake)
        number = read(d_loss.detach())
        weight = number if used else 1 / 3
        gan_step(D=(d_loss, game.opt_d), G=(lambda: fail() or game.g_loss(fake) * weight * 3, game.opt_g))

    with announced("comes from the new weights", expected=used):
        step(game.x)
    if not used:
        game.check(expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tensor_rebuilt_by_torchscript():
    game, fail, call = Game(), once(), nn.Module.__call__
    game.G = torch.jit.script(game.G)

    @oom_guard(game.G, game.D)
    def step(x):
        fake = game.G(x)
        gan_step(
            G=(game.g_loss(fake), game.opt_g), D=(lambda: fail() or game.d_loss(fake.detach()), game.opt_d)
        )

    with announced("comes from the new weights"):
        step(game.x)
    assert nn.Module.__call__ is call


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("use", ["tensor", "number", "buffer", "data", None])
def test_a_value_from_before_a_step_that_is_used_after_it(use, split):
    game, fail = Game(), once()
    expected, anchor = alternate(game), game.D(game.x).mean().detach() / 2
    game.D.register_buffer("anchor", torch.zeros((), dtype=torch.float64))

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(3 if split else 5, x)
        fake, score = game.G(x), game.D(x).mean().detach()
        if use is None:
            game.D.anchor.lerp_(score, 0.5)
        for parameter in game.D.parameters():
            parameter.data.clamp_(-100, 100)
        report = gan_step(
            D=(game.d_loss(fake), game.opt_d),
            G=(lambda: (None if split else fail()) or game.g_loss(fake), game.opt_g),
        )
        if use in ("buffer", "data"):
            (game.D.anchor if use == "buffer" else game.D.anchor.data).lerp_(score, 0.5)
        return {"tensor": score, "number": score.item()}.get(use), report.losses["D"].item(), fake

    with announced("returns, logs or stores", expected=use is not None):
        step(game.x)
    game.check(expected)
    if use is None and not split:
        torch.testing.assert_close(game.D.anchor, anchor)


@pytest.mark.parametrize("stepped", [False, True])
def test_a_network_that_early_pieces_run_before_it_has_stepped(stepped):
    game = Game()

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(3, x)
        gan_step(G=(game.g_loss(game.G(x)), game.opt_g))
        return game.G(x) if stepped else game.D(x)

    with announced("other side of that step", expected=stepped):
        step(game.x)


@pytest.mark.parametrize("where", ["dict", "module's dict", "argument", "nowhere"])
def test_a_network_that_is_not_named(where):
    network, x, fail = nn.Sequential(mlp(), nn.BatchNorm1d(4).double()), data(), once()
    right, optimizer = copy.deepcopy(network), sgd(network)
    descend(right(x).sin().mean(), right)

    class Solver(nn.Module if where == "module's dict" else object):
        @oom_guard()
        def step(self, x, networks):
            loss = network(x).sin().mean()
            fail()
            gan_step(net=(loss, optimizer))

    solver = Solver()
    solver.nets = {"G": network} if "dict" in where else {}
    with announced("a BatchNorm1d in a network that oom_guard wasn't given", expected=where == "nowhere"):
        solver.step(x, [network] if where == "argument" else [])
    if where != "nowhere":
        torch.testing.assert_close(network.state_dict(), right.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_an_unnamed_network_under_the_functions_own_backward(frozen):
    network, other = mlp(), nn.Sequential(mlp(), nn.BatchNorm1d(4).double()).eval().requires_grad_(not frozen)
    step = oom_guard(network, rungs=["split"])(lambda x: fits(3, x) or other(network(x)).mean().backward())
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
        gan_step(D=(d_loss, game.opt_d), G=(lambda: game.g_loss(game.G(x)), game.opt_g))
        return d_loss, d_loss.item()

    torch.testing.assert_close(step(game.x), (wanted, wanted.item()))
