"""Trains an unedited checkout of NVIDIA/vid2vid on today's torch, on a GPU or a CPU.

Paths are relative to the checkout, as if you had typed `python train.py` there.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a file: import from the repository, and not from this folder.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from examples.common import cli, vgg
from examples.common.wrapping import Project, inside, parse_command, run_script
from examples.common.wrapping_old_names import restore_old_names
from examples.common.wrapping_torchvision import provide_torchvision
from examples.vid2vid import wrap_repairs
from examples.vid2vid.wrap_loop import run_training
from safetrain._wrap.shared.terminal import InputError

VID2VID = Project(
    "NVIDIA/vid2vid",
    {
        "train.py": "train",
        "models/vid2vid_model_G.py": "class Vid2VidModelG",
        "models/vid2vid_model_D.py": "class Vid2VidModelD",
        "models/flownet.py": "class FlowNet",
        "data/base_dataset.py": "def prepare_data",
    },
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--vgg", metavar="WEIGHTS", help=f"VGG-19 in place of torchvision's: a file, or {vgg.HUB_NAME}")
    add("--script", choices=["train.py", "test.py"], default="train.py", help="which of its scripts to run")
    cli.add_memory_flags(parser)
    options, checkout, arguments = parse_command(parser, VID2VID, argv)
    if "--fp16" in arguments:
        raise InputError(
            "--fp16 needs apex.amp, which NVIDIA has withdrawn. Drop it, and see --memory-limit."
        )
    # Loaded before the working directory changes, since this is the wrapper's own argument.
    features = vgg.load(options.vgg) if options.vgg else None

    with inside(checkout) as patches:
        restore_old_names(patches)
        provide_torchvision(patches, None if features is None else lambda: features)
        arguments = wrap_repairs.choose_device(patches, arguments)
        wrap_repairs.repair_torch(patches)
        wrap_repairs.repair_checkout(patches)
        if options.script == "train.py":
            run_training(checkout / "train.py", arguments, options)
        else:
            run_script(checkout / options.script, arguments)


if __name__ == "__main__":
    cli.run(main)
