"""The command line."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from examples.common import cli, loop, saving, vgg
from examples.edgeconnect.model import MODES
from examples.edgeconnect.networks import MIN_SIZE, MULTIPLE_OF
from safetrain import UsageError

INPAINT = "python -m examples.edgeconnect.inpaint"

PRESETS: dict[str, dict[str, object]] = {
    "paper": {
        "out": None,
        "steps": 2_000_000,
        "size": 256,
        "batch_size": 8,
        "width": 64,
        "blocks": 8,
        "lr": 1e-4,
        "beta1": 0.0,
        "sigma": 2.0,
        "zoom": 2.0,
        "standardise": False,
        "guided": False,
    },
    # The sizes and the rate were chosen by scoring on coffee.png and coins.png, and training on the other seven.
    # Tune in that way, and never on the held-out photographs, or their figures stop meaning anything.
    "demo": {
        "steps": 1500,
        "minutes": 2.7,
        "save_every": 500,
        "size": 32,
        "batch_size": 8,
        "width": 8,
        "blocks": 1,
        "lr": 6e-4,
        "beta1": 0.5,
        "sigma": 1.5,
        "zoom": 5.0,
        "standardise": True,
    },
}

# A checkpoint is resumed only if these are unchanged.
RECIPE = (
    "mode",
    "size",
    "batch_size",
    "width",
    "blocks",
    "standardise",
    "lr",
    "beta1",
    "sigma",
    "zoom",
    "seed",
)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.edgeconnect",
        description="Train EdgeConnect to fill holes in photographs. Run it again to resume. "
        f"To use a trained model: {INPAINT} --help",
    )
    add = parser.add_argument_group("what to train").add_argument
    add(
        "--mode",
        choices=list(MODES),
        default="joint",
        help="edge-inpaint paints on a frozen generator's edges",
    )
    add("--data", type=Path, metavar="FOLDER", help="images, in subfolders too; without it, scikit-image's")
    add("--init", type=Path, nargs="+", metavar="RUN", help="start from these runs' or checkpoints' networks")
    add("--vgg", metavar="WEIGHTS", help=f"adds perceptual and style losses: a file, or {vgg.HUB_NAME}")
    add("--size", type=cli.at_least(MIN_SIZE), metavar="PIXELS", help="side of a training sample")
    add("--zoom", type=cli.at_least(1.0), help="crops cover from 1/ZOOM to all of an image's shorter side")
    add("--sigma", type=cli.at_least(0.0), help="blur before Canny's edge detector")
    add("--batch-size", type=cli.at_least(1), metavar="N", help="samples in a step, over all ranks")
    add("--width", type=cli.at_least(1), help="channels of each network's first layer")
    add("--blocks", type=cli.at_least(0), help="residual blocks in each generator")
    add(
        "--standardise",
        action=argparse.BooleanOptionalAction,
        help="paint relative to each image's colour and contrast, which suits short runs",
    )
    add(
        "--guided",
        action=argparse.BooleanOptionalAction,
        help="other generators than the paper's: a fixed fill does most of the work, and they adjust it",
    )
    add("--lr", type=cli.at_least(0.0), help="the generators' learning rate; discriminators take a tenth")
    add("--beta1", type=cli.at_least(0.0), help="Adam's momentum")

    options = cli.parse(parser, argv, PRESETS)
    options.out = options.out or Path("runs", f"edgeconnect-{options.preset}-{options.mode}")
    options = _keep_settings(parser, argv, options)
    if options.size % MULTIPLE_OF:
        parser.error(
            f"--size must be a multiple of {MULTIPLE_OF}, such as {options.size - options.size % MULTIPLE_OF}"
        )
    if options.min_resolution and not MIN_SIZE <= options.min_resolution <= options.size:
        parser.error(f"--min-resolution must be between {MIN_SIZE} and --size, which is {options.size}")
    if options.beta1 >= 1:
        parser.error("--beta1 must be below 1")
    if options.vgg and not MODES[options.mode].paints:
        parser.error("--vgg serves the inpainting generator, which --mode edge doesn't train")
    return options


def _keep_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, options: argparse.Namespace
) -> argparse.Namespace:
    """Let a run that resumes keep its own settings in place of the preset's. Flags that were typed still count.

    `kept` in the result holds the settings that this changed.
    """
    recipe = {}
    if loop.resumes(options):
        with contextlib.suppress(UsageError):  # The loop reports a damaged file.
            recipe = saving.read(options.out / loop.CHECKPOINT)["recipe"]
    names = [name for name in PRESETS["paper"] if name in recipe] if "mode" in recipe else []
    parser.set_defaults(out=options.out, **{name: recipe[name] for name in names})
    resumed = parser.parse_args(argv)
    resumed.kept = {name: recipe[name] for name in names if getattr(resumed, name) != getattr(options, name)}
    return resumed
