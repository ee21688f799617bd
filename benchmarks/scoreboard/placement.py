"""Rows: faults in modes, devices and values."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from benchmarks.scoreboard import standins
from benchmarks.scoreboard.game import Batch, Game, mlp

SECOND_DEVICE = "A tensor subclass stands in for a second device."
CPU_KERNEL = "The CPU's kernel checks its input and says so. A GPU gives a device-side assert instead."


class RNNInEvalMode(Game):
    title = "An RNN samples in eval mode, and is differentiated"
    cause = "training mode|eval.mode"
    note = "A wrapper around the GRU's kernel refuses such a backward pass, as cuDNN does."
    needs_gpu, machine = True, standins.Cudnn

    def build(self) -> None:
        self.G = nn.GRU(4, 4)

    def generate(self, batch: Batch) -> Tensor:
        self.G.train(not self.faulty)
        fake, _ = self.G(batch["z"])
        self.G.train()
        return fake


class Normalised(Game):
    cause = "eval.mode"

    def build(self) -> None:
        self.G = mlp(4, nn.BatchNorm1d(8))


class StaysInEvalMode(Normalised):
    title = "The model stays in eval mode after validation"
    validates = True


class ArrivesInEvalMode(Normalised):
    title = "The model arrives in eval mode"

    def build(self) -> None:
        super().build()
        self.G.train(not self.faulty)


class Thawed(Normalised):
    title = "`train()` thaws a frozen BatchNorm"
    cause = "thaw|frozen .* train mode"

    def build(self) -> None:
        self.G = mlp(4, nn.BatchNorm1d(8).requires_grad_(False).eval())

    def frozen(self) -> list[nn.Module]:
        return [self.G.get_submodule("1")]

    def between(self, batch: Batch) -> None:
        if self.faulty:
            self.G.train()


class SpectralNorm(Game):
    title = "Spectral norm's first forward pass is in eval mode"
    cause = "eval.mode"

    def build(self) -> None:
        self.D = mlp(1, nn.utils.spectral_norm(nn.Linear(8, 8))).train(not self.faulty)


class Concatenated(Game):
    title = "Image and labels are on different devices at a concat"
    cause = "same device|different devices"
    note = SECOND_DEVICE
    needs_gpu = True

    def batch(self, indices: Sequence[int]) -> Batch:
        batch = super().batch(indices)
        z, labels = batch["z"].chunk(2, 1)
        return batch | {"z": z, "labels": standins.Elsewhere(labels) if self.faulty else labels}

    def generate(self, batch: Batch) -> Tensor:
        return self.G(self.join([batch["z"], batch["labels"]]))


class IllegalAccess(Game):
    title = "An illegal memory access, across GPUs"
    cause = "(?!)"
    note = "Only CUDA's error is raised. The cause of the reported case is unknown, so no tool can name it."
    needs_gpu = True

    def generate(self, batch: Batch) -> Tensor:
        if self.faulty:
            standins.fail("CUDA error: an illegal memory access was encountered")
        return super().generate(batch)


class PlainList(Game):
    title = "Layers in a plain list never train"
    cause = "plain list|no optimizer"

    def build(self) -> None:
        self.blocks = [nn.Linear(4, 4)]
        if not self.faulty:
            self.registered = nn.ModuleList(self.blocks)

    def generate(self, batch: Batch) -> Tensor:
        return self.G(self.blocks[0](batch["z"]))

    def optimizers(self) -> dict[str, Optimizer]:
        return {
            "D": self.sgd(self.D),
            "G": self.sgd(*(part for part in self.children() if part is not self.D)),
        }

    def result(self) -> dict[str, Tensor]:
        values = {name: value for name, value in super().result().items() if "registered" not in name}
        return values | {"block": self.blocks[0].weight.detach().double()}


class StateLeftBehind(Game):
    title = "Optimizer state is on another device after resuming"
    cause = "same device|different devices|state that isn't with"
    note = SECOND_DEVICE
    needs_gpu = True

    def sgd(self, *networks: nn.Module) -> Optimizer:
        optimizer = torch.optim.SGD(nn.ModuleList(networks).parameters(), self.rate, momentum=0.5)
        for weight in optimizer.param_groups[0]["params"]:
            saved = torch.full_like(weight, 0.01)
            optimizer.state[weight]["momentum_buffer"] = standins.Elsewhere(saved) if self.faulty else saved
        return optimizer


class ColoursAsLabels(Game):
    title = "RGB values are used as labels"
    cause = "out of bounds|out of range|outside"
    note = CPU_KERNEL
    needs_gpu = True

    def build(self) -> None:
        self.data["labels"] = torch.randint(4, (self.size, 1)) * (85 if self.faulty else 1)

    def generate(self, batch: Batch) -> Tensor:
        return self.G(torch.zeros_like(batch["z"]).scatter_(1, batch["labels"], 1.0))


class RawScores(Game):
    title = "Raw scores go to BCE"
    cause = "between 0 and 1|sigmoid"
    note = CPU_KERNEL
    needs_gpu = True

    def g_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        score = 10 * self.D(fake)
        return F.binary_cross_entropy(score if self.faulty else score.sigmoid(), torch.ones_like(score))


class NoKernelImage(Game):
    title = "An extension wasn't built for this GPU"
    cause = "rebuild|built for|compiled for"
    note = (
        "Only CUDA's error is raised. `safetrain doctor --capability 8.6` reads a constructed binary first."
    )
    needs_gpu = True

    @property
    def extension(self) -> Path:
        return standins.write_extension(Path("extension.fatbin"), 90 if self.faulty else 80)

    def generate(self, batch: Batch) -> Tensor:
        if self.faulty:
            standins.fail("CUDA error: no kernel image is available for execution on the device")
        return super().generate(batch)


ROWS: list[type[Game]] = [
    *(RNNInEvalMode, StaysInEvalMode, ArrivesInEvalMode, Thawed, SpectralNorm, Concatenated, IllegalAccess),
    *(PlainList, StateLeftBehind, ColoursAsLabels, RawScores, NoKernelImage),
]
