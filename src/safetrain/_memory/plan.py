"""The plan, and its moves down the ladder and back up."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from safetrain._memory.options import Options, Size, is_size
from safetrain._step.updates import is_count
from safetrain._text import format_size

Span = tuple[int, int]
"""A piece of a batch: its first sample, and the one after its last."""

# Calls without a failure before a faster plan is tried. A failed try costs about one call, so 1% at most, and each
# failure doubles the pause.
FIRST_PAUSE = 100
_LONGEST_PAUSE = FIRST_PAUSE * 2**8


@dataclass(frozen=True)
class Plan:
    """How a guarded function is being run."""

    micro_batch: int | None = None
    """The most samples that run at once, or None for the whole batch."""
    recompute: bool = False
    offload: bool = False
    resolution: Size | None = None
    """The largest (height, width), or None for the batch's own."""
    recompute_bytes: int | None = None
    """How many bytes of activations are recomputed, or None for all."""
    offload_bytes: int | None = None
    """How many bytes of activations are offloaded, or None for all."""
    tile: int | None = None
    """The longest side of a tile, or None for whole images."""

    def has_rungs_of(self, other: Plan) -> bool:
        """Whether the two differ in their dials at most."""
        return (
            replace(self, recompute_bytes=other.recompute_bytes, offload_bytes=other.offload_bytes) == other
        )

    def describe(self) -> str:
        parts = {
            f"recomputing {_amount(self.recompute_bytes)}activations": self.recompute,
            f"offloading {_amount(self.offload_bytes)}activations": self.offload,
            f"{self.micro_batch} sample{'s' * (self.micro_batch != 1)} at a time": self.micro_batch,
            "at {}x{}".format(*(self.resolution or (0, 0))): self.resolution,
            f"in tiles of up to {self.tile} pixels": self.tile,
        }
        return ", ".join(text for text, on in parts.items() if on) or "as written"


def _amount(size: int | None) -> str:
    return "" if size is None else f"{format_size(size)} of "


def piece_sizes(count: int, micro_batch: int | None, options: Options) -> list[int]:
    """Pieces of nearly equal size, so that none is a lone sample that BatchNorm would choke on."""
    if micro_batch is None or count <= micro_batch:
        return [count]
    group = options.batch_multiple
    groups, loose = divmod(count, group)
    wanted = math.ceil(math.ceil(count / group) / max(1, micro_batch // group))
    pieces = max(1, min(wanted, groups // math.ceil(options.min_batch / group)))
    each, extra = divmod(groups, pieces)
    sizes = [(each + (index < extra)) * group for index in range(pieces)]
    sizes[-1] += loose
    return sizes


def spans(start: int, sizes: list[int]) -> list[Span]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=start)))


def finer(count: int, micro_batch: int | None, options: Options) -> int | None:
    """The next micro-batch down, or None if no piece can get smaller.

    The batch goes into 2, 4, 7, 11, 17... pieces. Each piece costs time, so the more there are, the more it costs
    to overshoot, and the less to fail, which happens in the first one.
    """
    group, sizes = options.batch_multiple, piece_sizes(count, micro_batch, options)
    groups = min(math.ceil(count // group / (3 * len(sizes) // 2 + 1)), max(sizes) // group - 1)
    lower = max(groups, math.ceil(options.min_batch / group)) * group
    return lower if max(piece_sizes(count, lower, options)) < max(sizes) else None


class Ladder:
    """The plans that led down to the current one, and when to try the one above."""

    def __init__(self, options: Options, size: int = 0) -> None:
        self._options = options
        self.size = size
        """It serves batches from this many bytes up, as far as the next ladder's size."""
        self.largest = -1
        """The largest batch that has been watched on it."""
        self.failed: tuple[Plan, int] | None = None
        """The plan that last ran out of memory, and the room that it had, while the plan after it is being refined."""
        self._trail = [Plan()]
        self._at_start = self._trail[:]
        self._clean = 0
        self._pause = FIRST_PAUSE
        self._climbed = False
        self._too_large: int | None = None  # a micro-batch that a climb failed at
        self._trial: Plan | None = None

    @property
    def plan(self) -> Plan:
        return self._trial or self._trail[-1]

    @property
    def on_trial(self) -> bool:
        return self._trial is not None

    def descend(self, plan: Plan) -> None:
        if len(self._trail) > 1 and plan.has_rungs_of(self._trail[-1]):
            self._trail.pop()
        self._trail.append(plan)
        self._too_large = self._trial = self.failed = None
        self._wait(longer=self._climbed)

    def adjust(self, plan: Plan) -> None:
        """The last move down went further than it had to."""
        self._trail[-1] = plan

    def forget(self) -> None:
        """Take back this call's moves down."""
        self._trail, self.failed = self._at_start[:], None

    def for_size(self, size: int) -> Ladder:
        """A copy that larger batches can go down on their own."""
        twin = copy.copy(self)
        twin.size, twin._trail, self._trial = size, self._trail[:], None
        self.largest = min(self.largest, size - 1)
        return twin

    def _wait(self, *, longer: bool) -> None:
        self._clean, self._climbed = 0, False
        self._pause = min(self._pause * 2, _LONGEST_PAUSE) if longer else self._pause

    def begin(self, *, fixed_resolution: bool) -> None:
        """A call starts. After enough clean ones, it tries a better plan."""
        self._trial, self._at_start = None, self._trail[:]
        if len(self._trail) > 1 and self._clean >= self._pause:
            trial = self._between() or self._trail[-2]
            if not fixed_resolution or trial.resolution == self.plan.resolution:
                self._trial = trial

    def _between(self) -> Plan | None:
        """Once the size above has failed again, what lies between is tried."""
        plan, group = self._trail[-1], self._options.batch_multiple
        if self._too_large is None or plan.micro_batch is None:
            return None
        middle = (plan.micro_batch + self._too_large) // 2 // group * group
        return replace(plan, micro_batch=middle) if middle > plan.micro_batch else None

    def splits_more(self, trial: Plan) -> bool:
        """Whether the plan to fall back on has smaller pieces than `trial`."""
        return trial.micro_batch != self._trail[-1].micro_batch

    def retreat(self, largest_piece: int | None) -> None:
        """The trial didn't fit."""
        self._too_large = largest_piece if self.splits_more(self.plan) else None
        self._trial = None
        if self._between() is None:
            self._too_large = None
        self._wait(longer=True)

    def succeed(self) -> None:
        self._clean += 1
        if self._trial is not None:
            if self._trial == self._trail[-2]:
                self._trail.pop()
                self._too_large = None
            else:
                self._trail[-1] = self._trial
            self._trial, self._clean, self._climbed = None, 0, True
        elif len(self._trail) == 1 and self._clean >= self._pause:
            self._pause, self._climbed = FIRST_PAUSE, False

    def state_dict(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "plans": [asdict(plan) for plan in self._trail],
            "clean": self._clean,
            "pause": self._pause,
            "climbed": self._climbed,
            "too_large": self._too_large,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves that this guard's rungs don't allow are left out."""
        plans = [self._permitted(Plan(**plan)) for plan in state["plans"]]
        clean, pause, climbed = int(state["clean"]), int(state["pause"]), bool(state["climbed"])
        too_large = None if state["too_large"] is None else int(state["too_large"])
        if min(clean, pause - 1, too_large or 0, size := int(state["size"])) < 0:
            raise ValueError(state)
        self.size = size
        self._trail = list(dict.fromkeys([Plan(), *plans]))
        self._clean, self._pause, self._climbed, self._too_large = clean, pause, climbed, too_large
        self._trial = None

    def _permitted(self, plan: Plan) -> Plan:
        size, floor, rungs = plan.resolution, self._options.min_resolution, self._options.rungs
        if not (plan.micro_batch is None or is_count(plan.micro_batch)) or not (
            size is None or is_size(size)
        ):
            raise ValueError(plan)
        if not all(
            dial is None or is_count(dial) for dial in (plan.recompute_bytes, plan.offload_bytes, plan.tile)
        ):
            raise ValueError(plan)
        if size is not None and floor is not None and "resolution" in rungs:
            step = self._options.multiple_of
            height, width = (
                s if s >= low else math.ceil(low / step) * step for s, low in zip(size, floor, strict=True)
            )
            size = height, width
        else:
            size = None
        recompute, offload = (
            bool(plan.recompute) and "recompute" in rungs,
            bool(plan.offload) and "offload" in rungs,
        )
        return Plan(
            plan.micro_batch if "split" in rungs else None,
            recompute,
            offload,
            size,
            plan.recompute_bytes if recompute else None,
            plan.offload_bytes if offload else None,
            plan.tile if "tile" in rungs else None,
        )
