"""Networks under torch.compile."""

import shutil

import pytest
import torch
from torch import nn

from safetrain import gan_step
from tests.step.tools import Game, after_step

INDUCTOR = pytest.param(
    "inductor",
    marks=[pytest.mark.sweep, pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")],
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def losses(G, D, game):
    score = D(G(game.x))
    return score.sin().mean(), score.cos().mean()


def check_step(game, build):
    g_loss, d_loss = losses(game.G, game.D, game)
    expected = after_step(g_loss, game.G) + after_step(d_loss, game.D)
    g_loss, d_loss = build()
    gan_step(D=(d_loss, game.opt_d), G=(g_loss, game.opt_g))
    game.check(expected)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_shared_pass_after_a_backward_that_donated_its_buffers(backend):
    game = Game()
    game.D.insert(1, nn.LayerNorm(6).double())
    game.opt_d.add_param_group({"params": game.D[1].parameters()})
    D = torch.compile(game.D, backend=backend)
    losses(game.G, D, game)[0].backward()
    with pytest.raises(RuntimeError, match="donated"):
        losses(game.G, D, game)[0].backward(retain_graph=True)
    for _ in range(2):
        check_step(game, lambda: losses(game.G, D, game))


def test_a_shared_pass_from_the_start():
    game = Game()
    G, D = (torch.compile(network, backend="aot_eager") for network in (game.G, game.D))
    for _ in range(2):
        check_step(game, lambda: losses(G, D, game))


def test_two_losses_from_one_compiled_function():
    game = Game()
    both = torch.compile(losses, backend="aot_eager")
    for _ in range(2):
        check_step(game, lambda: both(game.G, game.D, game))


def test_gan_step_inside_a_compiled_function():
    game = Game()
    step = torch.compile(lambda: gan_step(game.updates()), backend="aot_eager")
    for _ in range(2):
        expected = game.expected()
        assert step().stepped == ("D", "G")
        game.check(expected)
