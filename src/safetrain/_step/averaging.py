"""Averages a phase's gradients over the ranks, in buckets, without waiting for the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safetrain._step.gradients import Gradients
from safetrain._torch import foreach

BUCKET_BYTES = 32 * 2**20

Slot = tuple[
    Gradients, Tensor, Any
]  # where a parameter's gradient is kept, the parameter, and its process group


class Average:
    """One phase's gradients on their way to being averaged. A rank that lacks one that others have adds zero."""

    def __init__(self, slots: list[Slot], size: int) -> None:
        self._slots, self._size = slots, size
        self.kinds = [self._kind(gradients.get(id(parameter))) for gradients, parameter, _ in slots]
        """Summed over the ranks, each says whether any has that gradient, and whether it is sparse."""
        self._zeros = {
            index: torch.zeros_like(parameter)
            for index, (kind, (_, parameter, _)) in enumerate(zip(self.kinds, slots, strict=True))
            if not kind and parameter.requires_grad
        }
        sizes: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for _, parameter, _ in slots:
            sizes.setdefault((parameter.device, parameter.dtype), []).append(parameter.numel())
        self._buckets = {
            (place, dtype): torch.empty(
                max(*counts, min(sum(counts), BUCKET_BYTES // dtype.itemsize)), dtype=dtype, device=place
            )
            for (place, dtype), counts in sizes.items()
        }

    def _kind(self, gradient: Tensor | None) -> int:
        return 0 if gradient is None else self._size + 1 if gradient.is_sparse else 1

    def run(self, kinds: Sequence[float]) -> None:
        dense: dict[tuple[torch.device, torch.dtype, Any], list[Tensor]] = {}
        for index, kind in enumerate(kinds):
            if not kind:
                continue
            gradients, parameter, group = self._slots[index]
            if (key := id(parameter)) not in gradients:
                gradients[key] = self._zeros[index] if index in self._zeros else torch.zeros_like(parameter)
            if kind > self._size:
                own = gradients[key]
                gradients[key] = (own if own.is_sparse else own.to_sparse(1)) / self._size
                dist.all_reduce(gradients[key], group=group)
            else:
                dense.setdefault((parameter.device, parameter.dtype, group), []).append(gradients[key])
        for (place, dtype, group), tensors in dense.items():
            bucket = self._buckets[place, dtype]
            for batch in _batches(tensors, len(bucket)):
                counts = [tensor.numel() for tensor in batch]
                flat = bucket[: sum(counts)]
                views = [part.view(like.shape) for part, like in zip(flat.split(counts), batch, strict=True)]
                foreach.copy_(views, batch)
                dist.all_reduce(flat.div_(self._size), group=group)
                foreach.copy_(batch, views)
        self._zeros, self._buckets = {}, {}


def _batches(tensors: list[Tensor], room: int) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    used = 0
    for tensor in tensors:
        if used + tensor.numel() > room:
            yield batch
            batch, used = [], 0
        batch.append(tensor)
        used += tensor.numel()
    yield batch
