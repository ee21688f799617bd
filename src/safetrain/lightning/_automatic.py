"""Brings automatic optimization's backward pass inside a guard that may split the batch.

Lightning runs backward after `training_step` has returned, too late to run the step again. So each piece is
differentiated as it ends. Lightning then gets a tensor in place of the loss, whose backward pass hands over the sum of
the pieces' gradients. Its accumulation, scaler, clipping, hooks and DDP's all-reduce work as they always do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from safetrain._adapt.ranks import RankSync
from safetrain._adapt.split import current_run
from safetrain._errors import UnsupportedError
from safetrain._memory.plan import Plan
from safetrain._step import gradients
from safetrain._step.gradients import Gradients
from safetrain._step.optimizers import OptimizerRecord, parameters_of
from safetrain._step.ranks import group_for, in_a_group
from safetrain._torch.lightning import without_gradient_hooks
from safetrain.lightning._base import Step
from safetrain.lightning._windows import scaler_of

_SUM = OptimizerRecord("loss")  # the key of the pieces' sum in the guard's tally


class Backward:
    """The backward passes of one batch."""

    def __init__(self, trainer: Any, plan: Callable[[], Plan], ranks: RankSync) -> None:
        self._trainer, self._plan, self._ranks = trainer, plan, ranks
        module = trainer.lightning_module
        self._optimized = parameters_of(trainer.optimizers[0])
        self._parameters: dict[int, Tensor] = {id(p): p for p in module.parameters()} | self._optimized
        self._aside: Gradients = {}
        self._sum: Gradients = {}
        self._factor: Tensor | float = 1.0
        self._untouched: list[Any] = []

    def _take(self) -> Gradients:
        found = {key: p.grad for key, p in self._parameters.items() if p.grad is not None}
        for key in found:
            self._parameters[key].grad = None
        return found

    @contextlib.contextmanager
    def gradients_aside(self) -> Iterator[None]:
        """Keep what Lightning has accumulated out of the attempts' way."""
        self._aside = self._take()
        try:
            yield
        finally:
            for key, gradient in self._aside.items():
                self._parameters[key].grad = gradient
            self._aside = {}

    def _free_spent(self) -> None:
        """Lightning clears the last step's gradients after the forward pass. Short of memory, that is too late."""
        trainer = self._trainer
        clears = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        usual = type(trainer.lightning_module).optimizer_zero_grad.__qualname__.startswith("LightningModule.")
        if clears and usual:
            self._aside = {key: held for key, held in self._aside.items() if key not in self._optimized}

    def piece(self, step: Step, *args: Any) -> Any:
        # Nothing will be retried, so Lightning may as well do it.
        if self._ranks.obstacle is not None:
            self._untouched.append(step(*args))
            return None
        part = current_run()
        assert part is not None
        if in_a_group():
            # So the ranks meet as the guarded call ends, before any of them enters DDP's all-reduce.
            progress = part.progress
            progress.team = progress.team or group_for(self._parameters)
        self._sum = part.tally.gradients.setdefault(_SUM, {})
        if self._plan() != Plan():
            self._free_spent()
        try:
            result = step(*args)
            loss = _loss_of(result)
            if loss is None or not loss.requires_grad:
                return result
            # At the size that Lightning would use, so that float16 overflows and underflows as it would have.
            self._factor = 1 / self._trainer.accumulate_grad_batches
            if (scaler := scaler_of(self._trainer)) is not None:
                self._factor = scaler.scale(torch.full((), self._factor, device=loss.device))
            with (
                torch.autocast(loss.device.type, enabled=False),
                without_gradient_hooks(self._parameters.values()),
            ):
                was_empty = not self._sum
                while self._sum:  # backward adds to it in place, so a split holds one set of gradients
                    key, held = self._sum.popitem()
                    self._parameters[key].grad = held
                (loss * (self._factor * part.share)).backward()
            self._sum.update(self._take())
            if was_empty and not part.last:  # a CUDA graph would overwrite them for the next piece
                gradients.copy(self._sum)
        except BaseException:
            self._sum = {}
            raise
        finally:
            self._take()
        return _with_loss(result, loss.reshape(()))

    def deliver(self, result: Any) -> Any:
        if self._untouched:
            return self._untouched.pop()
        loss = _loss_of(result)
        if loss is None or not self._sum:
            return result
        parameters = [self._parameters[key] for key in self._sum]
        return _with_loss(result, _StandIn.apply(loss, self._sum, self._factor, *parameters))


def _loss_of(result: Any) -> Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss if isinstance(loss, Tensor) else None


def _with_loss(result: Any, loss: Tensor) -> Any:
    return {**result, "loss": loss} if isinstance(result, Mapping) else loss


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, found: Gradients, factor: Tensor | float, *_: Tensor) -> Tensor:
        context.found, context.factor = found, factor
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        found = context.found
        if torch.is_grad_enabled() or not found:
            raise UnsupportedError(
                "Under OOMGuard, automatic optimization's loss can be differentiated once, and without "
                "create_graph=True. Remove the module's backward() override, or OOMGuard."
            )
        gradients.coalesce(found)
        gradients.scale(found, seed / context.factor)
        delivered = tuple(found.values())
        found.clear()  # so that `.grad` takes them over, and doesn't copy them
        return None, None, None, *delivered
