"""Turns footage into batches of sequences, with their edges and reference flow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import torch
from torch import Tensor

from examples.common import images
from examples.common.borrowed import reference_flow
from examples.vid2vid.footage import Pixels
from examples.vid2vid.networks import SPAN


class Footage(Protocol):
    def shoot(self, rng: np.random.Generator, length: int) -> tuple[Pixels, Pixels | None]:
        """Square frames and, unless edges are to be found in them, their maps."""


class Video(NamedTuple):
    """Each part is (batch, time, channels, height, width)."""

    sources: Tensor
    """One channel: class numbers, or edges from 0 to 255."""
    frames: Tensor
    flows: Tensor
    """Two channels for each frame rate r: the flow from SPAN**r frames earlier, or 0 before there is one."""

    def between(self, start: int, stop: int | None = None) -> Video:
        return Video(*(part[:, start:stop] for part in self))

    def to(self, device: torch.device) -> Video:
        return Video(*(part.to(device) for part in self))


@dataclass(frozen=True)
class Batches:
    """Makes a step's batch from the step's number alone, and returns both."""

    footage: Sequence[Footage]
    batch_size: int
    length: int
    rates: int
    seed: int

    def __call__(self, step: int) -> tuple[int, Video]:
        videos = []
        for sample in range(self.batch_size):
            rng = np.random.default_rng([self.seed, step, sample])
            footage = self.footage[int(rng.integers(len(self.footage)))]
            videos.append(film(footage, rng, self.length, self.rates))
        return step, stack(videos)


def stack(videos: Sequence[Video]) -> Video:
    return Video(*map(torch.cat, zip(*videos, strict=True)))


def film(footage: Footage, rng: np.random.Generator, length: int, rates: int) -> Video:
    """A batch of one sequence."""
    pixels, maps = footage.shoot(rng, length)
    if maps is None:
        maps = np.stack([find_edges(frame) for frame in pixels])
    frames = images.to_tensor(pixels)
    flows = torch.zeros(length, rates, 2, *frames.shape[-2:])
    for rate in range(rates):
        gap = SPAN**rate
        flows[gap:, rate] = reference_flow(frames[gap:], frames[:-gap])
    return Video(torch.from_numpy(maps.copy())[None, :, None], frames[None], flows.flatten(1, 2)[None])


def find_edges(frame: Pixels) -> Pixels:
    """Canny edges, found at twice the size so that they move smoothly and not a whole pixel at a time."""
    large = cv2.resize(np.ascontiguousarray(frame), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    edges = cv2.Canny(cv2.GaussianBlur(large, (0, 0), 2), 15, 40, L2gradient=True)
    return cv2.convertScaleAbs(cv2.resize(edges, frame.shape[1::-1], interpolation=cv2.INTER_AREA), alpha=2)
