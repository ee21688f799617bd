"""The `oom_guard` around a training step, and the words that say what it may change."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import nn

import safetrain
from examples.common.borrowed import advising, ways_to_crop


def guard_step(
    step: Callable[..., object],
    networks: Sequence[nn.Module],
    options: Namespace,
    *,
    limit: str | int | None,
    multiple_of: int,
) -> Any:
    """Guard a step whose batch can be split exactly, because none of its layers or losses mixes samples.

    Don't copy `min_batch=1` to a model with BatchNorm, which would then see smaller batches. The examples' steps
    change only tensors. If yours changes a Python object, such as a pool of fakes, list that in `state=`.
    """
    # Splitting comes first, since it repeats no work and copies nothing.
    rungs: list[Literal["split", "recompute", "offload", "resolution"]] = ["split", "recompute", "offload"]
    if options.min_resolution:
        rungs.append("resolution")
    guard = safetrain.oom_guard(
        *networks,
        rungs=rungs,
        memory_limit=limit,
        min_batch=1,
        min_resolution=options.min_resolution,
        multiple_of=multiple_of,
    )
    return guard(step)


def allowed(options: Namespace) -> str:
    """What `guard_step` may do, for the start of a run's output."""
    split = "If memory runs out, the batch may be split, which gives the same update."
    if options.min_resolution:
        return f"{split} Images may be cropped down to {options.min_resolution} pixels, which changes the update."
    return f"{split} Images are cropped only if you pass --min-resolution."


def advice(options: Namespace, smallest: int) -> AbstractContextManager[None]:
    """Around a run, so that running out of memory ends with flags to type. `smallest` is the least side of an image."""
    return advising(options, [*ways_to_crop(options, smallest), "lower --size"])
