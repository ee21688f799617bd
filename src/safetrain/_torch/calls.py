"""Reads the calls that a `TorchFunctionMode` sees, and keeps torch.compile out of our own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.overrides import TorchFunctionMode

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Any]

BACKWARD_PASSES: frozenset[Function] = frozenset(
    {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
)

_CONTAINERS = (tuple, list, dict)


def name_of(func: Function) -> str:
    return getattr(func, "__name__", "")


def leaves(values: Iterable[object]) -> list[object]:
    """Everything in nested tuples, lists and dicts."""
    found: list[object] = []
    for value in values:
        if isinstance(value, _CONTAINERS):
            found += leaves(value.values() if isinstance(value, dict) else value)
        else:
            found.append(value)
    return found


def tensors_in(*values: object) -> list[Tensor]:
    """The distinct tensors among the leaves, in order."""
    return list({id(leaf): leaf for leaf in leaves(values) if isinstance(leaf, Tensor)}.values())


def substitute(value: Any, by_id: Mapping[int, object]) -> Any:
    """A copy of nested tuples, lists and dicts with some leaves replaced."""
    if isinstance(value, dict):
        return {key: substitute(item, by_id) for key, item in value.items()}
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [substitute(item, by_id) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return by_id.get(id(value), value)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is an ordinary array with a storage, whose size is `nbytes`."""
    if type(tensor) is Parameter:  # the usual case, for every weight in every step
        return tensor.layout is torch.strided and not tensor.is_nested
    if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    try:
        tensor.untyped_storage()
    except RuntimeError:  # as under vmap
        return False
    return not hasattr(tensor, "device_mesh")  # any operation on a DTensor may involve other ranks


def eager(function: F) -> F:
    """Keep torch.compile out of a function."""
    return torch.compiler.disable(function)


def constant(function: F) -> F:
    """Have torch.compile run a function once, as it traces, and keep the result."""
    return torch.compiler.assume_constant_result(function)


class UserCodeMode(TorchFunctionMode):
    """A mode that is there for the user's calls. Ours and an optimizer's are most of a small step's, and go unseen."""

    def step_failed(self, error: RuntimeError, optimizers: Sequence[Any]) -> None:
        """One of these optimizers may have raised `error` while the mode was off the stack."""


@contextmanager
def without_user_code_modes(optimizers: Sequence[Any] = ()) -> Iterator[None]:
    """Take those off the top of this thread's stack. Anybody else's mode stays, and so do all below it."""
    taken: list[UserCodeMode] = []
    try:
        while isinstance(mode := torch.overrides._get_current_function_mode(), UserCodeMode):
            torch.overrides._pop_mode()
            taken.append(mode)
        yield
    except RuntimeError as error:
        for mode in taken if optimizers else ():
            mode.step_failed(error, optimizers)
        raise
    finally:
        for mode in reversed(taken):
            torch.overrides._push_mode(mode)
