"""Sees a guarded function use a GradScaler, which nobody has to name."""

from __future__ import annotations

from typing import Any

from torch.amp.grad_scaler import GradScaler

from safetrain._memory.run import current_run
from safetrain._memory.torch_calls import eager
from safetrain._patch import Patch
from safetrain._torch.scalers import GATE


@eager
def _gate(scaler: GradScaler, method: str) -> Any:
    if (run := current_run()) is not None:
        run.scaling(scaler, steps=method == "step")
    return WATCHED.original(scaler, method)


WATCHED = Patch(GradScaler, GATE, _gate)
