"""Train an unedited checkout of knazeri/edge-connect on today's torch.

    python examples/edgeconnect/wrap.py CHECKOUT --model 4 --checkpoints ./checkpoints/places2

It runs the checkout's train.py as if started in CHECKOUT, with its own config, data loaders and checkpoints.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if not __package__:  # Run as a plain script.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from examples.common import cli, vgg, wrapping
from examples.common.wrapping_old_names import restore_old_names
from examples.common.wrapping_torchvision import provide_torchvision
from examples.edgeconnect.networks import MIN_SIZE, MULTIPLE_OF
from examples.edgeconnect.wrap_steps import EDGE, INPAINT, take_over
from safetrain import UsageError

EDGE_CONNECT = wrapping.Project(
    "knazeri/edge-connect",
    {
        "train.py": "main",
        "src/edge_connect.py": "class EdgeConnect",
        "src/models.py": "class InpaintingModel",
        "src/dataset.py": "def load_flist",
    },
)
_TESTING = 2  # The config's MODE.


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train an unedited checkout of knazeri/edge-connect.")
    parser.add_argument("--test", action="store_true", help="run its test.py instead of its train.py")
    parser.add_argument(
        "--vgg", metavar="WEIGHTS", help=f"VGG-19 in place of torchvision's: a file, or {vgg.HUB_NAME}"
    )
    cli.add_memory_flags(parser)
    options, checkout, arguments = wrapping.parse_command(parser, EDGE_CONNECT, argv)
    if options.min_resolution and options.min_resolution < MIN_SIZE:
        parser.error(f"--min-resolution must be at least {MIN_SIZE}")
    features = vgg.load(options.vgg) if options.vgg else None

    def construct(original: Callable[..., None], program: Any, config: Any) -> None:
        # Adam no longer takes an int beside a float, and YAML reads "0" as one.
        config.BETA1, config.BETA2 = float(config.BETA1), float(config.BETA2)
        if features is None and (config.MODEL == EDGE or config.MODE == _TESTING):
            # It builds VGG-19 even where it never runs it.
            provide_torchvision(patches, vgg.layers)
        original(program, config)
        take_over(program, options, patches)

    with wrapping.inside(checkout) as patches:
        patches.enter_context(mock.patch.dict(os.environ))  # It sets CUDA_VISIBLE_DEVICES.
        restore_old_names(patches)
        provide_torchvision(patches, None if features is None else lambda: features)
        patches.placeholder("matplotlib.pyplot", "matplotlib")
        patches.wrap(importlib.import_module("skimage.color"), "rgb2gray", _to_grey)
        patches.wrap(importlib.import_module("scipy.misc"), "imread", _grey_or_rgb)
        dataset_class = importlib.import_module("src.dataset").Dataset
        patches.wrap(dataset_class, "load_flist", _file_list)
        for name in ("load_mask", "load_edge"):
            patches.wrap(dataset_class, name, _one_channel)
        program_class = importlib.import_module("src.edge_connect").EdgeConnect
        patches.wrap(program_class, "__init__", construct)
        patches.wrap(program_class, "train", _checked_train)
        patches.wrap(program_class, "test", _checked_test)
        wrapping.run_script(checkout / ("test.py" if options.test else "train.py"), arguments)


def _to_grey(original: Callable[..., NDArray[Any]], image: NDArray[Any], **kwargs: Any) -> NDArray[Any]:
    # scikit-image used to pass a grey image through, and to ignore alpha.
    return image if image.ndim == 2 else original(image[..., :3], **kwargs)


def _grey_or_rgb(original: Callable[..., NDArray[Any]], path: str, *args: Any, **kwargs: Any) -> NDArray[Any]:
    # Its networks take three channels, so alpha is dropped and CMYK converted.
    pixels = original(path, *args, **kwargs)
    if pixels.ndim == 2 or pixels.shape[2] == 3:
        return pixels
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def _one_channel(original: Callable[..., NDArray[Any]], *args: Any, **kwargs: Any) -> NDArray[Any]:
    # A mask or an edge map may be saved in colour.
    pixels = original(*args, **kwargs)
    return pixels.max(2) if pixels.ndim == 3 else pixels


def _file_list(original: Callable[..., Any], dataset: object, source: object) -> Any:
    # NumPy reads a list of one line as a scalar.
    return np.atleast_1d(original(dataset, source)).tolist()


def _checked_test(original: Callable[[Any], None], program: Any) -> None:
    """Refuse a generator without weights, which it would run untrained."""
    for model, unused_in in ((program.edge_model, INPAINT), (program.inpaint_model, EDGE)):
        if unused_in != program.config.MODEL and not Path(model.gen_weights_path).is_file():
            raise UsageError(
                f"There is no {Path(model.gen_weights_path).resolve()}, so --test would run an untrained generator. "
                f"Check --checkpoints and --model. Relative paths start at {Path.cwd()}."
            )
    original(program)


def _checked_train(original: Callable[[Any], None], program: Any) -> None:
    """Refuse the settings with which its loop would spin for ever, or fail without naming the cause."""
    config = program.config
    where = f"in {Path(config.PATH, 'config.yml').resolve()}"
    training, validation = program.train_dataset, program.val_dataset
    if len(training) == 0:
        raise UsageError(
            f"TRAIN_FLIST {where} is {config.TRAIN_FLIST}, which gives no images. Name a list of files, or a "
            f"folder of .jpg and .png files. Relative paths start at {Path.cwd()}."
        )
    if len(training) < config.BATCH_SIZE:
        raise UsageError(
            f"TRAIN_FLIST gives {len(training)} images, too few for one batch. "
            f"Set BATCH_SIZE: {len(training)} {where}."
        )
    if config.SAMPLE_INTERVAL and 0 < len(validation) < config.SAMPLE_SIZE:
        raise UsageError(
            f"VAL_FLIST gives {len(validation)} images, too few for one sample sheet. "
            f"Set SAMPLE_SIZE: {len(validation)} {where}."
        )
    if config.INPUT_SIZE and (config.INPUT_SIZE % MULTIPLE_OF or config.INPUT_SIZE < MIN_SIZE):
        raise UsageError(f"INPUT_SIZE {where} must be a multiple of {MULTIPLE_OF}, and at least {MIN_SIZE}.")
    validates = len(validation) and (config.SAMPLE_INTERVAL or config.EVAL_INTERVAL)
    for name, dataset in {"TRAIN": training, **({"VAL": validation} if validates else {})}.items():
        if config.MASK in (3, 4, 5) and len(dataset.mask_data) == 0:
            raise UsageError(
                f"MASK: {config.MASK} reads masks from {name}_MASK_FLIST, which gives none. "
                f"Name some {where}, or set MASK: 1 for random blocks."
            )
    original(program)


if __name__ == "__main__":
    cli.run(main)
