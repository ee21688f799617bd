"""What the memory mechanisms need to know about tensors and graph nodes."""

from __future__ import annotations

import math
import sys
from typing import Any

from torch import Tensor


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of it, has been changed in place."""
    return tensor._version


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def gradient_bytes(node: Any, index: int) -> int:
    """The size of the gradient that a graph node takes in this position; 0 if it has no fixed shape."""
    try:
        expected = node._input_metadata[index]
        return math.prod(expected.shape) * expected.dtype.itemsize
    except (AttributeError, RuntimeError):
        return 0


def graphs_compiled() -> int:
    """How many graphs `torch.compile` has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else utils.counters["stats"]["unique_graphs"]
