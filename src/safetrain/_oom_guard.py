"""oom_guard: the `with` form, the decorator, and the wrapper that the decorator returns."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch
from torch import nn

from safetrain._adapt.attempts import Call
from safetrain._adapt.batch import Batch
from safetrain._adapt.knowledge import Knowledge
from safetrain._adapt.rehearse import Rehearsal, rehearse
from safetrain._adapt.scope import Scope
from safetrain._adapt.split import current_run
from safetrain._errors import UsageError
from safetrain._memory import once
from safetrain._memory.guard import Guard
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
from safetrain._memory.state import owner_of, resolve
from safetrain._torch.calls import eager

P = ParamSpec("P")
R = TypeVar("R")


def oom_guard(
    *modules: nn.Module,
    rungs: Sequence[Rung] | None = None,
    memory_limit: str | int | None = None,
    state: Sequence[object] = (),
    batch_dim: int | Mapping[str, int | None] = 0,
    min_batch: int | None = None,
    batch_multiple: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
    min_resolution: int | tuple[int, int] | None = None,
    multiple_of: int = 1,
    shrink: Shrink = "crop",
    overlap: int | None = None,
) -> GuardOrDecorator:
    """Survive running out of memory. Put it around your loop, or on a function of one batch.

    When one of torch's operations runs out of memory, the guard makes room and tries that operation again. It
    computes some activations again later, and moves others to the host. Your code runs once, with the result that
    more memory would have given. The decorator can also split the batch or shrink the images, if you allow that.

    Example:
        Around a loop that stays as it is::

            with oom_guard():
                for batch in loader:
                    model.set_input(batch)
                    model.optimize_parameters()

        On a function whose batch may be split::

            @oom_guard(G, D, min_batch=1)
            def train_step(x, real):
                fake = G(x)
                return gan_step(D=(d_loss(fake, real), opt_d), G=(lambda: g_loss(fake), opt_g))

            train_step(x, real)
            print(train_step.plan.describe())  # 4 samples at a time

    Args:
        modules: Networks that it runs. Their buffers are put back after an error or a skipped update.
        rungs: Which of "recompute", "split", "offload", "resolution" and "tile" to use, in order. The default is
            "recompute" and "offload", and what `min_batch` and `min_resolution` allow. "tile" runs a function from
            images to images on overlapping windows, with gradients off.
        memory_limit: A cap such as "11GiB" on the training device, or on a CPU on the process's resident memory.
        state: More to put back: names of attributes or variables, and objects with a `state_dict`.
        batch_dim: Where the samples are, or a mapping by argument name in which None passes an argument whole.
        min_batch: The smallest piece. Without it, or "split" in `rungs`, the batch is never split.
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
    return GuardOrDecorator(options)


class GuardOrDecorator:
    """What `oom_guard` returns: a decorator, and a context manager."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._guard: Guard | None = None
        self._blocks: dict[int, list[AbstractContextManager[None]]] = {}

    def __call__(self, function: Callable[P, R]) -> Guarded[P, R]:
        return Guarded(function, self.options)

    def __enter__(self) -> None:
        if refused := needs_a_function(self.options):
            raise UsageError(
                f"`with oom_guard():` never runs your code twice, so it can't use {' or '.join(refused)}. Leave that "
                "out, or put one batch's work in a function, and decorate that with @oom_guard(...)."
            )
        self._guard = self._guard or Guard("The guarded block", self.options)
        blocks, block = self._blocks.setdefault(threading.get_ident(), []), self._guard.around_a_loop()
        block.__enter__()
        blocks.append(block)

    def __exit__(self, *error: Any) -> None:
        self._blocks[threading.get_ident()].pop().__exit__(*error)


class Runner:
    """Runs the calls of one function: once, or in as many attempts as the options allow."""

    def __init__(self, name: str, options: Options) -> None:
        self.guard = Guard(name, options)
        self.knowledge = Knowledge(name, options)
        self._calls = once.Calls(self.guard)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the plans mean anything in a copy, or in another process."""
        return Runner, (self.guard.name, self.guard.options), self.guard.plans.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.guard.plans.load_state_dict(state)

    @eager
    def run(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        code: Callable[..., Any] | None = None,
        state: Sequence[object] = (),
    ) -> Any:
        """`code` is the user's function, if `function` only wraps that. `state` adds to the options'."""
        options, code = self.guard.options, code or function
        # Inside another adapting guard's step, the outer guard owns the phases, and adapts for both.
        if (outer := current_run()) is not None and (torch.is_grad_enabled() or not options.adapts):
            check_nested(self.guard.name, options, outer.options)
            with self.guard.watching():
                return function(*args, **kwargs)
        if options.adapts:
            return self.call(self.guard, self.knowledge, function, signature, args, kwargs, code, state).run()
        owner = owner_of(code)
        networks = (*options.modules, owner) if isinstance(owner, nn.Module) else options.modules
        task = functools.partial(function, *args, **kwargs)
        return self._calls.run(task, (args, kwargs), networks, resolve(options.state, code))

    @staticmethod
    def call(
        guard: Guard,
        knowledge: Knowledge,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        code: Callable[..., Any],
        state: Sequence[object] = (),
    ) -> Call:
        options = guard.options
        batch = Batch(signature, args, kwargs, options)
        scope = Scope(code, options.modules, batch.by_name(), [*resolve(options.state, code), *state])
        return Call(guard, knowledge, function, batch, scope)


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
        self._runner = Runner(getattr(function, "__name__", type(function).__name__), options)
        self._plans = self._runner.guard.plans
        # Kept here and not on the instances, which then pickle and copy as before.
        self._instances: dict[int, Guarded[..., R]] = {}

    @property
    def plan(self) -> Plan:
        """How batches like the latest are run: `micro_batch`, `recompute`, `offload`, `resolution` and `tile`."""
        return self._plans.plan

    def hold(self) -> AbstractContextManager[None]:
        """Keep the resolution and the crop's window fixed, for history that is carried between calls."""
        return self._plans.hold()

    def rehearse(self, *args: Any, **kwargs: Any) -> Rehearsal:
        """Run this batch plainly and on each rung, compare the outcomes, and put everything back.

        It answers "will it fit, what will it cost, and is it the same?" before a long run starts, and so
        whether to allow a split::

            print(train_step.rehearse(x, real))
        """
        if self._is_method and args:
            return self._for(args[0]).rehearse(*args[1:], **kwargs)
        return self._rehearse(None, *args, **kwargs)

    def _rehearse(self, instance: object, /, *args: Any, **kwargs: Any) -> Rehearsal:
        self._signature.bind(*args, **kwargs)
        function = self._function if instance is None else MethodType(self._function, instance)
        return rehearse(
            self._runner.guard.name,
            self._options,
            lambda guard, knowledge: Runner.call(
                guard, knowledge, function, self._signature, args, kwargs, function
            ),
        )

    def state_dict(self) -> dict[str, Any]:
        """The plan and its history, in plain values that load with `weights_only=True`."""
        return self._plans.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._plans.load_state_dict(state)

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
        if self._instance is not None:
            return self._runner.run(MethodType(self._function, args[0]), self._signature, args[1:], kwargs)
        if self._is_method and args:  # called through the class, or through another decorator
            return self._for(args[0])(*args, **kwargs)
        return self._runner.run(self._function, self._signature, args, kwargs)


class _GuardedMethod(Guarded[..., R]):
    """The guard of one instance's method. It refers to the instance weakly, so that it can be collected."""

    @property
    def rehearse(self) -> Callable[..., Rehearsal]:
        # Take hold of the instance now: in `Model().step.rehearse(x)`, nothing else does by the time of the call.
        return functools.partial(self._rehearse, self._instance and self._instance())
