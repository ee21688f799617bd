"""What a wrapper lets `oom_guard` change. That is nothing, unless a flag allows it.

A checkout may have been edited in any way, so the wrappers can't know that a split would leave its update the same.
"""

from __future__ import annotations

from argparse import Namespace

from safetrain._memory.options import Rung
from safetrain._wrap.shared.terminal import tell


def rungs(options: Namespace, *, crops: bool = True) -> list[Rung]:
    """The guard's `rungs`. Listing "split" accepts what a split changes, which `announce` has said."""
    allowed: dict[Rung, object] = {
        "recompute": True,
        "split": options.min_batch,
        "offload": True,
        "resolution": crops and options.min_resolution,
    }
    return [rung for rung, is_allowed in allowed.items() if is_allowed]


def announce(options: Namespace) -> None:
    """Say at the start of training what running out of memory may change."""
    split = "The batch is split only with --min-batch."
    if options.min_batch:
        split = (
            f"The batch may be split into pieces of {options.min_batch} or more. That changes the update if a layer or "
            "loss mixes samples, as BatchNorm does."
        )
    crop = "Images are cropped only with --min-resolution."
    if options.min_resolution:
        crop = f"Images may be cropped down to {options.min_resolution} pixels, which changes the update."
    tell(f"if memory runs out, activations are recomputed or moved, with the same result. {split} {crop}")


def ways_to_split(options: Namespace) -> list[str]:
    """The advice on `--min-batch`, unless it is as low as it goes."""
    return (
        [] if options.min_batch == 1 else ["allow a batch of several samples to be split with --min-batch 1"]
    )
