"""Small things that torch has no public call for: tensors' versions, lists of tensors, and this build's GPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of it, has been changed in place."""
    return tensor._version


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


norms: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
multiply_: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
flatten: Callable[[list[Tensor]], Tensor] = (
    torch._C._nn.flatten_dense_tensors
)  # 4 times as fast as cat of views
copy_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_


def architectures() -> list[str]:
    """Names like `sm_86` and `compute_90`. On older torch, `get_arch_list` is empty without a GPU."""
    if torch.version.cuda is None:
        return []
    return (torch._C._cuda_getArchFlags() or "").split()
