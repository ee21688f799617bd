"""Reading images as people have them: grey, transparent, 16-bit, turned or damaged."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from safetrain._wrap.shared.terminal import InputError, warn

# The last few need plug-ins. Listing them gets such a file named as unreadable, not passed over in silence.
SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tga", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".jxl"}
)
# The brightest that 12 bits come to, when read as 16.
_ALMOST_BLACK = 16
_MOST_NAMED = 10
_named_as_dark: set[Path] = set()
# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def natural_order(path: Path) -> tuple[list[str | int], str]:
    """A sort key that compares runs of digits as numbers, and ignores letter case."""
    parts = re.split(r"([0-9]+)", path.as_posix().lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.as_posix()


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn any failure to decode this file into an error that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"Can't read {path}: it isn't an image that Pillow knows.") from error
    except Exception as error:  # Pillow has no one type for a damaged file.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Can't read {path}: {reason}.") from error


def _upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose, which writes the other tags back and fails on a malformed one.
    image.load()
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # The tag is absent or damaged, and the pixels are sound.
        return image.copy()
    return image.transpose(turn)


def open_image(path: Path) -> Image.Image:
    """The decoded image, upright, in the mode in which it was saved: for label maps."""
    with reading(path), Image.open(path) as image:
        return _upright(image)


def read_rgb(path: Path, *, short_side: int | None = None) -> NDArray[np.uint8]:
    """Any image as an upright (height, width, 3) array, shrunk if its shorter side exceeds `short_side`."""
    with reading(path), Image.open(path) as stored:
        if short_side:
            stored.draft(None, (2 * short_side, 2 * short_side))  # Large JPEGs decode faster when reduced.
        image = _to_rgb(_upright(stored), path)
    if short_side and short_side < min(image.size):
        scale = short_side / min(image.size)
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.BICUBIC)
    return np.array(image)


def read_edges(path: Path) -> NDArray[np.uint8]:
    """An edge map as a (height, width) array from 0 to 255, also if it was saved as 0 and 1."""
    image = open_image(path)
    if image.mode != "P" and (values := np.atleast_3d(np.asarray(image))[..., :3].max(2)).max() == 1:
        image = Image.fromarray(values.clip(0).astype(np.float32))
    return np.asarray(_to_rgb(image, path)).max(2)


def _to_rgb(image: Image.Image, path: Path) -> Image.Image:
    faint = False
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit photograph white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0)
        # Floats and 32-bit integers have no set white, and filters overshoot the one that was meant.
        whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((white for white in whites if values.max() <= 1.5 * white), values.max())
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
        faint = bool(values.any())  # Even if all of it rounds to 0.
    if image.has_transparency_data:
        # The colours under transparent pixels are arbitrary, so show what a viewer shows.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    brightest = int(np.max(image.getextrema()))
    if (brightest or faint) and brightest <= _ALMOST_BLACK:
        _name_as_dark(path, brightest)
    return image


def _name_as_dark(path: Path, brightest: int) -> None:
    """It isn't brightened, since a dark frame of a film looks the same."""
    if path not in _named_as_dark and len(_named_as_dark) < _MOST_NAMED:
        _named_as_dark.add(path)
        last = " No more will be named." if len(_named_as_dark) == _MOST_NAMED else ""
        warn(
            f"{path} reads as almost black: at most {brightest} of 255. If it holds fewer bits than its format, "
            f"such as 12 in 16, scale it up.{last}"
        )
