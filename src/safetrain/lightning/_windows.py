"""Keeps what gan_step remembers, such as the gradients that `accumulate` is holding, in Lightning's checkpoints."""

from __future__ import annotations

import logging
from typing import Any

from safetrain._step.optimizers import RECORDS
from safetrain._step.state import StepState

log = logging.getLogger("safetrain")


def scaler_of(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def save(trainer: Any) -> dict[str, Any] | None:
    if not any(optimizer in RECORDS for optimizer in trainer.optimizers):
        return None
    return StepState(*trainer.optimizers, scaler=scaler_of(trainer)).state_dict()


def load(trainer: Any, state: dict[str, Any]) -> None:
    StepState(*trainer.optimizers, scaler=scaler_of(trainer)).load_state_dict(state)


def mention(trainer: Any) -> None:
    for record in map(RECORDS.get, trainer.optimizers) if trainer.is_global_zero else ():
        if record is not None and record.count:
            log.warning(
                "Training ended with %d accumulated gradient(s) of %r not yet applied. A checkpoint saved now keeps "
                "them.",
                record.count,
                record.name,
            )
