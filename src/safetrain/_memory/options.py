"""Checks oom_guard's arguments when the guard is made, and not hours later when memory runs out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from safetrain._errors import UsageError
from safetrain._step.updates import is_count
from safetrain._text import parse_size

Size: TypeAlias = tuple[int, int]
Rung: TypeAlias = Literal["recompute", "split", "offload", "resolution", "tile"]
Shrink: TypeAlias = Literal["crop", "resize"] | Callable[[tuple[Any, ...], Size], Any]

RUNGS: tuple[Rung, ...] = ("recompute", "split", "offload", "resolution", "tile")


@dataclass(frozen=True)
class Options:
    modules: tuple[nn.Module, ...]
    rungs: tuple[Rung, ...]
    split_was_listed: bool
    memory_limit: int | None
    state: tuple[Any, ...]
    batch_dim: int | Mapping[str, int | None]
    min_batch: int
    batch_multiple: int
    reduction: Literal["mean", "sum"]
    min_resolution: Size | None
    multiple_of: int
    shrink: Shrink
    overlap: int | None

    @property
    def adapts(self) -> bool:
        """Whether the user has allowed anything that runs the function again."""
        return not {"recompute", "offload"}.issuperset(self.rungs)

    def dim_of(self, argument: str) -> int | None:
        return self.batch_dim.get(argument, 0) if isinstance(self.batch_dim, Mapping) else self.batch_dim


def _require(good: bool, name: str, value: object, wanted: str) -> None:
    if not good:
        raise UsageError(f"oom_guard: {name} must be {wanted}, not {value!r}.")


def is_size(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_count, value))


def read_options(
    modules: tuple[Any, ...],
    *,
    rungs: Any = None,
    memory_limit: Any = None,
    state: Any = (),
    batch_dim: Any = 0,
    min_batch: Any = None,
    batch_multiple: Any = 1,
    reduction: Any = "mean",
    min_resolution: Any = None,
    multiple_of: Any = 1,
    shrink: Any = "crop",
    overlap: Any = None,
) -> Options:
    for module in modules:
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"oom_guard takes the networks that the function runs, not a {type(module).__name__}. Write "
                "@oom_guard(G, D), or @oom_guard() on a module's method."
            )
    for name, value in {
        "min_batch": 1 if min_batch is None else min_batch,
        "batch_multiple": batch_multiple,
        "multiple_of": multiple_of,
    }.items():
        _require(is_count(value), name, value, "a whole number, 1 or more")
    dims = (
        [dim for dim in batch_dim.values() if dim is not None]
        if isinstance(batch_dim, Mapping)
        else [batch_dim]
    )
    _require(
        all(type(d) is int for d in dims),
        "batch_dim",
        batch_dim,
        "an int, or a mapping of names to ints or None",
    )
    _require(reduction in ("mean", "sum"), "reduction", reduction, "'mean' or 'sum'")
    _require(
        shrink in ("crop", "resize") or callable(shrink), "shrink", shrink, "'crop', 'resize' or a function"
    )
    sized = min_resolution is None or is_count(min_resolution) or is_size(min_resolution)
    _require(sized, "min_resolution", min_resolution, "a side in pixels, or (height, width)")

    listed = _read_rungs(rungs, splits=min_batch is not None, has_floor=min_resolution is not None)
    if overlap is not None:
        is_whole = is_count(overlap) or (type(overlap) is int and not overlap)
        _require(is_whole, "overlap", overlap, "a whole number of pixels, 0 or more")
        if "tile" not in listed:
            raise UsageError("oom_guard: overlap is for tiles. Add rungs=['tile'], or leave it out.")
    state = tuple(state) if isinstance(state, tuple | list) else (state,)
    for thing in state:
        usable = all(callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict"))
        wanted = "names of attributes, or objects with state_dict and load_state_dict"
        _require(usable or isinstance(thing, torch.Generator | str), "state", type(thing), wanted)
    return Options(
        modules=modules,
        rungs=listed,
        split_was_listed=rungs is not None and "split" in listed,
        memory_limit=None if memory_limit is None else parse_size(memory_limit),
        state=state,
        batch_dim=dict(batch_dim) if isinstance(batch_dim, Mapping) else batch_dim,
        min_batch=int(min_batch or 1),
        batch_multiple=int(batch_multiple),
        reduction=reduction,
        min_resolution=None if min_resolution is None else _as_size(min_resolution),
        multiple_of=int(multiple_of),
        shrink=shrink,
        overlap=None if overlap is None else int(overlap),
    )


def _as_size(value: Any) -> Size:
    height, width = value if is_size(value) else (value, value)
    return int(height), int(width)


def _read_rungs(rungs: Any, *, splits: bool, has_floor: bool) -> tuple[Rung, ...]:
    if rungs is None:
        allowed = {"split": splits, "resolution": has_floor, "tile": False}
        return tuple(rung for rung in RUNGS if allowed.get(rung, True))
    listed: Any = (rungs,) if isinstance(rungs, str) else rungs
    known = isinstance(listed, tuple | list) and all(rung in RUNGS for rung in listed)
    _require(
        known and len(set(listed)) == len(listed), "rungs", rungs, f"a list drawn from {RUNGS}, each once"
    )
    if "resolution" in listed and not has_floor:
        raise UsageError("oom_guard: the 'resolution' rung needs a floor. Add min_resolution=256, say.")
    return tuple(listed)


def needs_a_function(options: Options) -> list[str]:
    """The options that were given, and that mean nothing unless there is a function to run again."""
    given = {
        "state": bool(options.state),
        "batch_dim": options.batch_dim != 0,
        "min_batch": "split" in options.rungs and not options.split_was_listed,
        "batch_multiple": options.batch_multiple != 1,
        "reduction": options.reduction != "mean",
        "min_resolution": options.min_resolution is not None,
        "multiple_of": options.multiple_of != 1,
        "shrink": options.shrink != "crop",
        "the 'split' rung": options.split_was_listed,
        "the 'tile' rung": "tile" in options.rungs,
    }
    return [name for name, is_given in given.items() if is_given]


def check_function(function: Any, options: Options) -> inspect.Signature:
    """The signature of a function that can be guarded with these options."""
    _require(callable(function), "what it wraps", function, "a function")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise UsageError(
            "oom_guard can't guard a generator or a coroutine, whose code runs after the call has returned. "
            "Guard a plain function that does one batch."
        )
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in options.batch_dim if isinstance(options.batch_dim, Mapping) and not open_ended else ():
        if name not in signature.parameters:
            raise UsageError(
                f"oom_guard: batch_dim names {name!r}, but the function's arguments are "
                f"{', '.join(signature.parameters) or 'none'}."
            )
    return signature


def check_nested(name: str, inner: Options, outer: Options) -> None:
    """The outer guard recovers for both, so it must heed what the inner one was told about the maths."""
    known = {thing if isinstance(thing, str) else id(thing) for thing in outer.state}
    lacks = {
        "state": any((thing if isinstance(thing, str) else id(thing)) not in known for thing in inner.state)
    }
    if "split" in outer.rungs and inner.adapts:
        lacks |= {
            "rungs": "split" not in inner.rungs,
            "reduction": inner.reduction != outer.reduction,
            "min_batch": inner.min_batch > outer.min_batch,
            "batch_multiple": outer.batch_multiple % inner.batch_multiple != 0,
        }
    if options := [option for option, lacking in lacks.items() if lacking]:
        raise UsageError(
            f"{name} runs inside another oom_guard, which recovers for both, and would ignore its "
            f"{' and '.join(options)}. Give the outer guard the same, or remove one of the two."
        )
