"""Holes: random brush strokes to train on, and those that the user has drawn."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from examples.common import images
from examples.common.borrowed import warn
from safetrain import UsageError

# The share of an image that its holes cover is drawn from this range, and overshoots by one dab at most.
COVERAGE = (0.1, 0.4)


def irregular(size: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """A square mask that is true inside the holes."""
    canvas = Image.new("1", (size, size))
    pen = ImageDraw.Draw(canvas)
    wanted = rng.uniform(*COVERAGE)
    while True:
        x, y = rng.uniform(0, size, 2)
        heading = rng.uniform(0, math.tau)
        radius = size * rng.uniform(0.03, 0.08)
        for _ in range(rng.integers(2, 7)):
            heading += rng.uniform(-1.5, 1.5)
            length = size * rng.uniform(0.05, 0.25)
            start = x, y
            x, y = np.clip([x + length * math.cos(heading), y + length * math.sin(heading)], 0, size)
            pen.line([start, (x, y)], fill=1, width=round(2 * radius))
            for u, v in (start, (x, y)):
                pen.ellipse([u - radius, v - radius, u + radius, v + radius], fill=1)
            mask = np.asarray(canvas)
            if mask.mean() >= wanted:
                return mask


def read_mask(path: Path, height: int, width: int) -> NDArray[np.bool_]:
    """True where the file is bright, at the size of its photograph."""
    with images.reading(path), Image.open(path) as stored:
        has_alpha = stored.has_transparency_data
    opaque = np.asarray(images.open_image(path).convert("RGBA").getchannel("A")) > 127 if has_alpha else None
    if opaque is not None and opaque.any() and not opaque.all():
        # Strokes on an empty layer, or a copy of the photograph with parts erased. Either way, the smaller part.
        mask = opaque if opaque.mean() < 0.5 else ~opaque
    else:
        mask = images.read_edges(path) > 127
    if mask.shape != (height, width):
        if abs(mask.shape[1] / mask.shape[0] * height / width - 1) > 0.02:
            raise UsageError(
                f"The mask {path} is {mask.shape[1]}x{mask.shape[0]}, which isn't the shape of {width}x{height}."
            )
        mask = (
            np.asarray(
                Image.fromarray(mask.astype(np.uint8) * 255).resize((width, height), Image.Resampling.BOX)
            )
            > 0
        )
    if not mask.any() or mask.all():
        raise UsageError(
            f"The mask {path} marks {'every' if mask.any() else 'no'} pixel. Draw the holes white on black."
        )
    if mask.mean() > 0.5:
        warn(
            f"The mask {path} marks {mask.mean():.0%} of the image. Is it inverted? The holes must be white."
        )
    return mask
