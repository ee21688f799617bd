"""The paper's losses, and one for `--guided`.

Each is the mean over the batch of a value that depends on one sample alone. So the gradient is the same when
`oom_guard` splits the batch, or when ranks share it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from examples.edgeconnect.guided import STRONG, steepness

# The paper's weights. The edge generator's adversarial loss and the L1 loss have weight 1.
FEATURE_MATCHING = 10.0
INPAINT_ADVERSARIAL = 0.1
PERCEPTUAL = 0.1
STYLE = 250.0
# Not in the paper. It outweighs the adversarial losses, which in a short run teach only dots.
SUPERVISED_EDGES = 50.0


def discriminator(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """Cross-entropy on logits: real patches should score high, and generated ones low."""
    return (F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()) / 2


def adversarial(fake_scores: Tensor) -> Tensor:
    """The generator's non-saturating loss."""
    return F.softplus(-fake_scores).mean()


def feature_distance(fake: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """L1 between activations, summed over layers: feature matching, or with VGG's, the perceptual loss."""
    return torch.stack([F.l1_loss(a, b.detach()) for a, b in zip(fake, real, strict=True)]).sum()


def style(fake: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """The distance between the activations' Gram matrices."""
    return feature_distance([_gram(layer) for layer in fake], [_gram(layer) for layer in real])


def _gram(features: Tensor) -> Tensor:
    rows = features.flatten(2)
    return rows @ rows.mT / rows[0].numel()


def reconstruction(painted: Tensor, image: Tensor, mask: Tensor) -> Tensor:
    """L1 over the image, divided by the share of it that is hole.

    Each sample is divided by its own share. Dividing by the batch's would tie the samples together.
    """
    return _per_hole((painted - image).abs(), mask)


def supervised_edges(found: Tensor, true: Tensor, mask: Tensor) -> Tensor:
    """How far the slopes that edges are traced from are from the true ones, in the holes.

    The second term keeps an edge steep where its place is in doubt, and a blur would be the safer guess.
    """
    error = steepness(found - true) + (steepness(found) - steepness(true)).abs() / 2
    return _per_hole(error * mask, mask) / STRONG


def _per_hole(error: Tensor, mask: Tensor) -> Tensor:
    # A crop may miss the holes altogether. The floor keeps such a sample from drowning the rest.
    share = mask.mean((1, 2, 3)).clamp(min=0.05)
    return (error.mean((1, 2, 3)) / share).mean()
