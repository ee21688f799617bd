"""One kernel launch for a whole list of tensors, and hiding a function from the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

norms: Callable[..., list[Tensor]] = torch._foreach_norm  # type: ignore[assignment]
multiply_: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
copy_: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_

# Unlike torch.compiler.disable, this doesn't import the compiler until the first call.
uncompiled = torch._disable_dynamo
