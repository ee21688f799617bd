"""The default footage: a camera that pans, zooms and rolls over the photographs that scikit-image ships."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from examples.common import images
from examples.vid2vid.footage import Pixels, read_frame

TRAINING = ("astronaut.png", "motorcycle_left.png", "rocket.jpg", "ihc.png")
HELD_OUT = ("coffee.png", "chelsea.png")


@dataclass(frozen=True)
class Scene:
    """A photograph, about twice as high as the camera's view."""

    photograph: Pixels
    size: int
    recolour: bool

    def shoot(self, rng: np.random.Generator, length: int) -> tuple[Pixels, None]:
        """A random, steady camera move of `length` frames."""
        photograph = self.photograph
        if self.recolour:  # Four photographs have too few colours to learn from.
            photograph = np.ascontiguousarray(photograph[..., rng.permutation(3)])
        extent = np.array(photograph.shape[1::-1])
        centre = rng.uniform(0.75 * self.size, extent - 0.75 * self.size)
        heading = rng.uniform(0, 2 * np.pi)
        # Over the whole move, however long: up to a third of a view sideways, a tenth in zoom and 8 degrees.
        pan = self.size * rng.uniform(0.15, 0.33) * np.array([np.cos(heading), np.sin(heading)])
        zoom, roll = rng.uniform(-0.1, 0.1), rng.uniform(-8, 8)
        frames = []
        for time in np.linspace(-0.5, 0.5, length):
            middle = centre + time * pan
            view = cv2.getRotationMatrix2D(middle, time * roll, 1 + time * zoom)
            view[:, 2] += self.size / 2 - middle
            frames.append(cv2.warpAffine(photograph, view, (self.size,) * 2, borderMode=cv2.BORDER_REFLECT))
        return np.stack(frames), None


def load_scenes(size: int) -> tuple[list[Scene], list[Scene]]:
    """The scenes to train on, and those held out."""
    training, held_out = (
        [Scene(read_frame(images.bundled(name), 2 * size), size, vary) for name in names]
        for names, vary in ((TRAINING, True), (HELD_OUT, False))
    )
    return training, held_out
