"""Whether label maps hold class numbers, and whether maps and frames that are paired in order belong together."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safetrain._guards.labels import label_fault
from safetrain._wrap.shared.terminal import InputError, warn


def class_numbers(
    pixels: NDArray[Any],
    path: Path,
    classes: int,
    ignore: int | None = None,
    flags: Sequence[str] = ("--classes", "--ignore-label"),
) -> NDArray[np.int32]:
    """The labels in the pixels of `path`: a grey or palette image, or one whose three colours are equal.

    `flags` are those that set `classes` and, if there is one, `ignore`.
    """
    labels = np.atleast_3d(pixels)
    if labels.shape[2] >= 3 and (labels[..., :3] != labels[..., :1]).any():
        raise InputError(
            f"{path} is an RGB image, but a label map holds one class number for each pixel. "
            "Give the maps of numbers (in Cityscapes, *_labelIds.png), saved as grey or palette PNGs."
        )
    numbers = labels[..., 0]
    if (fault := label_fault(numbers, classes, [] if ignore is None else [ignore], *flags)) is not None:
        raise InputError(f"{path} doesn't fit {classes} classes. {fault}")
    return numbers.astype(np.int32)


def check_pairs(these: Sequence[Path], those: Sequence[Path]) -> None:
    """Refuse two equally long lists that are named or numbered alike, but with a gap in only one."""
    numbers = _numbers(these), _numbers(those)
    stems = [path.stem for path in these], [path.stem for path in those]
    ours, theirs = numbers if all(numbers) else stems
    if ours == theirs or not _mostly_shared(ours, theirs):
        return
    first = next(n for n, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
    pair = f"In natural order, {these[first]} is paired with {those[first]}"
    ours_apart, theirs_apart = ({b - a for a, b in pairwise(run)} for run in numbers)
    if len(ours_apart) != 1 or len(theirs_apart) != 1:
        raise InputError(f"{pair}, so a file seems to be missing. Add it, or give partners the same name.")
    # Neither has a gap. One may count from 0 and the other from 1, or they may cover different times.
    if ours_apart == theirs_apart and _mostly_shared(*stems):
        warn(f"{pair}, and so on. If that is wrong, remove the files that have no namesake.")


def _numbers(files: Sequence[Path]) -> list[int]:
    """The last number that differs among the names, or nothing if there is none."""
    runs = [[int(run) for run in re.findall("[0-9]+", path.stem)] for path in files]
    varying = [list(column) for column in zip(*runs, strict=False) if len(set(column)) > 1]
    return varying[-1] if varying else []


def _mostly_shared(these: Sequence[object], those: Sequence[object]) -> bool:
    return 2 * len(set(these) & set(those)) > len(these)
