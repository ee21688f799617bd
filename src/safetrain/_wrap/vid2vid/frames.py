"""Lists, checks and reads the frames and maps in vid2vid's --dataroot."""

from __future__ import annotations

import io
import json
import math
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from safetrain._patch import Patch
from safetrain._wrap import files
from safetrain._wrap.shared import images
from safetrain._wrap.shared.maps import check_pairs, class_numbers
from safetrain._wrap.shared.terminal import InputError, warn

IF_PICTURES = "If these are pictures, such as photographs or drawn poses, pass --label_nc 0."
SIZE_MULTIPLE = 64  # Its flow module rounds sizes down to this.

_KEYPOINTS = {"keypoints": ".txt", "openpose": ".json"}  # By the folder's name, as in train_keypoints.
_FACE_POINTS = 68


def repair_data(patches: ExitStack, opt: Namespace) -> None:
    """Patch the checkout's datasets, which it imports only once it has parsed `opt`."""
    frames = Frames(opt)
    patches.enter_context(Patch(import_module("data.image_folder"), "make_grouped_dataset", frames.sequences))
    patches.enter_context(Patch(import_module("data.image_folder"), "check_path_valid", check_partners))

    patches.enter_context(Patch.around(np, "loadtxt", _load_numbers))
    if opt.dataset_mode == "pose":
        patches.enter_context(Patch(import_module("data.keypoint2img"), "open", _open_pose))

    def create(original: Callable[[Namespace], Any], opt: Namespace) -> Any:
        dataset = original(opt)
        patches.enter_context(Patch(import_module(type(dataset).__module__), "Image", frames))
        patches.enter_context(Patch.around(type(dataset), "__getitem__", frames.checked_item))
        if not opt.isTrain and len(dataset) > opt.how_many:
            warn(
                f"Only {opt.how_many} of the {len(dataset)} frames will be made. "
                f"For all, pass --how_many {len(dataset)}."
            )
        return dataset

    patches.enter_context(
        Patch.around(import_module("data.custom_dataset_data_loader"), "CreateDataset", create)
    )


def _open_pose(file: str | Path, **_: object) -> io.StringIO:
    """Stands for `open` where the checkout reads OpenPose's results, which it takes on trust."""
    with images.reading(file):
        found = json.loads(text := files.read_text(Path(file)))
        if "people" not in found:
            raise InputError(f'{file} has no "people", so OpenPose didn\'t write it.')
        for person in found["people"]:
            for name, points in person.items():
                if name.endswith("_2d") and not all(
                    type(x) in (int, float) and math.isfinite(x) for x in points
                ):
                    raise InputError(
                        f"{name} in {file} must hold only numbers. Write 0, 0, 0 for a missing point."
                    )
    return io.StringIO(text)


def _load_numbers(original: Callable[..., Any], file: Any, *args: Any, **named: Any) -> Any:
    """Stands for `np.loadtxt`, for a face's points and iter.txt in whichever encoding they were saved."""
    if not isinstance(file, str | Path) or Path(file).suffix.lower() != ".txt":
        return original(file, *args, **named)
    with images.reading(file):
        numbers = original(list(filter(str.strip, files.read_text(Path(file)).splitlines())), *args, **named)
        if not np.isfinite(numbers).all():
            raise InputError(f"{file} holds NaN or infinity. Put a number there.")
    return numbers


class Frames:
    """Stands for the name `Image` in a dataset's module, and opens each file as its folder requires.

    The datasets stack frames along the channels. So three grey frames would pass for one in colour, and a label map
    in colour for three frames.
    """

    def __init__(self, opt: Namespace) -> None:
        self._opt = opt
        self._kinds: dict[Path, str] = {}  # of each sequence's folder: "A" in train_A, and so on

    def __getattr__(self, name: str) -> object:
        return getattr(Image, name)

    def sequences(self, folder: str) -> list[list[str]]:
        """The files of each sequence in a folder such as train_A."""
        opt, root = self._opt, Path(folder).absolute()
        kind = root.name.rpartition("_")[2]
        suffixes = {_KEYPOINTS[kind]} if kind in _KEYPOINTS else images.SUFFIXES
        found = dict(_walk(root, suffixes, set())) if root.is_dir() else {}
        if len(found) > 1 and len(found.get(root, ())) < opt.n_frames_G:
            files.name_left_out(found.pop(root, []), "not in a sequence's folder")
        if not found:
            raise InputError(
                f"There are no frames in {root}. Set --dataroot to the folder that holds {root.name}, with a folder "
                f"of {_KEYPOINTS.get(kind, 'image')} files in it for each video."
            )
        needed = opt.n_frames_G - 1 + (min(opt.max_frames_per_gpu, opt.n_frames_total) if opt.isTrain else 1)
        for place, paths in found.items():
            self._kinds[place] = kind
            if len(paths) < needed:
                flags = "--n_frames_G with --max_frames_per_gpu" if opt.isTrain else "--n_frames_G"
                raise InputError(
                    f"{place} is too short: it has {len(paths)} frames, and {flags} needs {needed}."
                )
        for path in files.sample([path for paths in found.values() for path in paths]):
            (_check_keypoints if kind in _KEYPOINTS else self.open)(path)
        return [_Sequence(map(str, paths)) for paths in found.values()]

    def open(self, file: str | Path) -> Image.Image:
        opt, path = self._opt, Path(file)
        kind = self._kinds.get(path.parent)
        if kind in (None, "densepose"):  # Its values are numbers of body parts, not colours.
            return Image.open(file)
        if kind == "inst":
            return _instances(images.open_image(path))
        if kind == "A" and opt.label_nc:
            return _labels(path, opt.label_nc)
        channels = opt.input_nc if kind == "A" else 3
        if channels == 1:
            return Image.fromarray(images.read_edges(path))
        if channels == 3:
            return Image.fromarray(images.read_rgb(path))
        image = images.open_image(path)
        if len(image.getbands()) != channels:
            raise InputError(
                f"{path} doesn't have the {channels} channels of --input_nc. For RGB, pass --input_nc 3."
            )
        return image

    def checked_item(self, original: Callable[[Any, int], Any], dataset: Any, index: int) -> Any:
        """Hold a sample against the flags, before the script reshapes it into whatever they say."""
        opt, item = self._opt, original(dataset, index)
        stacked, height, width = item["A"].shape
        channels = stacked // (len(item["B"]) // opt.output_nc if opt.isTrain else opt.n_frames_G)
        if channels != (1 if opt.label_nc else opt.input_nc):
            raise InputError(
                f"--dataset_mode {opt.dataset_mode} gives {channels} channels for each frame. "
                f"Pass --input_nc {channels}{', and --label_nc 0' if opt.label_nc else ''}."
            )
        multiple = 2 ** (opt.n_downsample_G + opt.n_scales_spatial - 1)
        smallest = max(SIZE_MULTIPLE if opt.isTrain else 0, 2 * multiple)
        if height % multiple or width % multiple or min(height, width) < smallest:
            raise InputError(
                f"{item['A_path']} is {width}x{height} once scaled, but each side must be a multiple of {multiple}, "
                f"and at least {smallest}. Change --loadSize, --fineSize or --resize_or_crop."
            )
        return item


class _Sequence(list[str]):
    """Its files. The datasets sort their sequences, and this puts seq2 before seq10."""

    def __lt__(self, other: list[str]) -> bool:
        return images.natural_order(Path(self[0]).parent) < images.natural_order(Path(other[0]).parent)


def _walk(
    folder: Path, suffixes: frozenset[str] | set[str], above: set[Path]
) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder that has frames, with those frames."""
    if folder.resolve() in above:  # A link may lead back up.
        return
    paths, others, folders = files.contents(folder, suffixes)
    files.name_left_out(others, "not frames")
    # What is named unlike nearly all the rest is a cover, a thumbnail or a copy.
    shapes = [re.sub("[0-9]+", "0", path.stem) for path in paths]
    for usual, count in Counter(shapes).most_common(1):
        if count >= 0.75 * len(paths):
            strays = [path for path, shape in zip(paths, shapes, strict=True) if shape != usual]
            files.name_left_out(strays, "not named like the other frames")
            paths = [path for path, shape in zip(paths, shapes, strict=True) if shape == usual]
        yield folder, paths
    for each in folders:
        yield from _walk(each, suffixes, above | {folder.resolve()})


def check_partners(these: list[list[str]], those: list[list[str]]) -> None:
    """Refuse two folders, such as train_A and train_B, whose sequences and frames don't pair up."""
    ours, theirs = ([Path(paths[0]).parent for paths in each] for each in (these, those))
    if len(ours) != len(theirs):
        raise InputError(
            f"{ours[0].parent} holds {len(ours)} sequences, but {theirs[0].parent} holds {len(theirs)}"
            f"{files.without_partner(ours, theirs)}."
        )
    check_pairs(ours, theirs)
    for one, other in zip(these, those, strict=True):
        a, b = list(map(Path, one)), list(map(Path, other))
        if len(a) != len(b):
            raise InputError(
                f"{a[0].parent} holds {len(a)} files, but {b[0].parent} holds {len(b)}{files.without_partner(a, b)}. "
                "Each frame needs one."
            )
        check_pairs(a, b)


def _labels(path: Path, classes: int) -> Image.Image:
    image = images.open_image(path)
    if image.mode.startswith(("I", "F")):
        raise InputError(
            f"{path} has more than 8 bits a pixel. vid2vid reads labels only from 8-bit images. {IF_PICTURES}"
        )
    try:
        numbers = class_numbers(np.array(image), path, classes, flags=["--label_nc"])
    except InputError as error:
        raise InputError(f"{error} {IF_PICTURES}") from None
    return Image.fromarray(numbers.astype(np.uint8))


def _instances(image: Image.Image) -> Image.Image:
    """An instance map with one channel. Only the borders between its values are used."""
    if len(image.getbands()) == 1:
        return image
    colours = np.asarray(image.convert("RGB")) @ np.array([2**16, 2**8, 1])
    numbers = np.unique(colours, return_inverse=True)[1].reshape(colours.shape)
    return Image.fromarray(numbers.astype(np.uint8 if numbers.max() < 2**8 else np.int32))


def _check_keypoints(path: Path) -> None:
    if path.suffix.lower() == ".json":
        _open_pose(path)
    elif _load_numbers(np.loadtxt, path, delimiter=",").shape != (_FACE_POINTS, 2):
        raise InputError(f"{path} must have {_FACE_POINTS} lines of `x,y`, one for each point of the face.")
