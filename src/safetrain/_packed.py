"""What safetrain's own saved-tensor hooks put in a graph, so that `gan_step` can free it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any


class Packed(ABC):
    """Stands in a graph node for one tensor that its backward pass needs."""

    __slots__ = ()

    @abstractmethod
    def peek(self) -> Any:
        """The tensor, if it is at hand and unchanged. Or else None."""

    @abstractmethod
    def release(self) -> None:
        """Drop every reference through which this keeps tensors alive. It won't be unpacked again."""
