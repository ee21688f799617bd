"""Reads gan_step's arguments into phases, and refuses a call of the wrong shape."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain._errors import LossError, UsageError
from safetrain._step.optimizers import OptimizerAdapter, adapter_for

Term: TypeAlias = Tensor | Callable[[], Tensor | None] | None
Loss: TypeAlias = Term | Mapping[str, Term] | Callable[[], Tensor | Mapping[str, Tensor | None] | None]
UpdateArgument: TypeAlias = tuple[Loss, Optimizer | Sequence[Optimizer]]
NonFinite: TypeAlias = Literal["skip", "raise", "ignore"]
Limit: TypeAlias = float | Literal["auto"]
ClipNorm: TypeAlias = Limit | Mapping[str, Limit | None] | None

_SEQUENCES = (tuple, list)
_NOT_LOSSES = (Optimizer, nn.Module)
_SHAPE = "Write gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g)); an update may list several optimizers."
TERMS_SHAPE = (
    'Write G=({"adversarial": adv, "pixels": 100 * l1}, opt_g), or D=({"real": lambda: ..., "fake": lambda: ...}, '
    "opt_d)."
)


@dataclass(slots=True, eq=False)
class Update:
    name: str
    passes: Sequence[Any]
    """The loss of each backward pass, or the callable that gives it. Only callable terms make more than one."""
    adapters: list[OptimizerAdapter]
    parameters: dict[int, Tensor]


class Turn:
    """What a phase has learned of one update's loss, over its backward passes and the pieces of a batch.

    Most turns set only `kinds` and `value`, so the defaults are shared, and are replaced and not changed.
    """

    terms: Mapping[str, Tensor] = MappingProxyType({})
    constants: tuple[str, ...] = ()
    """The terms that have no graph."""
    kinds: tuple[int, ...] = ()
    """A number for each kind of graph. See health.py."""
    in_float16 = False
    probes: tuple[tuple[str | None, Tensor], ...] = ()
    """Norms of the terms' gradients. See nonfinite.py."""
    activations: tuple[tuple[str, torch.dtype, Tensor], ...] = ()
    """For tensors that the forward pass saved, in order: the operation, the dtype and the largest value."""

    value = 0.0
    """The loss, once the phase has waited for the device."""
    values: Mapping[int, float] = MappingProxyType({})

    def scalars(self) -> list[Tensor]:
        """What the wait is to fetch, apart from the loss."""
        return [
            *self.terms.values(),
            *(norm for _, norm in self.probes),
            *(top for _, _, top in self.activations),
        ]

    def read(self, scalar: Tensor) -> float:
        """One of `scalars`, after the wait."""
        return self.values[id(scalar)]


@dataclass(slots=True)
class StepOptions:
    accumulate: int
    limits: Mapping[str, Limit]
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
        if callable(update.passes[0]):
            later.append([update])
        elif later and update.passes[0] is not None:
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
        shape = TERMS_SHAPE if isinstance(given, Mapping) else _SHAPE
        raise UsageError(
            f"{name!r} is {_describe(given)}, but is neither an update, which is a (loss, optimizer) pair, nor one "
            f"of the options accumulate, clip_norm, scaler and nonfinite. {shape}"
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
    passes = (loss,) if type(loss) is Tensor or not isinstance(loss, Mapping) else _passes(name, loss)
    parameters = adapters[0].parameters
    if len(adapters) > 1:
        parameters = {key: p for adapter in adapters for key, p in adapter.parameters.items()}
    _refuse_repeats(name, adapters, len(parameters))
    return Update(name, passes, adapters, parameters)


def _refuse_repeats(name: str, adapters: list[OptimizerAdapter], distinct: int) -> None:
    """A parameter that is listed twice, in two optimizers or in one, would move twice on one gradient."""
    lists = [group["params"] for adapter in adapters for group in adapter.optimizer.param_groups]
    if sum(map(len, lists)) == distinct:
        return
    counts = Counter(parameter for listed in lists for parameter in listed if parameter.requires_grad)
    if repeated := [parameter for parameter, count in counts.items() if count > 1]:
        raise UsageError(
            f"{name!r}: {len(repeated)} of its parameters are listed twice in its optimizers, so each would step "
            f"twice on one gradient; the first has shape {tuple(repeated[0].shape)}. Give each parameter to one "
            "optimizer, once. For networks that share layers, nn.ModuleList([a, b]).parameters() lists each once."
        )


def _passes(name: str, given: Mapping[Any, Any]) -> list[Any]:
    """Each callable term has a backward pass of its own. Terms that are tensors join the first."""
    terms = read_terms(name, given, may_call=True)
    later = [term for term, value in terms.items() if callable(value)]
    if not later:
        return [terms or None]
    groups = [
        {t: value for t, value in terms.items() if t not in later[1:]},
        *({t: terms[t]} for t in later[1:]),
    ]
    return [functools.partial(_call_terms, group) for group in groups]


def _call_terms(terms: Mapping[str, Any]) -> dict[str, Any]:
    return {term: value() if callable(value) else value for term, value in terms.items()}


def read_terms(name: str, given: Mapping[Any, Any], *, may_call: bool) -> dict[str, Any]:
    """The terms that aren't None."""
    if not given:
        raise UsageError(
            f"{name!r} has an empty mapping of terms. {TERMS_SHAPE} Pass None to leave this update out."
        )
    for term, value in given.items():
        if not isinstance(term, str):
            raise UsageError(f"{name!r}: a term's name must be a string, not {term!r}. {TERMS_SHAPE}")
        if isinstance(value, Tensor):
            check_scalar(name, term, value)
        elif isinstance(value, Real):
            raise LossError(
                f"{label(name, [term])}: the loss is a {type(value).__name__}, not a tensor. Pass it without "
                f".item(), or pass None to leave this term out. {TERMS_SHAPE}"
            )
        elif value is not None and not (may_call and callable(value) and not isinstance(value, _NOT_LOSSES)):
            allowed = (
                "a tensor, None, or a callable that returns one" if may_call else "a tensor or None by now"
            )
            raise UsageError(
                f"{label(name, [term])} is {_describe(value)}, but must be {allowed}. {TERMS_SHAPE}"
            )
    return {term: value for term, value in given.items() if value is not None}


def check_scalar(name: str, term: str | None, loss: Tensor) -> Tensor:
    if loss.numel() == 1 and not loss.is_complex():
        return loss
    who = label(name, [] if term is None else [term])
    if loss.numel() != 1:
        raise LossError(f"{who}: the loss has shape {tuple(loss.shape)}, not a scalar's. Add .mean().")
    raise LossError(f"{who}: the loss is complex, so there is nothing to minimise. Use .abs() or .real.")


def label(name: str, terms: Collection[str]) -> str:
    """How a message starts: `'G'`, or `'G', term 'pixels'`."""
    if not terms:
        return repr(name)
    return f"{name!r}, {'terms' if len(terms) > 1 else 'term'} {' and '.join(map(repr, terms))}"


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
        is_number = isinstance(limit, Real) and not isinstance(limit, bool) and float(limit) > 0
        if not (is_number or limit is None or (isinstance(limit, str) and limit == "auto")):
            raise UsageError(
                f"clip_norm must be a positive number, 'auto', or a mapping of those by name, not {limit!r}."
            )
    chosen = {name: v if v == "auto" else float(v) for name, v in limits.items() if v is not None}
    return StepOptions(accumulate, chosen, nonfinite)
