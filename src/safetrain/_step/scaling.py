"""Drives a GradScaler through its public methods alone.

Gradients are unscaled as they arrive, so none that is held depends on the scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from safetrain._errors import UsageError
from safetrain._step.optimizers import OptimizerAdapter

# A gradient that overflows at a scale this small isn't overflowing because of the scale.
FLOOR = 2.0**-10

# For each scaler that has an update due: whether a gradient overflowed, and for how many calls it has waited.
POSTPONED: WeakKeyDictionary[Any, tuple[bool, int]] = WeakKeyDictionary()

# Updates that were begun and ran out of memory: whether a gradient overflowed, and the scale's device.
_UNFINISHED: WeakKeyDictionary[Any, tuple[bool, torch.device]] = WeakKeyDictionary()


class Scaling:
    """A scaler, for the length of one call."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self._scale: Tensor | None = None
        self._overflowed: bool | None = None
        if scaler in _UNFINISHED:
            self._finish()

    def scale(self, device: torch.device) -> Tensor:
        if self._scale is None:
            self._scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        return self._scale.to(device)

    def record(self, *, overflowed: bool) -> None:
        """A phase attempted a step."""
        self._overflowed = overflowed or bool(self._overflowed)

    def postpone(self) -> None:
        """Leave what was recorded to the next call's update."""
        if self._overflowed is not None:
            overflowed, waited = POSTPONED.get(self._scaler, (False, 0))
            POSTPONED[self._scaler] = overflowed or self._overflowed, waited

    def update(self, adapters: Sequence[OptimizerAdapter], accumulate: int, *, resumes: bool) -> None:
        """Update the scale if a step was attempted, once no optimizer is in the middle of accumulating.

        If D and G began to accumulate on different calls, one of them is always holding gradients. So this waits
        `accumulate` calls at most. A call that `resumes` is under oom_guard: it may only have replayed its phases,
        and has to make the update that an earlier run left.
        """
        if self._scale is None and resumes and self._scaler in POSTPONED and adapters:
            self.scale(next(iter(adapters[0].parameters.values())).device)
        if self._scale is None or (self._overflowed is None and self._scaler not in POSTPONED):
            return
        overflowed, waited = POSTPONED.pop(self._scaler, (False, 0))
        overflowed = overflowed or bool(self._overflowed)
        if waited < accumulate and any(adapter.record.count for adapter in adapters):
            POSTPONED[self._scaler] = overflowed, waited + 1
            return
        _UNFINISHED[self._scaler] = overflowed, self._scale.device
        self._finish()

    def _finish(self) -> None:
        overflowed, device = _UNFINISHED[self._scaler]
        # The scaler only learns of an overflow by finding it in an optimizer, so it is shown a dummy.
        dummy = torch.empty((), dtype=torch.float32, device=device)
        dummy.grad = torch.full_like(dummy, torch.inf if overflowed else 0.0)
        self._scaler.unscale_(SimpleNamespace(param_groups=[{"params": [dummy]}]))
        self._scaler.update()
        del _UNFINISHED[self._scaler]


def scaling_for(given: Any, adapters: Sequence[OptimizerAdapter]) -> Scaling | None:
    """The scaler that was passed, or that the optimizers' framework holds."""
    if given is not None and not isinstance(given, torch.amp.GradScaler):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, not a {type(given).__name__}.")
    for adapter in adapters:
        if (own := adapter.scaler) is not None and own is not given:
            if given is not None:
                raise UsageError("These optimizers come with their framework's scaler. Leave scaler= out.")
            given = own
    return Scaling(given) if given is not None and given.is_enabled() else None
