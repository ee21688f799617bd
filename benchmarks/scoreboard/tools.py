"""The columns in which the author keeps the loop. Each runs a game the way that its own documentation says."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import safetrain
from benchmarks.scoreboard.game import Batch, Game
from safetrain._check.report import Report
from safetrain._check.run import check
from safetrain._program import Program

log = logging.getLogger("scoreboard")
"""For what a command would print."""


class Plain:
    """torch alone. A game's `loop` is written in this class's verbs, which the other tools override."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.opt: dict[str, Any] = {}
        self.scaler = torch.GradScaler("cpu", enabled=game.scaled)

    def run(self) -> None:
        self.game.sizes(self.attempt)

    def attempt(self) -> None:
        game = self.game
        game.outputs.clear()
        self.opt = game.optimizers()
        loader = self.prepare(game.loader())
        game.start()
        for batch in loader:
            if game.samples:
                with torch.no_grad():
                    game.outputs.append(self.sample(batch))
            else:
                with self.autocast():
                    self.iterate(batch)
                self.between(batch)

    def prepare(self, loader: Any) -> Any:
        if self.game.ranks > 1:
            self.game.G, self.game.D = map(DistributedDataParallel, (self.game.G, self.game.D))
        return loader

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", enabled=self.game.autocasts, cache_enabled=self.game.faulty)

    def iterate(self, batch: Batch) -> None:
        # The correct twin has the usual loop.
        (type(self.game) if self.game.faulty else Game).loop(self.game, self, batch)

    def between(self, batch: Batch) -> None:
        self.game.between(batch)

    def sample(self, batch: Batch) -> Tensor:
        return self.game.generate(batch)

    def turn(self, name: str) -> AbstractContextManager[Any]:
        """Around the code that serves one optimizer."""
        return contextlib.nullcontext()

    def zero(self, name: str) -> None:
        self.opt[name].zero_grad()

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.scaler.scale(loss).backward(retain_graph=retain_graph)

    def weights(self, name: str) -> list[Tensor]:
        return self.opt[name].param_groups[0]["params"]

    def norm(self, name: str) -> Tensor:
        """Of the unscaled gradient."""
        self.scaler.unscale_(self.opt[name])
        return nn.utils.clip_grad_norm_(self.weights(name), 1e9)

    def step(self, name: str) -> None:
        self.scaler.step(self.opt[name])
        self.scaler.update()

    def logged(self, loss: Tensor) -> Tensor:
        """What the tool's logging keeps of a loss."""
        return loss


class Anomaly(Plain):
    def run(self) -> None:
        with torch.autograd.set_detect_anomaly(True):
            super().run()


class Accelerate(Plain):
    def run(self) -> None:
        from accelerate.utils import find_executable_batch_size

        def attempt(batch_size: int) -> None:
            self.game.batch_size = batch_size
            self.attempt()

        if self.game.memory:
            find_executable_batch_size(attempt, self.game.batch_size)()
        else:
            self.attempt()

    def prepare(self, loader: Any) -> Any:
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        game = self.game
        AcceleratorState._reset_state(reset_partial_state=True)  # It allows one precision for each process.
        precision = "bf16" if game.autocasts else "fp16" if game.scaled else "no"
        self.accelerator = accelerator = Accelerator(cpu=True, mixed_precision=precision)
        if game.scaled:  # It would make a scaler for a GPU only.
            accelerator.scaler = self.scaler
        for name, network in list(game.named_children()):
            setattr(game, name, accelerator.prepare(network))
        self.opt = {name: accelerator.prepare(optimizer) for name, optimizer in self.opt.items()}
        accelerator.native_amp |= game.scaled
        return loader if game.ranks > 1 else accelerator.prepare(loader)  # A game shards its own batches.

    def autocast(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()  # `prepare` has put one around each network.

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.accelerator.backward(loss, retain_graph=retain_graph)

    def norm(self, name: str) -> Tensor:
        self.accelerator.unscale_gradients(self.opt[name])
        return nn.utils.clip_grad_norm_(self.weights(name), 1e9)

    def step(self, name: str) -> None:
        self.opt[name].step()


class Safetrain(Plain):
    """The same networks, optimizers and losses, given to gan_step under every guard."""

    def run(self) -> None:
        game = self.game
        game.join = lambda tensors: safetrain.cat(tensors, 1, device="cpu")
        # Lightning and accelerate get their batch-size finders in these rows, so the guard may split.
        guard = safetrain.oom_guard(game, min_batch=1 if game.memory else None)
        self.guarded_step, self.guarded_sample = guard(self.train_step), guard(game.generate)
        if extension := getattr(game, "extension", None):
            from safetrain._doctor.doctor import examine

            if (report := examine([extension], ["8.6"])).status:
                log.warning(report)
        self.attempt()

    def prepare(self, loader: Any) -> Any:
        self.checked = False
        return super().prepare(loader)

    def iterate(self, batch: Batch) -> None:
        game = self.game
        if not self.checked:
            safetrain.check_devices(game, *self.opt.values())
            self.checked = True
        with (
            safetrain.mode_guard(game, frozen=game.frozen()),
            safetrain.device_guard(),
            safetrain.range_guard(),
        ):
            report = self.guarded_step(batch)
        for loss in report.losses.values():
            game.record(self, loss)

    def train_step(self, batch: Batch) -> safetrain.StepReport:
        game = self.game
        updates = {
            name: (loss() if game.upfront else loss, self.opt[name])
            for name, loss in game.losses(batch).items()
        }
        return safetrain.gan_step(updates, scaler=self.scaler if game.scaled else None)

    def between(self, batch: Batch) -> None:
        if self.game.validates:
            with safetrain.evaluating(self.game):
                self.game.generate(batch)
        else:
            super().between(batch)

    def sample(self, batch: Batch) -> Tensor:
        return self.guarded_sample(batch)


def checked(run: Callable[[], None]) -> None:
    """As `safetrain check` on a script that calls `run`."""
    errors: list[Exception] = []

    class Script(Program):
        def run(self) -> None:
            try:
                run()
            except Exception as error:
                errors.append(error)
                raise

    def publish(report: Report) -> None:
        for finding in report.findings:
            log.warning("%s: %s %s", finding.kind, finding.message, finding.fix)
        if report.crash and report.crash.explanation:
            log.warning(report.crash.explanation.cause)

    check(Script("train.py", []), publish, steps=100)
    if errors:
        raise errors.pop()
