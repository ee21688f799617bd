"""Photographs, and the batches cut from them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import distance_transform_edt
from skimage.color import rgb2gray
from skimage.feature import canny
from torch import Tensor
from tqdm import tqdm

from examples.common import images
from examples.common.borrowed import printable
from examples.edgeconnect import masks
from safetrain import UsageError

BUNDLED_TRAINING = (
    *("astronaut.png", "coffee.png", "motorcycle_left.png", "motorcycle_right.png"),
    *("ihc.png", "retina.jpg", "coins.png", "brick.png", "clock_motion.png"),
)
BUNDLED_HELD_OUT = ("chelsea.png", "rocket.jpg", "camera.png")

# A folder of up to this many files is read at the start and kept in memory. A larger one is read as needed.
KEPT = 256
MAX_HELD_OUT = 64
GREY = 0.2125, 0.7154, 0.0721  # The shares of red, green and blue, as in `rgb2gray`.


def fill_nearest(pixels: NDArray[np.float32], mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Give each pixel of a hole the colour of the nearest one outside."""
    return pixels[tuple(distance_transform_edt(mask, return_distances=False, return_indices=True))]


def guess_edges(grey: NDArray[np.float32], mask: NDArray[np.bool_], sigma: float) -> NDArray[np.bool_]:
    """Edges found without looking into the holes. They run right up to a hole's rim, as in training."""
    return canny(fill_nearest(grey, mask), sigma)


class Batch(NamedTuple):
    """Tensors of shape (samples, channels, size, size), with values from 0 to 1."""

    image: Tensor
    grey: Tensor
    edges: Tensor
    mask: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device) for tensor in self))

    def masked(self) -> Tensor:
        """The images with white holes."""
        return self.image * (1 - self.mask) + self.mask


class Reader:
    """Reads photographs. One that is unreadable is named once, and then passed over."""

    def __init__(self, short_side: int, *, quiet: bool = False) -> None:
        self._short_side = short_side
        self._quiet = quiet
        self._known: dict[Path, NDArray[np.uint8] | None] = {}

    def read(self, path: Path) -> NDArray[np.uint8] | None:
        if path in self._known:
            return self._known[path]
        try:
            return images.read_rgb(path, short_side=self._short_side)
        except UsageError as error:
            self._known[path] = None
            if not self._quiet:
                tqdm.write(f"{printable(str(error))} Skipping it.", file=sys.stderr)
            return None

    def keep(self, paths: Iterable[Path]) -> list[Path]:
        """Read these into memory, and return those that were readable."""
        known = {path: self.read(path) for path in paths}
        self._known.update(known)
        self._quiet = False  # So far every rank read the same files. From now on each meets its own.
        return [path for path, pixels in known.items() if pixels is not None]


@dataclass(frozen=True)
class Photos:
    training: Sequence[Path]
    held_out: Sequence[Path]
    """Empty if there is only one photograph."""
    reader: Reader

    def fingerprint(self) -> str:
        """Changes when files are added, removed or renamed, but not when their folder moves."""
        names = [path.name for path in (*self.training, *self.held_out)]
        return images.fingerprint(len(names), names)


def find_photos(folder: Path | None, reader: Reader) -> Photos:
    """The photographs in a folder and below it, with a tenth held out. By default, scikit-image's."""
    if folder is None:
        training, held_out = (
            list(map(images.bundled, names)) for names in (BUNDLED_TRAINING, BUNDLED_HELD_OUT)
        )
        reader.keep(training + held_out)
        return Photos(training, held_out, reader)

    paths = images.list_images(folder, recursive=True)
    if len(paths) <= KEPT:
        paths = reader.keep(paths)
    if len(paths) == 1:
        return Photos(paths, [], reader)
    stride = max(10, -(-len(paths) // MAX_HELD_OUT))
    held_out = reader.keep(paths[::stride])
    if not held_out:
        raise UsageError(f"None of the images tried in {folder} could be read.")
    return Photos([path for index, path in enumerate(paths) if index % stride], held_out, reader)


@dataclass(frozen=True)
class Sampler:
    """Cuts samples from photographs. Each depends only on the seed, its step and its place in the batch."""

    photos: Photos
    size: int
    zoom: float
    """A crop's side is between 1/zoom and the whole of the photograph's shorter side."""
    sigma: float
    seed: int
    places: range
    """This rank's part of each batch."""

    def training_batch(self, step: int) -> Batch:
        samples = []
        for place in self.places:
            rng = np.random.default_rng([self.seed, step, place])
            image = self._crop(self._draw(rng), rng)
            if rng.random() < 0.5:
                image = image[:, ::-1]
            samples.append(self._sample(image, rng, blind=False))
        return Batch(*map(torch.stack, zip(*samples, strict=True)))

    def evaluation_batch(self, indices: range, *, blind: bool) -> Batch:
        """The same crops and holes in every run, taking the held-out photographs in turn.

        Canny's blur carries a little of what a hole hides to the edges around it. `blind` edges are found
        without looking into the holes, as for a photograph that really has them.
        """
        paths = self.photos.held_out or self.photos.training
        samples = []
        for index in indices:
            rng = np.random.default_rng(index)
            pixels = self.photos.reader.read(paths[index % len(paths)])
            assert pixels is not None, "find_photos keeps these in memory"
            samples.append(self._sample(self._crop(pixels, rng), rng, blind=blind))
        return Batch(*map(torch.stack, zip(*samples, strict=True)))

    def _draw(self, rng: np.random.Generator) -> NDArray[np.uint8]:
        paths = self.photos.training
        for _ in range(1000):
            pixels = self.photos.reader.read(paths[int(rng.integers(len(paths)))])
            if pixels is not None:
                return pixels
        raise UsageError("None of the last 1000 images tried could be read. Has the folder moved?")

    def _crop(self, pixels: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.float32]:
        height, width, _ = pixels.shape
        side = max(1, round(min(height, width) / self.zoom ** rng.random()))
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        square = Image.fromarray(pixels[top : top + side, left : left + side])
        square = square.resize((self.size, self.size), Image.Resampling.BICUBIC)
        return np.divide(np.asarray(square), 255, dtype=np.float32)

    def _sample(self, image: NDArray[np.float32], rng: np.random.Generator, *, blind: bool) -> Batch:
        grey, mask = rgb2gray(image), masks.irregular(self.size, rng)
        edges = guess_edges(grey, mask, self.sigma) & ~mask if blind else canny(grey, self.sigma)
        planes = image, grey, edges, mask
        return Batch(
            *(torch.tensor(np.atleast_3d(p).transpose(2, 0, 1).astype(np.float32, "C")) for p in planes)
        )
