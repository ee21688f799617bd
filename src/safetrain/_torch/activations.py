"""What the memory mechanisms need to know about tensors and graph nodes."""

from __future__ import annotations

from torch import Tensor


def version(tensor: Tensor) -> int:
    """How often the tensor, or any view of it, has been changed in place."""
    return tensor._version


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
