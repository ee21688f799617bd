"""Holds a tensor for a later backward pass.

Saved-tensor hooks turn off autograd's own check for changes in place, so every holder here makes that check.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from safetrain._errors import FreedGraphError, StaleGraphError
from safetrain._packed import Packed
from safetrain._threads import Inherited
from safetrain._torch.activations import version
from safetrain._torch.modes import without_dispatch


class Kept(Packed):
    """A tensor that stays where it is."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._version = tensor._version
        # A node that held its own output, and through it itself, would never be freed.
        self._tensor: Tensor | None = tensor if tensor.is_leaf else alias(tensor)

    def unpack(self) -> Tensor:
        if self._tensor is None:
            raise freed()
        if self._tensor._version != self._version:
            raise changed(self._tensor.dtype, self._tensor.shape)
        return self._tensor

    def peek(self) -> Tensor | None:
        return self._tensor if self._tensor is not None and version(self._tensor) == self._version else None

    def isolate(self) -> None:
        """Take a copy, since the original is about to change. An earlier change stays an error."""
        if self._tensor is not None and version(self._tensor) == self._version:
            self._tensor = self._tensor.detach().clone()
            self._version = version(self._tensor)

    def release(self) -> None:
        self._tensor = None


def alias(tensor: Tensor) -> Tensor:
    """`detach`, without the trip through the watch."""
    if type(tensor) is not Tensor:
        return tensor.detach()
    with without_dispatch():
        return tensor.detach()


Keep = Callable[[Tensor], Kept]

# How tensors are being kept. Only the innermost hooks run, so recomputing finds offloading's here.
KEEP: Inherited[Keep] = Inherited(Kept)


def freed() -> FreedGraphError:
    return FreedGraphError(
        "Trying to backward through the graph a second time: gan_step has freed this part of it. "
        "Give both losses to one gan_step call, or run the forward pass again."
    )


def changed(dtype: torch.dtype, shape: Sequence[int]) -> StaleGraphError:
    return StaleGraphError(
        f"A {dtype} tensor of shape {list(shape)} that this backward pass needs has been modified "
        "by an inplace operation since the forward pass. If it is a weight, step its optimizer after the "
        "backward pass; otherwise change a copy: `x = x.clone()`."
    )
