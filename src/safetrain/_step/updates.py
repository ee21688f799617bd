"""Reads gan_step's arguments into phases, and refuses a call of the wrong shape."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain._errors import UsageError
from safetrain._step.optimizers import OptimizerAdapter, adapter_for

Loss: TypeAlias = Tensor | Callable[[], Tensor | None] | None
UpdateArgument: TypeAlias = tuple[Loss, Optimizer | Sequence[Optimizer]]
NonFinite: TypeAlias = Literal["skip", "raise", "ignore"]

_SEQUENCES = (tuple, list)
_NOT_LOSSES = (Optimizer, nn.Module)
_SHAPE = "Write gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g)); an update may list several optimizers."


@dataclass(slots=True, eq=False)
class Update:
    name: str
    loss: Any
    adapters: list[OptimizerAdapter]
    parameters: dict[int, Tensor]


@dataclass(slots=True)
class StepOptions:
    accumulate: int
    limits: Mapping[str, float]
    nonfinite: NonFinite


def read_updates(
    updates: Any, misplaced: tuple[object, ...], named: dict[str, Any]
) -> tuple[list[list[Update]], list[OptimizerAdapter]]:
    """The call's phases, and each of its optimizers once."""
    if misplaced and (updates is None or isinstance(updates, Mapping)):
        raise UsageError(f"gan_step takes one mapping at most, and everything else by keyword. {_SHAPE}")
    if updates is not None:
        if not isinstance(updates, Mapping):
            raise UsageError(f"gan_step takes updates by name, not a {type(updates).__name__}. {_SHAPE}")
        if twice := [name for name in named if name in updates]:
            raise UsageError(f"{twice[0]!r} is given both in the mapping and by keyword. Give it once.")
        named = {**updates, **named}
    elif not named:
        raise UsageError(f"gan_step was given no update. {_SHAPE}")

    adapters: dict[int, OptimizerAdapter] = {}
    first: list[Update] = []
    later: list[list[Update]] = []
    for name, given in named.items():
        update = _read_update(name, given, adapters)
        if callable(update.loss):
            later.append([update])
        elif later and update.loss is not None:
            raise UsageError(
                f"{name!r} is a tensor, written after the callable {later[-1][0].name!r}. Tensor losses are all "
                f"applied first, so put it first, or compute it after the others step: {name}=(lambda: ..., opt)."
            )
        else:
            first.append(update)
    return [first, *later] if first else later, list(adapters.values())


def _read_update(name: object, given: object, known: dict[int, OptimizerAdapter]) -> Update:
    if not isinstance(name, str):
        raise UsageError(f"An update's name must be a string, not {name!r}. {_SHAPE}")
    if not isinstance(given, _SEQUENCES) or len(given) != 2:
        raise UsageError(
            f"{name!r} is {_describe(given)}, but is neither an update, which is a (loss, optimizer) pair, nor one "
            f"of the options accumulate, clip_norm, scaler and nonfinite. {_SHAPE}"
        )
    loss, listed = given
    if isinstance(loss, _NOT_LOSSES):
        raise UsageError(f"{name!r} has {_describe(loss)} where its loss belongs. {_SHAPE}")
    adapters: list[OptimizerAdapter] = []
    for optimizer in listed if isinstance(listed, _SEQUENCES) else (listed,):
        adapter = adapter_for(name, optimizer, known)
        if adapter is None:
            raise UsageError(f"{name!r} has {_describe(optimizer)} where its optimizer belongs. {_SHAPE}")
        if adapter not in adapters:
            adapters.append(adapter)
    if not adapters:
        raise UsageError(f"{name!r} lists no optimizer. {_SHAPE}")
    if len(adapters) == 1:
        return Update(name, loss, adapters, adapters[0].parameters)
    return Update(
        name, loss, adapters, {key: p for adapter in adapters for key, p in adapter.parameters.items()}
    )


def _describe(value: object) -> str:
    size = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
    return "None" if value is None else f"a {type(value).__name__}{size}"


def is_count(value: Any) -> bool:
    """A whole number from 1 up. NumPy's count, and bools don't."""
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    return whole and value >= 1


def read_options(updates: Iterable[str], accumulate: Any, clip_norm: Any, nonfinite: Any) -> StepOptions:
    if not is_count(accumulate):
        raise UsageError(f"accumulate must be a whole number of losses, 1 or more, not {accumulate!r}.")
    if nonfinite not in ("skip", "raise", "ignore"):
        raise UsageError(f"nonfinite must be 'skip', 'raise' or 'ignore', not {nonfinite!r}.")
    if clip_norm is None:
        return StepOptions(accumulate, {}, nonfinite)
    names = list(updates)
    limits = clip_norm if isinstance(clip_norm, Mapping) else dict.fromkeys(names, clip_norm)
    for name, limit in limits.items():
        if name not in names:
            raise UsageError(
                f"clip_norm names {name!r}, but the updates are {', '.join(map(repr, names))}. For an update "
                "that only some calls make, pass a loss of None on the others."
            )
        if limit is not None and (
            isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0
        ):
            raise UsageError(
                f"clip_norm must be a positive number, or a mapping of them by name, not {limit!r}."
            )
    return StepOptions(accumulate, {name: float(v) for name, v in limits.items() if v is not None}, nonfinite)
