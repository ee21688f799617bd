"""Chooses which value leaves the device next.

The best is the one that is cheapest to get back, for its size and for how long it has lain unused. That is the rule
of Dynamic Tensor Rematerialization (Kirisame and others, 2021). Scoring every value for each choice would take time
in the square of their number. So values wait in one queue for each level of cost, oldest first, and only the heads
of the queues are compared. A cost is worked out in full only when its value comes up.
"""

from __future__ import annotations

import heapq
import itertools
import math
import weakref
from typing import Any

_LEVELS = 2  # for each doubling of the cost
_RECHECKED = 64  # of the values that the script held, when there is nothing else

Entry = tuple[int, int, weakref.ref[Any]]  # a time, a number that breaks ties, and the value's hold


def level_of(seconds_a_byte: float) -> int:
    return round(_LEVELS * math.log2(seconds_a_byte))


class Candidates:
    """Those of one device. Each hold has a `used` time, and is in here once at most, while its `is_queued` is set."""

    def __init__(self) -> None:
        self._queues: dict[int, list[Entry]] = {}
        self._postponed: list[Entry] = []
        self._serial = itertools.count()
        self._added, self._tidy_at = 0, 256

    def add(self, hold: Any, level: int) -> None:
        hold.is_queued, hold.level = True, level
        heapq.heappush(self._queues.setdefault(level, []), (hold.used, next(self._serial), weakref.ref(hold)))
        if (added := self._added + 1) > self._tidy_at:
            for queue in (self._postponed, *self._queues.values()):
                queue[:] = sorted(entry for entry in queue if entry[2]() is not None)
            added, self._tidy_at = 0, 256 + sum(map(len, self._queues.values())) + len(self._postponed)
        self._added = added

    def postpone(self, hold: Any, now: int) -> None:
        """It can't go yet. The longer the script has held it, the longer it is likely to, so the wait doubles."""
        hold.is_queued = True
        heapq.heappush(self._postponed, (2 * now - hold.used + 1, next(self._serial), weakref.ref(hold)))

    def recall(self, now: int, *, early: bool = False, everything: bool = False) -> bool:
        """Queue the postponed values that are due, or some that aren't. Returns whether there were any."""
        postponed, count = self._postponed, 0
        while postponed and (postponed[0][0] <= now or everything or (early and count < _RECHECKED)):
            if (hold := heapq.heappop(postponed)[2]()) is not None:
                self.add(hold, hold.level)
                count += 1
        return count > 0

    def pop(self, now: int) -> Any:
        """The hold with the best score so far as is known, or None."""
        while True:
            best, least = None, math.inf
            for level, queue in self._queues.items():
                while queue and queue[0][2]() is None:
                    heapq.heappop(queue)
                if queue and (score := 2 ** (level / _LEVELS) / (now - queue[0][0] + 1)) < least:
                    best, least = queue, score
            if best is None:
                return None
            used, _, reference = heapq.heappop(best)
            if (hold := reference()) is not None:
                if hold.used == used:
                    hold.is_queued = False
                    return hold
                self.add(hold, hold.level)
