"""What Python, NumPy, SciPy and PyYAML offered in 2019 and have since removed."""

from __future__ import annotations

import fractions
import importlib
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from safetrain._patch import Patch
from safetrain._wrap import stand_ins

_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "cubic": Image.Resampling.BICUBIC,
}


def restore_old_names(patches: ExitStack) -> None:
    """Bring back `np.float` and its kin, `scipy.misc`'s images, `fractions.gcd` and a bare `yaml.load`."""
    for kind in (bool, int, float, complex, object, str):
        if kind.__name__ not in vars(np):
            patches.enter_context(Patch(np, kind.__name__, kind))
    patches.enter_context(Patch.around(np, "linspace", _linspace))
    patches.enter_context(Patch(fractions, "gcd", math.gcd))
    patches.enter_context(stand_ins.module("scipy.misc", imread=imread, imresize=imresize, toimage=toimage))
    if stand_ins.importable("yaml"):
        patches.enter_context(Patch.around(importlib.import_module("yaml"), "load", _yaml_load))


def _linspace(original: Callable[..., Any], start: Any, stop: Any, num: Any = 50, *a: Any, **k: Any) -> Any:
    # A fractional count used to be rounded down.
    return original(start, stop, int(num), *a, **k)


def _yaml_load(original: Callable[..., Any], stream: Any, Loader: Any = None) -> Any:
    return original(stream, Loader or importlib.import_module("yaml").SafeLoader)


def imread(name: str | Path, flatten: bool = False, mode: str | None = None) -> NDArray[Any]:
    """An image's pixels. A palette becomes colours, and one bit becomes 0 or 255."""
    with Image.open(name) as file:
        image: Image.Image = file
        if mode is not None:
            image = image.convert(mode)
        elif image.mode == "P":
            image = image.convert("RGBA" if "transparency" in image.info else "RGB")
        if flatten:
            image = image.convert("F")
        return np.array(image.convert("L") if image.mode == "1" else image)


def toimage(pixels: NDArray[Any]) -> Image.Image:
    """An 8-bit image. Any type but uint8 is stretched so that its own range becomes 0 to 255."""
    pixels = np.asarray(pixels)
    if pixels.dtype != np.uint8:
        values = pixels.astype(np.float64)
        span = np.ptp(values) or 1.0
        pixels = ((values - values.min()) * (255 / span) + 0.5).astype(np.uint8)
    return Image.fromarray(pixels)


def imresize(pixels: NDArray[Any], size: float | Sequence[int], interp: str = "bilinear") -> NDArray[Any]:
    """Resize to a (height, width), by a percentage (an int) or by a factor (a float). Returns uint8."""
    image = toimage(pixels)
    if isinstance(size, int | float):
        factor = size / 100 if isinstance(size, int) else size
        size = (int(image.height * factor), int(image.width * factor))
    return np.array(image.resize((int(size[1]), int(size[0])), _FILTERS[interp]))
