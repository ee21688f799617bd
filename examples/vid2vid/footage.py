"""The user's clips: video files or folders of frames, with label maps or edge maps beside them."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from examples.common import images
from examples.common.borrowed import check_pairs, class_numbers
from examples.vid2vid.clips import decode, find_clips, without_strays
from safetrain import UsageError

Pixels = NDArray[Any]

# So many maps are read at the start, spread over all clips. The rest are checked when they are first used.
CHECKED_AT_START = 500


@dataclass(frozen=True)
class Maps:
    """A folder of label maps with `classes` classes or, if `classes` is 0, of edge maps."""

    folder: Path
    classes: int = 0
    ignore: int | None = None

    @property
    def noun(self) -> str:
        return "label maps" if self.classes else "edge maps"

    def files_of(self, clip: Path, data: Path) -> list[Path]:
        """The maps of a clip that lies in `data`. Their folders are laid out alike."""
        place = clip.relative_to(data)
        folder = self.folder / (place.with_suffix("") if place.name and clip.is_file() else place)
        return without_strays(images.list_images(folder))

    def check(self, clip: Path, frames: Sequence[Path] | Sequence[Pixels], files: Sequence[Path]) -> None:
        """Each frame needs its own map."""
        named = [frame for frame in frames if isinstance(frame, Path)]
        if len(files) != len(frames):
            raise UsageError(
                f"{clip} has {len(frames)} frames, but {files[0].parent} has {len(files)} {self.noun}"
                f"{_unmatched(named, files)}. Each frame needs one."
            )
        if named:
            check_pairs(named, files)

    def read(self, path: Path, height: int, width: int) -> Pixels:
        """One map, at its frame's size."""
        pixels: Pixels
        if self.classes:
            pixels = class_numbers(np.array(images.open_image(path)), path, self.classes, self.ignore)
            method = Image.Resampling.NEAREST
        else:
            pixels, method = images.read_edges(path), Image.Resampling.BOX
        if abs(pixels.shape[1] / pixels.shape[0] * height / width - 1) > 0.05:
            raise UsageError(
                f"{path} is {pixels.shape[1]}x{pixels.shape[0]}, which isn't the shape of its frame "
                f"({width}x{height} once scaled). Maps must cover the same picture as their frames."
            )
        return np.array(Image.fromarray(pixels).resize((width, height), method))


def read_frame(path: Path, size: int) -> Pixels:
    """An RGB picture with a shorter side of `size`."""
    return scaled(images.read_rgb(path, short_side=size), size)


def scaled(pixels: Pixels, size: int) -> Pixels:
    scale = size / min(pixels.shape[:2])
    shape = [round(side * scale) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, shape, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


@dataclass(frozen=True)
class Clip:
    """Consecutive frames. Those of a video are held in memory, and files are read when needed."""

    path: Path
    frames: Sequence[Path] | Sequence[Pixels]
    size: int
    maps: Maps | None = None
    map_files: Sequence[Path] = ()

    def part(self, start: int, stop: int) -> Clip:
        return replace(self, frames=self.frames[start:stop], map_files=self.map_files[start:stop])

    def read(self) -> tuple[Pixels, Pixels | None]:
        """The frames as (time, height, width, 3) with a shorter side of `size`, and their maps."""
        frames = [read_frame(x, self.size) if isinstance(x, Path) else x for x in self.frames]
        for name, frame in zip(self.frames, frames, strict=True):
            if frame.shape != frames[0].shape:
                raise UsageError(f"{name} and {self.frames[0]} differ in shape, but are frames of one clip.")
        if self.maps is None:
            return np.stack(frames), None
        height, width = frames[0].shape[:2]
        return np.stack(frames), np.stack([self.maps.read(path, height, width) for path in self.map_files])

    def shoot(self, rng: np.random.Generator, length: int) -> tuple[Pixels, Pixels | None]:
        """A random run of `length` frames, seen through a random square window."""
        start = int(rng.integers(len(self.frames) - length + 1))
        frames, maps = self.part(start, start + length).read()
        top, left = (int(rng.integers(side - self.size + 1)) for side in frames.shape[1:3])
        window = np.s_[:, top : top + self.size, left : left + self.size]
        return frames[window], None if maps is None else maps[window]


def load_clips(data: Path, maps: Maps | None, size: int, length: int) -> tuple[list[Clip], list[Clip]]:
    """The clips to train on, and those held out: the last tenth of the clips, or of a single clip."""
    clips = [
        Clip(path, files or _read_video(path, size), size) for path, files in find_clips(data, length).items()
    ]
    if maps is not None:
        clips = [_with_maps(clip, data, maps) for clip in clips]
    needed = length if len(clips) > 1 else 2 * length
    for clip in clips:
        if len(clip.frames) < needed:
            why = "one sequence" if len(clips) > 1 else "a sequence to train on and one to hold out"
            raise UsageError(
                f"{clip.path} is too short: it has {len(clip.frames)} frames, and {needed} are needed for "
                f"{why}. Give a longer clip, or lower --frames."
            )
    _read_some(clips)
    if len(clips) > 1:
        held = max(1, len(clips) // 10)
        return clips[:-held], clips[-held:]
    total = len(clips[0].frames)
    cut = total - max(length, total // 10)
    return [clips[0].part(0, cut)], [clips[0].part(cut, total)]


def fingerprint(clips: Sequence[Clip], data: Path) -> str:
    """Changes when frames or maps are added, removed or renamed, but not when their folder moves.

    Sets of frames are often numbered alike, so the first frame's and map's bytes count too. No others do,
    which lets a bad file be mended.
    """
    marks: list[object] = []
    for clip in clips:
        files = [x.name for x in (*clip.frames, *clip.map_files) if isinstance(x, Path)]
        marks.append((clip.path.relative_to(data).as_posix(), len(clip.frames), files))
    for first in (clips[0].frames[0], *clips[0].map_files[:1]):
        marks.append(
            zlib.crc32(first.read_bytes()) if isinstance(first, Path) else clips[0].path.stat().st_size
        )
    return images.fingerprint(sum(len(clip.frames) for clip in clips), marks)


def _with_maps(clip: Clip, data: Path, maps: Maps) -> Clip:
    files = maps.files_of(clip.path, data)
    maps.check(clip.path, clip.frames, files)
    return replace(clip, maps=maps, map_files=files)


def _unmatched(frames: Sequence[Path], files: Sequence[Path]) -> str:
    """Names a file without a partner, if frames and maps are named alike."""
    shared = {path.stem for path in frames} & {path.stem for path in files}
    alone = next((path for path in [*frames, *files] if path.stem not in shared), None)
    return f": {alone} has no partner" if shared and alone else ""


def _read_some(clips: Sequence[Clip]) -> None:
    """Meet bad files now, and not an hour into the run."""
    pairs = [(clip, start) for clip in clips for start in range(len(clip.frames) - 1)]
    for clip, start in pairs[:: 1 + len(pairs) // CHECKED_AT_START]:
        clip.part(start, start + 2).read()


def _read_video(path: Path, size: int) -> list[Pixels]:
    frames: list[Pixels] = []
    room = psutil.virtual_memory().available // 2
    for frame in decode(path):
        frames.append(scaled(frame, size))
        if len(frames) * frames[0].nbytes > room:
            raise UsageError(
                f"{path} doesn't fit in memory after {len(frames)} frames. Extract its frames into a "
                "folder, which is read as needed: ffmpeg -i VIDEO FOLDER/%06d.png"
            )
    return frames
