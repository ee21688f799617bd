"""Finds, checks and reads the images, masks and edge maps of an edge-connect run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage.measure import label
from skimage.morphology import local_maxima

from safetrain._patch import Patch
from safetrain._wrap import files
from safetrain._wrap.edge_connect import settings
from safetrain._wrap.places import Places
from safetrain._wrap.shared import images
from safetrain._wrap.shared.maps import check_pairs
from safetrain._wrap.shared.terminal import InputError, tell, warn

Pixels = NDArray[np.uint8]

_RANDOM_MASKS, _PAIRED_MASKS = (3, 4, 5), 6  # Its MASK, for masks that come from files.
EDGES_FROM_FILES = 2  # Its EDGE.
_FAINT, _SPECK = 4, 16  # A speck has at most a quarter of the brightest level, and at most this many pixels.
_FLAGS = {"TEST_FLIST": "--input", "TEST_MASK_FLIST": "--mask", "TEST_EDGE_FLIST": "--edge"}


def read_mask(path: Path) -> Pixels:
    """A (height, width) array that is above 0 in the holes: white on black, or any strokes on a clear ground."""
    image = images.open_image(path)
    if image.mode.startswith(("I", "F")):
        holes = np.asarray(image) > 0
    else:
        pixels = np.asarray(image.convert("RGBA"))
        is_lossy = _is_lossy(path)
        opaque = _strokes(pixels[..., 3], is_lossy)
        holes = opaque & _strokes(pixels[..., :3].max(2), is_lossy)
        if not holes.any() and not opaque.all():
            holes = opaque
    return holes.astype(np.uint8) * np.uint8(255)


def _strokes(levels: Pixels, is_lossy: bool) -> NDArray[np.bool_]:
    """Where something was drawn. That is all above 0, unless compression has left faint specks around each edge."""
    return levels > (levels.max() // 2 if is_lossy or _has_specks(levels) else 0)


def _is_lossy(path: Path) -> bool:
    """Whether the file's content, whatever its name, is in a format that changes the pixels."""
    with Image.open(path) as image:
        if (
            image.format == "WEBP"
        ):  # Pillow doesn't say which kind it is. This is the name of the lossy kind's chunk.
            return b"VP8 " in path.read_bytes()
        return image.format in ("JPEG", "MPO", "JPEG2000", "AVIF", "HEIF", "JXL")


def _has_specks(levels: Pixels) -> bool:
    """Whether some small, faint spot is brighter than all around it, as in a JPEG that was saved again as a PNG.

    A soft brush leaves no such spot, nor does a region that was filled with a low number.
    """
    faint = (levels > 0) & (levels <= levels.max() // _FAINT)
    if not faint.any():
        return False
    sizes = np.bincount(label(local_maxima(levels) & faint).ravel())[1:]
    return bool((sizes <= _SPECK).any())


def repair_dataset(patches: ExitStack) -> None:
    """Make its `Dataset` read any image as RGB, and any mask or edge map as one channel."""
    module = import_module("src.dataset")

    def reading_with(reader: Callable[[Path], Pixels]) -> Callable[..., Any]:
        def load(original: Callable[..., Any], dataset: Any, *args: Any) -> Any:
            with ExitStack() as meanwhile:
                meanwhile.enter_context(Patch(module, "imread", lambda path: reader(Path(path))))
                if reader is images.read_edges and not dataset.input_size:
                    # It would cut a square out of the edge map, although the image stays whole.
                    meanwhile.enter_context(
                        Patch.around(dataset, "resize", lambda resize, *size: resize(*size, centerCrop=False))
                    )
                return original(dataset, *args)

        return load

    patches.enter_context(Patch(module, "imread", lambda path: images.read_rgb(Path(path))))
    patches.enter_context(Patch.around(module.Dataset, "load_mask", reading_with(read_mask)))
    patches.enter_context(Patch.around(module.Dataset, "load_edge", reading_with(images.read_edges)))
    patches.enter_context(Patch(module.Dataset, "__getitem__", _item))
    # scikit-image used to pass a grey image through.
    patches.enter_context(
        Patch.around(
            module, "rgb2gray", lambda original, image: image if image.ndim == 2 else original(image)
        )
    )


def _item(dataset: Any, index: int) -> Any:
    """Its own answers every error with the first image, even where a result is then saved under this one's name."""
    try:
        return dataset.load_item(index)
    except InputError as error:
        if not dataset.training:
            raise
        warn(f"{error} Using {dataset.data[0]} in this sample.")
        return dataset.load_item(0)


class Lists:
    """Replaces each `*_FLIST` of the config by a checked list of files, which its `Dataset` takes as it is."""

    def __init__(self, config: Any, places: Places) -> None:
        self._config, self._places = config, places
        self._where = settings.where(config)

    def for_training(self) -> None:
        config = self._config
        training = len(self._prepare("TRAIN", self._list("TRAIN_FLIST", "images")))
        if training < config.BATCH_SIZE:  # Its loop would spin for ever.
            raise InputError(
                f"TRAIN_FLIST gives {training} images, too few for one batch. Set BATCH_SIZE: {training} {self._where}."
            )
        if not (config.SAMPLE_INTERVAL or config.EVAL_INTERVAL) or config.VAL_FLIST is None:
            config.VAL_FLIST = []
            return
        try:
            pictures = self._list("VAL_FLIST", "images")
        except InputError as error:
            warn(f"{error} Until then, no samples are drawn.")
            config.VAL_FLIST = []
            return
        validation = len(self._prepare("VAL", pictures))
        if config.SAMPLE_INTERVAL and 0 < validation < config.SAMPLE_SIZE:
            raise InputError(
                f"VAL_FLIST gives {validation} images, too few for one sample sheet. "
                f"Set SAMPLE_SIZE: {validation} {self._where}."
            )
        if config.EVAL_INTERVAL and validation < config.BATCH_SIZE:
            warn(f"VAL_FLIST gives {validation} images, fewer than BATCH_SIZE, so nothing will be evaluated.")

    def for_testing(self, results: Path) -> None:
        config = self._config
        names: dict[str, str] = {}
        pictures = self._prepare("TEST", self._list("TEST_FLIST", "images"))
        inputs = {
            os.path.realpath(path) for path in (*pictures, *config.TEST_MASK_FLIST, *config.TEST_EDGE_FLIST)
        }
        for path in pictures:
            result = results / Path(path).name
            if os.path.realpath(result) in inputs:
                raise InputError(f"The result of {path} would overwrite {result}. Choose another --output.")
            if names.setdefault(result.name, path) != path:
                raise InputError(
                    f"{names[result.name]} and {path} would both be saved as {result}. Rename one."
                )

    def _prepare(self, part: str, pictures: list[str]) -> list[str]:
        config, testing = self._config, part == "TEST"
        name, mask_name, edge_name = (f"{part}{kind}_FLIST" for kind in ("", "_MASK", "_EDGE"))
        masks: list[str] = []
        edges: list[str] = []
        paired = testing or config.MASK == _PAIRED_MASKS
        if paired or config.MASK in _RANDOM_MASKS:
            masks = self._list(mask_name, "masks", "" if testing else ", or set MASK: 1 for random blocks")
        if paired and len(masks) == 1 < len(pictures):
            tell(f"using the mask {masks[0]} for all {len(pictures)} images.")
        if paired:
            masks = masks * len(pictures) if len(masks) == 1 else _partners(pictures, masks, "masks")
        if config.EDGE == EDGES_FROM_FILES:
            edges = _partners(pictures, self._list(edge_name, "edge maps", ", or set EDGE: 1"), "edge maps")

        bad = _unreadable(pictures, self._check_image, testing) | _unreadable(masks, _check_mask, testing)
        bad |= _unreadable(edges, images.read_edges, testing)
        if bad:
            together = [each for each in (pictures, edges, masks if paired else []) if each]
            kept = [index for index, row in enumerate(zip(*together, strict=True)) if bad.isdisjoint(row)]
            for each in together:
                each[:] = [each[index] for index in kept]
            masks = [mask for mask in masks if mask not in bad]
        for key, value in {name: pictures, mask_name: masks, edge_name: edges}.items():
            setattr(config, key, value)
        return pictures

    def _check_image(self, path: Path) -> None:
        height, width = images.read_rgb(path).shape[:2]
        config = self._config
        as_it_is = config.MODE == settings.TRAINING and not config.INPUT_SIZE
        if as_it_is and min(height, width) < settings.MIN_SIZE:
            raise InputError(
                f"{path} is {width}x{height}, but with INPUT_SIZE: 0 each side must be at least {settings.MIN_SIZE}. "
                f"Set INPUT_SIZE {self._where}."
            )

    def _list(self, name: str, noun: str, otherwise: str = "") -> list[str]:
        """The files of a folder, of a text file with a path on each line, or of a YAML list. Or one image."""
        source, folder = getattr(self._config, name), Path(self._config.PATH)
        found: list[str] = []
        if source is None:
            problem = "it isn't set"
        elif isinstance(source, list):
            found, problem = self._absolute(list(map(str, source)), folder), "the list is empty"
        elif (path := self._places.find(str(source), folder)) is None:
            problem = self._places.not_found(str(source))
        elif path.is_dir():
            inside, others, folders = files.contents(path, images.SUFFIXES)
            files.name_left_out(others, "not images")
            nested = [each for each in folders if files.contents(each, images.SUFFIXES)[0]]
            files.name_left_out(
                nested, "subfolders aren't read. To use them, list their files in a text file"
            )
            found, problem = list(map(str, inside)), f"{path} holds none"
        elif path.suffix.lower() in images.SUFFIXES:
            found, problem = [str(path)], ""
        else:
            found, problem = self._absolute(_lines(path), path.parent), f"{path} is empty"
        if not found:
            setting, place = (_FLAGS[name], "") if name in _FLAGS else (name, f" {self._where}")
            raise InputError(
                f"{setting}{place} gives no {noun}: {problem}. Name a folder of {noun}, or a text file that lists "
                f"them{otherwise}."
            )
        return found

    def _absolute(self, paths: list[str], folder: Path) -> list[str]:
        """All start in one folder, which a sample of them shows. A list may have millions of lines."""
        some = [os.path.expanduser(path) for path in files.sample(paths)]
        starts = self._places.here, self._places.checkout, folder
        start = max(starts, key=lambda start: sum(os.path.exists(start / path) for path in some))
        return [os.path.join(start, os.path.expanduser(path)) for path in paths]


def _lines(path: Path) -> list[str]:
    """The paths in a list of files."""
    try:
        lines = map(str.strip, files.read_text(path).splitlines())
    except UnicodeError as error:
        raise InputError(f"{path} is neither an image nor a list of files in UTF-8.") from error
    return [_unquoted(line) for line in lines if line.strip("'\"") and not line.startswith("#")]


def _unquoted(line: str) -> str:
    """Explorer's "Copy as path" puts double quotes around a path, and `ls` single ones."""
    return line[1:-1] if line[:1] in ("'", '"') and line.endswith(line[0]) else line


def _partners(pictures: Sequence[str], others: list[str], noun: str) -> list[str]:
    """One of `others` for each picture: the one of the same name if each has one, and else in order."""
    by_name = {Path(path).stem: path for path in others}
    stems = [Path(path).stem for path in pictures]
    if len(by_name) == len(others) and by_name.keys() >= set(stems):
        return [by_name[stem] for stem in stems]
    these, those = list(map(Path, pictures)), list(map(Path, others))
    if len(these) != len(those):
        raise InputError(
            f"There are {len(these)} images but {len(those)} {noun}{files.without_partner(these, those)}. "
            f"Give each image its own, under the same name{', or one mask for all' if noun == 'masks' else ''}."
        )
    check_pairs(these, those)
    return others


def _check_mask(path: Path) -> None:
    holes = read_mask(path) > 0
    if holes.all() or not holes.any():
        warn(f"The mask {path} is {'all hole' if holes.all() else 'empty'}. White marks what to fill in.")


def _unreadable(paths: list[str], read: Callable[[Path], object], testing: bool) -> set[str]:
    """Testing needs every file. Training reads a sample, and goes on without a few that are bad."""
    tried = list(dict.fromkeys(paths if testing else files.sample(paths)))
    errors: dict[str, InputError] = {}
    for path in tried:
        try:
            read(Path(path))
        except InputError as error:
            errors[path] = error
            if testing or 2 * len(errors) > len(tried):
                raise
    for problem in errors.values():
        warn(f"{problem} It is left out.")
    return set(errors)
