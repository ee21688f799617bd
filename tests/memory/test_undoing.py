"""What is put back after an attempt, and what never is."""

import copy

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import fits, limit_layer, once, oom
from tests.step.tools import Game, assert_weights, data, descend, mlp, sgd, weights

pytestmark = pytest.mark.usefixtures("quick_guard")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", ["retry", "recompute", "split"])
def test_torchscript_layers(how):
    right = nn.Sequential(mlp(), nn.BatchNorm1d(4).double(), nn.Tanh(), mlp(), nn.Softsign())
    network, x = copy.deepcopy(right), data(8)
    network[1], network[2] = torch.jit.script(network[1]), torch.jit.script(network[2])
    network[3] = torch.jit.trace(network[3], x)
    network[4] = torch.jit.freeze(torch.jit.script(network[4].eval()))
    descend(torch.cat([right(part) for part in x.split(4 if how == "split" else 8)]).sin().mean(), right)
    optimizer, failures = sgd(network), [once() for _ in range(1 if how == "retry" else 2)]

    @oom_guard(network, rungs=["split" if how == "split" else "recompute"])
    def step(x):
        loss = network(x).sin().mean()
        for fail in failures:
            fail()
        gan_step(net=(loss, optimizer))

    step(x)
    assert (step.plan.recompute, step.plan.micro_batch) == (how == "recompute", 4 if how == "split" else None)
    torch.testing.assert_close(network.state_dict(), right.state_dict())
