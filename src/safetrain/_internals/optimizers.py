"""Steps an optimizer without the wrapper that torch puts around `step`, when that has nothing to do."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_WRAPPER = Optimizer.profile_hook_step(print).__code__
_profiling = torch._C._autograd._profiler_enabled


def step(optimizer: Any) -> None:
    """`optimizer.step()`. The wrapper runs hooks, and makes a profiler's label at a tenth of a tiny step's time."""
    method = optimizer.step
    idle = not (
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or _profiling()
    )
    if (
        idle
        and getattr(method, "__code__", None) is _WRAPPER
        and getattr(method, "__self__", None) is optimizer
    ):
        method.__wrapped__(optimizer)
    else:
        method()


def was_building_state(error: BaseException) -> bool:
    """Whether one of torch's optimizers failed while it made the state for a group, which it then hadn't touched."""
    return any(
        frame.f_code.co_name == "_init_group"
        and str(frame.f_globals.get("__name__")).startswith("torch.optim.")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
