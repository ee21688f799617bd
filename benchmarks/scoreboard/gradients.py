"""Rows: faults in graphs, gradients and optimizers."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from benchmarks.scoreboard.game import Batch, Game, Losses, bce, mlp
from benchmarks.scoreboard.tools import Plain


class Chained(Game):
    title = "Chained generators share a graph"
    cause = "a second time|detach"

    def build(self) -> None:
        self.refiner = mlp()

    def optimizers(self) -> dict[str, Optimizer]:
        return super().optimizers() | {"refiner": self.sgd(self.refiner)}

    def losses(self, batch: Batch) -> Losses:
        coarse = self.generate(batch)
        passed = coarse if self.faulty else coarse.detach()
        return {
            "D": lambda: self.d_loss(batch, coarse),
            "G": lambda: self.g_loss(batch, coarse),
            "refiner": lambda: F.mse_loss(self.refiner(passed), batch["real"]),
        }


class ChainedIndexing(Chained):
    title = "The same, through advanced indexing"
    note = 'This kind of fault gave "ntensor >= 3 ASSERT FAILED" on torch 1.1, which isn\'t run here.'

    def generate(self, batch: Batch) -> Tensor:
        return super().generate(batch)[:, torch.tensor([3, 2, 1, 0])]


class StepsBetween(Game):
    title = "D steps between G's forward and backward passes"
    cause = "stale|stepped"
    upfront = True

    def losses(self, batch: Batch) -> Losses:
        # With G first, both losses see the weights that the iteration began with.
        return dict(reversed(super().losses(batch).items()))

    def both(self, tool: Plain, batch: Batch) -> dict[str, Tensor]:
        values = {}
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.zero(name)
                values[name] = loss()
        return values

    def loop(self, tool: Plain, batch: Batch) -> None:
        losses = self.both(tool, batch)
        for name in "DG":
            with tool.turn(name):
                tool.backward(losses[name])
                tool.step(name)


class StepsBetweenFused(StepsBetween):
    title = "The same, with a fused optimizer"

    def sgd(self, *networks: nn.Module) -> Optimizer:
        return torch.optim.SGD(nn.ModuleList(networks).parameters(), self.rate, fused=True)


class LeakIntoD(StepsBetween):
    title = "Both steps are moved last, and G's loss leaks into D"
    cause = "leak|rival"

    def loop(self, tool: Plain, batch: Batch) -> None:
        for name, loss in self.both(tool, batch).items():
            with tool.turn(name):
                tool.backward(loss)
        tool.step("D")
        tool.step("G")


class LeakIntoG(Game):
    title = "The graph is retained instead of detached, and D's loss leaks into G"
    cause = "leak|rival"

    def d_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        return bce(self.D(batch["real"]), 1) + bce(self.D(fake if self.faulty else fake.detach()), 0)

    def loop(self, tool: Plain, batch: Batch) -> None:
        tool.zero("D")
        tool.zero("G")
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.backward(loss(), retain_graph=True)
                tool.step(name)


class NeverCleared(Game):
    title = "Gradients are never cleared"
    cause = "zero_grad|reused|cleared"

    def loop(self, tool: Plain, batch: Batch) -> None:
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.backward(loss())
                tool.step(name)


class DetachedFake(Game):
    title = "The fake is detached in G's loss, and a reconstruction term hides it"
    cause = "detach|dead-term"

    def g_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        return bce(self.D(fake.detach() if self.faulty else fake), 1) + F.mse_loss(fake, batch["real"])


class NoOptimizer(Game):
    title = "A network is in no optimizer"
    cause = "no optimizer"

    def build(self) -> None:
        self.encoder = mlp()

    def generate(self, batch: Batch) -> Tensor:
        return self.G(self.encoder(batch["z"]))

    def optimizers(self) -> dict[str, Optimizer]:
        return super().optimizers() | ({} if self.faulty else {"G": self.sgd(self.G, self.encoder)})


class Swapped(Game):
    title = "Two optimizers hold each other's parameters"
    cause = "reaches none|rival|idle-optimizer"

    def optimizers(self) -> dict[str, Optimizer]:
        return {"D": self.sgd(self.G), "G": self.sgd(self.D)} if self.faulty else super().optimizers()


class NeverSteps(Game):
    title = "An optimizer never steps"
    cause = "never.steps"

    def loop(self, tool: Plain, batch: Batch) -> None:
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.zero(name)
                tool.backward(loss())
        tool.step("G")


class Replaced(Game):
    title = "An optimizer holds parameters that have been replaced"
    cause = "replac"

    def start(self) -> None:
        if self.faulty:
            self.G.add_module("2", copy.deepcopy(self.G.get_submodule("2")))


class PenaltyWithoutGraph(Game):
    title = "A gradient penalty lacks `create_graph`"
    cause = "create_graph"

    def d_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        real = batch["real"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.D(real).sum(), real, create_graph=not self.faulty)
        return super().d_loss(batch, fake) + (slope.norm(dim=1) - 1).square().mean()


class NaNStep(Game):
    title = "A NaN step ruins the weights"
    cause = r"\bnan\b|non-?finite"

    def build(self) -> None:
        # The twin's data is the same but for that batch, which it doesn't have.
        bad = slice(2 * self.batch_size, 3 * self.batch_size)
        if self.faulty:
            self.data["z"][bad.start] = torch.nan
        else:
            self.data = {
                name: torch.cat([each[: bad.start], each[bad.stop :]]) for name, each in self.data.items()
            }
            self.size -= self.batch_size


class WedgedScaler(NaNStep):
    title = "Skipping a NaN step wedges the scaler"
    cause = "skipp|returned nan"
    note = "A CPU's `GradScaler` stands in for CUDA's, over float32 numbers."
    needs_gpu = scaled = True

    def loop(self, tool: Plain, batch: Batch) -> None:
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.zero(name)
                tool.backward(loss())
                if tool.norm(name).isfinite():
                    tool.step(name)


class AutocastCache(Game):
    title = "Autocast serves D's old weights after its step"
    cause = "autocast|stale"
    autocasts = True
    steps, rate, tolerance = 5, 0.5, (0.02, 0.005)  # bfloat16 rounds coarsely.


ROWS: list[type[Game]] = [
    *(
        Chained,
        ChainedIndexing,
        StepsBetween,
        StepsBetweenFused,
        LeakIntoD,
        LeakIntoG,
        NeverCleared,
        DetachedFake,
    ),
    *(NoOptimizer, Swapped, NeverSteps, Replaced, PenaltyWithoutGraph, NaNStep, WedgedScaler, AutocastCache),
]
