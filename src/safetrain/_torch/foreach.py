"""torch's private short cuts: operations on lists of tensors, and a quick way to keep the compiler out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

norms: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
multiply_: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
flatten: Callable[[list[Tensor]], Tensor] = torch._C._nn.flatten_dense_tensors
copy_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, but it imports nothing, and costs nothing outside compiled code."""
    disabled = torch._disable_dynamo(function)
    tracing, compiler = (
        torch.compiler.is_dynamo_compiling,
        torch._C._dynamo.eval_frame.get_eval_frame_callback,
    )

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if tracing() or compiler() else function)(*args, **kwargs)

    return call
