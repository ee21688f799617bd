"""Small models in the styles that the record has to cope with. Each takes (N, 4, 16, 16)."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


def conv(inputs=4, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def stack(layer, depth=8):
    return nn.Sequential(*(part for _ in range(depth) for part in layer()))


def stateful(depth=3):
    return stack(
        lambda: [
            nn.utils.spectral_norm(conv()),
            nn.BatchNorm2d(4),
            nn.LeakyReLU(0.2, inplace=True),
            parametrizations.spectral_norm(conv()),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.Dropout(0.3),
            nn.ReLU(inplace=True),
        ],
        depth,
    )


class Layers(nn.Module):
    """A ModuleList, with a function that says what to do with each layer."""

    def __init__(self, apply, layer=conv, depth=12):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.how = apply

    def forward(self, x):
        for layer in self.layers:
            x = self.how(layer, x)
        return x


class Pix2Pix(nn.Module):
    """The recursive U-Net, whose in-place activation changes the tensor that the skip connection uses."""

    def __init__(self, depth=4, outermost=True):
        super().__init__()
        inner = [Pix2Pix(depth - 1, False)] if depth > 1 else []
        self.outermost = outermost
        self.model = nn.Sequential(
            *([] if outermost else [nn.LeakyReLU(0.2, True)]),
            nn.Conv2d(4, 4, 4, 2, 1),
            nn.BatchNorm2d(4),
            *inner,
            nn.ReLU(True),
            nn.ConvTranspose2d(8 if inner else 4, 4, 4, 2, 1),
            nn.BatchNorm2d(4),
            nn.Dropout(0.5),
        )

    def forward(self, x):
        return self.model(x) if self.outermost else torch.cat([x, self.model(x)], 1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def level(inputs):
            return nn.Sequential(
                conv(inputs), nn.GroupNorm(2, 4), nn.SiLU(), conv(), nn.GroupNorm(2, 4), nn.SiLU()
            )

        self.down = nn.ModuleList(level(4) for _ in range(3))
        self.up = nn.ModuleList(level(8) for _ in range(3))

    def forward(self, x):
        skips = []
        for level in self.down:
            skips.append(level(x))
            x = F.max_pool2d(skips[-1], 2)
        for level in self.up:
            x = level(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Drifting(nn.Module):
    """Has state of every kind that a second run of `forward` would find changed."""

    def __init__(self):
        super().__init__()
        self.conv, self.calls, self.generator = conv(), 0, torch.Generator().manual_seed(1)
        self.register_buffer("offset", torch.zeros(4, 16, 16))

    def forward(self, x):
        self.calls += 1
        x = (self.conv(x) + self.offset).tanh() * random.random() / self.calls
        self.offset.data.add_(x.detach().mean(0))
        return (x + torch.bernoulli(x.sigmoid(), generator=self.generator)).sin()


class Renorm(nn.BatchNorm2d):
    def forward(self, x):
        return (x - self.running_mean.view(1, -1, 1, 1)).sin() + super().forward(x)


def transformed(layer, x):
    weights = {name: 2 * weight for name, weight in layer.named_parameters()}
    return torch.vmap(layer)(torch.func.functional_call(layer, weights, layer(x).sin()).sin()).sin()


def residual_in_place(layer, x):
    out = layer(F.gelu(layer(x)))
    out += x
    return out.relu_()


def through_views(layer, x):
    x = layer(x) + 1
    before = x + 1
    x[:, :2].mul_(0.5)
    x[:, 3] = x[:, 0] * 2
    a, b = x.chunk(2, 1)
    return torch.cat([a.sin(), b.transpose(2, 3).cos()], 1) * before.tanh()


def behind_autograds_back(layer, x):
    x = layer(x)
    x.data.clamp_(-0.3, 0.3)
    x = x.sin() + 0
    x.data = x.data.round(decimals=1)
    x = x.cos() + 0
    x.detach().numpy()[:, 0] = 0
    return x.sin()


def attention(layer, x):
    with sdpa_kernel(SDPBackend.MATH):
        return layer(x.flatten(2)).view_as(x)


def own_checkpoints(reentrant):
    def apply(layer, x):
        return checkpoint(lambda x: F.dropout(layer(x).tanh()), layer(x).sin(), use_reentrant=reentrant)

    return Layers(apply, depth=4)


# These keep far fewer activations when they are recomputed.
ORDINARY = {
    "sequential": lambda: stack(lambda: [conv(), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]),
    "stateful": stateful,
    "functional": lambda: Layers(lambda layer, x: F.dropout(F.gelu(layer(x)))),
    "residual": lambda: Layers(residual_in_place),
    "unet": UNet,
    "pix2pix": Pix2Pix,
    "attention": lambda: Layers(
        attention, lambda: nn.TransformerEncoderLayer(256, 2, 8, batch_first=True), 2
    ),
}
AWKWARD = {
    "views": lambda: Layers(through_views, depth=4),
    "data": lambda: Layers(behind_autograds_back, depth=4),
    "drifting": lambda: stack(lambda: [Drifting()], 3),
    "custom function": lambda: Layers(lambda layer, x: Cube.apply(layer(x).tanh()).sin(), depth=4),
    "checkpoint": lambda: own_checkpoints(False),
    "reentrant checkpoint": lambda: own_checkpoints(True),
    "lazy": lambda: stack(lambda: [nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d(), nn.RReLU()], 3),
    "rnn": lambda: Layers(
        lambda layer, x: layer(x.flatten(2).tanh())[0].view_as(x), lambda: nn.GRU(256, 256, 2, dropout=0.5), 2
    ),
    "renormed embedding": lambda: Layers(
        lambda layer, x: (x + layer(torch.arange(16))).sin(), lambda: nn.Embedding(16, 16, max_norm=1), 3
    ),
    "statistics read": lambda: stack(lambda: [conv(), Renorm(4)], 3),
    "torch.func": lambda: Layers(transformed, depth=2),
    "weight norm": lambda: stack(lambda: [parametrizations.weight_norm(conv()), nn.PReLU()], 4),
    "channels last": lambda: stateful().to(memory_format=torch.channels_last),
}
