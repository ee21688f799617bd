"""StepState: saves and loads what gan_step remembers between calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from safetrain._errors import UsageError
from safetrain._step import scaling
from safetrain._step.gradients import whole
from safetrain._step.optimizers import RECORDS, OptimizerRecord, parameters_of, record_for, unwrap

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

FORMAT = 1

_HEALTH = ("skips", "skipped", "zeros", "peaks", "norms")  # an OptimizerRecord's tables


class StepState:
    """What `gan_step` remembers about some optimizers, for a checkpoint.

    That is the gradients that `accumulate` is holding, the recent norms for `clip_norm="auto"`, and the counts behind
    its warnings. With it, a run that is saved after any call resumes to the weights of an unbroken one. It doesn't
    include the optimizers' or the scaler's own `state_dict`.

    Example:
        It holds nothing itself, so make it once or whenever you need it::

            step_state = StepState(opt_g, opt_d)
            torch.save({"G": G.state_dict(), ..., "step": step_state.state_dict()}, "last.pt")

            step_state.load_state_dict(torch.load("last.pt", weights_only=True)["step"])

    Args:
        optimizers: Those that you give `gan_step`, in the same order when saving and loading.
        scaler: The GradScaler that you give it, if any. While gradients are held, so is the scale's update.
    """

    def __init__(self, *optimizers: Optimizer, scaler: GradScaler | None = None) -> None:
        self._optimizers, self._scaler = unwrap(optimizers, scaler)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, so `weights_only=True` loads it. Under FSDP2, call it on every rank."""
        windows, health = {}, {}
        for index, optimizer in enumerate(self._optimizers):
            if (record := RECORDS.get(optimizer)) is None:
                continue
            health[index] = {"name": record.name, **{name: dict(getattr(record, name)) for name in _HEALTH}}
            if record.count:
                # They are averaged over the ranks already, so one rank's copy serves all.
                keys, held = parameters_of(optimizer), record.window
                windows[index] = {
                    "name": record.name,
                    "count": record.count,
                    "gradients": {place: whole(held[key]) for place, key in enumerate(keys) if key in held},
                    "turns": list(record.turns),
                }
        scale = None if self._scaler is None else scaling.POSTPONED.get(self._scaler)
        return {"format": FORMAT, "windows": windows, "health": health, "scale": scale}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace what is remembered. A state that doesn't fit raises `UsageError`, and changes nothing."""
        self._check(state_dict)
        windows, health = state_dict["windows"], state_dict.get("health", {})
        for index, optimizer in enumerate(self._optimizers):
            saved = health.get(index) or windows.get(index)
            record = record_for(saved["name"], optimizer) if saved else RECORDS.get(optimizer)
            if record is not None:
                _load(record, optimizer, windows.get(index), health.get(index, {}))
        if self._scaler is not None:
            scaling.POSTPONED.pop(self._scaler, None)
            if state_dict["scale"] is not None:
                scaling.POSTPONED[self._scaler] = tuple(state_dict["scale"])

    def _check(self, state: Any) -> None:
        if (
            not isinstance(state, Mapping)
            or "format" not in state
            or (state["format"] == FORMAT and not {"windows", "scale"} <= state.keys())
        ):
            raise UsageError(
                "This isn't what StepState.state_dict() returned. Pass that part of the checkpoint."
            )
        if state["format"] != FORMAT:
            raise UsageError(
                f"This state has format {state['format']!r}, and this safetrain reads {FORMAT}. Upgrade safetrain."
            )
        for index, saved in {**state.get("health", {}), **state["windows"]}.items():
            if index >= len(self._optimizers):
                raise UsageError(
                    f"The checkpoint holds the state of {saved['name']!r} for optimizer {index}, counting from 0, but "
                    f"there are only {len(self._optimizers)}. Give the same optimizers, in the same order."
                )
            shapes = dict(enumerate(p.shape for p in parameters_of(self._optimizers[index]).values()))
            if any(shapes.get(place) != held.shape for place, held in saved.get("gradients", {}).items()):
                raise UsageError(
                    f"The checkpoint holds accumulated gradients of {saved['name']!r} that don't fit optimizer "
                    f"{index}. Give the optimizers, and their parameters, in the order that they had then."
                )


def _load(
    record: OptimizerRecord, optimizer: Optimizer, window: Mapping[str, Any] | None, health: Mapping[str, Any]
) -> None:
    parameters = list(parameters_of(optimizer).values())
    record.drop_window()
    if window is not None:
        held = window["gradients"]
        record.window = {id(parameters[place]): _like(parameters[place], held[place]) for place in held}
        record.count, record.turns = window["count"], tuple(window.get("turns", ()))
    for name in _HEALTH:
        setattr(record, name, dict(health.get(name, {})))


def _like(parameter: Any, gradient: Tensor) -> Tensor:
    gradient = gradient.to(parameter.device, parameter.dtype, copy=True)
    if not hasattr(parameter, "device_mesh"):
        return gradient
    from torch.distributed.tensor import distribute_tensor  # slow to import, and absent from some builds

    return distribute_tensor(gradient, parameter.device_mesh, parameter.placements).to(parameter.device)
