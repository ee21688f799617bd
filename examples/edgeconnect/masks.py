"""Irregular holes: a few wandering brush strokes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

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
