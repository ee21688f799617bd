"""Reported faults: what the plain loop does, and what gan_step does with the same losses."""

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step
from tests.step.tools import (
    Game,
    after_step,
    assert_weights,
    data,
    descend,
    differ,
    gradient,
    mlp,
    sgd,
    weights,
)


def test_chained_generators_share_a_graph():
    edge, paint = Game(), Game()

    def losses():
        edges = edge.G(edge.x)
        return edge.g_loss(edges), paint.g_loss(paint.G(edges))

    first, second = losses()
    first.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        second.backward()

    first, second = losses()
    expected = after_step(first + second, edge.G) + after_step(second, paint.G)
    gan_step(edge=(first, edge.opt_g), paint=(second, [paint.opt_g, edge.opt_g]))
    assert_weights(expected, edge.G, paint.G)


def test_missing_detach_with_advanced_indexing():
    game = Game()

    def losses():
        fake = game.G(game.x)[torch.tensor([0, 2, 2])]
        return game.d_loss(fake), game.g_loss(fake)

    d_loss, g_loss = losses()
    d_loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        g_loss.backward()

    d_loss, g_loss = losses()
    expected = after_step(g_loss, game.G) + after_step(d_loss, game.D)
    gan_step(D=(d_loss, game.opt_d), G=(g_loss, game.opt_g))
    game.check(expected)


@pytest.mark.parametrize("fused", [False, True])
def test_d_steps_between_the_forward_and_backward_of_g(fused):
    game = Game(fused=fused)
    plain, split, expected = game.twin(), game.twin(), game.expected()

    fake = plain.G(plain.x)
    g_loss = plain.g_loss(fake)
    plain.d_loss(fake.detach()).backward()
    plain.opt_d.step()
    if fused:
        assert differ(after_step(g_loss, plain.G), expected[:4])
    else:
        with pytest.raises(RuntimeError, match="inplace operation"):
            g_loss.backward()

    gan_step(game.updates())
    game.check(expected)

    updates = split.updates()
    gan_step(D=updates["D"])
    before = split.weights()
    with pytest.raises(safetrain.StaleGraphError, match="'G': the weights of 'D' were stepped"):
        gan_step(G=updates["G"])
    split.check(before)


def test_both_steps_moved_last_leak_g_into_d():
    game = Game()
    plain, expected = game.twin(), game.expected()
    fake = plain.G(plain.x)
    plain.d_loss(fake.detach()).backward()
    plain.g_loss(fake).backward()
    plain.opt_d.step()
    assert differ(weights(plain.D), expected[4:])

    gan_step(game.updates())
    game.check(expected)


def test_a_retained_graph_leaks_d_into_g():
    game = Game()
    plain, expected = game.twin(), game.expected()
    updates = plain.updates()
    updates["D"][0].backward(retain_graph=True)
    updates["G"][0].backward()
    plain.opt_g.step()
    assert differ(weights(plain.G), expected[:4])

    gan_step(game.updates())
    game.check(expected)


def test_gradients_cleared_once_for_several_d_steps():
    game = Game()
    plain, right = game.twin(), game.twin()
    fake = game.G(game.x).detach()
    for _ in range(3):
        plain.d_loss(fake).backward()
        plain.opt_d.step()
        descend(right.d_loss(fake), right.D)
        gan_step(D=(game.d_loss(fake), game.opt_d))
    assert differ(plain.weights(), right.weights())
    game.check(right.weights())


def test_a_detached_fake_hides_behind_a_reconstruction_term():
    game = Game()

    def loss(detach):
        fake = game.G(game.x)
        return game.g_loss(fake.detach() if detach else fake) + 10 * nn.functional.l1_loss(fake, game.real)

    assert differ(gradient(loss(True), game.G), gradient(loss(False), game.G))
    gan_step(G=(loss(False), game.opt_g))
    with pytest.warns(safetrain.DeadTermWarning, match="'G': term 1 of the 2") as caught:
        gan_step(G=(loss(True), game.opt_g))
    assert caught[0].filename == __file__


def test_two_optimizers_hold_each_others_parameters():
    game = Game()
    before, fake = game.weights(), game.G(game.x).detach()
    game.d_loss(fake).backward()
    game.opt_g.step()
    game.check(before)  # nothing trains, and torch says nothing

    with pytest.raises(safetrain.LossError, match=r"'D': the loss reaches none.*does reach those of 'G'"):
        gan_step(D=(game.d_loss(fake), game.opt_g), G=(game.g_loss(game.G(game.x)), game.opt_d))
    game.check(before)


def test_a_nan_step_ruins_the_weights():
    game = Game()
    game.x[0, 0] = torch.nan
    plain, before = game.twin(), game.weights()
    plain.g_loss(plain.G(plain.x)).backward()
    plain.opt_g.step()
    assert weights(plain.G)[0].isnan().any()

    with pytest.warns(safetrain.NonFiniteWarning, match="The loss of 'D' is nan"):
        report = gan_step(game.updates())
    assert (report.stepped, report.skipped) == ((), ("D", "G"))
    game.check(before)


def test_skipping_a_step_wedges_the_scaler():
    network, x = mlp().float(), data().float()
    optimizer, scaler = sgd(network), torch.amp.GradScaler("cpu")
    scaler.scale(network(x).mean() * torch.nan).backward()
    scaler.unscale_(optimizer)
    optimizer.zero_grad()
    scaler.scale(network(x).mean()).backward()
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)

    scaler = torch.amp.GradScaler("cpu")
    with pytest.warns(safetrain.NonFiniteWarning):
        gan_step(net=(network(x).mean() * torch.nan, optimizer), scaler=scaler)
    expected = after_step(network(x).mean(), network)
    gan_step(net=(network(x).mean(), optimizer), scaler=scaler)
    assert_weights(expected, network, rtol=1e-5, atol=1e-6)


def test_autocast_serves_old_weights():
    network, x = mlp().float(), data().float()
    optimizer = sgd(network)
    with torch.autocast("cpu", torch.bfloat16):
        before = network(x)
        before.float().mean().backward()
        optimizer.step()
        assert torch.equal(network(x), before)
    with torch.autocast("cpu", torch.bfloat16):
        gan_step(net=(network(x).float().mean(), optimizer))
        inside = network(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(inside, network(x))


def test_a_report_keeps_no_graph():
    report = gan_step(Game().updates())
    assert all(not value.requires_grad for value in (*report.losses.values(), *report.grad_norms.values()))
