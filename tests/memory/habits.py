"""A class-based GAN with the habits of real ones, written with no thought of safetrain, and ways to starve it."""

import copy
import random
from contextlib import contextmanager, suppress

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import safetrain
from benchmarks.allocations import Allocations

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(standin="cap its memory to the byte"))]


class Pool:
    def __init__(self, size):
        self.size, self.images = size, []

    def query(self, images):
        result = []
        for image in images.detach():
            if len(self.images) < self.size:
                self.images.append(image.clone())
            elif random.random() < 0.5:
                place = random.randrange(self.size)
                image, self.images[place] = self.images[place], image.clone()
            result.append(image)
        return torch.stack(result)


class Model:
    """BatchNorm, dropout, a relativistic loss, an image pool, an EMA, a scheduler, a counter and its own steps."""

    def __init__(self, device, *, depths=(8, 4), width=16, penalty=False):
        def network(outputs, depth):
            layers = []
            for channels in [3, *[width] * (depth - 1)]:
                layers += [
                    nn.Conv2d(channels, width, 3, padding=1),
                    nn.BatchNorm2d(width),
                    nn.ReLU(),
                    nn.Dropout(0.1),
                ]
            return nn.Sequential(*layers, nn.Conv2d(width, outputs, 3, padding=1)).to(device)

        torch.manual_seed(0)
        random.seed(0)
        self.G, self.D, self.device, self.penalty = (
            network(3, depths[0]),
            network(1, depths[1]),
            device,
            penalty,
        )
        self.ema = copy.deepcopy(self.G).requires_grad_(False)
        self.opt_g, self.opt_d = (torch.optim.Adam(net.parameters()) for net in (self.G, self.D))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt_g, 0.9)
        self.pool, self.runs = Pool(6), 0

    def set_input(self, batch):
        self.real = batch.to(self.device)

    def optimize_parameters(self):
        self.runs += 1
        self.fake = self.G(self.real)
        real = self.real.clone().requires_grad_(self.penalty)
        self.opt_d.zero_grad()
        score, one = self.D(real), torch.tensor([1.0], device=self.device)
        self.d_loss = (score - self.D(self.pool.query(self.fake)).mean() - one).square().mean()
        if self.penalty:
            self.d_loss += torch.autograd.grad(score.sum(), real, create_graph=True)[0].square().mean()
        self.d_loss.backward()
        self.opt_d.step()
        self.opt_g.zero_grad()
        self.g_loss = (self.D(self.fake) - self.D(self.real).mean() - one).square().mean()
        self.g_loss.backward()
        self.opt_g.step()
        self.scheduler.step()
        with torch.no_grad():
            for average, weight in zip(self.ema.parameters(), self.G.parameters(), strict=True):
                average.copy_(0.9 * average + 0.1 * weight)

    def train(self, steps=3, side=24, step=None):
        source = torch.Generator().manual_seed(1)
        for batch in torch.randn(steps, 4, 3, side, side, generator=source).unbind() if steps else ():
            self.set_input(batch)
            (step or self.optimize_parameters)()
        return self

    def state(self):
        parts = self.G, self.D, self.ema
        optimizers = [(o.state_dict()["state"], o.param_groups[0]["lr"]) for o in (self.opt_g, self.opt_d)]
        draws = torch.rand(1, device=self.device), random.random()
        return [part.state_dict() for part in parts], optimizers, self.pool.images, self.runs, draws


class Standin:
    """The stand-in's allocator, with the attributes of `Allocations`."""

    def __init__(self):
        from tests.standin.native import stats

        self.stats, stats.peak = stats, stats.used
        self._start = stats.used, stats.allocations, stats.refusals

    peak = property(lambda self: self.stats.peak - self._start[0])
    count = property(lambda self: self.stats.allocations - self._start[1])
    failures = property(lambda self: self.stats.refusals - self._start[2])


@contextmanager
def memory_of(device, budget=None, fail_at=0):
    """Allow so many more bytes, or refuse one allocation. Gives their `peak`, `count` and `failures`."""
    if device == "cpu":
        with Allocations(budget and int(budget), {fail_at}) as memory:
            yield memory
        return
    memory = Standin()
    stats, before = memory.stats, memory.stats.cap
    stats.cap, stats.fail_in = stats.used + int(budget) if budget else before, fail_at
    try:
        yield memory
    finally:
        stats.cap, stats.fail_in = before, 0


def squeeze(device="cpu"):
    """Ask for more than any machine has, so that the guard frees all that it can."""
    with suppress(RuntimeError):
        torch.empty(2**60, dtype=torch.uint8, device=device)


class Squeezing(TorchDispatchMode):
    """Squeezes before every few operations, in forward and in backward."""

    def __init__(self, device, every):
        super().__init__()
        self.device, self.every, self.count = device, every, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        if self.count % self.every == 0:
            squeeze(self.device)
        return op(*args, **(kwargs or {}))


@contextmanager
def starved(*rungs, device="cpu", every=7):
    with safetrain.oom_guard(rungs=rungs or None), Squeezing(device, every):
        yield
        squeeze(device)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
