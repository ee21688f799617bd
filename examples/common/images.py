"""Listing and reading images, and writing pictures."""

from __future__ import annotations

import os
import zlib
from collections.abc import Container, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from examples.common.borrowed import SUFFIXES, natural_order
from examples.common.borrowed import open_image as open_image
from examples.common.borrowed import read_edges as read_edges
from examples.common.borrowed import read_rgb as read_rgb
from examples.common.borrowed import reading as reading
from examples.common.saving import atomic
from safetrain import UsageError

# What the examples draw. A run's folder may lie among the data.
PICTURE, ANIMATION = "held-out.png", "held_out.gif"
INPAINTED, GENERATED = RESULTS = "inpainted", "generated"


def bundled(name: str) -> Path:
    """A photograph in scikit-image's wheel, such as "coffee.png"."""
    return Path(str(resources.files("skimage") / "data" / name))


def list_images(folder: Path, *, recursive: bool = False, skip: Path | None = None) -> list[Path]:
    """A folder's image files, of which there must be some."""
    if not (found := list_files(folder, SUFFIXES, recursive=recursive, skip=skip)):
        raise UsageError(f"{folder} holds no images (.jpg, .png, .webp, .tif and the like).")
    return found


def list_files(folder: Path, suffixes: Container[str], *, recursive: bool, skip: Path | None) -> list[Path]:
    """With 2.png before 10.png. Hidden files, the examples' own and the subfolder `skip` are left out."""
    if not folder.is_dir():
        raise UsageError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    found: list[Path] = []
    visited = {os.path.realpath(skip)} - {os.path.realpath(folder)} if skip else set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # A link may lead back to a folder above it.
            folders.clear()
            continue
        visited.add(real)
        own = RESULTS if "checkpoint.pt" in files else ()
        folders[:] = sorted(name for name in folders if recursive and name[0] != "." and name not in own)
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        found += (
            path
            for path in paths
            if path.suffix.lower() in suffixes and path.name not in (PICTURE, ANIMATION)
        )
    return sorted(found, key=natural_order)


def fingerprint(count: int, marks: Sequence[object]) -> str:
    """A short text that stands for `count` images in a checkpoint. `marks` are their names and the like."""
    return f"{count} images, list {zlib.crc32(ascii(marks).encode()):08x}"


def to_tensor(pixels: NDArray[np.uint8]) -> Tensor:
    """(..., height, width, 3) bytes as (..., 3, height, width) floats from 0 to 1."""
    return torch.from_numpy(pixels.copy()).movedim(-1, -3).contiguous() / 255


def to_pixels(image: Tensor) -> NDArray[np.uint8]:
    """(3, height, width) floats from 0 to 1 as (height, width, 3) bytes."""
    return image.detach().float().clamp(0, 1).mul_(255).round_().byte().cpu().permute(1, 2, 0).numpy()


def sheet(rows: Sequence[Sequence[Tensor]], *, zoom: int = 1, gap: int = 2) -> Image.Image:
    """A grid of equally sized (1 or 3, height, width) tensors with values from 0 to 1."""
    height, width = (zoom * side for side in rows[0][0].shape[-2:])
    size = len(rows[0]) * (width + gap) - gap, len(rows) * (height + gap) - gap
    picture = Image.new("RGB", size, "white")
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            tile = Image.fromarray(to_pixels(cell.expand(3, -1, -1)))
            tile = tile.resize((width, height), Image.Resampling.NEAREST)
            picture.paste(tile, (x * (width + gap), y * (height + gap)))
    return picture


def write_png(picture: Image.Image, path: Path) -> None:
    with atomic(path) as file:
        picture.save(file, "PNG")
