"""A split gives the whole batch's update, or names the term that it mis-scales."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import fits
from tests.step.tools import assert_weights, data, descend, differ, mlp, sgd, weights


def penalty(network):
    return sum(parameter.square().sum() for parameter in network.parameters())


MEANS = {
    "mean": lambda net, x: net(x).square().mean(),
    "sum over features": lambda net, x: net(x).square().sum(1).mean(),
    "sum over len": lambda net, x: net(x).square().sum() / len(x),
    "sum over numel": lambda net, x: 0.5 * (net(x).square() / x.numel()).sum(),
    "batchmean": lambda net, x: F.kl_div(net(x).log_softmax(1), x.softmax(1), reduction="batchmean"),
    "mse": lambda net, x: F.mse_loss(net(x), x) + 10 * F.l1_loss(net(x), x),
    "stacked": lambda net, x: torch.stack([net(x).mean(), net(x).sin().mean()]).sum(),
    "weight penalty": lambda net, x: net(x).mean() + 0.1 * penalty(net),
    "norms": lambda net, x: net(x).norm(dim=1).mean(),
}
SUMS = {
    "sum": lambda net, x: net(x).square().sum(),
    "scaled": lambda net, x: 0.1 * net(x).square().sum() / 7,
    "mse": lambda net, x: F.mse_loss(net(x), x, reduction="sum"),
    "mean times len": lambda net, x: net(x).square().mean() * len(x),
    "mean over features": lambda net, x: net(x).square().mean(1).sum(),
}
WRONG = [
    *((loss, "mean", "is a sum over the samples.*reduction='sum'") for loss in SUMS.values()),
    (lambda net, x: net(x).sum() * (1 / x.square().sum()), "mean", "is a sum over the samples"),
    (MEANS["mse"], "sum", "is a mean over the samples.*reduction='mean'"),
    (MEANS["sum over len"], "sum", "is a mean over the samples"),
    (lambda net, x: net(x).mean() - 0.5 * (1 - net(x).square()).sum(), "mean", "ends in Sum is a sum"),
    (lambda net, x: net(x).sum() + 0.1 * penalty(net), "sum", "depends on the weights alone"),
]


def guarded(loss, network, reduction, *, own_backward=False, rungs=("split",), **options):
    optimizer = sgd(network)

    @oom_guard(rungs=rungs, reduction=reduction, **options)
    def step(x):
        fits(3, x)
        loss(network, x).backward() if own_backward else gan_step(net=(loss(network, x), optimizer))

    return lambda x: step(x) or (optimizer.step() if own_backward else None)


@pytest.mark.parametrize("own_backward", [False, True])
@pytest.mark.parametrize(
    ("reduction", "name"), [*(("mean", name) for name in MEANS), *(("sum", name) for name in SUMS)]
)
def test_a_loss_that_splits_exactly_raises_no_alarm(reduction, name, own_backward):
    loss, network, x = (MEANS if reduction == "mean" else SUMS)[name], mlp(), data(8)
    right = copy.deepcopy(network)
    descend(loss(right, x), right)
    guarded(loss, network, reduction, own_backward=own_backward)(x)
    assert_weights(weights(right), network)


@pytest.mark.parametrize("own_backward", [False, True])
@pytest.mark.parametrize(("loss", "reduction", "words"), WRONG)
def test_a_term_that_is_mis_scaled_is_named(loss, reduction, words, own_backward):
    network, x = mlp(), data(8)
    right = copy.deepcopy(network)
    descend(loss(right, x), right)
    with pytest.warns(safetrain.SplitWarning, match=words):
        guarded(loss, network, reduction, own_backward=own_backward)(x)
    assert differ(weights(right), weights(network))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda net, x: (net(x) - net(x).mean(0)).square().mean(), "that each sample then uses"),
        (lambda net, x: net(x).std(0).mean(), "a Std over the batch"),
        (lambda net, x: net(x).square().mean().sqrt(), "a Sqrt of a mean or sum"),
        (lambda net, x: (net(x) * (x > 0)).sum() / (x > 0).sum(), "a division by a total"),
        # In this one the total happens to be in proportion to the size of the pieces that are compared.
        (lambda net, x: net(x).sum() / (x < 99).sum(), "a division by a total"),
    ],
)
def test_what_mixes_samples_is_named_unless_that_is_accepted(loss, words):
    with pytest.warns(safetrain.SplitWarning, match=words):
        guarded(loss, mlp(), "mean", rungs=None, min_batch=1)(data(8))
    guarded(loss, mlp(), "mean")(data(8))


def test_a_split_holds_one_set_of_gradients():
    network = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))).double()
    size, x = sum(parameter.nbytes for parameter in network.parameters()), data(8, 64)
    step = guarded(MEANS["mean"], network, "mean")
    step(x)
    with Allocations(int(1.3 * size)):
        step(x)
        step(x)
