"""Small networks, and gradients worked out without safetrain."""

import copy

import pytest
import torch
from torch import nn

SEES_PACKED = hasattr(torch._C._autograd.SavedTensor, "data")


# The ways to give gan_step a mapping of terms, from a mapping of callables.
FORMS = {
    "tensors": lambda terms: {name: term() for name, term in terms.items()},
    "callable": lambda terms: lambda: {name: term() for name, term in terms.items()},
    "callables": lambda terms: terms,
    "mixed": lambda terms: {name: term() if i == 1 else term for i, (name, term) in enumerate(terms.items())},
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def mlp(inputs=4, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def data(count=5, width=4):
    return torch.randn(count, width, dtype=torch.float64)


def sgd(*networks, **options):
    """With a rate of 1, a step subtracts the gradient."""
    return torch.optim.SGD([p for network in networks for p in network.parameters()], 1.0, **options)


def weights(*networks):
    return [p.detach().clone() for network in networks for p in network.parameters()]


def gradient(loss, *networks):
    parameters = [p for network in networks for p in network.parameters()]
    found = iter(
        torch.autograd.grad(
            loss, [p for p in parameters if p.requires_grad], retain_graph=True, allow_unused=True
        )
    )
    found = [next(found) if p.requires_grad else None for p in parameters]
    return [torch.zeros_like(p) if g is None else g for p, g in zip(parameters, found, strict=True)]


def after_step(loss, *networks):
    """The weights that `sgd` should leave."""
    return [w - g for w, g in zip(weights(*networks), gradient(loss, *networks), strict=True)]


@torch.no_grad()
def assign(values, *networks):
    for parameter, value in zip(
        (p for network in networks for p in network.parameters()), values, strict=True
    ):
        parameter.copy_(value)


def descend(loss, *networks):
    assign(after_step(loss, *networks), *networks)


def assert_weights(expected, *networks, **tolerance):
    torch.testing.assert_close(weights(*networks), expected, **(tolerance or {"rtol": 1e-10, "atol": 1e-12}))


def differ(one, other):
    return any(not torch.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in zip(one, other, strict=True))


class Game:
    """A generator and a discriminator with plain SGD."""

    def __init__(self, **options):
        self.G, self.D = mlp(), mlp(4, 1)
        self.opt_g, self.opt_d = sgd(self.G, **options), sgd(self.D, **options)
        self.x, self.real = data(), data()

    def d_loss(self, fake):
        return nn.functional.softplus(-self.D(self.real)).mean() + nn.functional.softplus(self.D(fake)).mean()

    def g_loss(self, fake):
        return nn.functional.softplus(-self.D(fake)).mean()

    def updates(self):
        fake = self.G(self.x)
        return {"D": (self.d_loss(fake), self.opt_d), "G": (self.g_loss(fake), self.opt_g)}

    def expected(self):
        fake = self.G(self.x)
        return after_step(self.g_loss(fake), self.G) + after_step(self.d_loss(fake), self.D)

    def weights(self):
        return weights(self.G, self.D)

    def check(self, expected, **tolerance):
        assert_weights(expected, self.G, self.D, **tolerance)

    def twin(self):
        return copy.deepcopy(self)
