"""Small GANs whose guarded step can be compared with a hand-written one."""

import copy
import random
from collections.abc import MutableSequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import safetrain


class Pair:
    """`coupled` adds what makes a split batch differ from a whole one: BatchNorm, and noise drawn in the step."""

    def __init__(self, *, coupled, seed=0):
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d if coupled else nn.LayerNorm
        self.coupled = coupled
        self.G = nn.Sequential(
            nn.Linear(3, 6), norm(6), nn.ReLU(inplace=True), nn.Dropout(0.25 * coupled), nn.Linear(6, 4)
        ).double()
        self.D = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(4, 5).double()),
            norm(5),
            nn.LeakyReLU(0.2),
            nn.utils.parametrizations.spectral_norm(nn.Linear(5, 2).double()),
        ).double()
        self.opt_g = torch.optim.SGD(self.G.parameters(), 0.1, momentum=0.5)
        self.opt_d = torch.optim.SGD(self.D.parameters(), 0.1, momentum=0.5)

    def fake(self, x):
        if self.coupled:
            x = x + torch.randn_like(x) * (random.random() + np.random.rand())
        return self.G(x)

    def d_loss(self, real, score):
        return F.softplus(-self.D(real)).mean() + F.softplus(score).mean()

    def g_loss(self, real, fake, score):
        return F.softplus(-score).mean() + F.l1_loss(fake, real)

    def simultaneous(self, x, real):
        fake = self.fake(x)
        score = self.D(fake)
        return safetrain.gan_step(
            D=(self.d_loss(real, score), self.opt_d), G=(self.g_loss(real, fake, score), self.opt_g)
        )

    def alternating(self, x, real):
        fake = self.fake(x)
        return safetrain.gan_step(
            D=(self.d_loss(real, self.D(fake)), self.opt_d),
            G=(lambda: self.g_loss(real, fake, self.D(fake)), self.opt_g),
        )

    def two_calls(self, x, real):
        fake = self.fake(x)
        first = safetrain.gan_step(D=(self.d_loss(real, self.D(fake)), self.opt_d))
        second = safetrain.gan_step(G=(self.g_loss(real, fake, self.D(fake)), self.opt_g))
        return first, second, fake * 2

    def by_hand(self, schedule, x, real):
        fake = self.fake(x)
        score = self.D(fake)
        d_gradients = torch.autograd.grad(self.d_loss(real, score), [*self.D.parameters()], retain_graph=True)
        if schedule != "simultaneous":
            step(self.opt_d, self.D, d_gradients)
            score = self.D(fake)
        step(self.opt_g, self.G, torch.autograd.grad(self.g_loss(real, fake, score), [*self.G.parameters()]))
        if schedule == "simultaneous":
            step(self.opt_d, self.D, d_gradients)

    def state(self):
        """Weights, buffers, momenta and the next draw of each generator."""
        momenta = [opt.state_dict()["state"] for opt in (self.opt_g, self.opt_d)]
        draws = torch.rand(1), random.random(), np.random.rand()
        return copy.deepcopy((self.G.state_dict(), self.D.state_dict(), momenta, draws))


def step(optimizer, network, gradients):
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    optimizer.zero_grad()


def seed_all(seed=1):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def batch(count=8, seed=5):
    source = torch.Generator().manual_seed(seed)
    return [torch.randn(count, width, generator=source, dtype=torch.float64) for width in (3, 4)]


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def fits(most, tensor):
    if len(tensor) > most:
        raise oom()


class Tape(MutableSequence):
    """A list for a test's own records. It passes for one of torch's objects, so the guard never names it."""

    __module__ = "torch"

    def __init__(self, items=()):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, value):
        self.items[index] = value

    def __delitem__(self, index):
        del self.items[index]

    def insert(self, index, value):
        self.items.insert(index, value)

    def __eq__(self, other):
        return self.items == list(other)

    def __repr__(self):
        return repr(self.items)

    def __reduce__(self):
        return tape, (self.items,)


def tape(items):
    return Tape(items)


def once():
    """A function that runs out of memory when it is first called."""
    failures = Tape([oom])

    def fail(*_):
        if failures:
            raise failures.pop()()

    return fail


def limit_layer(layer, most):
    """Make a layer run out of memory on more than `most` samples."""
    return layer.register_forward_pre_hook(lambda _, args: fits(most, args[0]))
