"""Limits on memory: a cap on an accelerator's allocator, or on a CPU's resident memory."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from safetrain._errors import UnsupportedError
from safetrain._host import host_room, resident, trim
from safetrain._text import format_size

# ---- A limit on a CPU, where no allocation is refused and the kernel kills the process instead.
#
# So the watch asks before each operation, with a forecast of what that will take.


# Memory also grows where no operation shows it, as in NumPy. So it is read again after this many bytes at most.
_BETWEEN_LOOKS = 2**27


class Resident:
    """Keeps the process's resident memory under `ceiling(resident)`, which it asks for again before it gives up."""

    __slots__ = ("_ask", "_ceiling", "_held", "_peak", "_start", "largest", "room", "slack")

    def __init__(self, ceiling: Callable[[int], int]) -> None:
        self._ask = ceiling
        self._start = self._peak = self._held = resident()
        self._ceiling = ceiling(self._start)
        self.room = self._ceiling - self._held
        """At the last look."""
        self.slack = min(self.room, _BETWEEN_LOOKS)
        """How much may be allocated before the next look."""
        self.largest = 0
        """The largest result so far."""

    @property
    def growth(self) -> int:
        """How far resident memory rose, or was forecast to."""
        return max(self._peak, resident()) - self._start

    def lacks(self, size: int) -> int:
        """By how much `size` more bytes would pass the limit."""
        self._held = resident()
        self._peak = max(self._peak, self._held + size)
        if self._held + size > self._ceiling:
            trim()
            self._held = resident()
            self._ceiling = self._ask(self._held)
        self.room = self._ceiling - self._held
        self.slack = min(self.room, _BETWEEN_LOOKS + 2 * self.largest)
        return max(0, self._held + size - self._ceiling)

    def refusal(self, size: int) -> str:
        return (
            f"CPU out of memory. The next operation needs about {format_size(size)}, and the process holds "
            f"{format_size(self._held)} of the {format_size(self._ceiling)} that it may."
        )


class Limit:
    """The most memory that the guarded code may use. None is all of an accelerator, or what the host has left."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._growth = 0.0  # the most that a watched attempt has added to resident memory
        self._unwatched = 0
        self._far_until = 0.0

    def enforced(self, device: torch.device) -> AbstractContextManager[Resident | None]:
        """Cap an accelerator's allocator. A CPU has none to cap, so this gives what the watch must ask instead."""
        if device.type == "cpu":
            return self._resident()
        return nullcontext() if self.limit is None else _allocator_capped(device, self.limit)

    def is_near(self) -> bool:
        """On a CPU, whether there is too little room to go unwatched: less than many times what a call has taken."""
        self._unwatched += 1
        if self._unwatched > 200:  # a model may grow while its batch doesn't
            return True
        if time.monotonic() > self._far_until:
            held = resident()
            if self._ceiling(held) - held < 8 * self._growth + 2**29:
                return True
            self._far_until = time.monotonic() + 1
        return False

    @contextmanager
    def _resident(self) -> Iterator[Resident]:
        limit, self._unwatched, self._far_until = Resident(self._ceiling), 0, 0.0
        try:
            yield limit
        finally:
            self._growth = max(self._growth, limit.growth)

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


def in_use(device: torch.device) -> int:
    backend = getattr(torch, device.type, None)
    return backend.memory_allocated(device) if hasattr(backend, "memory_allocated") else resident()  # type: ignore[union-attr]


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
