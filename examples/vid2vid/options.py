"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from examples.common import cli, vgg
from examples.common.borrowed import MIN_FLOW_SIZE
from examples.vid2vid.model import reach
from safetrain import UsageError

GENERATE = "python -m examples.vid2vid.generate"

PRESETS: dict[str, dict[str, object]] = {
    "full": {
        "out": Path("runs/vid2vid"),
        "steps": 20_000,
        "save_every": 200,
        "size": 256,
        "batch_size": 1,
        "frames": 24,
        "chunk": 3,
        "width": 128,
        "d_width": 64,
        "levels": 3,
        "blocks": 9,
        "rates": 3,
        "lr": 2e-4,
        "decay_after": 10_000,
    },
    "demo": {
        "out": Path("runs/vid2vid-demo"),
        "steps": 200,
        "minutes": 2.7,
        "save_every": 100,
        "size": 48,
        "batch_size": 3,
        "frames": 8,
        "chunk": 2,
        "width": 16,
        "d_width": 8,
        "levels": 2,
        "blocks": 2,
        "rates": 2,
        "lr": 1e-3,
        "decay_after": 60,
    },
}

# A checkpoint is resumed only if these are unchanged.
RECIPE = (
    *("classes", "size", "batch_size", "frames", "chunk", "seed"),
    *("width", "d_width", "levels", "blocks", "scales", "rates", "lr", "decay_after", "pixel_weight"),
)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.vid2vid", description=f"Train vid2vid. To use a trained model: {GENERATE} --help"
    )
    count = cli.at_least(1)

    data = parser.add_argument_group("the data")
    add = data.add_argument
    add("--data", type=Path, help="a video, a folder of frames, or a folder of either; None for photographs")
    maps = data.add_mutually_exclusive_group().add_argument
    maps("--labels", type=Path, metavar="FOLDER", help="label maps, laid out like --data")
    maps("--edges", type=Path, metavar="FOLDER", help="edge maps, white on black; None to find them")
    add("--classes", type=cli.at_least(0), default=0, help="how many classes --labels has")
    add("--ignore-label", type=int, metavar="LABEL", help="a label that means no class, such as 255")
    add(
        "--size",
        type=cli.at_least(MIN_FLOW_SIZE),
        help="frames are scaled to this shorter side, and cut square",
    )
    add("--batch-size", type=count, help="sequences in a step")
    add("--frames", type=count, help="frames to generate in a sequence, after the two that are given")
    add("--chunk", type=count, help="frames in one update; gradients flow back no further")

    add = parser.add_argument_group("the model").add_argument
    add("--width", type=count, help="channels in the generator's first layer")
    add("--d-width", type=count, help="channels in each discriminator's first layer")
    add("--levels", type=count, help="how often each network halves its input")
    add("--blocks", type=cli.at_least(0), help="residual blocks on a path through the generator")
    add("--scales", type=count, default=2, help="image scales in each discriminator")
    add("--rates", type=count, help="temporal discriminators, each for a third of the last one's frame rate")
    add("--lr", type=cli.at_least(0.0), help="Adam's learning rate")
    add("--decay-after", type=count, metavar="STEPS", help="from then on the rate falls as 1/step")
    add("--pixel-weight", type=cli.at_least(0.0), default=10.0, help="of an L1 loss on the frames")
    add("--vgg", metavar="WEIGHTS", help=f"adds the perceptual loss: a file, or {vgg.HUB_NAME}")

    options = cli.parse(parser, argv, PRESETS)
    _check(options)
    return options


def _check(options: argparse.Namespace) -> None:
    if (options.labels or options.edges) and not options.data:
        raise UsageError("--labels and --edges need --data, the frames that they belong to.")
    if options.labels and not options.classes:
        raise UsageError("--labels needs --classes, the number of classes: one more than the highest label.")
    if not options.labels and (options.classes or options.ignore_label is not None):
        raise UsageError("--classes and --ignore-label need --labels, the folder of label maps.")
    if options.size % 2**options.levels:
        raise UsageError(f"--size must be a multiple of {2**options.levels} with --levels {options.levels}.")
    if options.frames <= (needed := reach(options.rates - 1)):
        raise UsageError(
            f"With --rates {options.rates}, the slowest temporal discriminator would never have enough "
            f"history. Pass --frames {needed + 1} or more, or fewer --rates."
        )


def recipe(options: argparse.Namespace, data: str) -> dict[str, object]:
    """It holds no paths, so that a run can move. `data` is the footage's fingerprint."""
    maps = "labels" if options.labels else "edges" if options.edges else None
    return {name: getattr(options, name) for name in RECIPE} | {
        "data": data,
        "maps": maps,
        "vgg": bool(options.vgg),
    }
