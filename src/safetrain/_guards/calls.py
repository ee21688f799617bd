"""The one function mode that shows each torch call to `device_guard` and `range_guard`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor

from safetrain._errors import SafeTrainError
from safetrain._guards.base import Report, at_user_line, fail, watching
from safetrain._guards.cat import listing
from safetrain._guards.device_rules import call_operands, device_fault, never_mixes
from safetrain._guards.placement import placement_faults
from safetrain._guards.range_rules import RULES, range_faults, with_checks_in_the_graph
from safetrain._patch import Patch
from safetrain._torch.calls import UserCodeMode, eager
from safetrain._torch.guard_hooks import (
    current_function_mode,
    never_compile_alone,
    tensors_among,
)


class CallCheckMode(UserCodeMode):
    """While entered, judges torch calls before they run, and hands each finding to `report`."""

    def __init__(self, report: Report = fail, *, devices: bool = True, ranges: bool = False) -> None:
        self.report, self.devices, self.ranges = report, devices, ranges

    @never_compile_alone
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.ranges and func in RULES:
            if torch.compiler.is_compiling():
                args, kwargs = with_checks_in_the_graph(func, args, kwargs)
            else:
                self._judge_ranges(func, args, kwargs)
        if not self.devices:
            return func(*args, **kwargs)
        # This runs for every call, so the usual case calls nothing of ours: one device, and no list but a stride.
        home = None
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                if home is None:
                    home = value.device
                elif value.device != home:
                    break
            elif isinstance(value, (list, tuple)) and not (
                len(value) == 2 and type(value[0]) is int is type(value[1])
            ):
                break
        else:
            return func(*args, **kwargs)
        # In compiled code, only a certain fault is worth a graph break. The compiler finds the others itself.
        compiling = torch.compiler.is_compiling()
        devices = [each.device for each in tensors_among((args, kwargs)) if not compiling or each.dim()]
        if any([device != devices[0] for device in devices]) and (not compiling or never_mixes(func)):  # noqa: C419
            return self._call_across_devices(func, args, kwargs)
        return func(*args, **kwargs)

    @eager
    def _judge_ranges(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for finding in range_faults(func, args, kwargs):
            self.report(finding)

    @eager
    def _call_across_devices(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if (finding := device_fault(func, args, kwargs)) is not None:
            self.report(finding)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "device" in str(error) and not hasattr(error, "__notes__"):
                operands = listing(call_operands(func, args, kwargs))
                error.add_note(f"safetrain: the operands of this call, {at_user_line()}, were:\n{operands}")
            raise

    def step_failed(self, error: RuntimeError, optimizers: Sequence[Any]) -> None:
        """A checkpoint that was loaded before the model moved leaves the optimizer's state behind."""
        if self.devices and "device" in str(error) and not isinstance(error, SafeTrainError):
            homes = {p.device for each in optimizers for group in each.param_groups for p in group["params"]}
            for finding in placement_faults(optimizers, homes):
                self.report(finding)


def checking(what: Literal["devices", "ranges"]) -> AbstractContextManager[object]:
    """Each mode on torch's stack slows every call, so a guard inside another shares that one's."""
    if type(outer := current_function_mode()) is CallCheckMode:
        return Patch(outer, what, True)
    return watching(CallCheckMode(devices=what == "devices", ranges=what == "ranges"))
