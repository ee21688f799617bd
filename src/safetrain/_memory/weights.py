"""The weights from before a phase's step, so that a replay computes what the first run did."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from safetrain._memory.snapshot import Copies
from safetrain._step.optimizers import note_step


class OldWeights:
    def __init__(self, name: str, parameters: Sequence[Tensor]) -> None:
        self.name, self.parameters = (
            name,
            list({id(parameter): parameter for parameter in parameters}.values()),
        )
        self._copies: Copies | None = None
        self._scratch: dict[object, Tensor] = {}
        self._showing = False
        self._done = (
            0  # how many of a swap's copies are made, so that one cut short by Ctrl-C can be finished
        )

    @property
    def is_missing(self) -> bool:
        return self._copies is None and bool(self.parameters)

    def copy(self, *, to_host: bool = False) -> None:
        self._copies = Copies(self.parameters, to_host=to_host)

    def shed(self, *, to_host: bool) -> bool:
        """Give up the device's memory that the copy takes. Returns whether there was any."""
        if self._copies is None or self._copies.on_host or self._showing or self._done:
            return False
        self._scratch = {}
        if to_host:
            self._copies.move_to_host()
        else:
            self._copies = None
        return True

    def prepare(self) -> None:
        """Allocate what `show` needs, which then can't run out of memory halfway."""
        if self._copies is not None and not self._scratch:
            largest = {(p.dtype, p.device): p for p in sorted(self.parameters, key=Tensor.numel)}
            self._scratch = {key: p.data.new_empty(p.numel()) for key, p in largest.items()}

    def show(self, old: bool) -> None:
        """Swap the old weights in or out. It is done in place, so that views of a weight follow."""
        if self._copies is None:
            return
        while self._done or old != self._showing:
            for index in range(self._done, 3 * len(self.parameters)):
                parameter = self.parameters[index // 3]
                spare = self._scratch[parameter.dtype, parameter.device][: parameter.numel()].view(
                    parameter.shape
                )
                ring = spare, parameter.data, self._copies.value_of(parameter), spare
                ring[index % 3].copy_(ring[index % 3 + 1])  # type: ignore[union-attr,arg-type]
                self._done = index + 1
            self._showing, self._done = not self._showing, 0
            increment_version(self.parameters)
            note_step(self.name.strip("'"), self.parameters)
            torch.clear_autocast_cache()
