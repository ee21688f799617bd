"""A phase's losses and gradients, added up over its updates and over the pieces of a batch."""

from __future__ import annotations

from torch import Tensor

from safetrain._step import gradients
from safetrain._step.gradients import Gradients
from safetrain._step.ledger import Ledger
from safetrain._step.updates import Update


class Tally:
    __slots__ = ("gradients", "losses")

    def __init__(self) -> None:
        self.losses: dict[str, Tensor] = {}
        self.gradients: dict[Ledger, Gradients] = {}
        """Unscaled, for each optimizer that some loss named."""

    def add(self, update: Update, loss: Tensor, found: Gradients) -> None:
        self.losses[update.name] = self.losses[update.name] + loss if update.name in self.losses else loss
        if len(update.engines) == 1:
            self._add(update.engines[0].ledger, found)
            return
        shares = []
        taken: set[int] = set()
        for engine in update.engines:
            own = {key: found[key] for key in engine.parameters if key in found}
            shares.append({key: value.clone() if key in taken else value for key, value in own.items()})
            taken.update(own)
        for engine, share in zip(update.engines, shares, strict=True):
            self._add(engine.ledger, share)

    def take(self, update: Update) -> Gradients:
        """Hand over this update's sum so far, unless two of its optimizers each have their own for one parameter."""
        sums = [self.gradients.get(engine.ledger, {}) for engine in update.engines]
        if sum(len(engine.parameters) for engine in update.engines) > len(update.parameters):
            return {}
        taken = {key: gradient for found in sums for key, gradient in found.items()}
        for found in sums:
            found.clear()
        return taken

    def _add(self, ledger: Ledger, found: Gradients) -> None:
        if ledger in self.gradients:
            gradients.add(self.gradients[ledger], found)
        else:
            self.gradients[ledger] = found
