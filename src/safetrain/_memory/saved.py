"""What autograd keeps in place of each tensor that it saves for the backward pass.

Saved-tensor hooks turn off autograd's own check for changes in place, so that check is made here.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._errors import FreedGraphError, StaleGraphError
from safetrain._torch import storages
from safetrain._torch.nodes import Packed
from safetrain._torch.shortcuts import version


class Saved(Packed):
    __slots__ = ("__weakref__", "hold", "layer", "outline", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.version = version(tensor)
        # A node that held its own output, and through it itself, would never be freed. Any other tensor is kept
        # itself, as autograd keeps it, so that an assignment to its `.data` counts.
        if storages.may_be_own_output(tensor):
            tensor = storages.alias(tensor) if type(tensor) is Tensor else tensor.detach()
        self.tensor: Tensor | None = tensor
        self.outline: tuple[Any, ...] | None = None
        """Once the tensor has been let go, how it lay in its storage."""
        self.hold: Any = None
        self.layer = 0

    def unpack(self) -> Tensor:
        if (tensor := self.tensor) is not None:
            if version(tensor) != self.version:
                raise _changed(tensor.dtype, tensor.shape)
            return tensor
        if self.outline is None:
            raise FreedGraphError(
                "Trying to backward through the graph a second time: gan_step has freed this part of it. "
                "Give both losses to one gan_step call, or run the forward pass again."
            )
        is_stale, dtype, *layout = self.outline
        if is_stale:
            raise _changed(dtype, layout[1])
        return storages.view_of(self.hold.store.obtain(self.hold), dtype, *layout)

    def peek(self) -> Tensor | None:
        return self.tensor if self.tensor is not None and version(self.tensor) == self.version else None

    def release(self) -> None:
        self.tensor = self.hold = self.outline = None

    def is_released(self) -> bool:
        return self.tensor is None and self.outline is None


def let_go(saved: Sequence[Saved], storage: torch.UntypedStorage) -> bool:
    """Have these keep only the outlines of their tensors, if nothing else holds the storage. Say whether they did.

    Moving a storage that the script still holds would free nothing. One that it doesn't hold can't change any more.
    """
    originals = []
    for each in saved:
        # It has another storage by now if its `.data` was assigned.
        if each.tensor is not None and each.tensor.untyped_storage() is storage:
            originals.append((each, weakref.ref(each.tensor)))
            each.tensor = storages.alias(each.tensor)
    is_ours = storages.holders_of(storage) == len(originals)
    for each, original in originals:
        tensor: Any = each.tensor
        if is_ours:
            is_stale = version(tensor) != each.version
            each.outline = is_stale, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
            each.tensor = None
        elif (alive := original()) is not None:
            each.tensor = alive
    return is_ours


def _changed(dtype: torch.dtype, shape: Sequence[int]) -> StaleGraphError:
    return StaleGraphError(
        f"A {dtype} tensor of shape {list(shape)} that this backward pass needs has been modified "
        "by an inplace operation since the forward pass. If it is a weight, step its optimizer after the "
        "backward pass; otherwise change a copy: `x = x.clone()`."
    )
