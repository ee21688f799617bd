"""Faults that would ruin the weights are refused on any call, and a signal never finds half of a step."""

import math
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step
from tests.step.tools import Game, after_step, assert_weights, data, mlp, sgd, weights


@pytest.mark.parametrize(
    "rate", [-1e-4, math.nan, math.inf, torch.tensor(-1e-4), np.float32("nan")], ids=repr
)
@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
def test_a_bad_learning_rate_stops_its_whole_phase(rate, nonfinite):
    game = Game()
    gan_step(game.updates())
    game.opt_g.param_groups[0]["lr"], before = rate, game.weights()
    for _ in range(2):
        with pytest.raises(safetrain.UsageError, match=r"'G': the learning rate of parameter group 0"):
            gan_step(game.updates(), nonfinite=nonfinite)
    game.check(before)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_schedule_may_end_a_rounding_error_below_zero(kind):
    net, rate, ends = mlp(), 0.1, []
    optimizer = torch.optim.SGD(net.parameters(), rate)
    for steps in range(90, 100):
        last = kind(rate)
        for _ in range(steps):
            last = last - rate / steps
        optimizer.param_groups[0]["lr"] = last
        assert gan_step(net=(net(data()).mean(), optimizer)).stepped
        ends.append(last)
    assert min(ends) < 0


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad"])
def test_float16_weights_are_refused_where_eps_vanishes(name):
    net, half = nn.Linear(4, 4), nn.Linear(4, 1).half().requires_grad_(False)
    optimizer = getattr(torch.optim, name)([{"params": net.parameters()}, {"params": half.parameters()}])

    def step():
        return gan_step(net=(half(net(torch.randn(8, 4)).half()).mean(), optimizer))

    assert step().stepped  # A frozen layer may be in float16.
    half.requires_grad_(True)
    before = weights(net, half)
    with pytest.raises(safetrain.UnsupportedError, match=f"{name} would write NaN.*autocast"):
        step()
    assert_weights(before, net, half)


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.float16, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)),
        (torch.float16, lambda weights: torch.optim.Adam(weights, eps=1e-4)),
        (torch.bfloat16, torch.optim.Adam),
    ],
)
def test_other_16_bit_training_goes_on(dtype, make):
    net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)).to(dtype)
    assert gan_step(net=(net(torch.randn(2, 16).to(dtype)).square().mean(), make(net.parameters()))).stepped
    assert all(parameter.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_gradient_from_outside_is_never_thrown_away(accumulate):
    game = Game()
    game.g_loss(game.G(game.x)).backward()
    gan_step(game.updates(), accumulate=accumulate)  # Pretraining may have left these.
    before = game.weights()
    for _ in range(2):
        game.d_loss(game.real).backward()
        with pytest.raises(safetrain.LostGradientError, match=r"'D': 4 of its parameters.*outside gan_step"):
            gan_step(game.updates(), accumulate=accumulate)
    game.check(before)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_gradient_that_was_cleared_is_no_fault(set_to_none):
    game = Game()
    gan_step(game.updates())
    game.d_loss(game.real).backward()
    game.opt_d.zero_grad(set_to_none)
    expected = game.expected()
    gan_step(game.updates())
    game.check(expected)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("where", ["two optimizers", "one optimizer"])
def test_a_weight_that_an_update_lists_twice_is_refused(where):
    net, x = mlp(), data()
    first = sgd(net)
    gan_step(net=(net(x).mean(), first))
    optimizers, before = [first, sgd(net[0])] if where == "two optimizers" else sgd(net, net[0]), weights(net)
    with pytest.raises(safetrain.UsageError, match=r"'net': 2 of its parameters are listed twice"):
        gan_step(net=(net(x).mean(), optimizers))
    assert_weights(before, net)

    net[0].requires_grad_(False)  # A frozen weight doesn't step at all.
    expected = after_step(net(x).mean(), net)
    gan_step(net=(net(x).mean(), optimizers))
    assert_weights(expected, net)


@pytest.fixture
def handlers():
    before = signal.signal(signal.SIGINT, signal.default_int_handler), signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    yield
    signal.signal(signal.SIGINT, before[0])
    signal.signal(signal.SIGTERM, before[1])


@pytest.mark.usefixtures("handlers")
@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_waits_until_the_whole_phase_has_stepped(number, ending):
    game, handler = Game(), signal.getsignal(number)
    expected = game.expected()
    game.opt_d.register_step_pre_hook(lambda *_: signal.raise_signal(number))
    with pytest.raises(ending) as caught:
        gan_step(game.updates(), later=(pytest.fail, game.opt_g))
    game.check(expected)
    assert caught.value.report.stepped == ("D", "G")
    assert signal.getsignal(number) is handler


@pytest.mark.usefixtures("handlers")
def test_a_second_ctrl_c_goes_through_at_once():
    def twice(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    game = Game()
    before = game.weights()
    game.opt_d.register_step_pre_hook(twice)
    with pytest.raises(KeyboardInterrupt):
        gan_step(game.updates())
    game.check(before)
