"""What a GradScaler remembers between `unscale_` and `update`."""

from __future__ import annotations

from typing import Any

from torch.amp.grad_scaler import OptState

GATE = "_check_scale_growth_tracker"
"""`unscale_`, `step` and `update` each call this method with their own name, before they change anything."""


class Stages:
    """How far a scaler has got with each optimizer."""

    def __init__(self, scaler: Any) -> None:
        self._scaler, self._table = scaler, scaler._per_optimizer_states
        self._stages = {key: state["stage"] for key, state in self._table.items()}

    def rewind(self) -> None:
        """Let the optimizers that have moved on since start again. Their steps' overflows still count."""
        table = self._scaler._per_optimizer_states
        before = self._stages if table is self._table else {}  # `update` makes a new one
        for key, state in list(table.items()):
            if key != id(state) and state["stage"] is not before.get(key, OptState.READY):
                del table[key]
                if state["stage"] is OptState.STEPPED:
                    table[id(state)] = state  # `update` reads them all, whatever their keys
