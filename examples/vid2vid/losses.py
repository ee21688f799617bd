"""The paper's losses. Each is a plain mean over samples, so splitting a batch doesn't change its gradient."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.common.borrowed import trust, warp

# The paper's weights. The adversarial losses have weight 1.
FLOW = 10.0
FEATURE_MATCHING = 10.0
PERCEPTUAL = 10.0


class Contest(NamedTuple):
    discriminator: Tensor
    generator: Tensor


def contest(discriminator: nn.Module, real: Tensor, fake: Tensor, condition: Tensor) -> Contest:
    """Both sides' least-squares losses, with feature matching for the generator, averaged over scales.

    One pass over `fake` serves both, with no `detach`: `gan_step` sends each loss to its own network.
    """
    judging, fooling = [], []
    for on_real, on_fake in zip(discriminator(real, condition), discriminator(fake, condition), strict=True):
        judging.append(((on_real[-1] - 1).square().mean() + on_fake[-1].square().mean()) / 2)
        distance = feature_distance(on_fake[:-1], on_real[:-1])
        fooling.append((on_fake[-1] - 1).square().mean() + FEATURE_MATCHING * distance)
    return Contest(torch.stack(judging).mean(), torch.stack(fooling).mean())


def feature_distance(fake: list[Tensor], real: list[Tensor]) -> Tensor:
    """L1 between a network's activations, averaged over its layers."""
    return torch.stack(list(map(F.l1_loss, fake, map(Tensor.detach, real)))).mean()


def motion(flow: Tensor, reference: Tensor, current: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """The flow's distance from the reference, and the error of warping the true previous frame by it."""
    trusted = trust(current, previous, reference)
    distance = (trusted * (flow - reference).abs()).mean()
    return distance, (trusted * (warp(previous, flow) - current).abs()).mean()
