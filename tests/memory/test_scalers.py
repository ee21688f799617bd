"""A GradScaler ends as it would in a plain loop, wherever the shortage comes."""

import copy

import pytest
import torch
from torch.amp import GradScaler

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import fits, once
from tests.step.tools import assert_weights, data, descend, mlp, sgd, weights


def amp_step(network, optimizer, scaler, x, between=None):
    optimizer.zero_grad()
    scaler.scale(network(x).sin().mean()).backward()
    if between:
        scaler.unscale_(optimizer)
        between()
    scaler.step(optimizer)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflow", [False, True])
@pytest.mark.parametrize("updates_inside", [False, True])
def test_a_function_with_its_own_scaler_gets_smaller_real_steps(fused, overflow, updates_inside):
    network, x, methods = mlp().float(), data(8).float(), dict(vars(GradScaler))
    if overflow:
        x[0, 0] = torch.inf
    right = copy.deepcopy(network)
    for part in x.split(4)[overflow:]:
        descend(right(part).sin().mean(), right)
    optimizer, scaler = sgd(network, fused=fused), GradScaler("cpu", init_scale=1024.0)

    @oom_guard(network, rungs=["split"])
    def step(x):
        fits(4, x)
        amp_step(network, optimizer, scaler, x)
        if updates_inside:
            scaler.update()

    with pytest.warns(safetrain.SplitWarning, match="real step"):
        step(x)
    if not updates_inside:
        scaler.update()
    assert_weights(weights(right), network, rtol=1e-4, atol=1e-6)
    assert scaler.get_scale() == (512 if overflow else 1024)
    assert dict(vars(GradScaler)) == methods


def test_a_shortage_between_unscaling_and_stepping():
    network, x, scaler, fail = mlp(), data(), GradScaler("cpu"), once()
    right, optimizer = copy.deepcopy(network), sgd(network)
    for part in x.split(3):
        descend(right(part).sin().mean(), right)
    with pytest.warns(safetrain.SplitWarning, match="real step"):
        oom_guard(network, rungs=["split"])(lambda x: amp_step(network, optimizer, scaler, x, fail))(x)
    assert_weights(weights(right), network)


def test_a_shortage_between_stepping_and_updating():
    network, x, scaler, fail = mlp(), data(), GradScaler("cpu"), once()
    right, optimizer = copy.deepcopy(network), sgd(network)

    @oom_guard(network, rungs=["split"])
    def step(x):
        amp_step(network, optimizer, scaler, x)
        fail()
        scaler.update()

    with pytest.raises(safetrain.OutOfMemoryError, match=r"It had applied 1 call of optimizer\.step"):
        step(x)
    descend(right(x).sin().mean(), right)
    assert_weights(weights(right), network)


def test_a_shortage_at_any_allocation_leaves_one_update_of_the_scale():
    def run(fail_at):
        torch.manual_seed(0)
        network, x = mlp(), data()
        right, optimizer, scaler = copy.deepcopy(network), sgd(network), GradScaler("cpu", growth_interval=1)
        step = oom_guard(network)(lambda x: gan_step(net=(network(x).sin().mean(), optimizer), scaler=scaler))
        step(x)
        with Allocations(fail_at=fail_at) as allocations:
            step(x)
        for _ in range(2):
            descend(right(x).sin().mean(), right)
        assert_weights(weights(right), network)
        assert scaler.get_scale() == 4 * 65536
        return allocations.count

    for index in range(run(())):
        run({index + 1})
