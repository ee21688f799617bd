"""The generators of `--guided`. They aren't in the paper, and score almost as well untrained as trained.

Both start from guesses that need no learning, and learn only to choose among those, or to correct them. The guesses
reach about 15 pixels into a hole, which suits training at 64 pixels.
"""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.edgeconnect.networks import colour_and_contrast, translator

# Rows down and columns across. A knight's moves fill in between the axes and the diagonals.
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1), (1, 2), (2, 1), (1, -2), (2, -1))
# The slope at which scikit-image's Canny starts an edge. It follows one down to half of that.
STRONG = 0.05

_REACH = 12  # pixels, of `spread` and of a weak line's way to a strong one
_BLOCK = 8  # A CPU pads a convolution to so many channels or more, which wastes memory on one large image.
_FAR = 64  # steps along a ray, which stands for "nothing found"


def _filtered(planes: Tensor, kernel: Tensor) -> Tensor:
    """Each plane by itself, without padding. They go in as channels, which is many times faster."""
    count = planes.shape[0] * planes.shape[1]
    if count < _BLOCK:
        height, width = (side - span + 1 for side, span in zip(planes.shape[2:], kernel.shape, strict=True))
        total = planes.new_zeros(*planes.shape[:2], height, width)
        for y, x in product(*map(range, kernel.shape)):
            total.addcmul_(planes[..., y : y + height, x : x + width], kernel[y, x])
        return total
    stack = planes.reshape(1, count, *planes.shape[2:])
    stack = F.conv2d(stack, kernel.expand(count, 1, -1, -1), groups=count)
    return stack.reshape(*planes.shape[:2], *stack.shape[2:])


def _grow(image: Tensor, known: Tensor, walls: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Carry the known colours outwards, one ring of pixels at a time. Returns the image, and what is known now."""
    corner = 0.5 if walls is None else 0  # A line that is one pixel wide can be crossed diagonally.
    kernel = image.new_tensor([[corner, 1, corner], [1, 1, 1], [corner, 1, corner]])
    free = 1 if walls is None else 1 - walls
    state = torch.cat([known, image * known], 1) * free
    for _ in range(_REACH):
        sums = _filtered(F.pad(state, [1] * 4), kernel)
        state = state.addcmul(sums, (free - state[:, :1]) / sums[:, :1].clamp(min=0.25))
    return torch.where(known > 0, image, state[:, 1:]), torch.maximum(known, state[:, :1].round())


def spread(image: Tensor, mask: Tensor, edges: Tensor | None = None) -> Tensor:
    """The image with its colours carried into the holes, at first without crossing the `edges`."""
    known = 1 - mask
    if edges is not None:
        image, known = _grow(image, known, (edges > 0.5).to(image))
    image, known = _grow(image, known)
    return torch.where(known > 0, image, colour_and_contrast(image, known)[0])


def slopes(grey: Tensor, sigma: float) -> Tensor:
    """How the blurred image changes over two pixels, across and down."""
    radius = math.ceil(2.5 * sigma)
    bell = torch.arange(-radius, radius + 1).to(grey).square().div(-2 * max(sigma, 0.1) ** 2).softmax(0)
    blur = _filtered(_filtered(F.pad(grey, [radius + 1] * 4, mode="replicate"), bell[None]), bell[:, None])
    return torch.cat(
        [blur[..., 1:-1, 2:] - blur[..., 1:-1, :-2], blur[..., 2:, 1:-1] - blur[..., :-2, 1:-1]], 1
    )


def steepness(slope: Tensor) -> Tensor:
    return (slope.square().sum(1, keepdim=True) + 1e-10).sqrt()


def _shifted(planes: Tensor, down: int, across: int) -> Tensor:
    """Each pixel takes the value of the one that is so far from it."""
    return F.pad(planes, [-across, across, -down, down], mode="replicate")


def _ray(grey: Tensor, mask: Tensor, down: int, across: int) -> tuple[Tensor, Tensor]:
    """The first known grey in this direction, and how many steps away it is."""
    # One number holds both, so the nearest is the smallest. Doubling the stride covers 15 steps in four moves.
    found = grey * (1 - mask) + 2 * _FAR * mask
    for stride in (1, 2, 4, 8):
        found = torch.minimum(found, _shifted(found, stride * down, stride * across) + 2 * stride)
    steps = (found / 2).floor()
    return found - 2 * steps, steps


def _guesses(grey: Tensor, mask: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Fillings of the holes, one drawn across them in each direction, and the clues to choose by."""
    near = spread(grey, mask)
    slope = slopes(near, sigma)
    x, y = (slope / (steepness(slope) + STRONG / 2)).split(1, 1)
    fillings, clues = [near], [x * x - y * y, 2 * x * y, x * x + y * y, mask]
    for down, across in DIRECTIONS:
        (ahead, forth), (behind, back) = _ray(grey, mask, down, across), _ray(grey, mask, -down, -across)
        steps, stride = forth + back, math.hypot(down, across)
        between = (ahead * back + behind * forth) / steps.clamp(min=1)
        fillings.append(torch.where(steps < _FAR, between, torch.where(forth < back, ahead, behind)))
        fillings[-1] = torch.where(torch.minimum(forth, back) < _FAR, fillings[-1], near)
        # A line that crosses the hole joins two like greys, by a short way that runs along the contours.
        alike = (-10 * (ahead - behind).abs()).exp() * (steps < _FAR)
        clues.append(16 * alike / (steps * stride + 8) - (x * across + y * down).abs() / stride)
    return torch.cat(fillings, 1), torch.cat(clues, 1)


def trace(slope: Tensor) -> Tensor:
    """Lines one pixel wide, by Canny's method. Its lower threshold is soft, so that gradients pass."""
    strength = steepness(slope) / STRONG
    with torch.no_grad():
        x, y = slope.abs().split(1, 1)
        slant, rises = (
            torch.minimum(x, y) / torch.maximum(x, y).clamp(min=1e-10),
            slope.prod(1, keepdim=True) > 0,
        )
        crest = torch.ones_like(rises)
        for way in (1, -1):  # Higher than its neighbours uphill and downhill.
            straight = torch.where(x > y, _shifted(strength, 0, way), _shifted(strength, way, 0))
            falling = torch.where(x > y, _shifted(strength, -way, way), _shifted(strength, way, -way))
            crest &= strength >= straight.lerp(
                torch.where(rises, _shifted(strength, way, way), falling), slant
            )
        faint, kept = (crest * (strength > level).to(slope) for level in (0.5, 1))
        for _ in range(_REACH):
            kept = torch.minimum(_filtered(F.pad(kept, [1] * 4), slope.new_ones(3, 3)), faint)
    return kept * (6 * (strength - 0.25)).sigmoid()


class GuidedEdgeGenerator(nn.Module):
    """Learns in which direction to fill each pixel of a hole with grey, and traces the edges of the result."""

    def __init__(self, width: int, blocks: int, sigma: float) -> None:
        super().__init__()
        self.sigma, channels = sigma, 2 * width
        self.read = nn.Conv2d(len(DIRECTIONS) + 4, channels, 3, padding=1)
        gaps = [2 << block % 2 for block in range(blocks)]
        self.blocks = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=gap, dilation=gap) for gap in gaps
        )
        self.choose = nn.Conv2d(channels, len(DIRECTIONS) + 1, 1)

    def forward(self, grey: Tensor, edges: Tensor, mask: Tensor, *, with_slopes: bool = False) -> Tensor:
        """The edges, and `with_slopes` two more channels. It finds the known edges again, so `edges` isn't read."""
        fillings, clues = _guesses(grey, mask, self.sigma)
        features = self.read(clues)
        for block in self.blocks:
            features = features + block(features.relu())
        shares = (4 * self.choose(features.relu())).contiguous().softmax(1)
        slope = slopes(torch.where(mask > 0, (shares * fillings).sum(1, keepdim=True), grey), self.sigma)
        return torch.cat([trace(slope), slope], 1) if with_slopes else trace(slope)


class GuidedInpaintGenerator(nn.Module):
    """The paper's network, which here only corrects the colours that `spread` carries into the holes."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.layers = translator(5, 3, width, blocks)
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)  # Start with no correction.

    def forward(self, image: Tensor, edges: Tensor, mask: Tensor) -> Tensor:
        guess = spread(image, mask, edges)
        colour, contrast = colour_and_contrast(image, 1 - mask)
        return guess + contrast * mask * self.layers(torch.cat([(guess - colour) / contrast, edges, mask], 1))
