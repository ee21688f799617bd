"""Caps, frees and describes a device's memory."""

from __future__ import annotations

import gc
import math
import numbers
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import nn

from safetrain._errors import UnsupportedError, UsageError
from safetrain._internals.activations import graphs_compiled
from safetrain._memory.limits.host import format_size, host_room, resident, trim
from safetrain._memory.limits.resident import Watch

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.ASCII | re.IGNORECASE)


def parse_size(value: str | int) -> int:
    """Bytes, from a number of them or from text. "1GiB" and "1G" are 2**30, and "1GB" is 10**9."""
    size = 0.0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary, unit = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1000 if unit and not binary else 1024) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1024 <= size < math.inf:  # whoever writes 11 means gigabytes
        raise UsageError(
            f'memory_limit={value!r} isn\'t a usable size. Give a unit, as in "11GiB" or "500MB", '
            "or a number of bytes from 1024 up."
        )
    return int(size)


class Limit:
    """The most memory that an attempt may use. None is all of an accelerator, or what the host has left."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._growth = 0.0  # the most that a watched attempt has added to resident memory
        self._batch_bytes = -1  # the largest batch that has been watched to the end
        self._unwatched = 0
        self._far_until = 0.0

    def enforced(
        self, device: torch.device, modules: Sequence[nn.Module], batch_bytes: int = 0
    ) -> AbstractContextManager[None]:
        """Inside this block, going over the limit raises `torch.OutOfMemoryError`."""
        if device.type != "cpu":
            return nullcontext() if self.limit is None else _allocator_capped(device, self.limit)
        if batch_bytes <= self._batch_bytes and self._is_far():
            return nullcontext()
        return self._watched(modules, batch_bytes)

    def _is_far(self) -> bool:
        """Whether there is room for many times what such an attempt took, so that watching is a waste."""
        self._unwatched += 1
        if self._unwatched > 200:  # a model may grow while its batch doesn't
            return False
        if time.monotonic() > self._far_until:
            held = resident()
            if self._ceiling(held) - held < 8 * self._growth + 2**29:
                return False
            self._far_until = time.monotonic() + 1
        return True

    @contextmanager
    def _watched(self, modules: Sequence[nn.Module], batch_bytes: int) -> Iterator[None]:
        watch, compiled = Watch(self._ceiling), graphs_compiled()
        self._unwatched, self._far_until = 0, 0.0
        try:
            with watch.watching(modules):
                yield
            self._batch_bytes = max(self._batch_bytes, batch_bytes)
        finally:
            # What was compiled under the watch would be compiled again without it.
            self._growth = max(self._growth, watch.growth if graphs_compiled() == compiled else math.inf)

    def _ceiling(self, held: int) -> int:
        room = host_room()
        # Forecasts are rough, and the kernel doesn't forgive.
        ceiling = held + room - min(room // 4, 2**29)
        return ceiling if self.limit is None else min(ceiling, self.limit)


@contextmanager
def _allocator_capped(device: torch.device, limit: int) -> Iterator[None]:
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "get_per_process_memory_fraction"):
        raise UnsupportedError(f"This torch can't cap the memory of {device}. Leave memory_limit out.")
    index = backend.current_device() if device.index is None else device.index
    before = backend.get_per_process_memory_fraction(index)
    total = backend.get_device_properties(index).total_memory
    backend.set_per_process_memory_fraction(min(before, limit / total), index)
    try:
        if backend.memory_reserved(index) > limit:
            backend.empty_cache()  # the cap only stops the cache from growing
        yield
    finally:
        backend.set_per_process_memory_fraction(before, index)


class _Collector:
    """A full collection takes a tenth of a second, and is needed only if garbage may have aged."""

    def __init__(self) -> None:
        self._runs = -1
        self._recent_until = 0.0

    def collect(self) -> None:
        if self._ageing_runs() == self._runs and time.monotonic() < self._recent_until:
            gc.collect(1)
        else:
            gc.collect()
            self._recent_until = time.monotonic() + 2
        self._runs = self._ageing_runs()

    @staticmethod
    def _ageing_runs() -> int:
        return sum(generation["collections"] for generation in gc.get_stats()[1:])


_collector = _Collector()


def free_memory(device: torch.device) -> None:
    """Give back what a failed attempt left in reference cycles and in the allocators' caches."""
    _collector.collect()
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "empty_cache"):
        backend.empty_cache()  # type: ignore[union-attr]
    trim()


def refusals(devices: Iterable[torch.device]) -> int:
    """How many requests CUDA's allocator has turned down on these devices, whoever caught the error."""
    with suppress(RuntimeError, AttributeError):  # another allocator, which keeps no count
        return sum(torch.cuda.memory_stats(d).get("num_ooms", 0) for d in devices if d.type == "cuda")
    return 0


def describe_memory(device: torch.device) -> str:
    """One sentence on who holds the device's memory."""
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not hasattr(backend, "mem_get_info"):
        held, left = format_size(resident()), format_size(host_room())
        return f"The process holds {held} of host memory, and {left} is left."
    index = backend.current_device() if device.index is None else device.index
    free, total = backend.mem_get_info(index)
    tensors, reserved = backend.memory_allocated(index), backend.memory_reserved(index)
    return (
        f"Of {format_size(total)} on {device}, tensors hold {format_size(tensors)}, torch's cache "
        f"{format_size(reserved - tensors)}, and the driver and other processes "
        f"{format_size(max(0, total - free - reserved))}."
    )
