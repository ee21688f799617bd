"""Warns of a video file that ends before it says it does."""

from __future__ import annotations

import re
from pathlib import Path

from examples.common import cli

# These store their number of frames. For the others OpenCV guesses it from a duration that may be the sound's.
_COUNTED = frozenset({".avi", ".m4v", ".mov", ".mp4"})
# Matroska and WebM store their length in bytes: this is the start of the file, up to a length of seven bytes.
_MATROSKA = re.compile(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67\x01(.{7})", re.DOTALL)
_UNKNOWN_LENGTH = b"\xff" * 7


def warn_if_cut(path: Path, read: int, reached: float, declared: float) -> None:
    """`reached` is the last frame's time, counted in frames. It exceeds `read` where frames were dropped."""
    if path.suffix.lower() in _COUNTED:
        # An editor may hide a few frames at either end.
        cut = max(read, reached) < 0.95 * declared - 2
    else:
        with path.open("rb") as file:
            found = _MATROSKA.match(file.read(128))
        cut = bool(found and found[1] != _UNKNOWN_LENGTH and int.from_bytes(found[1]) > path.stat().st_size)
    if cut:
        cli.warn(f"{path} seems cut off or damaged: only {read} of about {declared:.0f} frames can be read.")
