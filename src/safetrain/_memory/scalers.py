"""Sees a guarded function use a GradScaler, which nobody has to name."""

from __future__ import annotations

from typing import Any

from torch.amp.grad_scaler import GradScaler

from safetrain._guards.scope import eager
from safetrain._patch import Patch
from safetrain._step import piece
from safetrain._torch.scalers import GATE


@eager
def _gate(scaler: GradScaler, method: str) -> Any:
    run: Any = piece.current.get()
    if run is not None:
        run.scaling(scaler, steps=method == "step")
    return WATCHED.original(scaler, method)


WATCHED = Patch(GradScaler, GATE, _gate)
