"""Findings that stand only if an optimizer goes on to use a gradient.

A plain `g_loss.backward()` fills D's `.grad` too. With D in eval mode, that is no fault if the gradient is
cleared before D steps, and only the step can tell.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from safetrain._patch import LOCK
from safetrain._torch.calls import eager
from safetrain._torch.guard_hooks import (
    backward_id,
)
from safetrain._torch.optimizers import before_steps


class _Pending:
    """Follows one parameter's `.grad` from the backward pass that tainted it."""

    def __init__(self, parameter: Tensor, report: Callable[[], None]) -> None:
        self.key, self.parameter, self.report = id(parameter), weakref.ref(parameter), report
        self.backward = backward_id()
        self.never_zeroed: Tensor | bool = True  # A tensor, so that only the step waits for the device.
        self.hook = parameter.register_hook(self._before_accumulating)

    def _before_accumulating(self, gradient: Tensor) -> None:
        parameter = self.parameter()
        if parameter is None or backward_id() == self.backward:
            return
        if parameter.grad is None:
            tidy()
        else:
            self.never_zeroed = parameter.grad.any() & self.never_zeroed

    def is_cleared(self) -> bool:
        parameter = self.parameter()
        just_added = self.backward is not None and backward_id() == self.backward
        return parameter is None or (parameter.grad is None and not just_added)

    def drop(self) -> None:
        self.hook.remove()
        _PENDING.pop(self.key, None)


_PENDING: dict[int, _Pending] = {}
_STEP_HOOK: list[ExitStack] = []


def report_if_stepped(parameter: Tensor, report: Callable[[], None]) -> None:
    """From inside a backward pass: call `report` before a step that would use what it adds to `parameter.grad`."""
    with LOCK:
        if id(parameter) in _PENDING:
            _PENDING[id(parameter)].drop()
        _PENDING[id(parameter)] = _Pending(parameter, report)
        if not _STEP_HOOK:
            _STEP_HOOK.append(ExitStack())
            _STEP_HOOK[0].enter_context(before_steps(_before_step))


def tidy() -> None:
    """Forget gradients that are gone."""
    with LOCK:
        for pending in list(_PENDING.values()):
            if pending.is_cleared():
                pending.drop()
        if _STEP_HOOK and not _PENDING:
            _STEP_HOOK.pop().close()


@eager
def _before_step(
    optimizer: Optimizer, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _judge(optimizer)
        return None

    def judged() -> Any:  # The closure makes the gradients that this step uses.
        loss = closure()
        _judge(optimizer)
        return loss

    return ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})


def _judge(optimizer: Optimizer) -> None:
    reports = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            pending = _PENDING.get(id(parameter))
            if pending is not None and id(pending.parameter()) == id(parameter):
                pending.drop()
                if parameter.grad is not None and parameter.grad.any() & pending.never_zeroed:
                    reports.append(pending.report)
    for report in reports:
        report()
