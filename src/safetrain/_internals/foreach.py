"""torch's private short cuts: operations on lists of tensors, and two quick ways to deal with its modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

norms: Callable[..., tuple[Tensor, ...]] = torch._foreach_norm
multiply_: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
flatten: Callable[[list[Tensor]], Tensor] = torch._C._nn.flatten_dense_tensors
copy_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_

in_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled

# Unlike torch.compiler.disable, this doesn't import the compiler until the first call.
uncompiled = torch._disable_dynamo
