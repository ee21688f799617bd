"""Fills holes in your own photographs: python -m examples.edgeconnect.inpaint RUN IMAGE --mask MASK"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from examples.common import cli, images, saving, using
from examples.common.borrowed import SUFFIXES, printable
from examples.common.world import choose_device
from examples.edgeconnect import data, model
from examples.edgeconnect.evaluation import restore
from examples.edgeconnect.masks import read_mask
from examples.edgeconnect.networks import MIN_SIZE, MULTIPLE_OF
from examples.edgeconnect.options import INPAINT
from safetrain import UsageError

# How far the middle of a hole is from its rim in training, at most, as a share of --size.
_TRAINED_DEPTH = 0.1


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = using.make_parser(INPAINT, "Fill the holes in photographs with a trained model.")
    add = parser.add_argument
    add("image", type=Path, help="a photograph, or a folder of them")
    add(
        "--mask",
        type=Path,
        required=True,
        help="white in the holes: one file, or a folder with the images' names",
    )
    add("--out", type=Path, help="a folder, or for one photograph a file; by default RUN/inpainted")
    add("--edge-run", type=Path, metavar="RUN", help="take the edge generator from this run")
    add(
        "--scale",
        type=cli.at_least(0.001),
        help="paint at this share of full size; by default, small enough that the holes are like those of training",
    )
    options = parser.parse_args(argv)
    if (options.scale or 0) > 1:
        parser.error("--scale must be 1 at most")
    return options


def load_generator(run: Path, name: str, advice: str) -> tuple[nn.Module, dict[str, float]]:
    """One network of a run, and the run's settings."""
    saved = using.read_run(run)
    recipe = saved["recipe"]
    if "mode" not in recipe:
        raise UsageError(f"{run} isn't a run of EdgeConnect.")
    if name not in saved["state"]:
        raise UsageError(f"{run} was trained with --mode {recipe['mode']}, so it has no {advice}")
    network = model.networks_of(recipe)[name]
    network.load_state_dict(saved["state"][name])
    return network.eval(), recipe


class Painter:
    def __init__(self, options: argparse.Namespace) -> None:
        self._device, self._scale = choose_device(options.device), options.scale
        paint, self._recipe = load_generator(
            options.run,
            "inpaint_G",
            "inpainting generator. Give a run that has one, and this one as --edge-run.",
        )
        draw, _ = load_generator(
            options.edge_run or options.run,
            "edge_G",
            "edge generator. Pass a run that has one as --edge-run.",
        )
        networks = {"edge_G": draw.to(self._device), "inpaint_G": paint.to(self._device)}

        def fill(pixels: Tensor, edges: Tensor, mask: Tensor) -> Tensor:
            image = pixels / 255  # Here, so that only a tile at a time is held as floats.
            grey = (image * image.new_tensor(data.GREY)[:, None, None]).sum(1, keepdim=True)
            return restore(networks, data.Batch(image, grey, edges.float(), mask.float()))[1]

        self._fill = using.in_tiles(fill, options, self._device, MULTIPLE_OF)

    def paint(self, pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> float:
        """Fill the holes in place, and return the scale at which that was done."""
        size, holes = self._recipe["size"], mask.view(np.uint8)
        depth = float(cv2.distanceTransform(holes, cv2.DIST_L2, 3).max())
        scale = self._scale or min(1, _TRAINED_DEPTH * size / depth)
        # Only the holes' surroundings matter: half of a training sample on each side.
        (left, top, width, height), margin = cv2.boundingRect(holes), round(size / 2 / scale)
        part = np.s_[
            max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin
        ]
        pixels, mask = pixels[part], mask[part]
        height, width = mask.shape
        small = max(1, round(width * scale)), max(1, round(height * scale))
        # A pixel that touches a hole has its colour mixed in, so it is part of the hole.
        small_mask = cv2.resize(mask.astype(np.float32), small, interpolation=cv2.INTER_AREA) > 0
        if small_mask.all():
            raise UsageError(
                "Its mask leaves too little to paint from. Make the holes smaller, or raise --scale."
            )
        filled = self._run(cv2.resize(pixels, small, interpolation=cv2.INTER_AREA), small_mask)
        np.copyto(
            pixels, cv2.resize(filled, (width, height), interpolation=cv2.INTER_CUBIC), where=mask[..., None]
        )
        return scale

    def _run(self, pixels: NDArray[Any], mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
        height, width = mask.shape
        grey = np.einsum("yxc,c->yx", pixels, np.array(data.GREY, np.float32) / 255)
        edges = data.guess_edges(grey, mask, self._recipe["sigma"]) & ~mask
        spare = [(0, max(MIN_SIZE - side, -side % MULTIPLE_OF)) for side in (height, width)]
        planes = (
            np.pad(np.atleast_3d(each), [*spare, (0, 0)], mode="edge") for each in (pixels, edges, mask)
        )
        with torch.no_grad():
            filled = self._fill(
                *(torch.from_numpy(p).permute(2, 0, 1)[None].to(self._device) for p in planes)
            )
        return np.ascontiguousarray(images.to_pixels(filled[0, :, :height, :width]))


def find_masks(photos: Sequence[Path], base: Path, mask: Path) -> list[Path]:
    """One file serves all. In a folder, a mask has its photograph's name, with any suffix, and maybe "_mask"."""
    if mask.is_file():
        return [mask] * len(photos)
    own = set(photos)
    by_name = {
        path.relative_to(mask).with_suffix("").as_posix().lower(): path
        for path in images.list_images(mask, recursive=True)
        if path not in own
    }
    found = []
    for photo in photos:
        place = photo.relative_to(base)
        stem = place.with_suffix("").as_posix().lower()
        names = place.as_posix().lower(), stem, f"{stem}_mask"
        if (name := next((name for name in names if name in by_name), None)) is None:
            raise UsageError(
                f"{photo} has no mask. Save one as {(mask / place).with_name(f'{place.stem}_mask.png')}."
            )
        found.append(by_name[name])
    return found


def find_photos(options: argparse.Namespace, out: Path) -> list[Path]:
    if options.image.is_file():
        return [options.image]
    mask, folder = options.mask.resolve(), options.image.resolve()

    def is_mask(path: Path) -> bool:
        if mask == folder:
            return path.stem.lower().endswith("_mask")
        return mask.is_relative_to(folder) and path.resolve().is_relative_to(mask)

    photos = [
        path for path in images.list_images(options.image, recursive=True, skip=out) if not is_mask(path)
    ]
    if not photos:
        raise UsageError(f"{options.image} holds only masks.")
    return photos


def inpaint(painter: Painter, photo: Path, mask_file: Path, target: Path) -> str:
    pixels = images.read_rgb(photo)
    mask = read_mask(mask_file, *pixels.shape[:2])
    try:
        scale = painter.paint(pixels, mask)
    except UsageError as error:
        raise UsageError(f"Can't fill {photo}. {error}") from None
    with Image.open(photo) as stored:  # A phone's colours look dull without their profile.
        profile = stored.info.get("icc_profile") if stored.mode.startswith("RGB") else None
    with saving.atomic(target) as file:
        kind = Image.registered_extensions()[target.suffix.lower()]
        Image.fromarray(pixels).save(file, kind, icc_profile=profile, quality=95)
    return (
        f"Wrote {target}, with its holes painted at --scale {scale:.2g}" if scale < 1 else f"Wrote {target}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    out = options.out or using.default_out(options.run, images.INPAINTED)
    painter, photos = Painter(options), find_photos(options, out)
    base = options.image if options.image.is_dir() else options.image.parent
    masks = find_masks(photos, base, options.mask)
    targets = [
        out / name for name in using.result_names([photo.relative_to(base) for photo in photos], ".png")
    ]
    if out.suffix.lower() in SUFFIXES:
        if len(photos) > 1 or out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"):
            raise UsageError(
                "--out must be a folder, or for one photograph a .png, .jpg, .tif or .webp file."
            )
        targets = [out]
    using.check_targets(targets, [*photos, *masks])
    failed = 0
    with using.Progress(len(photos), "image").shown() as progress:
        for files in progress.counting(zip(photos, masks, targets, strict=True)):
            try:
                tqdm.write(printable(inpaint(painter, *files)))
            except UsageError as error:
                if len(photos) == 1:
                    raise
                cli.warn(f"{error} Skipping {files[0].name}.")
                failed += 1
    if failed:
        raise UsageError(f"{failed} of {len(photos)} images were skipped. See the warnings above.")


if __name__ == "__main__":
    cli.run(main)
