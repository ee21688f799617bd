"""StepState: saves and loads what gan_step remembers between calls."""

from __future__ import annotations

from collections.abc import Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

from torch import Tensor
from torch.optim import Optimizer

from safetrain._errors import UsageError
from safetrain._signals import HeldSignals
from safetrain._step import scaling
from safetrain._step.gradients import whole
from safetrain._step.health import NORMS_KEPT
from safetrain._step.optimizers import (
    RECORDS,
    Kind,
    OptimizerRecord,
    Source,
    parameters_of,
    record_for,
    unwrap,
)

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

FORMAT = 1

# What is stored of an OptimizerRecord, and the type that each entry must have when it is loaded.
_WINDOW: dict[str, Any] = {
    "name": str,
    "count": int,
    "gradients": dict[int, Tensor],
    "turns": tuple[Source, ...],
}
_HEALTH: dict[str, Any] = {
    "skips": dict[tuple[str, str | None], int],
    "skipped": dict[str, int],
    "zeros": dict[str, int],
    "peaks": dict[Kind, tuple[int, float, float]],
    "norms": dict[Kind, Tensor],
    "spikes": dict[Kind, int],
}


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
        """Tensors and plain values, so `weights_only=True` loads it. Under FSDP2, call it on every rank.

        Example::

            checkpoint["step"] = StepState(opt_g, opt_d).state_dict()
        """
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
        """Replace what is remembered. A damaged state, or another run's, raises `UsageError` and changes nothing.

        Example::

            StepState(opt_g, opt_d).load_state_dict(checkpoint["step"])
        """
        self._check(state_dict)
        # All that can fail, such as copying the gradients to the device, comes before the first change.
        loaded: list[tuple[OptimizerRecord, dict[str, Any]]] = []
        for index, optimizer in enumerate(self._optimizers):
            window, health = state_dict["windows"].get(index, {}), state_dict.get("health", {}).get(index, {})
            record = RECORDS.get(optimizer)
            if record is None and (saved := health or window):
                record = record_for(saved["name"], optimizer)
            if record is not None:
                loaded.append((record, _fields(optimizer, window, health)))
        with HeldSignals():
            for record, fields in loaded:
                for name, value in fields.items():
                    setattr(record, name, value)
            if self._scaler is not None:
                scaling.POSTPONED.pop(self._scaler, None)
                if state_dict["scale"] is not None:
                    scaling.POSTPONED[self._scaler] = tuple(state_dict["scale"])

    def _check(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            raise UsageError(
                "This isn't what StepState.state_dict() returned. Pass that part of the checkpoint."
            )
        if state["format"] != FORMAT:
            raise UsageError(
                f"This state has format {state['format']!r}, and this safetrain reads {FORMAT}. Upgrade safetrain."
            )
        if (part := _damaged_part(state)) is not None:
            raise UsageError(
                f"This isn't what StepState.state_dict() returned: its {part} is missing or damaged. Nothing was "
                "loaded. Pass that part of the checkpoint as torch.load gives it, or resume without it."
            )
        for index, saved in (*state.get("health", {}).items(), *state["windows"].items()):
            if index >= len(self._optimizers):
                raise UsageError(
                    f"The checkpoint holds the state of {saved['name']!r} for optimizer {index}, counting from 0, but "
                    f"there are only {len(self._optimizers)}. Give the same optimizers, in the same order."
                )
        for index, window in state["windows"].items():
            shapes = dict(enumerate(p.shape for p in parameters_of(self._optimizers[index]).values()))
            if any(shapes.get(place) != held.shape for place, held in window["gradients"].items()):
                raise UsageError(
                    f"The checkpoint holds accumulated gradients of {window['name']!r} that don't fit optimizer "
                    f"{index}. Give the optimizers, and their parameters, in the order that they had then."
                )


def _damaged_part(state: Mapping[str, Any]) -> str | None:
    """The name of the first entry that isn't as `state_dict` writes it. Older states lack the optional ones."""
    if "scale" not in state or not fits(state["scale"], tuple[bool, int] | None):
        return "'scale'"
    for section, entries, forms, required in (
        ("windows", state.get("windows"), _WINDOW, ("name", "count", "gradients")),
        ("health", state.get("health", {}), {"name": str, **_HEALTH}, ("name",)),
    ):
        if entries is None or not fits(entries, dict[int, Mapping]):  # type: ignore[type-arg]
            return repr(section)
        for entry in entries.values():
            for name, form in forms.items():
                if (name in entry or name in required) and not fits(entry.get(name), form):
                    return f"{name!r} in {section!r}"
    if any(window["count"] < 1 for window in state["windows"].values()):
        return "'count' in 'windows'"
    norms = (each for entry in state.get("health", {}).values() for each in entry.get("norms", {}).values())
    return "'norms' in 'health'" if any(each.shape != (1 + NORMS_KEPT,) for each in norms) else None


def fits(value: Any, form: Any) -> bool:
    """Whether a value has this type. Every number in a state is a count or a norm, and so is 0 or more."""
    container, parts = get_origin(form), get_args(form)
    if container is UnionType:
        return any(fits(value, part) for part in parts)
    if container is dict:
        return isinstance(value, Mapping) and all(fits(item, tuple[parts]) for item in value.items())  # type: ignore[valid-type]
    if container is tuple:
        if not isinstance(value, tuple | list):
            return False
        parts = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
        return len(value) == len(parts) and all(map(fits, value, parts))
    if form in (int, float):
        return type(value) in (int, form) and value >= 0
    return isinstance(value, form)


def _fields(optimizer: Optimizer, window: Mapping[str, Any], health: Mapping[str, Any]) -> dict[str, Any]:
    """The values that an optimizer's record is to have."""
    parameters, held = list(parameters_of(optimizer).values()), window.get("gradients", {})
    return {
        "window": {id(parameters[place]): _like(parameters[place], held[place]) for place in held},
        "count": window.get("count", 0),
        "turns": tuple((name, tuple(terms), kind) for name, terms, kind in window.get("turns", ())),
        **{name: dict(health.get(name, {})) for name in _HEALTH},
    }


def _like(parameter: Any, gradient: Tensor) -> Tensor:
    gradient = gradient.to(parameter.device, parameter.dtype, copy=True)
    if not hasattr(parameter, "device_mesh"):
        return gradient
    from torch.distributed.tensor import distribute_tensor  # slow to import, and absent from some builds

    return distribute_tensor(gradient, parameter.device_mesh, parameter.placements).to(parameter.device)
