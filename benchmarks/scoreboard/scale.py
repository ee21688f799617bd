"""Rows: faults in memory, across ranks, and under a Trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.scoreboard.game import Batch, Game, mlp
from benchmarks.scoreboard.gradients import NaNStep
from benchmarks.scoreboard.tools import Plain


class Hungry(Game):
    cause = "out of memory|executable batch size"
    note = "A budget on live tensors stands in for the GPU's memory, and raises CUDA's error."
    needs_gpu = True
    steps, memory = 2, 0.6


class TooLargeAtBatchOne(Hungry):
    title = "Out of memory even at batch 1"
    batch_size = 1

    def build(self) -> None:
        self.data = {name: torch.randn(self.size, 1024, 4) for name in self.data}
        self.G = nn.Sequential(*(mlp(4, nn.LayerNorm(8)) for _ in range(9)))


class Sampling(Hungry):
    title = "Sampling doesn't fit"
    batch_size, samples = 64, True

    def build(self) -> None:
        self.G = mlp(width=256)


class Halving(Hungry):
    title = "A smaller batch fits, and changes the experiment"
    cause = "batch size"
    batch_size = 1024

    def sizes(self, attempt: Callable[[], None]) -> None:
        while self.batch_size:
            with contextlib.suppress(torch.OutOfMemoryError):
                return attempt()
            self.batch_size //= 2
        return None


class StoredLosses(Game):
    title = "Stored losses keep their graphs"
    cause = "kept-graph|keep.* graph"

    def record(self, tool: Plain, loss: Tensor) -> None:
        self.history.append(tool.logged(loss) if self.faulty else loss.detach())


class OneRankSkips(NaNStep):
    title = "One rank skips a batch"
    cause = "skipp"
    note = "Two processes on gloo. One meets a NaN."
    ranks, may_hang = 2, True

    def loop(self, tool: Plain, batch: Batch) -> None:
        if batch["z"].isfinite().all():
            super().loop(tool, batch)


class StockGANUnderDDP(Game):
    title = 'A GAN under the Trainer\'s `strategy="ddp"`'
    cause = "find_unused_parameters"
    note = "Two processes on gloo."
    ranks, lightning_only = 2, True

    def trainer_options(self) -> dict[str, Any]:
        return {"strategy": "ddp"} if self.faulty else super().trainer_options()


class GlobalStep(Game):
    title = "`global_step` counts each optimizer, so `max_steps` ends the run halfway"
    cause = "global_step|each optimizer"
    lightning_only = True

    def trainer_options(self) -> dict[str, Any]:
        return {"max_steps": self.steps} if self.faulty else {}


class TrainerClipping(Game):
    title = "Two optimizers lose the Trainer's clipping"
    cause = "clipping is not supported"
    note = "Under safetrain the number goes to `GANStep(clip_norm=)`."
    clip, lightning_only = 0.1, True

    def trainer_options(self) -> dict[str, Any]:
        return {"gradient_clip_val": self.clip} if self.faulty else {}


ROWS: list[type[Game]] = [
    *(TooLargeAtBatchOne, Sampling, Halving, StoredLosses),
    *(OneRankSkips, StockGANUnderDDP, GlobalStep, TrainerClipping),
]
