"""The range check before every call that a bad value would make kill the CUDA context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from safetrain._guards.calls import CallGuard, CallWatch
from safetrain._guards.range_rules import RULES, range_faults


class RangeWatch(CallWatch):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in RULES:
            for finding in range_faults(func, args, kwargs):
                self.report(finding)
        return func(*args, **kwargs)


class range_guard(CallGuard):
    """Raise `RangeError` before a scatter, gather, index, embedding, one-hot, class loss or BCE gets a bad value.

    A context manager and a decorator. Each check waits for the device: `first=n` checks only the first n steps,
    and `every=k` every k-th after those. A step is one outermost entry or decorated call, so make the guard
    once, outside the loop.
    """

    _watch = RangeWatch
