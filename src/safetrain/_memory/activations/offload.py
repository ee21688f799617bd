"""Moves the activations that autograd saves to host memory, and back when a backward pass needs them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from safetrain._internals.activations import version, viewed
from safetrain._memory.activations.kept import KEEP, Kept, changed, freed
from safetrain._memory.limits.host import host_room
from safetrain._memory.torch_calls import is_dense
from safetrain._shortage import is_out_of_memory

_RESERVE = 2**30  # left on the host for data loaders and everyone else
_BETWEEN_LOOKS = 2**28  # bytes moved before the host's room is read again
_SMALLEST = 1024  # bytes; below this a transfer isn't worth its wait


def can_offload(device: torch.device) -> bool:
    """Whether the device has memory of its own, and the host has some to spare."""
    return device.type not in ("cpu", "meta", "mps") and host_room() > _RESERVE


@contextmanager
def offloading(device: torch.device) -> Iterator[None]:
    """Activations saved on `device` inside this block wait on the host, for as long as that has room."""
    keep = _Mover(device).keep
    with KEEP.holding(keep), saved_tensors_hooks(keep, lambda kept: kept.unpack()):
        yield


class _Offloaded(Kept):
    """A host copy of the storage that a tensor covers. Strides come back too, since they affect rounding."""

    __slots__ = ("_device", "_shape", "_strides", "_witness")

    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        self._tensor, self._version = copy, version(tensor)
        self._device, self._shape, self._strides = tensor.device, tensor.shape, tensor.stride()
        # The witness shares the tensor's count of changes and none of its memory. A subclass may wrap memory
        # that can't be shed like this. It goes without: the copy gives the right gradient whatever happens.
        self._witness = tensor.detach() if type(tensor) is Tensor else None
        if self._witness is not None:
            self._witness.data = tensor.new_empty(0)

    def unpack(self) -> Tensor:
        if self._tensor is None:
            raise freed()
        if self._witness is not None and version(self._witness) != self._version:
            raise changed(self._tensor.as_strided(self._shape, self._strides))
        return self._tensor.to(self._device).as_strided(self._shape, self._strides)

    def isolate(self) -> None:
        self._witness = None

    def release(self) -> None:
        self._tensor = self._witness = None


class _Mover:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allowance = 0
        # An activation is often saved twice, by the layer that made it and by the next.
        self._copies: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[object, Tensor]]
        self._copies = WeakKeyDictionary()

    def keep(self, tensor: Tensor) -> Kept:
        if not self._is_activation(tensor):
            return Kept(tensor)
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if span > 4 * tensor.numel():  # a thin slice of something far larger
            return Kept(tensor)
        copies = self._copies.setdefault(tensor.untyped_storage(), WeakValueDictionary())
        key = (tensor.dtype, tensor.storage_offset(), span, version(tensor))
        # Buffers are often written through `.data`, which leaves the version as it was.
        copy = None if tensor.is_leaf else copies.get(key)
        if copy is None:
            copy = self._copy(tensor.detach().as_strided((span,), (1,)))
            if copy is None:
                return Kept(tensor)
            copies[key] = copy
        return _Offloaded(tensor, copy)

    def _is_activation(self, tensor: Tensor) -> bool:
        return (
            tensor.device.type == self._device.type
            and self._device.index in (None, tensor.device.index)
            and is_dense(tensor)
            and not (tensor.is_conj() or tensor.is_neg() or isinstance(viewed(tensor), nn.Parameter))
            and tensor.nbytes >= _SMALLEST
        )

    def _copy(self, flat: Tensor) -> Tensor | None:
        """A copy on the host, if there is room. Pinned memory would be rounded up and never returned."""
        if flat.nbytes > self._allowance:
            self._allowance = min(host_room() - _RESERVE, max(flat.nbytes, _BETWEEN_LOOKS))
            if flat.nbytes > self._allowance:
                return None
        self._allowance -= flat.nbytes
        try:
            return flat.to("cpu", copy=True)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
