"""Counts tensor memory and runs out of it on demand, so that testing recovery needs no GPU."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode


def _storages(value: object) -> Iterator[UntypedStorage]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_meta:
            yield value.untyped_storage()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _storages(item)


class Allocations(TorchDispatchMode):
    """Tracks the storages that operators make inside it, in forward, backward and the optimizer.

    `live` and `peak` are bytes, and `count` is the number of allocations tried. An allocation raises
    `torch.OutOfMemoryError` if it would take `live` over `budget`, or if its number (the first is 1) is in
    `fail_at`. Both may be changed at any time. The operator has run by then, so its side effects (running
    statistics, random draws) have happened. Tensors made earlier and kernels' scratch space aren't counted.
    """

    def __init__(self, budget: int | None = None, fail_at: Collection[int] = ()) -> None:
        super().__init__()
        self.budget = budget
        self.fail_at = fail_at
        self.live = 0
        self.peak = 0
        self.count = 0
        self.failures = 0
        self._tracked: dict[int, weakref.ref[UntypedStorage]] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor comes back as operations on its local part
        result = func(*args, **(kwargs or {}))
        # `torch.tensor(...)` builds its storage unseen, then passes it through `lift_fresh`.
        given = () if func is torch.ops.aten.lift_fresh.default else (args, list((kwargs or {}).values()))
        refusal = self._admit(result, given)
        if refusal is not None:
            del result  # the traceback keeps this frame
            raise torch.OutOfMemoryError(refusal)
        return result

    def _admit(self, result: object, given: object) -> str | None:
        """Track the result's new storages, or say why there is no room for one."""
        old = list(_storages(given))
        for storage in _storages(result):
            size = storage.nbytes()
            if not size or id(storage) in self._tracked or any(storage is other for other in old):
                continue
            self.count += 1
            if self.count in self.fail_at or (self.budget is not None and self.live + size > self.budget):
                self.failures += 1
                return f"Out of memory (simulated). Tried to allocate {size} bytes with {self.live} in use."
            self._track(storage, size)
        return None

    def _track(self, storage: UntypedStorage, size: int) -> None:
        key = id(storage)

        def freed(_: object) -> None:
            del self._tracked[key]
            self.live -= size

        self._tracked[key] = weakref.ref(storage, freed)
        self.live += size
        self.peak = max(self.peak, self.live)
