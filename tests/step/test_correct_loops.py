"""Correct code raises no alarm (any warning fails a test), and gets the gradient that it asked for."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from safetrain import gan_step
from tests.step.tools import Game, after_step, assert_weights, assign, data, descend, mlp, sgd, weights


def check_call(**updates):
    """Each update is (loss, {network: optimizer})."""
    totals = {}
    for loss, owners in updates.values():
        for network in owners:
            totals[network] = totals.get(network, 0) + loss
    expected = [w for network, loss in totals.items() for w in after_step(loss, network)]
    gan_step({name: (loss, list(owners.values())) for name, (loss, owners) in updates.items()})
    assert_weights(expected, *totals)


def owned(*networks):
    return [{network: sgd(network)} for network in networks]


def test_real_and_fake_as_separate_updates():
    g = Game()
    for _ in range(3):
        d = {g.D: g.opt_d}
        check_call(real=(-g.D(g.real).mean(), d), fake=(g.D(g.G(g.x)).mean(), d))


@pytest.mark.parametrize("detach", [False, True])
def test_several_d_steps_for_each_g_step(detach):
    game = Game()
    right = game.twin()
    for index in range(6):
        fake, theirs = game.G(game.x), right.G(right.x)
        g_loss = (lambda fake=fake: game.g_loss(fake)) if index % 3 == 2 else None
        gan_step(D=(game.d_loss(fake.detach() if detach else fake), game.opt_d), G=(g_loss, game.opt_g))
        descend(right.d_loss(theirs), right.D)
        if g_loss:
            descend(right.g_loss(theirs), right.G)
    game.check(right.weights())


def test_g_steps_first_and_d_takes_the_old_fake_undetached():
    game = Game()
    for _ in range(3):
        expected, fake = game.expected(), game.G(game.x)
        d_loss = game.d_loss(fake)
        gan_step(G=(game.g_loss(fake), game.opt_g))
        gan_step(D=(d_loss, game.opt_d))
        game.check(expected)


def test_infogan_third_optimizer():
    game = Game()
    right = game.twin()
    opt_info = sgd(game.G, game.D)
    for _ in range(3):
        gan_step(game.updates(), info=(lambda: game.D(game.G(game.x)).sin().mean(), opt_info))
        assign(right.expected(), right.G, right.D)
        descend(right.D(right.G(right.x)).sin().mean(), right.G, right.D)
    game.check(right.weights())


@pytest.mark.parametrize("one_loss", [False, True])
def test_cyclegan(one_loss):
    ab, ba, da, db = mlp(), mlp(), mlp(4, 1), mlp(4, 1)
    AB, BA, DA, DB = owned(ab, ba, da, db)
    for _ in range(3):
        a, b = data(), data()
        fake_b, fake_a = ab(a), ba(b)
        cycle = (ba(fake_b) - a).abs().mean() + (ab(fake_a) - b).abs().mean()
        to_b, to_a = -db(fake_b).mean(), -da(fake_a).mean()
        generators = (
            {"G": (to_a + to_b + cycle, AB | BA)}
            if one_loss
            else {"AB": (to_b + cycle, AB), "BA": (to_a + cycle, BA)}
        )
        check_call(
            DA=(da(fake_a).mean() - da(a).mean(), DA), DB=(db(fake_b).mean() - db(b).mean(), DB), **generators
        )


def penalty(critic, points):
    (slope,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def test_wgan_gp_with_an_undetached_mix():
    g = Game()
    for _ in range(3):
        fake = g.G(g.x)
        d_loss = g.d_loss(fake) + 10 * penalty(g.D, 0.3 * fake + 0.7 * g.real)
        check_call(D=(d_loss, {g.D: g.opt_d}), G=(g.g_loss(fake), {g.G: g.opt_g}))


def test_lazy_r1_alone_leaves_the_last_bias_without_a_gradient():
    critic = nn.Sequential(nn.Conv1d(1, 2, 3), nn.LeakyReLU(0.2), nn.Conv1d(2, 1, 2)).double()
    (D,) = owned(critic)
    for _ in range(2):
        real = data()[:, None]
        check_call(D=(critic(real).mean(), D))
        check_call(R1=(penalty(critic, real.requires_grad_()), D))


def test_a_penalty_built_by_another_thread_is_not_stale():
    """On a GPU, autograd's own thread builds it, and numbers its nodes from zero."""
    critic = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Tanh(), nn.Conv1d(2, 1, 2)).double()
    (D,) = owned(critic)
    for _ in range(3):
        real = data()[:, None].requires_grad_()
        with ThreadPoolExecutor() as other:
            slopes = other.submit(torch.autograd.grad, critic(real).sum(), real, create_graph=True).result()
        check_call(D=(slopes[0].square().mean(), D))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_perceptual_network_and_an_ema_copy(requires_grad):
    g = Game()
    features, ema = mlp().requires_grad_(requires_grad), copy.deepcopy(g.G)
    for _ in range(2):
        fake = g.G(g.x)
        loss = (
            g.g_loss(fake)
            + (features(fake) - features(g.real)).abs().mean()
            + (fake - ema(g.x)).square().mean()
        )
        check_call(G=(loss, {g.G: g.opt_g}))
    assert all(p.grad is None for p in (*features.parameters(), *ema.parameters(), *g.D.parameters()))


def test_a_frozen_backbone_in_the_optimizer():
    g = Game()
    g.D[0].requires_grad_(False)
    expected = g.expected()
    gan_step(g.updates())
    g.check(expected)


def test_a_branch_that_only_some_steps_use_keeps_its_weights():
    trunk, branch = mlp(), mlp()
    optimizer = sgd(trunk, branch, weight_decay=0.1, momentum=0.9)
    gan_step(net=(branch(trunk(data())).mean(), optimizer))
    before = weights(branch)
    gan_step(net=(trunk(data()).mean(), optimizer))
    assert_weights(before, branch)


def test_a_zero_sum_game():
    g = Game()
    d_loss = g.d_loss(g.G(g.x))
    check_call(D=(d_loss, {g.D: g.opt_d}), G=(-d_loss, {g.G: g.opt_g}))


def test_a_vae_gan_decoder_is_not_a_chained_generator():
    g, encoder = Game(), mlp()
    (E,) = owned(encoder)
    for _ in range(3):
        fake = g.G(encoder(g.real))
        error = (fake - g.real).square().mean()
        check_call(
            G=(error + g.g_loss(fake), {g.G: g.opt_g}), E=(error, E), D=(g.d_loss(fake), {g.D: g.opt_d})
        )


@pytest.mark.parametrize("spectral", [False, True])
@pytest.mark.parametrize("generators_every", [1, 2])
def test_undetached_discriminators_in_a_chain_of_pairs(spectral, generators_every):
    pairs = [Game() for _ in range(3)]
    for pair in pairs if spectral else ():
        pair.D = nn.Sequential(
            *(nn.utils.spectral_norm(nn.Linear(4, n, bias=False).double()) for n in (4, 1))
        )
        pair.opt_d = sgd(pair.D)
    for index in range(4):
        fake, updates, so_far = pairs[0].x, {}, {}
        for number, pair in enumerate(pairs):
            fake = pair.G(fake)
            so_far = so_far | {pair.G: pair.opt_g}
            updates[f"D{number}"] = pair.d_loss(fake), {pair.D: pair.opt_d}
            if index % generators_every == generators_every - 1:
                updates[f"G{number}"] = pair.g_loss(fake), so_far
        check_call(**updates)
