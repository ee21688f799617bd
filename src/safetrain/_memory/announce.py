"""Warns of what a call's plan changes."""

from __future__ import annotations

from safetrain._errors import SplitWarning
from safetrain._memory.batch import Batch
from safetrain._memory.history import GuardState


def split(guard: GuardState, batch: Batch, count: int, sizes: list[int]) -> None:
    head = f"{guard.name} runs its {count} samples in {len(sizes)} pieces to fit in memory"
    if (doubt := batch.doubt()) is not None:
        name, is_split = doubt
        guard.warn_once(
            SplitWarning,
            "doubt",
            f"{head}, and splits {name} too, since it has as many numbers. Say which is meant: "
            f"batch_dim={{{name!r}: 0}} for one a sample, or batch_dim={{{name!r}: None}} to pass it whole."
            if is_split
            else f"{head}, and gives each the whole tuple of numbers in {name}. If that has one number a sample, "
            f"make it a list or a tensor. If not, say batch_dim={{{name!r}: None}}.",
        )
    if guard.steps_itself:
        guard.warn_once(
            SplitWarning,
            "own steps",
            f"{head}, and since it calls optimizer.step() itself, each piece is a real step on a smaller batch. "
            "To keep one step for each batch, use safetrain.gan_step.",
        )
    else:
        guard.findings.sizes = sizes
        guard.findings.split()


def unsure(guard: GuardState, what: str) -> None:
    guard.warn_once(
        SplitWarning,
        "merge",
        f"oom_guard split a batch of {guard.name}, which returned {what}. To have results concatenated, return "
        "tensors with the samples in their first dimension, in tuples, lists, dicts or dataclasses.",
    )
