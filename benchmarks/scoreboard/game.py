"""A small GAN, and the reference run that says what training it should give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.utils.data import DataLoader

Tool = Any  # a `tools.Plain`, which runs the game and so can't be imported here

Batch = dict[str, Tensor]
Losses = dict[str, Callable[[], Tensor]]


def mlp(outputs: int = 4, *middle: nn.Module, width: int = 8) -> nn.Sequential:
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Tanh(), nn.Linear(width, outputs))


def bce(score: Tensor, label: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(score.float(), torch.full(score.shape, float(label)))


class Game(nn.Module):
    """A correct program. A row overrides what its fault needs, and is correct again when `faulty` is false."""

    title: ClassVar[str]
    cause: ClassVar[str]
    """A pattern for a message that names the mistake. It is the same for every tool."""
    note: ClassVar[str] = ""
    needs_gpu: ClassVar[bool] = False

    steps = 6
    batch_size = 8
    rate = 0.1
    tolerance = 1e-3, 1e-6
    """A share of the reference's change in each weight and buffer, and an absolute amount on top."""
    upfront = False
    """The author computes every loss before the first step."""
    samples = False
    """The job is to generate, not to train."""
    validates = False
    autocasts = False
    scaled = False
    clip: float | None = None
    memory: float | None = None
    """The room that there is, as a share of what the reference run needs."""
    machine: ClassVar[Callable[[], AbstractContextManager[Any]]] = nullcontext
    """Makes the CPU act as a GPU would."""
    ranks = 1
    may_hang = False
    lightning_only = False

    G: nn.Module
    D: nn.Module

    def __init__(self, faulty: bool, rank: int | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.faulty, self.rank = faulty, rank
        self.size = self.steps * self.batch_size
        self.data = {"z": torch.randn(self.size, 4), "real": torch.randn(self.size, 4) + 1}
        self.history: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.join: Callable[[list[Tensor]], Tensor] = lambda tensors: torch.cat(tensors, 1)
        self.G, self.D = mlp(), mlp(1)
        self.build()

    def build(self) -> None:
        """Change the networks or the data."""

    def sgd(self, *networks: nn.Module) -> Optimizer:
        weights = [each for each in nn.ModuleList(networks).parameters() if each.requires_grad]
        return torch.optim.SGD(weights, self.rate)

    def optimizers(self) -> dict[str, Optimizer]:
        return {"D": self.sgd(self.D), "G": self.sgd(self.G)}

    def start(self) -> None:
        """What the author does after making the optimizers."""

    def frozen(self) -> list[nn.Module]:
        """The parts that are meant to stay in eval mode."""
        return []

    def trainer_options(self) -> dict[str, Any]:
        """What the author asks of a Trainer."""
        return {"strategy": "ddp_find_unused_parameters_true"} if self.ranks > 1 else {}

    def batch(self, indices: Sequence[int]) -> Batch:
        mine = indices if self.rank is None else indices[self.rank :: self.ranks]
        return {name: values[list(mine)] for name, values in self.data.items()}

    def loader(self) -> DataLoader[Any]:
        indices: Any = range(self.size)
        return DataLoader(indices, batch_size=self.batch_size, collate_fn=self.batch)

    def generate(self, batch: Batch) -> Tensor:
        return self.G(batch["z"])

    def d_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        return bce(self.D(batch["real"]), 1) + bce(self.D(fake.detach()), 0)

    def g_loss(self, batch: Batch, fake: Tensor) -> Tensor:
        return bce(self.D(fake), 1)

    def losses(self, batch: Batch) -> Losses:
        """By their optimizers' names, in the order of the updates."""
        fake = self.generate(batch)
        return {"D": lambda: self.d_loss(batch, fake), "G": lambda: self.g_loss(batch, fake)}

    def loop(self, tool: Tool, batch: Batch) -> None:
        """One iteration, as its author writes it without gan_step."""
        for name, loss in self.losses(batch).items():
            with tool.turn(name):
                tool.zero(name)
                tool.backward(value := loss())
                tool.step(name)
            self.record(tool, value)

    def record(self, tool: Tool, loss: Tensor) -> None:
        """Keep a loss for the plots."""

    def between(self, batch: Batch) -> None:
        """What the author does after an iteration, where no Trainer does it."""
        if self.validates:
            self.G.eval()
            with torch.no_grad():
                self.generate(batch)
            if not self.faulty:
                self.G.train()

    def sizes(self, attempt: Callable[[], None]) -> None:
        """What the author does about a lack of memory, where the tool offers nothing."""
        attempt()

    def result(self) -> dict[str, Tensor]:
        """All that a run is judged by."""
        values = {
            name.replace(".module.", "."): value.detach().double()  # without DDP's prefix
            for name, value in (*self.named_parameters(), *self.named_buffers())
        }
        values["graphs kept"] = torch.tensor(float(sum(loss.grad_fn is not None for loss in self.history)))
        values["outputs"] = torch.cat([torch.zeros(0, 4), *self.outputs])
        return values


def reference(game: Game) -> None:
    """Runs the correct twin in one process, with `autograd.grad` and none of the tools' code."""
    optimizers = game.optimizers()
    game.start()
    for batch in game.loader():
        if game.samples:
            with torch.no_grad():
                game.outputs.append(game.generate(batch))
            continue
        with torch.autocast("cpu", enabled=game.autocasts, cache_enabled=False):
            for name, loss in game.losses(batch).items():
                weights = optimizers[name].param_groups[0]["params"]
                for weight, gradient in zip(weights, torch.autograd.grad(loss(), weights), strict=True):
                    weight.grad = gradient
                if game.clip:
                    nn.utils.clip_grad_norm_(weights, game.clip)
                optimizers[name].step()
                optimizers[name].zero_grad()
