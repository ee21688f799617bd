"""Refuses an optimizer whose step would fail halfway, or ruin the weights, although the gradient is sound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, SparseAdam

from safetrain._errors import UnsupportedError, UsageError
from safetrain._step.gradients import Gradients
from safetrain._step.optimizers import OptimizerAdapter

# A schedule that ends at zero may miss it by rounding. In float32, that can be this share of the rate it began with.
_ROUNDING = 1e-5
_ROUNDING_AT_LEAST = 1e-12

# These keep their state in the weights' dtype, and divide by `eps` where that state is zero.
_DIVIDE_BY_EPS = (Adam, AdamW, Adamax, NAdam, RAdam, SparseAdam, RMSprop, Adagrad)
_SMALLEST_FLOAT16 = torch.finfo(torch.float16).smallest_normal


def check_settings(adapter: OptimizerAdapter, found: Gradients, fetched: Mapping[int, float]) -> None:
    """Raise unless each parameter group can take a step on these gradients.

    `fetched` has the learning rates that are on an accelerator, by id, if the phase has waited for them.
    """
    optimizer, name = adapter.optimizer, adapter.record.name
    for index, group in enumerate(optimizer.param_groups):
        rate = _number(group.get("lr"), fetched)
        if not 0 <= rate < math.inf and not _is_rounding(rate, group, optimizer.defaults):
            effect = "climb the loss" if -math.inf < rate < 0 else "ruin the weights"
            raise UsageError(
                f"{name!r}: the learning rate of parameter group {index} is {rate:.3g}, so a step would {effect}. "
                "Check the scheduler, and print(group['lr']). A linear decay goes below zero when it runs past its "
                "last epoch, or when a resumed run counts the starting epoch twice: use max(0, ...)."
            )
        if (
            isinstance(optimizer, _DIVIDE_BY_EPS)
            and group.get("eps", 1) < _SMALLEST_FLOAT16
            and any(p.dtype is torch.float16 and id(p) in found for p in group["params"])
        ):
            raise UnsupportedError(
                f"{name!r}: {type(optimizer).__name__} would write NaN or huge values into float16 weights, because "
                f"its eps of {group['eps']:g} and the squares of small gradients round to zero in float16. Keep the "
                "weights in float32: remove .half(), run the forward pass under torch.autocast, and pass "
                "scaler=torch.amp.GradScaler(). Or use .bfloat16() in place of .half()."
            )


def _number(rate: Any, fetched: Mapping[int, float]) -> float:
    """The rate as a float. It is 0 for an optimizer that has none, and for a tensor that can't be read for free."""
    if isinstance(rate, Tensor):
        return rate.item() if rate.is_cpu and rate.numel() == 1 else fetched.get(id(rate), 0.0)
    return float(rate) if isinstance(rate, (float, Real)) else 0.0


def _is_rounding(rate: float, group: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    first = _number(group.get("initial_lr", defaults.get("lr")), {})
    return -max(_ROUNDING_AT_LEAST, _ROUNDING * first) < rate < 0


def check_layouts(adapter: OptimizerAdapter, found: Gradients) -> None:
    """Refuse sparse gradients for a dense optimizer, and the reverse. torch finds out only inside `step`."""
    optimizer = adapter.optimizer
    if isinstance(optimizer, SparseAdam):
        wrong = not all(gradient.is_sparse for gradient in found.values())
    else:
        torchs_own = type(optimizer).__module__.startswith("torch.optim.")
        wrong = torchs_own and not isinstance(optimizer, SGD | Adagrad)
    if wrong:
        raise UnsupportedError(
            f"{adapter.record.name!r}: {type(optimizer).__name__} can't take these gradients. Give sparse embeddings "
            "to SparseAdam and the other layers to Adam, and list both: (loss, [opt_sparse, opt_dense])."
        )
