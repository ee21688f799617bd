"""A limit on a CPU, where no allocation is refused and the kernel kills the process instead.

So the watch asks before each operation, with a forecast of what that will take.
"""

from __future__ import annotations

from collections.abc import Callable

from safetrain._memory.limits import host
from safetrain._sizes import format_size

# Memory also grows where no operation shows it, as in NumPy. So it is read again after this many bytes at most.
_BETWEEN_LOOKS = 2**27


class Resident:
    """Keeps the process's resident memory under `ceiling(resident)`, which it asks for again before it gives up."""

    __slots__ = ("_ask", "_ceiling", "_held", "_peak", "_start", "largest", "room", "slack")

    def __init__(self, ceiling: Callable[[int], int]) -> None:
        self._ask = ceiling
        self._start = self._peak = self._held = host.resident()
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
        return max(self._peak, host.resident()) - self._start

    def lacks(self, size: int) -> int:
        """By how much `size` more bytes would pass the limit."""
        self._held = host.resident()
        self._peak = max(self._peak, self._held + size)
        if self._held + size > self._ceiling:
            host.trim()
            self._held = host.resident()
            self._ceiling = self._ask(self._held)
        self.room = self._ceiling - self._held
        self.slack = min(self.room, _BETWEEN_LOOKS + 2 * self.largest)
        return max(0, self._held + size - self._ceiling)

    def refusal(self, size: int) -> str:
        return (
            f"CPU out of memory. The next operation needs about {format_size(size)}, and the process holds "
            f"{format_size(self._held)} of the {format_size(self._ceiling)} that it may."
        )
