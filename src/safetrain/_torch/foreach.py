"""torch's private short cuts: operations on lists of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

norms: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
multiply_: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
flatten: Callable[[list[Tensor]], Tensor] = (
    torch._C._nn.flatten_dense_tensors
)  # 4 times as fast as cat of views
copy_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
