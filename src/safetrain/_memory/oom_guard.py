"""oom_guard: the decorator, and the wrapper that it returns."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch
from torch import nn

from safetrain._errors import UsageError
from safetrain._memory.batch import Batch
from safetrain._memory.block import GuardedBlock
from safetrain._memory.guard_state import GuardState
from safetrain._memory.options import (
    Options,
    Rung,
    Shrink,
    check_function,
    check_nested,
    needs_a_function,
    read_options,
)
from safetrain._memory.plan import Plan
from safetrain._memory.rehearse import Rehearsal, rehearse
from safetrain._memory.retry import RetryLoop
from safetrain._memory.run import current_run
from safetrain._torch.calls import eager

P = ParamSpec("P")
R = TypeVar("R")


def oom_guard(
    *modules: nn.Module,
    rungs: Sequence[Rung] | None = None,
    memory_limit: str | int | None = None,
    state: Sequence[object] = (),
    batch_dim: int | Mapping[str, int | None] = 0,
    min_batch: int = 1,
    batch_multiple: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
    min_resolution: int | tuple[int, int] | None = None,
    multiple_of: int = 1,
    shrink: Shrink = "crop",
    overlap: int | None = None,
) -> Guard:
    """Survive running out of memory. Put it around your loop, or on a function of one batch.

    Both forms retry the one operation that failed, after moving saved activations out of the way, so the result is
    the same as with more memory. The `with` form never runs your code twice, and takes only `memory_limit` and
    `rungs`. The decorator also plans later calls, and as a last resort undoes the call and runs it again, in pieces
    if need be. Then the result is exact, or a `SplitWarning` names what differs. Its results are detached.

    Example:
        Around a loop that stays as it is::

            with oom_guard():
                for batch in loader:
                    model.set_input(batch)
                    model.optimize_parameters()

        On a function of one batch::

            @oom_guard(G, D)
            def train_step(x, real):
                fake = G(x)
                return gan_step(D=(d_loss(fake, real), opt_d), G=(lambda: g_loss(fake), opt_g))

            train_step(x, real)
            print(train_step.plan.describe())  # recomputing 1.2 GiB of activations

    Args:
        modules: Networks that it runs. It finds those that the function reaches through its variables by itself.
        rungs: Which of "recompute", "offload", "split" and "resolution" to use, in order. Listing "split" accepts
            that BatchNorm and the like will see smaller batches. "tile", which is never a default, runs a function
            from images to images on overlapping windows, with gradients off.
        memory_limit: A cap such as "11GiB" on the training device, or on a CPU on the process's resident memory.
        state: Objects to put back with their own `state_dict` and `load_state_dict`, such as another library's.
        batch_dim: Where the samples are, or a mapping by argument name in which None passes an argument whole.
        min_batch: The smallest piece.
        batch_multiple: Pieces keep groups of this many samples whole.
        reduction: Whether the losses are a "mean" or a "sum" over samples.
        min_resolution: The smallest side, or (height, width). Without it, images are never made smaller.
        multiple_of: Smaller images have sides that are multiples of this, and tiles start at multiples of it.
        shrink: "crop", "resize", or a function `(args, (height, width)) -> args`.
        overlap: The pixels that neighbouring tiles share, at least. By default it grows until they agree.
    """
    options = read_options(
        modules,
        rungs=rungs,
        memory_limit=memory_limit,
        state=state,
        batch_dim=batch_dim,
        min_batch=min_batch,
        batch_multiple=batch_multiple,
        reduction=reduction,
        min_resolution=min_resolution,
        multiple_of=multiple_of,
        shrink=shrink,
        overlap=overlap,
    )
    return Guard(options)


class Guard:
    """What `oom_guard` returns: a decorator, and a context manager."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._blocks: dict[int, list[AbstractContextManager[None]]] = {}

    def __call__(self, function: Callable[P, R]) -> Guarded[P, R]:
        return Guarded(function, self.options)

    def __enter__(self) -> None:
        if refused := needs_a_function(self.options):
            raise UsageError(
                f"`with oom_guard():` never runs your code twice, so it can't use {' or '.join(refused)}. Leave that "
                "out, or put one batch's work in a function, and decorate that with @oom_guard(...)."
            )
        block = GuardedBlock(self.options).guarding()
        block.__enter__()
        self._blocks.setdefault(threading.get_ident(), []).append(block)

    def __exit__(self, *error: Any) -> None:
        self._blocks[threading.get_ident()].pop().__exit__(*error)


class Guarded(Generic[P, R]):
    """A function under `oom_guard`."""

    def __init__(self, function: Callable[P, R], options: Options, *, instance: object = None) -> None:
        of_instance = instance is not None
        self._instance = weakref.ref(instance) if of_instance else None
        signature = check_function(function, options)
        functools.update_wrapper(self, function, updated=())
        self.__signature__ = signature
        self._function, self._options = function, options
        self._is_method = next(iter(signature.parameters), None) == "self"
        self._signature = signature.replace(parameters=list(signature.parameters.values())[of_instance:])
        self._guard = GuardState(getattr(function, "__name__", type(function).__name__), options)
        # Kept here and not on the instances, which then pickle and copy as before.
        self._instances: dict[int, Guarded[..., R]] = {}

    @property
    def plan(self) -> Plan:
        """How batches like the latest are run: `micro_batch`, `recompute`, `offload`, `resolution` and `tile`."""
        return self._guard.plan

    @property
    def dropped(self) -> int:
        """The samples that weren't finished, because they failed after the function's own `optimizer.step()`."""
        return self._guard.dropped

    def hold(self) -> AbstractContextManager[None]:
        """Keep the resolution and the crop's window fixed, for history that is carried between calls."""
        return self._guard.hold()

    def rehearse(self, *args: Any, **kwargs: Any) -> Rehearsal:
        """Run this batch plainly and on each rung, compare the outcomes, and put everything back.

            print(train_step.rehearse(x, real))

        It answers "will it fit, what will it cost, and is it the same?" before a long run starts.
        """
        if self._is_method and args:
            return self._for(args[0]).rehearse(*args[1:], **kwargs)
        return self._rehearse(None, *args, **kwargs)

    def _rehearse(self, instance: object, /, *args: Any, **kwargs: Any) -> Rehearsal:
        self._signature.bind(*args, **kwargs)
        return rehearse(
            self._guard.name, self._options, lambda guard: self._call(guard, instance, args, kwargs)
        )

    @eager
    def _call(
        self, guard: GuardState, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RetryLoop:
        function = self._function if instance is None else MethodType(self._function, instance)
        return RetryLoop(
            guard, function, self._options.modules, Batch(self._signature, args, kwargs, guard.options)
        )

    def state_dict(self) -> dict[str, Any]:
        """The plan and its history, in plain values that load with `weights_only=True`."""
        return self._guard.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._guard.load_state_dict(state)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # A bound method passes attribute lookups on to its function, so `model.step.plan` works.
        return self if instance is None else MethodType(self._for(instance), instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]  # by name, like a function

    def _for(self, instance: object) -> Guarded[..., R]:
        key = id(instance)
        if key not in self._instances:
            try:
                weakref.finalize(instance, self._instances.pop, key, None).atexit = False
            except TypeError:
                kind = type(instance).__name__
                raise UsageError(
                    f"oom_guard keeps a plan for each {kind}: add '__weakref__' to its slots."
                ) from None
            self._instances[key] = _GuardedMethod(self._function, self._options, instance=instance)
        return self._instances[key]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        function: Callable[..., R] = self._function
        # Inside another guard's step, the outer guard owns the phases, and recovers for both.
        outer = current_run()
        if outer is not None and torch.is_grad_enabled():
            check_nested(self._guard.name, self._options, outer.options)
            return function(*args, **kwargs)
        if self._instance is not None:
            return self._call(self._guard, args[0], args[1:], kwargs).run()
        if self._is_method and args:  # called through the class, or through another decorator
            return self._for(args[0])(*args, **kwargs)
        return self._call(self._guard, None, args, kwargs).run()


class _GuardedMethod(Guarded[..., R]):
    """The guard of one instance's method. It refers to the instance weakly, so that it can be collected."""

    @property
    def rehearse(self) -> Callable[..., Rehearsal]:
        # Take hold of the instance now: in `Model().step.rehearse(x)`, nothing else does by the time of the call.
        return functools.partial(self._rehearse, self._instance and self._instance())
