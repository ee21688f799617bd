"""Runs the chunks of one sequence at one size, which the history carried between them needs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch


def run_chunks(guard: Any, starts: Iterable[int], train: Callable[[int, bool], None]) -> None:
    """Call `train(start, fresh)` for each chunk, within `guard.hold()`. `fresh` says to drop the history.

    If a chunk fits only at a lower resolution, the rest of the sequence goes on at that size with a fresh
    history. So no chunk is trained twice, and none is lost.
    """
    remaining = list(starts)
    while remaining:
        try:
            with guard.hold():
                fresh = True
                while remaining:
                    size = guard.plan.resolution
                    train(remaining[0], fresh)
                    remaining.pop(0)
                    fresh = False
        except torch.OutOfMemoryError:
            if guard.plan.resolution == size:
                raise
        gc.collect()  # The error's traceback holds the failed chunk's tensors, in a cycle.
