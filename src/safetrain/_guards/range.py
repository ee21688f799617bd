"""The range check before every call that a bad value would make kill the CUDA context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._guards.calls import CallGuard, CallWatch, innermost_report
from safetrain._guards.range_rules import RULES, Bounds, CallArguments, limit_fault, range_faults
from safetrain._memory.torch_calls import eager
from safetrain._torch.guard_hooks import never_compile_alone


@torch.library.custom_op("safetrain::in_range", mutates_args=())
def _in_range(
    values: Tensor, name: str, role: str, low: int, high: int, ignore: int | None, dim: int | None
) -> Tensor:
    """The check as an operator in a compiled graph. The guarded call takes its result, and so runs after it."""
    if (finding := limit_fault(name, Bounds(values, role, low, high, ignore, dim))) is not None:
        innermost_report(RangeWatch)(finding)
    return values.clone()


_in_range.register_fake(lambda values, *limit: torch.empty_like(values))
_in_range.register_autograd(lambda context, gradient: (gradient, *[None] * 6))
_in_range.register_vmap(lambda info, dims, *args: (_in_range(*args), dims[0]))


def _replace(value: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(value, (list, tuple)):
        items = [_replace(item, old, new) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return new if isinstance(value, Tensor) and value is old else value


class RangeWatch(CallWatch):
    @never_compile_alone
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func not in RULES:
            return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            name, rule = RULES[func]
            for values, role, low, high, ignore, dim in rule(CallArguments(args, kwargs)):
                checked = _in_range(values, name, role, low, high, ignore, dim)
                args = _replace(args, values, checked)
                kwargs = {key: _replace(value, values, checked) for key, value in kwargs.items()}
        else:
            self._judge(func, args, kwargs)
        return func(*args, **kwargs)

    @eager
    def _judge(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for finding in range_faults(func, args, kwargs):
            self.report(finding)


class range_guard(CallGuard):
    """Raise `RangeError` before a scatter, gather, index, embedding, one-hot, class loss or BCE goes wrong.

    A context manager and a decorator. Each check waits for the device: `first=n` checks only the first n
    steps, and `every=k` every k-th after those. A step is one outermost entry or decorated call, so make the
    guard once, outside the loop.
    """

    _watch = RangeWatch
