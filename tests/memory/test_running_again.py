"""A function that is run again computes what the first run did."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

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
    weight = right.D(right.real).mean().item()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)) * weight, right.G)

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fake = game.G(x)
        d_loss = game.d_loss(fake)
        weight = read(game.D(game.real).mean().detach())
        gan_step(D=(d_loss, game.opt_d), G=(lambda: fail() or game.g_loss(fake) * weight, game.opt_g))

    step(game.x)
    game.check(right.weights())


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.detach])
@pytest.mark.parametrize("from_batch", [True, False])
def test_a_loss_weight_that_comes_from_the_batch_is_named(read, from_batch):
    game = Game()

    @oom_guard(min_batch=1)
    def step(x):
        fits(3, x)
        weight = read(game.D(x if from_batch else game.real).mean())
        gan_step(G=(game.g_loss(game.G(x)) * weight, game.opt_g))

    with announced("a detached number that comes from the batch" if from_batch else "Nothing was seen"):
        step(game.x)


def test_a_tensor_that_the_function_makes_and_fills_raises_no_alarm():
    @oom_guard(rungs=["split"])
    def step(x):
        fits(2, x)
        return torch.tensor([[0.0]] * len(x)).add_(x[:, :1].float())

    torch.testing.assert_close(step(x := data(8)), x[:, :1].float())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_replay_of_torchscript():
    game, fail = Game(), once()
    right = game.twin()
    descend(right.g_loss(fake := right.G(right.x)), right.G)
    descend(right.d_loss(fake.detach()), right.D)
    game.G = torch.jit.script(game.G)

    @oom_guard(game.G, game.D, rungs=["split"])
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


def test_early_pieces_see_the_new_weights_after_the_last_phase():
    game = Game()
    right = game.twin()

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fits(3, x)
        gan_step(G=(game.g_loss(game.G(x)), game.opt_g))
        return game.G(x)

    for _ in range(2):
        descend(right.g_loss(right.G(right.x)), right.G)
        torch.testing.assert_close(step(game.x), right.G(right.x))


@pytest.mark.parametrize("where", ["dict", "module's dict", "argument", "closure", "out of reach"])
def test_a_network_that_is_not_named_is_put_back_too(where):
    network, x, fail = nn.Sequential(mlp(), nn.BatchNorm1d(4).double()), data(8), once()
    right, optimizer, hidden = copy.deepcopy(network), sgd(network), Tape([network])
    descend(torch.cat([right(part) for part in x.split(4)]).sin().mean(), right)
    closure = network if where == "closure" else None

    class Solver(nn.Module if where == "module's dict" else object):
        @oom_guard(rungs=["split"])
        def step(self, x, networks):
            loss = (closure or hidden[0])(x).sin().mean()
            fail()
            gan_step(net=(loss, optimizer))

    solver = Solver()
    solver.nets = {"G": network} if "dict" in where else {}
    with announced("is updated by each piece", expected=where == "out of reach"):
        solver.step(x, [network] if where == "argument" else [])
    torch.testing.assert_close(network[1].running_mean, right[1].running_mean)
    torch.testing.assert_close(list(network.parameters()), list(right.parameters()))


def test_a_network_out_of_reach_gets_the_whole_batchs_gradient_from_the_functions_own_backward():
    network, hidden, x = mlp(), Tape([mlp()]), data()
    expected = torch.autograd.grad(hidden[0](network(x)).mean(), list(hidden[0].parameters()))
    oom_guard(rungs=["split"])(lambda x: hidden[0](network(x)).mean().backward() or fits(3, x))(x)
    torch.testing.assert_close([p.grad for p in hidden[0].parameters()], list(expected))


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


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda out, y: F.cross_entropy(out, y, ignore_index=0), "ignore_index or class weights"),
        (
            lambda out, y: F.cross_entropy(out, y, torch.arange(1.0, 5).double()),
            "ignore_index or class weights",
        ),
        (lambda out, y: out[y > 0].square().mean(), "the values that a mask selects"),
        (lambda out, y: out.flatten().topk(2)[0].mean(), "topk over the batch"),
        (F.cross_entropy, "Nothing was seen"),
        (lambda out, y: out[torch.arange(len(y)), y].mean(), "Nothing was seen"),
        (lambda out, y: out.topk(2)[0].mean(), "Nothing was seen"),
    ],
)
def test_a_mean_whose_weights_depend_on_the_batch_is_named(loss, words):
    network = mlp()
    optimizer = sgd(network)
    step = oom_guard(min_batch=1)(lambda x, y: fits(4, x) or gan_step(net=(loss(network(x), y), optimizer)))
    with announced(words):
        step(data(8), torch.arange(8) % 4)


def test_a_learning_rate_that_is_set_by_hand_moves_once_a_batch():
    network, x = mlp(), data(8)
    right, optimizer = copy.deepcopy(network), sgd(network)

    @oom_guard(rungs=["split"])
    def step(x):
        fits(2, x)
        optimizer.param_groups[0]["lr"] *= 0.5
        gan_step(net=(network(x).sin().mean(), optimizer))

    for rate in 0.5, 0.25:
        step(x)
        descend(rate * right(x).sin().mean(), right)
    torch.testing.assert_close(network.state_dict(), right.state_dict())


@pytest.mark.sweep
def test_an_average_that_inductor_compiled_moves_once_a_batch():
    network, x, average = mlp(), data(8), torch.zeros(4).double()
    optimizer, update = sgd(network), torch.compile(lambda mean, bias: mean.lerp_(bias, 0.5))

    @oom_guard(rungs=["split"])
    def step(x):
        fits(2, x)
        gan_step(net=(network(x).sin().mean(), optimizer))
        update(average, network[-1].bias.detach())

    step(x)
    torch.testing.assert_close(average, network[-1].bias.detach() / 2)
