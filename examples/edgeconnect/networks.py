"""The four networks, after the paper's appendix. The defaults are the paper's sizes.

Images, edges and masks run from 0 to 1, and a mask is 1 inside the holes. Height and width must be
multiples of `MULTIPLE_OF`, and at least `MIN_SIZE`. No layer mixes samples, so a batch can be split exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

MULTIPLE_OF = 4  # The generators halve their input twice.
MIN_SIZE = 24  # A discriminator then gives a single score.

Normalise = Callable[[nn.Module], nn.Module]


def _unchanged(layer: nn.Module) -> nn.Module:
    return layer


def _instance_norm(channels: int) -> nn.Module:
    # The same function as nn.InstanceNorm2d, whose gradient on a CPU is wrong for a single sample in the
    # channels-last layout (torch 2.6 and 2.13). A split batch can come down to a single sample.
    return nn.GroupNorm(channels, channels, affine=False)


class Residual(nn.Module):
    """A residual block whose first convolution is dilated, to see across a hole."""

    def __init__(self, channels: int, normalise: Normalise) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.ReflectionPad2d(2),
            normalise(nn.Conv2d(channels, channels, 3, dilation=2, bias=False)),
            *_activation(channels),
            nn.ReflectionPad2d(1),
            normalise(nn.Conv2d(channels, channels, 3, bias=False)),
            _instance_norm(channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def _activation(channels: int) -> list[nn.Module]:
    # Instance norm would cancel a bias, so the convolutions before it have none.
    return [_instance_norm(channels), nn.ReLU(inplace=True)]


def translator(
    inputs: int, outputs: int, width: int, blocks: int, normalise: Normalise = _unchanged
) -> nn.Sequential:
    """c64, d128, d256, eight of R256, u128, u64 and an output layer, in the paper's notation."""
    layers = [nn.ReflectionPad2d(3), normalise(nn.Conv2d(inputs, width, 7, bias=False)), *_activation(width)]
    for wide in (2 * width, 4 * width):
        layers += [normalise(nn.Conv2d(wide // 2, wide, 4, 2, 1, bias=False)), *_activation(wide)]
    layers += [Residual(4 * width, normalise) for _ in range(blocks)]
    for narrow in (2 * width, width):
        layers += [
            normalise(nn.ConvTranspose2d(2 * narrow, narrow, 4, 2, 1, bias=False)),
            *_activation(narrow),
        ]
    return nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(width, outputs, 7))


class EdgeGenerator(nn.Module):
    """Predicts the probability of an edge at each pixel, from what lies outside the holes."""

    def __init__(self, width: int = 64, blocks: int = 8) -> None:
        super().__init__()
        self.layers = translator(3, 1, width, blocks, spectral_norm)

    def forward(self, grey: Tensor, edges: Tensor, mask: Tensor) -> Tensor:
        known = 1 - mask
        return self.layers(torch.cat([grey * known + mask, edges * known, mask], 1)).sigmoid()


def colour_and_contrast(image: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's mean and standard deviation, over the pixels that are known."""
    count = known.sum((2, 3), keepdim=True).clamp(min=1)
    colour = (image * known).sum((2, 3), keepdim=True) / count
    squares = ((image - colour) * known).square().sum((1, 2, 3), keepdim=True)
    return colour, (squares / (image.shape[1] * count) + 1e-4).sqrt()


class InpaintGenerator(nn.Module):
    """Paints the whole image, from the colours outside the holes and the edges everywhere.

    Instance norm discards an image's overall colour and contrast, and the paper's network takes thousands of
    steps to learn to recover them. `standardise`, which isn't in the paper, carries them around it instead.
    """

    def __init__(self, width: int = 64, blocks: int = 8, *, standardise: bool = False) -> None:
        super().__init__()
        self.standardise = standardise
        self.layers = translator(5 if standardise else 4, 3, width, blocks)

    def forward(self, image: Tensor, edges: Tensor, mask: Tensor) -> Tensor:
        known = 1 - mask
        if not self.standardise:
            return (self.layers(torch.cat([image * known + mask, edges], 1)).tanh() + 1) / 2
        colour, contrast = colour_and_contrast(image, known)
        centred = (image - colour) * known
        return colour + contrast * self.layers(torch.cat([centred / contrast, edges, mask], 1))


class Verdict(NamedTuple):
    scores: Tensor
    """One logit for each patch."""
    features: list[Tensor]
    """Each layer's output, for feature matching."""


class PatchDiscriminator(nn.Module):
    """A 70x70 PatchGAN with spectral norm: C64-2, C128-2, C256-2, C512-1, C1-1."""

    def __init__(self, channels: int, width: int = 64) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for factor, stride in ((1, 2), (2, 2), (4, 2), (8, 1)):
            convolution = spectral_norm(nn.Conv2d(channels, factor * width, 4, stride, 1))
            self.stages.append(nn.Sequential(convolution, nn.LeakyReLU(0.2, inplace=True)))
            channels = factor * width
        self.stages.append(spectral_norm(nn.Conv2d(channels, 1, 4, 1, 1)))

    def forward(self, image: Tensor) -> Verdict:
        features = []
        for stage in self.stages:
            image = stage(image)
            features.append(image)
        return Verdict(image, features)
