"""Runs a trained generator on your own clip: python -m examples.vid2vid.generate RUN CLIP"""

from __future__ import annotations

import argparse
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from examples.common import cli, images, using
from examples.common.borrowed import MIN_FLOW_SIZE, printable
from examples.common.world import choose_device
from examples.vid2vid import clips, footage
from examples.vid2vid.batches import find_edges
from examples.vid2vid.footage import Maps, Pixels
from examples.vid2vid.model import encode
from examples.vid2vid.networks import PAST, Generator
from examples.vid2vid.options import GENERATE
from safetrain import UsageError

_USUAL_RATE = 25.0  # frames a second, for input that doesn't say


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = using.make_parser(
        GENERATE, "Make a clip again from its first two frames, and the edges or label maps of the rest."
    )
    add = parser.add_argument
    add("clip", type=Path, help="a video, a folder of frames, or a folder of either")
    maps = parser.add_mutually_exclusive_group().add_argument
    maps("--labels", type=Path, metavar="FOLDER", help="label maps, if the run was trained on them")
    maps(
        "--edges", type=Path, metavar="FOLDER", help="edge maps; without them, edges are found in the frames"
    )
    add("--ignore-label", type=int, metavar="LABEL", help="a label that means no class, such as 255")
    add("--out", type=Path, help="a folder, or for one clip an .mp4 or .avi file; by default RUN/generated")
    add(
        "--size",
        type=cli.at_least(MIN_FLOW_SIZE),
        help="the shorter side to work at; by default that of training",
    )
    add("--reset-every", type=cli.at_least(PAST + 1), metavar="N", help="start again from real frames")
    return parser.parse_args(argv)


class Projector:
    """The generator of a run, which makes one frame after another."""

    def __init__(self, options: argparse.Namespace) -> None:
        saved = using.read_run(options.run)
        recipe = saved["recipe"]
        if "networks" not in saved["state"]:
            raise UsageError(f"{options.run} isn't a run of vid2vid.")
        if bool(recipe["classes"]) != bool(options.labels):
            kind = "label maps. Pass them as" if recipe["classes"] else "edges. Leave out"
            raise UsageError(f"{options.run} was trained on {kind} --labels.")
        folder = options.labels or options.edges
        self.maps = Maps(folder, recipe["classes"], options.ignore_label) if folder else None
        self._size, self._reset_every = options.size or recipe["size"], options.reset_every
        self._device = choose_device(options.device)
        generator = Generator(recipe["classes"] or 1, recipe["width"], recipe["levels"], recipe["blocks"])
        weights = saved["state"]["networks"]
        generator.load_state_dict({name[2:]: w for name, w in weights.items() if name.startswith("G.")})
        generator.to(self._device).eval()
        self._cell = generator.cell
        del saved, weights

        def generate(sources: Tensor, frames: Tensor) -> Tensor:
            return generator(encode(sources, recipe["classes"], options.ignore_label), frames).image

        self._generate = using.in_tiles(generate, options, self._device, self._cell)

    def _padded(self, pixels: Pixels) -> Pixels:
        """The generator takes only sides that it can halve."""
        spare = [(0, -side % self._cell) for side in pixels.shape[:2]]
        return np.pad(pixels, spare + [(0, 0)] * (pixels.ndim - 2), mode="edge")

    def play(self, clip: Path, frames: Iterator[Pixels], map_files: Sequence[Path]) -> Iterator[Pixels]:
        """A frame for each frame or map, at the size of the input. The first two are the real ones."""
        sources: deque[Tensor] = deque(maxlen=PAST + 1)
        past: deque[Tensor] = deque(maxlen=PAST)
        number = -1
        for number, (real, map_file) in enumerate(itertools.zip_longest(frames, map_files)):
            if not number:
                shape = real.shape
            if real is not None:
                if real.shape != shape:
                    raise UsageError(f"Frame {number + 1} of {clip} differs in size from the first.")
                small = footage.scaled(real, self._size)
            height, width = small.shape[:2]
            is_given = number % (self._reset_every or number + 1) < PAST
            if (self.maps and map_file is None) or (is_given and real is None):
                lacking = "no map" if map_file is None else "to be a real one, but there are only maps"
                raise UsageError(f"Frame {number + 1} of {clip} has {lacking}.")
            source = self.maps.read(map_file, height, width) if self.maps else find_edges(small)
            sources.append(torch.from_numpy(self._padded(source))[None].to(self._device))
            if is_given:
                past.append(images.to_tensor(self._padded(small)).to(self._device))
                yield real
                continue
            with torch.no_grad():
                made = self._generate(torch.stack([*sources])[None], torch.stack([*past])[None])[0]
            past.append(made)
            pixels = images.to_pixels(made[:, :height, :width])
            yield np.asarray(Image.fromarray(pixels).resize(shape[1::-1], Image.Resampling.BICUBIC))
        if number < PAST:
            raise UsageError(f"{clip} is too short: {PAST} frames are given, so it needs {PAST + 1} or more.")


def write_video(frames: Iterable[Pixels], path: Path, rate: float) -> Path:
    """Returns the path, which ends in .avi if a side is odd. MPEG-4 would lose a row or column."""
    frames = iter(frames)
    first = next(frames)
    height, width = first.shape[:2]
    if height % 2 or width % 2:
        path = path.with_suffix(".avi")
    backend, codec = (
        (cv2.CAP_OPENCV_MJPEG, "MJPG") if path.suffix.lower() == ".avi" else (cv2.CAP_FFMPEG, "mp4v")
    )
    partial = path.resolve().with_name(f".{path.stem}.partial{path.suffix.lower()}")
    video = cv2.VideoWriter(str(partial), backend, cv2.VideoWriter.fourcc(*codec), rate, (width, height))
    try:
        if not video.isOpened():
            raise UsageError(f"OpenCV can't write a {width}x{height} video to {path}.")
        for frame in itertools.chain([first], frames):
            video.write(np.ascontiguousarray(frame[..., ::-1]))
        video.release()
        return partial.replace(path)
    finally:
        video.release()
        partial.unlink(missing_ok=True)


def find_maps(clip: Path, files: Sequence[Path], data: Path, maps: Maps | None) -> list[Path]:
    """Only the first two frames are needed beside maps. If there are more, each must have its map."""
    if maps is None:
        return []
    found = maps.files_of(clip, data)
    if len(files) > PAST:
        maps.check(clip, files, found)
    return found


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    projector = Projector(options)
    out = options.out or using.default_out(options.run, images.GENERATED)
    found = clips.find_clips(options.clip, PAST + 1, skip=out)
    is_file = out.suffix.lower() in clips.VIDEO_SUFFIXES
    if is_file and (len(found) > 1 or out.suffix.lower() not in (".mp4", ".avi")):
        raise UsageError("--out must be a folder, or for a single clip an .mp4 or .avi file.")
    base = options.clip if options.clip.is_dir() else options.clip.parent
    videos = [clip for clip, files in found.items() if not files]
    video_names = dict(
        zip(videos, using.result_names([v.relative_to(base) for v in videos], ".mp4"), strict=True)
    )
    for clip, files in found.items():
        map_files = find_maps(clip, files, options.clip, projector.maps)
        count, rate = (len(files), 0.0) if files else clips.describe(clip)
        if is_file or not files:
            targets = [out if is_file else out / video_names[clip]]
            using.check_targets([*targets, targets[0].with_suffix(".avi")], videos)
        else:
            names = [Path(each.name) for each in max(files, map_files, key=len)]
            targets = [out / clip.relative_to(base) / name for name in using.result_names(names, ".png")]
            using.check_targets(targets, [*files, *map_files])
        frames = map(images.read_rgb, files) if files else clips.decode(clip)
        with using.Progress(len(map_files) or count, "frame").shown() as progress:
            made = progress.counting(projector.play(clip, frames, map_files))
            if is_file or not files:
                place = write_video(made, targets[0], rate if rate > 0 else _USUAL_RATE)
            else:
                place = targets[0].parent
                for frame, target in zip(made, targets, strict=True):
                    images.write_png(Image.fromarray(frame), target)
        print(printable(f"Wrote {place}"))


if __name__ == "__main__":
    cli.run(main)
