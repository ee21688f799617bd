"""What is freed, what stays usable, and checkpoints."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step
from tests import standin
from tests.step.tools import SEES_PACKED, Game, after_step, assert_weights, data, descend, mlp, sgd, weights


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def conv(channels):
    # InstanceNorm returns a view, and changing a view in place hides the saved tensors in a CopySlices node.
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, channels, 1)),
    )


@pytest.mark.parametrize("style", ["plain", "checkpoint", "reentrant"])
@pytest.mark.parametrize("schedule", ["shared", "shared, G first", "separate", "alternating", "skipped"])
@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
def test_no_activation_outlives_the_step(schedule, style):
    if style == "checkpoint" and not SEES_PACKED:
        pytest.skip("this torch doesn't show what a saved-tensor hook packed")
    G, D = conv(3), conv(1)
    opt_g, opt_d = sgd(G), sgd(D)
    x = torch.randn(4, 3, 32, 32, requires_grad=True)

    def run(network, value):
        return (
            network(value)
            if style == "plain"
            else checkpoint(network, value, use_reentrant=style == "reentrant")
        )

    def step():
        fake = run(G, x)
        score = run(D, fake)
        d_loss = run(D, x * 2).square().mean() + score.sin().mean() * (
            torch.nan if schedule == "skipped" else 1
        )
        held = [d_loss]

        def g_loss():
            held.append(
                (score if "shared" in schedule or schedule == "skipped" else run(D, fake)).cos().mean()
            )
            return held[-1]

        updates = {"D": (d_loss, opt_d), "G": (g_loss if schedule == "alternating" else g_loss(), opt_g)}
        return held, gan_step(dict(reversed(updates.items())) if "first" in schedule else updates)

    with Allocations() as memory:
        held = step()
    assert memory.peak > 500_000
    assert memory.live < 1000, held


def test_d_is_freed_before_a_callable_runs():
    G, D = conv(3), conv(1)
    x = torch.randn(4, 3, 32, 32)
    seen = []
    with Allocations() as memory:
        fake = G(x)
        alone = memory.live
        gan_step(D=(D(fake).mean(), sgd(D)), G=(lambda: seen.append(memory.live) or D(fake).mean(), sgd(G)))
    assert seen[0] < alone + 1000


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_two_calls_share_one_fake(reentrant):
    game = Game()
    right = game.twin()
    theirs = right.G(right.x)
    descend(right.d_loss(theirs), right.D)
    descend(right.g_loss(theirs), right.G)

    hidden = game.G[0](game.x)
    fake = (
        game.G[1:](hidden) if reentrant is None else checkpoint(game.G[1:], hidden, use_reentrant=reentrant)
    )
    gan_step(D=(game.d_loss(fake), game.opt_d))
    gan_step(G=(game.g_loss(fake), game.opt_g))
    game.check(right.weights())


def test_d_after_a_reentrant_g_that_has_stepped():
    game = Game()
    expected = game.expected()
    fake = checkpoint(game.G[1:], game.G[0](game.x), use_reentrant=True)
    gan_step(G=(game.g_loss(fake), game.opt_g), D=(lambda: game.d_loss(fake), game.opt_d))
    game.check(expected)


def test_a_callable_may_use_what_an_earlier_phase_ran_through():
    encoder, decoder, x = mlp(), mlp(), data()
    error = (decoder(encoder(x)) - x).square()
    expected = after_step(error.mean(), encoder) + after_step(error.sum(), decoder)
    other = mlp()
    gan_step(
        E=(error.mean(), sgd(encoder)),
        between=(lambda: other(x).mean(), sgd(other)),
        G=(lambda error=error: error.sum(), sgd(decoder)),
    )
    assert_weights(expected, encoder, decoder)
    with pytest.raises(RuntimeError, match="a second time"):
        error.sum().backward()


def test_what_was_freed_by_hand_says_so():
    game, other = Game(), mlp()
    real_score, score = game.D(other(game.real)), game.D(game.G(game.x))
    gan_step(D=(real_score.mean() - score.mean(), game.opt_d), G=(score.mean(), game.opt_g), accumulate=2)
    with pytest.raises(safetrain.FreedGraphError):
        gan_step(other=(real_score.mean(), sgd(other)))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("nested", [False, True])
def test_a_reentrant_checkpoint_spills_nothing_on_an_unknown_network(nested):
    game = Game()
    expected = game.expected()[:4]
    game.D[0].weight.grad = held = torch.ones_like(game.D[0].weight)
    critic = (lambda fake: checkpoint(game.D, fake * 1, use_reentrant=True)) if nested else game.D
    score = checkpoint(critic, game.G(game.x), use_reentrant=True)
    gan_step(G=(nn.functional.softplus(-score).mean(), game.opt_g))
    assert_weights(expected, game.G)
    assert game.D[0].weight.grad is held
    assert held.eq(1).all()
    assert game.D[2].weight.grad is None


def test_a_hand_written_checkpoint_that_hides_all_the_parameters():
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x):
            ctx.module = module
            ctx.save_for_backward(x)
            return module(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                ctx.module(x).backward(grad)
            return None, x.grad

    game = Game()
    score = game.D(game.G(game.x))
    expected = after_step(score.sin().mean(), game.G) + after_step(score.cos().mean(), game.D)
    score = Again.apply(game.D, game.G(game.x))
    gan_step(D=(score.cos().mean(), game.opt_d), G=(score.sin().mean(), game.opt_g))
    game.check(expected)


@pytest.mark.skipif(standin.is_installed(), reason="one device thread runs both passes, in turn")
def test_two_threads_in_reentrant_checkpoints_at_once():
    original = torch.autograd._is_checkpoint_valid
    both_inside, first_done = threading.Barrier(2, timeout=60), threading.Event()

    def train(first):
        def wait(_):
            both_inside.wait()
            assert first or first_done.wait(60)

        network, x = mlp(), data()
        expected = after_step(network(x).mean(), network)
        output = checkpoint(network[1:], network[0](x), use_reentrant=True)
        output.register_hook(wait)
        gan_step(net=(output.mean(), sgd(network)))
        first_done.set()
        assert_weights(expected, network)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, [True, False]))
    assert torch.autograd._is_checkpoint_valid is original


class Once(torch.autograd.Function):
    """A checkpoint that is given its parameters as operands, and can run backward only once."""

    @staticmethod
    def forward(ctx, function, x, *parameters):
        ctx.run_function, ctx.operands = function, (x, *parameters)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x, *parameters = vars(ctx).pop("operands")
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.run_function(x), parameters, grad)


@pytest.mark.parametrize("wrap", [lambda G: G, lambda G: G.forward, lambda G: lambda x: G(x)])
def test_d_does_not_run_a_hand_written_checkpoint_of_g(wrap):
    game = Game()
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)), right.G)
    fake = Once.apply(wrap(game.G), game.x, *game.G.parameters())
    gan_step(D=(game.d_loss(fake), game.opt_d), G=(lambda: game.g_loss(fake), game.opt_g))
    game.check(right.weights())


def test_a_function_that_only_keeps_a_module_is_not_run_for_d():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module = module
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    game = Game()
    fake = game.G[2](StraightThrough.apply(game.G[0](game.x), game.G[1]))
    expected = after_step(game.g_loss(fake), game.G) + after_step(game.d_loss(fake), game.D)
    gan_step(G=(game.g_loss(fake), game.opt_g), D=(lambda: game.d_loss(fake), game.opt_d))
    game.check(expected)


def test_an_optimizer_is_not_kept_alive():
    network = mlp()
    optimizer = sgd(network)
    before = weights(network)
    gan_step(net=(network(data()).mean(), optimizer), accumulate=2)
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None
    assert_weights(before, network)
