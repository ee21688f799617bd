"""How much room a device has: the cap on an accelerator's allocator, or on a CPU the process's resident memory."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch

from safetrain._errors import UnsupportedError
from safetrain._host import host_room, resident, trim
from safetrain._text import format_size

# Handles of cuBLAS and cuDNN, kernels that load late and NCCL take memory that torch's allocator knows nothing of.
_FOR_THE_DRIVER = 2**29
# Memory also grows where no operation shows it, as in NumPy. So it is read again after this many bytes at most.
_BETWEEN_LOOKS = 2**27
_AMPLE_TIMES, _AMPLE_PLUS = 8, 2**29  # ample room is so many times a call's need, plus so many bytes


class Room:
    """One device's memory, in bytes. Asking the device is slow, so the guard counts in between."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        self.device, self.limit = device, limit
        self.held = self.peak = 0
        """What the tensors that were made under the guard hold on the device, and the most that they have."""
        self.largest = 0
        self.fits: float = math.inf
        """The most that may be in use, as a refused allocation has taught. A cache in fragments holds less."""
        self._others = 0  # in use at the last look, and not among `held`
        self._ample: tuple[float, float] = 0, 0  # until when, and how much

    def lacks(self, size: int) -> float:
        """By how much `size` more bytes would be too many. It is zero or less if they fit."""
        return self.held + self._others + size - self.fits

    def learn(self, size: int) -> None:
        """An allocation was refused, and then `size` more bytes fitted beside what is held now."""
        self.fits = self.held + self._others + size

    def leave_more(self) -> None:
        """Aim a little lower than so far."""

    def adopt(self, size: int) -> None:
        """Count a storage that was made before the guard among `held`."""
        self.held += size
        self._others -= size

    def look(self) -> None:
        """Ask the device again."""

    def spare(self) -> float:
        """What is free now, or was within the last second."""
        return 0

    def is_ample(self, need: int) -> bool:
        return self.spare() >= _AMPLE_TIMES * need + _AMPLE_PLUS

    def is_nearly_full(self) -> bool:
        return False

    def count(self, event: str) -> int:
        """One of the counters of CUDA's allocator."""
        return 0

    def empty_cache(self) -> None:
        """Hand freed memory back to the driver or the system."""
        if hasattr(backend := getattr(torch, self.device.type, None), "empty_cache"):
            backend.empty_cache()  # type: ignore[union-attr]

    @contextmanager
    def capped(self, *, for_the_driver: bool = True) -> Iterator[None]:
        if self.limit is not None:
            raise UnsupportedError(
                f"This torch can't cap the memory of {self.device}. Leave memory_limit out."
            )
        yield

    def take_the_drivers_share(self) -> bool:
        """Give up the room that was left for the driver, and say whether there was any."""
        return False

    def describe(self) -> str:
        return ""


class Host(Room):
    """No allocation is refused here: the kernel kills the process instead. So the guard asks before it allocates."""

    def __init__(self, limit: int | None) -> None:
        super().__init__(torch.device("cpu"), limit)
        self.is_enforced = True
        """It isn't once an accelerator has turned up, since the limit is then that one's."""
        self.slack = self.room = self._ceiling = 0
        """`slack` may be allocated before the next look, and `room` was free at the last."""

    def _ask(self, held: int) -> int:
        room = host_room()
        ceiling = held + room - min(room // 4, 2**29)  # Forecasts are rough, and the kernel doesn't forgive.
        return ceiling if self.limit is None else min(ceiling, self.limit)

    def over(self, size: int) -> int:
        """By how much `size` more bytes would take resident memory past the limit."""
        if not self.is_enforced or size + 2 * min(self.largest, max(0, self.room // 4)) <= self.slack:
            return 0
        if (held := resident()) + size > self._ceiling:
            trim()
            self._ceiling = self._ask(held := resident())
        self.room = self._ceiling - held
        self.slack = min(self.room, _BETWEEN_LOOKS + 2 * self.largest)
        return max(0, size - self.room)

    def lacks(self, size: int) -> float:
        return max(super().lacks(size), self.over(size))

    def look(self) -> None:
        self.slack = -1
        if time.monotonic() > self._ample[0]:
            self._ceiling = self._ask(held := resident())
            self._ample = time.monotonic() + 1, 0 if _has_address_limit() else self._ceiling - held

    def spare(self) -> float:
        self.look()
        return self._ample[1]

    def empty_cache(self) -> None:
        trim()

    @contextmanager
    def capped(self, *, for_the_driver: bool = True) -> Iterator[None]:
        self._ceiling = min(self._ceiling, self.limit or self._ceiling)
        yield

    def is_huge(self, size: int) -> bool:
        """Whether one allocation is too large to be let past the limit for a moment."""
        return size > self._ceiling // 8

    def refusal(self, size: int) -> str:
        return (
            f"CPU out of memory. The next operation needs about {format_size(size)}, and the process holds "
            f"{format_size(resident())} of the {format_size(self._ceiling)} that it may."
        )

    def describe(self) -> str:
        limit = (
            "" if self.limit is None or not self.is_enforced else f" The limit is {format_size(self.limit)}."
        )
        return f"The process holds {format_size(resident())}, and the host has {format_size(host_room())} left.{limit}"


def _has_address_limit() -> bool:
    """Under `ulimit -v` allocations are refused however much memory is free."""
    kind = getattr(psutil, "RLIMIT_AS", None)
    return kind is not None and psutil.Process().rlimit(kind)[0] != psutil.RLIM_INFINITY


class Card(Room):
    """An accelerator whose allocator can be capped."""

    def __init__(self, device: torch.device, limit: int | None) -> None:
        super().__init__(device, limit)
        self._backend: Any = getattr(torch, device.type)
        self._total: int = self._backend.get_device_properties(device.index).total_memory
        self._cap = self._total
        self._ours: float | None = None  # the fraction that we set, while it is in force
        self._before = self._asked = 1.0  # that before ours, and that with no share for the driver

    def _fraction(self) -> float:
        return self._backend.get_per_process_memory_fraction(self.device.index)

    def _set_fraction(self, fraction: float) -> None:
        if self._fraction() == (
            self._before if self._ours is None else self._ours
        ):  # or the script has set its own
            self._backend.set_per_process_memory_fraction(fraction, self.device.index)
            self._ours = self._fraction()

    def _within_reach(self) -> float:
        """What torch could reserve, and still leave the driver its share. Other processes come and go."""
        if time.monotonic() > self._ample[0]:
            free, total = self._backend.mem_get_info(self.device.index)
            reach = (
                self._backend.memory_reserved(self.device.index) + free - min(_FOR_THE_DRIVER, total // 16)
            )
            self._ample = time.monotonic() + 1, max(1, reach)
        return self._ample[1]

    @contextmanager
    def capped(self, *, for_the_driver: bool = True) -> Iterator[None]:
        """On Windows the driver spills into the host's memory and refuses nothing, so there only the cap does."""
        outer = self._before, self._asked, self._ours
        self._before, self._ours = self._fraction(), None
        self._asked = min(self._before, (self.limit or self._total) / self._total)
        fraction = min(self._asked, self._within_reach() / self._total) if for_the_driver else self._asked
        try:
            if fraction < self._before:
                self._set_fraction(fraction)
                if self.limit is not None and self._backend.memory_reserved(self.device.index) > self.limit:
                    self.empty_cache()  # the cap only stops the cache from growing
            yield
        finally:
            if self._ours is not None:
                self._set_fraction(self._before)
            self._before, self._asked, self._ours = outer

    def take_the_drivers_share(self) -> bool:
        if self._ours is None or self._ours * self._total >= self._asked * self._total - 1:
            return False
        self._set_fraction(self._asked)
        self._ours = self._ours if self._ours == self._fraction() else None
        self.look()
        return True

    def look(self) -> None:
        self._cap = int(self._fraction() * self._total)
        self._others = self._backend.memory_allocated(self.device.index) - self.held

    def lacks(self, size: int) -> float:
        return self.held + self._others + size - min(self.fits, self._cap)

    def leave_more(self) -> None:
        self.fits = min(self.fits, self._cap) - max(self.largest, self.peak // 32)

    def spare(self) -> float:
        self.look()
        return min(self._within_reach(), self._cap, self.limit or math.inf) - self.held - self._others

    def is_nearly_full(self) -> bool:
        free, total = self._backend.mem_get_info(self.device.index)
        return free < min(2 * _FOR_THE_DRIVER, total // 8)

    def count(self, event: str) -> int:
        with suppress(RuntimeError, AttributeError):  # another allocator, which keeps no count
            return self._backend.memory_stats(self.device.index).get(event, 0)
        return 0

    def describe(self) -> str:
        backend, index = self._backend, self.device.index
        free, total = backend.mem_get_info(index)
        tensors, reserved = backend.memory_allocated(index), backend.memory_reserved(index)
        cap = round(self._fraction() * self._total)
        return (
            f"Of {format_size(total)} on {self.device}, tensors hold {format_size(tensors)}, torch's cache "
            f"{format_size(reserved - tensors)}, and the driver and other processes "
            f"{format_size(max(0, total - free - reserved))}."
        ) + (f" The limit is {format_size(cap)}." if cap < self._total else "")


def room_on(device: torch.device, limit: int | None) -> Room:
    can_cap = hasattr(getattr(torch, device.type, None), "get_per_process_memory_fraction")
    return Card(device, limit) if can_cap else Room(device, None if device.type == "meta" else limit)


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


collect_garbage = _Collector().collect
