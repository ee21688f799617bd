"""The error on held-out footage, and the animation."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import safetrain
from examples.common import images, saving
from examples.vid2vid.batches import Footage, Video, film, stack
from examples.vid2vid.model import Vid2Vid
from examples.vid2vid.networks import PAST, continue_video

SEQUENCES = 16
SHOWN = 4


class Errors(NamedTuple):
    """Mean absolute errors of the frames after the given ones, with colours from 0 to 1."""

    model: float
    frozen: float
    """Of repeating the last given frame."""
    flat: float
    """Of filling every frame with the last given one's mean colour."""


def held_out_video(footage: Sequence[Footage], length: int) -> Video:
    """The same sequences whatever the run's seed."""
    rng = np.random.default_rng(0)
    return stack([film(footage[n % len(footage)], rng, length, rates=0) for n in range(SEQUENCES)])


def evaluate(model: Vid2Vid, video: Video, animation: Path) -> Errors:
    """Continue each sequence from its first frames and its sources alone, and write the animation."""
    generator = model.networks["G"]
    device = next(generator.parameters()).device
    made = []
    with safetrain.evaluating(generator):
        for sources, frames in zip(video.sources.split(1), video.frames.split(1), strict=True):
            given = frames[:, :PAST].to(device)
            made.append(continue_video(generator, model.encode(sources.to(device)), given).image.cpu())
    result, truth, last = torch.cat(made), video.frames[:, PAST:], video.frames[:, PAST - 1 : PAST]
    _write_animation([_paint(video.sources[:SHOWN, PAST:], model.classes), result, truth], animation)
    guesses = result, last, last.mean((3, 4), keepdim=True)
    return Errors(*(float((guess - truth).abs().mean()) for guess in guesses))


def _paint(sources: Tensor, classes: int) -> Tensor:
    """Edges in white, or a colour for each class."""
    if not classes:
        return sources / 255
    return sources * torch.tensor([0.618, 0.414, 0.732])[:, None, None] % 1


def _write_animation(rows: Sequence[Tensor], path: Path) -> None:
    """A row each for input, result and truth, and a column for each sequence."""
    zoom = max(1, 144 // rows[0].shape[-1])
    times = range(rows[0].shape[1])
    first, *rest = (images.sheet([list(row[:SHOWN, time]) for row in rows], zoom=zoom) for time in times)
    with saving.atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=160, loop=0)
