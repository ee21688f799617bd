"""Keeps the gradients that `accumulate` is holding in Lightning's checkpoints."""

from __future__ import annotations

import logging
from typing import Any

from torch import Tensor

from safetrain._errors import UsageError
from safetrain._step import scaling
from safetrain._step.gradients import whole
from safetrain._step.optimizers import RECORDS, OptimizerRecord, parameters_of

log = logging.getLogger("safetrain")


def _open(trainer: Any) -> list[tuple[int, OptimizerRecord]]:
    records = (RECORDS.get(optimizer) for optimizer in trainer.optimizers)
    return [(index, record) for index, record in enumerate(records) if record is not None and record.count]


def scaler_of(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def save(trainer: Any) -> dict[str, Any] | None:
    """Held gradients are averaged over the ranks already, so one rank's copy serves all."""
    windows = {}
    for index, record in _open(trainer):
        keys = parameters_of(trainer.optimizers[index])
        held = {place: whole(record.window[key]) for place, key in enumerate(keys) if key in record.window}
        windows[index] = {"name": record.name, "count": record.count, "gradients": held}
    scaler = scaler_of(trainer)
    return {"windows": windows, "scale": scaler and scaling.POSTPONED.get(scaler)} if windows else None


def load(trainer: Any, state: dict[str, Any]) -> None:
    for index, window in state["windows"].items():
        optimizer = trainer.optimizers[index]
        parameters = list(parameters_of(optimizer).values())
        record = RECORDS.setdefault(optimizer, OptimizerRecord(window["name"]))
        held = window["gradients"]
        if any(place >= len(parameters) or parameters[place].shape != held[place].shape for place in held):
            raise UsageError(
                f"The checkpoint holds accumulated gradients of {record.name!r} that don't fit optimizer {index}. "
                "Give it its parameters in the order that it had then."
            )
        record.window = {id(parameters[place]): _like(parameters[place], held[place]) for place in held}
        record.count = window["count"]
    if state["scale"] is not None and (scaler := scaler_of(trainer)) is not None:
        scaling.POSTPONED[scaler] = tuple(state["scale"])


def _like(parameter: Any, gradient: Tensor) -> Tensor:
    gradient = gradient.to(parameter.device, parameter.dtype, copy=True)
    if not hasattr(parameter, "device_mesh"):
        return gradient
    from torch.distributed.tensor import distribute_tensor  # slow to import, and absent from some builds

    return distribute_tensor(gradient, parameter.device_mesh, parameter.placements).to(parameter.device)


def mention(trainer: Any) -> None:
    for _, record in _open(trainer) if trainer.is_global_zero else ():
        log.warning(
            "Training ended with %d accumulated gradient(s) of %r not yet applied. A checkpoint saved now keeps them.",
            record.count,
            record.name,
        )
