"""Finds the clips in a folder as people keep it, and decodes videos."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from examples.common import images
from examples.common.borrowed import SUFFIXES, natural_order, warn
from examples.vid2vid.truncation import warn_if_cut
from safetrain import UsageError

VIDEO_SUFFIXES = frozenset({".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
_MOST_NAMED = 5


def find_clips(data: Path, length: int, *, skip: Path | None = None) -> dict[Path, list[Path]]:
    """Each folder of frames with its files, and each video with none. What is passed over is named.

    `length` is the fewest frames that a clip needs, and `skip` is a folder to leave out.
    """
    if data.is_file():
        return {data: []}
    files = images.list_files(data, SUFFIXES | VIDEO_SUFFIXES, recursive=True, skip=skip)
    videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    posters = {video.with_suffix("") for video in videos}
    folders: dict[Path, list[Path]] = {}
    strays: list[Path] = []
    for path in files:
        if path.suffix.lower() in SUFFIXES:
            (strays if path.with_suffix("") in posters else folders.setdefault(path.parent, [])).append(path)
    clips: dict[Path, list[Path]] = {video: [] for video in videos}
    holders = {parent for path in (*videos, *folders) for parent in path.parents}
    for folder, found in folders.items():
        is_alone = len(folders) + len(videos) == 1
        is_numbered = len(found) > 1 and any(re.search("[0-9]", path.stem) for path in found)
        if len(found) < length and not is_alone and (folder in holders or not is_numbered):
            strays += found
            continue
        frames = without_strays(found)
        if video := next((each for each in videos if _was_extracted(each, folder, len(frames))), None):
            warn(f"The images in {folder} seem to be the frames of {video.name}, so only the video is used.")
        else:
            clips[folder] = frames
    _name_strays(strays)
    if not clips:
        raise UsageError(f"{data} holds no video, and no folder of frames (.jpg, .png and the like).")
    # A folder sorts where its first frame does.
    return dict(sorted(clips.items(), key=lambda clip: natural_order(clip[1][0] if clip[1] else clip[0])))


def without_strays(files: Sequence[Path]) -> list[Path]:
    """Leaves out a file such as cover.jpg, if most of the others are numbered alike."""
    patterns = {path: re.sub("[0-9]+", "#", path.stem.lower()) for path in files}
    counts = Counter(patterns.values())
    most = max(counts.values(), default=0)
    strays = [path for path in files if counts[patterns[path]] == 1] if 2 * most > max(len(files), 2) else []
    _name_strays(strays)
    return [path for path in files if path not in strays]


def _name_strays(strays: Sequence[Path]) -> None:
    if strays:
        more = f" and {len(strays) - _MOST_NAMED} more" if len(strays) > _MOST_NAMED else ""
        warn(f"Not part of a clip, and passed over: {', '.join(map(str, strays[:_MOST_NAMED]))}{more}.")


def _was_extracted(video: Path, folder: Path, count: int) -> bool:
    """Using both would train on the frames that are held out."""
    return video.with_suffix("") == folder or (video.parent == folder and describe(video)[0] == count)


def _open(path: Path) -> cv2.VideoCapture:
    # An absolute path, so that FFmpeg takes no name for a protocol or a pattern.
    video = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # A phone stores an upright video on its side.
    return video


def describe(path: Path) -> tuple[int, float]:
    """How many frames a video says it has, which may be a guess, and how many a second."""
    video = _open(path)
    try:
        return max(0, round(video.get(cv2.CAP_PROP_FRAME_COUNT))), video.get(cv2.CAP_PROP_FPS)
    finally:
        video.release()


def decode(path: Path) -> Iterator[NDArray[Any]]:
    """A video's frames in RGB, one at a time."""
    video, count, last = _open(path), 0, 0.0
    try:
        declared, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        while (frame := video.read()[1]) is not None:
            count, last = count + 1, video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield np.ascontiguousarray(frame[..., ::-1])
    finally:
        video.release()
    if not count:
        raise UsageError(f"Can't read {path}: it isn't a video that OpenCV can decode.")
    warn_if_cut(path, count, last * rate + 1, declared)
