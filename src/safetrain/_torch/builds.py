"""What this build of torch was compiled for."""

from __future__ import annotations

import torch


def architectures() -> list[str]:
    """Names like `sm_86` and `compute_90`. On older torch, `get_arch_list` is empty without a GPU."""
    if torch.version.cuda is None:
        return []
    return (torch._C._cuda_getArchFlags() or "").split()
