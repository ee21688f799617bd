"""What the guards share: being a context manager and a decorator."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import torch

from safetrain._errors import SafeTrainError, UsageError
from safetrain._memory.torch_calls import eager
from safetrain._torch.guard_hooks import F, context_decorator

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
