"""Lists the user's files, and names those that are left out."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from safetrain._wrap.shared.images import natural_order, reading
from safetrain._wrap.shared.terminal import InputError, warn

T = TypeVar("T")

_READ_AT_START = 100  # of each list of files: a few seconds, at two megapixels each
_MOST_NAMED = 5
_OF_WINDOWS = ("thumbs.db", "desktop.ini")


def contents(folder: Path, suffixes: Collection[str]) -> tuple[list[Path], list[Path], list[Path]]:
    """Its files with these suffixes in any letter case, its other files, and its folders. None is hidden."""
    try:
        paths = [
            p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in _OF_WINDOWS
        ]
    except OSError as error:
        raise InputError(f"Can't read {folder}: {error.strerror}.") from error
    wanted: list[Path] = []
    others: list[Path] = []
    folders: list[Path] = []
    for path in sorted(paths, key=natural_order):
        (folders if path.is_dir() else wanted if path.suffix.lower() in suffixes else others).append(path)
    return wanted, others, folders


def read_text(path: Path, errors: str = "strict") -> str:
    """A text file as any editor or shell saves it. PowerShell's `>` writes UTF-16, and Notepad may add a BOM."""
    with reading(path):
        data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors)


def name_left_out(paths: Sequence[Path], why: str) -> None:
    if paths:
        more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
        warn(f"Leaving out {', '.join(map(str, paths[:_MOST_NAMED]))}{more}: {why}.")


def sample(items: Sequence[T]) -> Sequence[T]:
    """Those to read before training starts: all of a short list, and an even spread of a long one."""
    return items[:: 1 + len(items) // (_READ_AT_START + 1)]


def without_partner(these: Sequence[Path], those: Sequence[Path]) -> str:
    """For two lists of unequal length, a clause that names a file that only one of them has, if the names tell."""
    longer, shorter = (these, those) if len(these) > len(those) else (those, these)
    for key in (lambda path: path.stem, lambda path: natural_order(Path(path.stem))[0][1::2]):
        known = {str(key(path)) for path in shorter}
        alone = [path for path in longer if str(key(path)) not in known]
        if 0 < len(alone) < len(longer):
            return f": {alone[0]} has no partner"
    return ""
