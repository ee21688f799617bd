"""`mode_guard` and `evaluating`: their arguments, and their use on a module's method."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, cast

from torch import nn

from safetrain._errors import UsageError
from safetrain._guards.base import Scope, kind_of
from safetrain._guards.mode_flags import in_eval_mode
from safetrain._guards.mode_hooks import guarding
from safetrain._guards.mode_rules import (
    ModeWatch,
)
from safetrain._torch.guard_hooks import F


def _modules(values: Iterable[object], taker: str, usage: str) -> list[nn.Module]:
    modules = []
    for value in values:
        if isinstance(value, nn.Module):
            modules.append(value)
        elif isinstance(value, Iterable) and not isinstance(value, str) and not hasattr(value, "shape"):
            modules += _modules(value.values() if isinstance(value, dict) else value, taker, usage)
        else:
            raise UsageError(f"{taker} takes modules, but got {kind_of(value)}. Write {usage}.")
    return modules


class _ModuleScope(Scope):
    """A scope over some modules. On a module's method, with none named, it covers `self`."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        name = type(self).__name__
        self._usage = f"`with {name}(G, D):` or `@{name}(G, D)`"
        self._modules = _modules(modules, name, self._usage)

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        raise NotImplementedError

    def _context(self, outermost: bool) -> AbstractContextManager[object]:
        if not self._modules:
            raise UsageError(
                f"{type(self).__name__} got no modules, and isn't on a module's method. Write {self._usage}."
            )
        return self._over(self._modules)

    def __call__(self, function: F) -> F:
        decorated = super().__call__(function)
        if self._modules:
            return decorated

        @functools.wraps(function)
        def method(*args: Any, **kwargs: Any) -> Any:
            if not args or not isinstance(args[0], nn.Module):
                return decorated(*args, **kwargs)  # Raises the error that says what is missing.
            scope = object.__new__(type(self))
            vars(scope).update(self.__getstate__(), _modules=[args[0]])
            return scope(function)(*args, **kwargs)

        return cast(F, method)


class mode_guard(_ModuleScope):
    """Judge the mode that each layer of these modules was in at forward time. A context manager and a decorator.

    - An RNN that runs in eval mode with gradients on is made differentiable for cuDNN, with the same numbers.
    - A backward pass that trains a part whose BatchNorm, dropout layer or spectral norm ran in eval mode
      raises `ModeError`. A gradient that only passes through a part is no fault.
    - The `frozen` parts are held in eval mode, whoever calls `train()`, and may be trained that way.

    It sees modules that are called as `module(x)`, and not `module.forward(x)`, TorchScript or `F.dropout`. If a part
    returns no tensor, even in a container, it misses compiled code, and dropout on the part's input with no layer
    after it. Give it the module that `torch.compile` returned: given the inner one, it breaks the graph at a trainable
    layer in eval mode, and misses graphs that were compiled earlier. With a reentrant checkpoint, keep `backward`
    inside the guard. A guarded model is pickled and copied without the guard.

    Example:
        A model that validation left in eval mode::

            G.eval()
            with mode_guard(G, frozen=[G.backbone]):
                loss = G(z).mean()
            loss.backward()  # ModeError: Generator.norm (BatchNorm2d) ran in eval mode at train.py:3, so ...

    Args:
        modules: The networks to watch. On a module's method the default is `self`.
        frozen: Parts of them that are meant to stay in eval mode.
    """

    _watch: ClassVar[ModeWatch] = ModeWatch()

    def __init__(self, *modules: nn.Module, frozen: nn.Module | Iterable[nn.Module] = ()) -> None:
        super().__init__(*modules)
        self._frozen = _modules([frozen], "mode_guard's frozen=", "frozen=[G.backbone]")

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        return guarding(modules, self._frozen, self._watch)


class evaluating(_ModuleScope):
    """Eval mode and no gradients; afterwards each submodule has its own flag back. Also a decorator.

    Example:
        Sampling in the middle of training::

            with evaluating(G):
                samples = G(fixed_noise)
            assert G.training  # and a BatchNorm that was in eval mode still is

    Args:
        modules: The networks to put in eval mode. On a module's method the default is `self`.
    """

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        return in_eval_mode(modules)
