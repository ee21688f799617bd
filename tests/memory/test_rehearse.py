"""A rehearsal says what each rung costs and changes, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import Tape, seed_all


class Model:
    """A class-based GAN with most of the usual state."""

    def __init__(self, middle=nn.Identity, *, own_steps=False, reduce=torch.mean, accumulate=1):
        seed_all()
        layers = [layer for _ in range(8) for layer in (nn.Linear(8, 8), nn.GELU())]
        self.G, self.D = nn.Sequential(*layers, middle()).double(), nn.Linear(8, 1).double()
        for layer in layers[::2]:  # so that the samples still differ after eight layers
            nn.init.orthogonal_(layer.weight, gain=1.5)
        self.opt_g, self.opt_d = (torch.optim.Adam(each.parameters(), 0.01) for each in (self.G, self.D))
        self.ema, self.scaler = copy.deepcopy(self.G), torch.amp.GradScaler("cpu", growth_interval=1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt_g, 0.5)
        self.steps, self.own_steps, self.reduce, self.accumulate = 0, own_steps, reduce, accumulate
        self.hook = int

    def update(self, name, loss, optimizer):
        if self.own_steps:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        else:
            gan_step({name: (loss, optimizer)}, scaler=self.scaler, accumulate=self.accumulate)

    @oom_guard(state=["steps"])
    def step(self, x):
        x.mul_(0.5)
        fake = self.G(x)
        self.update("D", self.D(fake.detach()).sin().mean(), self.opt_d)
        self.hook()
        self.update("G", loss := self.reduce(self.D(fake).cos()), self.opt_g)
        for mean, weight in zip(self.ema.parameters(), self.G.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
        self.steps += 1
        self.scheduler.step()
        self.hook()
        return loss

    def state(self):
        things = self.G, self.D, self.ema
        optimizers = [each.state_dict()["state"] for each in (self.opt_g, self.opt_d)]
        gradients = [[] if p.grad is None else p.grad for each in things for p in each.parameters()]
        numbers = self.steps, self.opt_g.param_groups[0]["lr"], self.scaler.get_scale()
        draws = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
        return copy.deepcopy(([each.state_dict() for each in things], optimizers, gradients, numbers, draws))


def batch():
    return torch.linspace(-1, 1, 8 * 32 * 8, dtype=torch.float64).view(8, 32, 8).sin()


def noisy_norm():
    return nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.2))


def test_every_rung_is_exact_and_smaller():
    rehearsal = Model().step.rehearse(batch())
    plain, *others = rehearsal.rungs.values()
    assert list(rehearsal.rungs) == ["plain", "recompute", "offload", "split"]
    assert all(each.exact and not each.differences and each.seconds > 0 for each in rehearsal.rungs.values())
    assert all(each.peak < 0.8 * plain.peak for each in others)
    assert str(rehearsal).splitlines()[1].split()[::4] == ["plain", "reference"]

    model, x = Model(), batch()
    with Allocations() as memory:
        Model.step.__wrapped__(model, x)
    assert plain.peak == pytest.approx(memory.peak, rel=0.15)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"middle": lambda: nn.BatchNorm1d(32)}, "BatchNorm1d in self.G"),
        ({"reduce": torch.sum}, "is a sum over the samples"),
        ({"own_steps": True}, "real step on a smaller batch"),
    ],
)
def test_a_difference_comes_with_its_cause(options, words):
    rungs = Model(**options).step.rehearse(batch()).rungs
    assert [each.exact for each in rungs.values()] == [True, True, True, False]
    said = "\n".join(rungs["split"].differences)
    assert "a difference in the gradient of self.opt_g" in said and words in said


def test_noise_is_told_apart_from_a_real_difference():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x) * torch.rand(())

    (difference,) = Model(Noise).step.rehearse(batch()).rungs["split"].differences
    assert "drawn anew" in difference
    rungs = Model(Noise, reduce=torch.sum).step.rehearse(batch()).rungs
    assert rungs["recompute"].exact and "is a sum" in "".join(rungs["split"].differences)


def test_if_the_plain_run_does_not_fit_an_exact_rung_is_the_reference():
    model, x = Model(), batch()
    peak = model.step.rehearse(x).rungs["plain"].peak
    with Allocations(int(0.9 * peak)):
        rehearsal = model.step.rehearse(x)
    assert (rehearsal.reference, rehearsal.rungs["plain"].peak) == ("recompute", None)
    assert rehearsal.rungs["split"].exact


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("options", [{}, {"own_steps": True}, {"accumulate": 2}])
def test_training_goes_on_as_if_there_had_been_no_rehearsal(options, steps_before):
    def train(rehearses):
        model = Model(noisy_norm, **options)
        for index in range(3):
            x = batch()
            if rehearses and index == steps_before:
                plan = model.step.state_dict()
                model.step.rehearse(x)
                assert model.step.state_dict() == plan
            model.step(x)
        return model.state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("own_steps", [False, True])
@pytest.mark.parametrize(
    ("error", "at"), [(KeyError, 1), *((KeyboardInterrupt, at) for at in (1, 2, 4, 7, 11))]
)
def test_a_failure_or_an_interrupt_leaves_no_trace(error, at, own_steps):
    model, x, calls = Model(noisy_norm, own_steps=own_steps), batch(), Tape()
    model.step(batch())

    def hook():
        calls.append(1)
        if len(calls) == at:
            raise error

    model.hook, before = hook, model.state()
    with pytest.raises(error):
        model.step.rehearse(x)
    torch.testing.assert_close((model.state(), x), (before, batch()), rtol=0, atol=0)


def test_what_can_not_be_put_back_is_said():
    source = iter(range(99))
    rehearsal = oom_guard()(lambda x: next(source) * 0 + x).rehearse(batch())
    assert "`source` is an iterator, and can't be put back" in str(rehearsal)


def test_wrong_arguments_fail_at_once():
    with pytest.raises(TypeError, match="missing"):
        Model().step.rehearse()
    assert isinstance(Model().step.rehearse(x=batch()), safetrain.Rehearsal)
