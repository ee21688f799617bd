"""Small modules for real Trainers, and the hand-written loops that judge them."""

import copy
import logging

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import safetrain
from tests.memory.games import Tape

for _name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
    logging.getLogger(_name).setLevel(logging.ERROR)

SPLIT = {"rungs": ["split"]}


def trainer(*callbacks, package=pl, **options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
        "callbacks": list(callbacks),
    }
    return package.Trainer(**{**quiet, **options})


def scaled(init_scale=64.0, growth_interval=2):
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale, growth_interval=growth_interval)
    return MixedPrecision("16-mixed", "cpu", scaler)


def batches(count=4, size=8):
    source = torch.Generator().manual_seed(1)
    return [
        [torch.randn(size, 3, generator=source), torch.randn(size, 4, generator=source)] for _ in range(count)
    ]


def loader(data):
    return DataLoader(data, batch_size=None)


class Tight(nn.Module):
    """Passes its input on, and runs out of memory on more than `room` samples, from call number `start` on."""

    def __init__(self, room=None, where="forward", start=0):
        super().__init__()
        self.room, self.where, self.start, self.events = room, where, start, Tape()

    @property
    def failures(self):
        return self.events.count("failure")

    def fail(self, *_):
        self.events.append("failure")
        raise torch.OutOfMemoryError("Out of memory (simulated).")

    def forward(self, x):
        self.events.append("call")
        if self.room is not None and len(x) > self.room and self.events.count("call") > self.start:
            if self.where == "forward":
                self.fail()
            if x.requires_grad:
                x = x.view_as(x)
                x.register_hook(self.fail)
        return x


def networks(tight=None):
    torch.manual_seed(0)
    G = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), tight or Tight(), nn.Linear(8, 4))
    return G, nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def sgd(network):
    # Unlike Adam, it shows a gradient that is off by a factor.
    return torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5)


def d_loss(D, real, fake):
    return F.softplus(-D(real)).mean() + F.softplus(D(fake)).mean()


def g_loss(D, fake):
    return F.softplus(-D(fake)).mean()


def weights(*modules):
    return torch.cat([p.detach().flatten() for module in modules for p in module.parameters()])


def assert_same(got, wanted, tolerance=1e-5):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def by_hand(
    data,
    *,
    alternate=False,
    accumulate=1,
    clip=None,
    g_every=1,
    after_step=None,
    dtype=None,
    cast=None,
    seen=None,
):
    """The weights after a plain loop. `seen` collects the losses."""
    G, D = (network.to(dtype) for network in networks())
    optimizers, held = {G: sgd(G), D: sgd(D)}, {G: [], D: []}

    def gradient(network, z, real):
        with torch.autocast("cpu", dtype=cast, enabled=cast is not None):
            loss = g_loss(D, G(z)) if network is G else d_loss(D, real, G(z).detach())
        if seen is not None:
            seen.setdefault("G" if network is G else "D", []).append(loss.item())
        held[network].append(torch.autograd.grad(loss, list(network.parameters())))

    def step(network):
        if len(held[network]) == accumulate:
            for parameter, *parts in zip(network.parameters(), *held[network], strict=True):
                parameter.grad = sum(parts) / accumulate
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizers[network].step()
            held[network].clear()
            if after_step:
                after_step("G" if network is G else "D", optimizers[network])

    for index, batch in enumerate(data):
        z, real = (tensor.to(dtype) for tensor in batch)
        gradient(D, z, real)
        if alternate:
            step(D)
        if index % g_every == 0:
            gradient(G, z, real)
        step(D)
        step(G)
    return weights(G, D)


class Players:
    """For `GANStep(G=0, D=1)`. It fits either package's LightningModule."""

    def __init__(self, tight=None, *, alternate=False, g_every=1):
        super().__init__()
        self.G, self.D = networks(tight)
        self.alternate, self.g_every = alternate, g_every

    def configure_optimizers(self):
        return sgd(self.G), sgd(self.D)

    def training_step(self, batch, batch_idx):
        z, real = batch
        fake = self.G(z)
        losses = {"D": d_loss(self.D, real, fake)}
        if batch_idx % self.g_every == 0:
            losses["G"] = (lambda: g_loss(self.D, fake)) if self.alternate else g_loss(self.D, fake)
        return losses


class GAN(Players, pl.LightningModule):
    pass


class ManualGAN(GAN):
    """Manual optimization with gan_step."""

    def __init__(self, *args, accumulate=1, **options):
        super().__init__(*args, **options)
        self.automatic_optimization, self.accumulate = False, accumulate

    def training_step(self, batch, batch_idx):
        optimizers = dict(zip("GD", self.optimizers(), strict=True))
        losses = super().training_step(batch, batch_idx)
        updates = {name: (loss, optimizers[name]) for name, loss in losses.items()}
        self.after(safetrain.gan_step(updates, accumulate=self.accumulate))

    def after(self, report):
        pass


class ClassicGAN(GAN):
    """Manual optimization as Lightning's manual shows it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        z, real = batch
        opt_g, opt_d = self.optimizers()
        for optimizer, loss in (
            (opt_d, lambda: d_loss(self.D, real, self.G(z).detach())),
            (opt_g, lambda: g_loss(self.D, self.G(z))),
        ):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)


class Regressor(pl.LightningModule):
    """Automatic optimization."""

    def __init__(self, tight=None):
        super().__init__()
        self.net = networks(tight)[0]

    def configure_optimizers(self):
        return sgd(self)

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self(batch), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss


class Rows(Logger):
    """Keeps what is logged."""

    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, copy.copy(metrics)))

    def values(self, key):
        return [row[key] for _, row in self.rows if key in row]

    def steps(self, key):
        return [step for step, row in self.rows if key in row]
