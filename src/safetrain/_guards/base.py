"""What the guards share: being a context manager and a decorator, and seeing each torch call."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from safetrain._errors import SafeTrainError, UsageError
from safetrain._patch import Patch
from safetrain._threads import Inherited
from safetrain._torch.calls import UserCodeMode, eager
from safetrain._torch.guard_hooks import F, backward_id, context_decorator
from safetrain._warn import user_frames

Report = Callable[[SafeTrainError], None]


def fail(finding: SafeTrainError) -> None:
    """The guards' `Report`. Code that only records findings passes its own."""
    raise finding


class Scope:
    """A context manager and decorator that can be reused, nested in itself, shared by threads and pickled."""

    def __init__(self) -> None:
        self._entered: dict[int, list[AbstractContextManager[object]]] = {}

    def _context(self, outermost: bool) -> AbstractContextManager[object]:
        raise NotImplementedError

    @eager
    def __enter__(self) -> Self:
        thread = threading.get_ident()
        context = self._context(outermost=thread not in self._entered)
        context.__enter__()
        self._entered.setdefault(thread, []).append(context)
        return self

    @eager
    def __exit__(self, *error: object) -> None:
        thread = threading.get_ident()
        context = self._entered[thread].pop()
        if not self._entered[thread]:
            del self._entered[thread]
        context.__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        name = type(self).__name__
        if isinstance(function, torch.nn.Module | type) or not callable(function):
            raise UsageError(
                f"{name}(...) decorates a function, but got {kind_of(function)}. "
                f"Put the call inside `with {name}(...):` instead."
            )
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"{name}(...) can't decorate an async function: it would cover other tasks' code as well. "
                f"Use `with {name}(...):` around a stretch that doesn't await."
            )
        return context_decorator(lambda: self, function)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_entered": {}}


def kind_of(value: object) -> str:
    """Names a wrong argument without printing it."""
    return (
        f"the class {value.__name__}"
        if isinstance(value, type)
        else f"a value of type {type(value).__name__}"
    )


_WATCHES: Inherited[tuple[UserCodeMode, ...]] = Inherited(())


@contextmanager
def watching(watch: UserCodeMode) -> Iterator[None]:
    """Enter `watch` on this thread and on those that DataParallel starts from it."""
    with _WATCHES.holding((*_WATCHES.get(), watch)), _INTO_THREADS, watch:
        yield


def _run_watched(watches: Sequence[UserCodeMode], replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for watch in watches:
            if watch not in _WATCHES.get():  # A lone replica runs on the caller's thread.
                stack.enter_context(watching(watch))
        return replica(*args, **kwargs)


def _parallel_apply(self: nn.Module, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any) -> Any:
    watches = _WATCHES.get()
    watched = [partial(_run_watched, watches, replica) for replica in replicas] if watches else replicas
    return _INTO_THREADS.original(self, watched, inputs, kwargs)


# A function mode covers one thread, and DataParallel starts one for each replica.
_INTO_THREADS: Patch = Patch(nn.DataParallel, "parallel_apply", _parallel_apply)


class CallGuard(Scope):
    """Checks the torch calls of the steps that are due. A step is one outermost entry or decorated call."""

    def __init__(self, *misplaced: object, first: int | None = None, every: int | None = None) -> None:
        super().__init__()
        name = type(self).__name__
        if misplaced:
            raise UsageError(
                f"{name} takes only keywords. Write `with {name}():`, `@{name}()` "
                f"or `{name}(first=10, every=100)`."
            )
        for keyword, value, least in ("first", first, 0), ("every", every, 1):
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
                raise UsageError(
                    f"{name}'s {keyword}= is a number of steps, {least} or more, but got {value!r}."
                )
        self._first, self._every = first, every
        self._steps = 0

    def _due(self, step: int) -> bool:
        """Whether to check this step, counting from 1."""
        if self._first is None:
            return (step - 1) % (self._every or 1) == 0
        return step <= self._first or (self._every is not None and (step - self._first) % self._every == 0)

    def _context(self, outermost: bool) -> AbstractContextManager[object]:
        # In a backward pass this is a checkpoint's second run of a step that has been counted.
        if not outermost or backward_id() is not None:
            return nullcontext()
        self._steps += 1
        return self._checking() if self._due(self._steps) else nullcontext()

    def _checking(self) -> AbstractContextManager[object]:
        raise NotImplementedError


def call_name(func: Callable[..., Any]) -> str:
    """`add` for `torch.add`, `Tensor.add` and `torch.ops.aten.add.Tensor` alike."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


# Where the code that torch.compile generates says it comes from. It has no module name to tell it by.
_GENERATED = ("<eval_with_key>", os.path.dirname(torch.__file__) + os.sep)


def at_user_line() -> str:
    frame = next((f for f in user_frames() if not f.f_code.co_filename.startswith(_GENERATED)), None)
    return "at an unknown line" if frame is None else f"at {frame.f_code.co_filename}:{frame.f_lineno}"
