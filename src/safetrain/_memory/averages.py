"""Recognises an EMA of the weights by its shapes: under one name, a tensor for each weight of a trained network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from safetrain._memory.reach import Path, prefixes
from safetrain._memory.scope import TrackedState
from safetrain._step.optimizers import parameters_of

Shapes = Counter[torch.Size]
Changed = tuple[Hashable, Path, Sequence[Tensor]]


def averages_among(changed: Iterable[Changed], tracked: TrackedState) -> Iterator[Hashable]:
    """The keys of those of these variables that belong to an EMA."""
    groups: dict[Path, list[Changed]] = {}
    for each in changed:
        for prefix in prefixes(each[1]):
            groups.setdefault(prefix, []).append(each)
    shapes = {
        prefix: Counter(tensor.shape for *_, tensors in members for tensor in tensors)
        for prefix, members in groups.items()
    }
    for network in _trained_shapes(tracked):
        covering = [prefix for prefix in groups if network <= shapes[prefix]]
        for prefix in covering:
            if not any(prefix in prefixes(other) for other in covering if other != prefix):
                # An EMA's own object also has its buffers and its count. One that trains has much else too.
                is_own = not tracked.trains_under(prefix)
                yield from (
                    key
                    for key, _, tensors in groups[prefix]
                    if is_own or (tensors and all(tensor.shape in network for tensor in tensors))
                )


def _trained_shapes(tracked: TrackedState) -> list[Shapes]:
    """Those of each optimizer's weights, and of each network, or its part, that has some of them."""
    sets: list[Mapping[int, Tensor]] = [parameters_of(optimizer) for optimizer in tracked.optimizers()]
    trained = set().union(*sets)
    parts = [part for network in tracked.networks for part in (network, *network.children())]
    sets += [{id(p): p for p in part.parameters() if id(p) in trained} for part in parts]
    shapes = (Counter(p.shape for p in each.values() if p.requires_grad) for each in sets)
    # A lone tensor, or a norm layer's vectors, would be matched by chance.
    return [each for each in shapes if each.total() > 1 and any(len(shape) > 1 for shape in each)]
