"""The device check on every torch call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from safetrain._guards.calls import CallGuard, CallWatch, at_user_line
from safetrain._guards.device_rules import call_operands, device_fault, devices_of, never_mixes
from safetrain._guards.operands import listing
from safetrain._memory.torch_calls import eager
from safetrain._torch.guard_hooks import never_compile_alone


class DeviceWatch(CallWatch):
    @never_compile_alone
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):  # x.shape, x.relu() and so on
            return func(*args)
        compiling = torch.compiler.is_compiling()
        # In compiled code, only a certain fault is worth a graph break. The compiler finds the others itself.
        dims = 1 if compiling else 0
        mixed = len(devices_of(kwargs.values(), devices_of(args, [], dims), dims)) > 1
        if mixed and (not compiling or never_mixes(func)):
            return self._judge(func, args, kwargs)
        return func(*args, **kwargs)

    @eager
    def _judge(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (finding := device_fault(func, args, kwargs)) is not None:
            self.report(finding)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "device" in str(error) and not hasattr(error, "__notes__"):
                operands = listing(call_operands(func, args, kwargs))
                error.add_note(f"safetrain: the operands of this call, {at_user_line()}, were:\n{operands}")
            raise


class device_guard(CallGuard):
    """Raise `DeviceError` before any torch call whose operands are on different devices.

    A context manager and a decorator. `first=n` checks only the first n steps, and `every=k` every k-th
    after those. A step is one outermost entry or decorated call, so make the guard once, outside the loop.
    """

    _watch = DeviceWatch
