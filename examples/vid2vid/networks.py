"""The sequential generator and the multi-scale discriminator. Frames run from 0 to 1.

No layer mixes samples, so `oom_guard` can split a batch exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from examples.common.borrowed import warp

PAST = 2  # The generator sees this many earlier frames: the paper's L.
SPAN = 3  # A temporal discriminator sees this many frames, and each rate is this much slower: the paper's K.
SHIFTS = 5  # The generator compares successive sources under this many shifts each way.


def _layer(convolution: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    # One group: normalising each channel apart would erase the colours of the earlier frames.
    return [convolution, nn.GroupNorm(1, convolution.out_channels), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_layer(nn.Conv2d(channels, channels, 3, padding=1)), nn.Conv2d(channels, channels, 3, padding=1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def _encoder(inputs: int, widths: Sequence[int], blocks: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise([inputs, *widths]):
        layers += _layer(nn.Conv2d(narrow, wide, 4, 2, 1))
    return nn.Sequential(*layers, *(Residual(widths[-1]) for _ in range(blocks)))


def _decoder(outputs: int, widths: Sequence[int], blocks: int) -> nn.Sequential:
    layers: list[nn.Module] = [Residual(widths[-1]) for _ in range(blocks)]
    for wide, narrow in pairwise(reversed(widths)):
        layers += _layer(nn.ConvTranspose2d(wide, narrow, 4, 2, 1))
    last = nn.Conv2d(widths[0], 4 * outputs, 3, padding=1)
    # Start with no motion: a random flow would scramble the frames that the first steps learn from.
    nn.init.normal_(last.weight, std=0.002)
    nn.init.zeros_(cast(Tensor, last.bias))
    return nn.Sequential(*layers, last, nn.PixelShuffle(2))


def matches(current: Tensor, previous: Tensor, cell: int) -> Tensor:
    """For each cell, how well the sources around it match under each small shift, as probabilities.

    Convolutions take many thousands of steps to learn to compare two pictures. This does it for them, as
    FlowNet's correlation layer does.
    """
    current, previous = F.avg_pool2d(current, cell // 2), F.avg_pool2d(previous, cell // 2)
    height, width = current.shape[-2:]
    previous = F.pad(previous, [SHIFTS // 2] * 4, mode="replicate")
    costs = [
        (current - previous[..., y : y + height, x : x + width]).square().sum(1, keepdim=True)
        for y, x in product(range(SHIFTS), repeat=2)
    ]
    cost = F.avg_pool2d(safetrain.cat(costs, dim=1), 10, 2, 4, count_include_pad=False)
    return (-6 * cost / (cost.mean(1, keepdim=True) + 1e-6)).softmax(1)


class Frame(NamedTuple):
    image: Tensor
    """The blend of the warped previous frame and `drawn`."""
    drawn: Tensor
    """The frame as drawn afresh."""
    flow: Tensor


class Generator(nn.Module):
    """Makes the next frame: (1 - m) * warp(previous frame, flow) + m * a newly drawn one.

    One network predicts the flow, the soft occlusion mask m and the new frame. Height and width must be
    multiples of 2**levels.
    """

    def __init__(self, source_channels: int, width: int, levels: int, blocks: int) -> None:
        super().__init__()
        self.cell = 2**levels
        early, late = blocks - blocks // 2, blocks // 2
        widths = [width << level for level in range(levels)]
        self.read_sources = _encoder((PAST + 1) * source_channels, widths, early)
        self.read_frames = _encoder(PAST * 3, widths, early)
        self.read_matches = nn.Conv2d(SHIFTS**2, widths[-1], 1)
        nn.init.normal_(self.read_matches.weight, std=4)  # Probabilities are small beside the other features.
        self.draw = _decoder(3, widths, late)
        self.move = _decoder(3, widths, late)

    def forward(self, sources: Tensor, frames: Tensor) -> Frame:
        """From (batch, time, channels, height, width): the last PAST + 1 sources and PAST frames."""
        features = self.read_sources(sources.flatten(1, 2)) + self.read_frames(frames.flatten(1, 2) * 2 - 1)
        shifts = self.read_matches(matches(sources[:, -1], sources[:, -2], self.cell))
        drawn = self.draw(features).sigmoid()
        motion = self.move(features + shifts)
        flow = motion[:, :2] * self.cell  # Predicted in cells of the coarsest level.
        mask = (motion[:, 2:] - 2).sigmoid()  # Most of a frame was there before, so start by keeping it.
        return Frame((1 - mask) * warp(frames[:, -1], flow) + mask * drawn, drawn, flow)


def continue_video(generator: nn.Module, sources: Tensor, frames: Tensor) -> Frame:
    """Make a frame for each source after the first PAST, feeding each back in. Time is dimension 1."""
    made: list[Frame] = []
    frames = frames[:, -PAST:]
    for now in range(PAST, sources.shape[1]):
        made.append(generator(sources[:, now - PAST : now + 1], frames))
        frames = safetrain.cat({"earlier": frames[:, 1:], "new": made[-1].image[:, None]}, dim=1)
    return Frame(*(safetrain.cat([x[:, None] for x in part], dim=1) for part in zip(*made, strict=True)))


class Discriminator(nn.Module):
    """PatchGANs at several image scales, each half the one before."""

    def __init__(self, channels: int, width: int, levels: int, scales: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_patch_stages(channels, width, levels) for _ in range(scales))

    def forward(self, frames: Tensor, condition: Tensor) -> list[list[Tensor]]:
        """For each scale, every layer's output. The last is the patches' scores."""
        image = safetrain.cat({"frames": frames * 2 - 1, "condition": condition}, dim=1)
        verdicts: list[list[Tensor]] = []
        for stages in self.scales:
            if verdicts:
                image = F.avg_pool2d(image, 2, ceil_mode=True)
            outputs = [image]
            for stage in stages.children():
                outputs.append(stage(outputs[-1]))
            verdicts.append(outputs[1:])
        return verdicts


def _patch_stages(channels: int, width: int, levels: int) -> nn.ModuleList:
    stages = nn.ModuleList()
    for level in range(levels):
        wide = width << level
        norm = [nn.GroupNorm(1, wide)] if level else []
        stages.append(nn.Sequential(nn.Conv2d(channels, wide, 4, 2, 2), *norm, nn.LeakyReLU(0.2, True)))
        channels = wide
    return stages.append(nn.Conv2d(channels, 1, 3, padding=1))
