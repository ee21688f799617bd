"""What the tests on a CUDA device share. All of it works on a real GPU and on the stand-in."""

import gc
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import safetrain

CUDA = torch.device("cuda", 0)


@contextmanager
def counting_waits():
    """Afterwards `.count` says how often the host waited for the device."""
    waits = SimpleNamespace(count=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.count = sum("called a synchronizing" in str(each.message) for each in caught)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def peak_of(run):
    """The bytes that `run` takes, beyond what is in use."""
    free_memory()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


def limit_for(room):
    """A `memory_limit` that leaves this many bytes."""
    free_memory()
    return torch.cuda.memory_reserved() + int(room)


class ConvGan:
    """A pair with Adam. No layer couples samples, unless `norm` does."""

    def __init__(self, *, width=8, depth=4, norm=nn.InstanceNorm2d):
        def network(outputs):
            blocks = [
                (nn.Conv2d(c, width, 3, padding=1), norm(width), nn.GELU()) for c in [3, *[width] * depth]
            ]
            layers = [layer for block in blocks for layer in block]
            return nn.Sequential(*layers, nn.Conv2d(width, outputs, 3, padding=1)).to(CUDA)

        torch.manual_seed(0)
        self.G, self.D = network(3), network(1)
        # A large eps, or Adam would turn the rounding in a gradient near zero into a whole step.
        self.opt_g, self.opt_d = (torch.optim.Adam(n.parameters(), 1e-3, eps=1e-2) for n in (self.G, self.D))

    def d_loss(self, real, fake):
        return F.softplus(-self.D(real)).mean() + F.softplus(self.D(fake.detach())).mean()

    def g_loss(self, real, fake):
        return F.softplus(-self.D(fake)).mean() + F.mse_loss(fake, real)

    def step(self, x, real, **options):
        fake = self.G(x)
        return safetrain.gan_step(
            D=(self.d_loss(real, fake), self.opt_d),
            G=(lambda: self.g_loss(real, fake), self.opt_g),
            **options,
        )

    def by_hand(self, x, real):
        fake = self.G(x)
        for loss, optimizer in (self.d_loss, self.opt_d), (self.g_loss, self.opt_g):
            loss(real, fake).backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()
            optimizer.zero_grad()

    def weights(self):
        return [p.detach().cpu() for network in (self.G, self.D) for p in network.parameters()]


def images(count=8, side=8):
    source = torch.Generator().manual_seed(1)
    return [torch.randn(count, 3, side, side, generator=source).to(CUDA) for _ in range(2)]
