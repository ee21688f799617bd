"""How a guarded function is being run, how that came about, and the stored form of both."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from safetrain._errors import UsageError
from safetrain._memory.options import Options, Size, is_size
from safetrain._step.updates import is_count
from safetrain._text import format_size

FORMAT = 2  # Format 1 had one history for every size of batch, and no amounts.
_MOST_SIZES = 32  # Every clip may have a length of its own, and the saved state should stay small.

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

    @property
    def sizes(self) -> Plan:
        """Only what it does to the batch."""
        return Plan(self.micro_batch, resolution=self.resolution, tile=self.tile)

    def describe(self) -> str:
        parts = {
            f"recomputing {_amount(self.recompute_bytes)}activations": self.recompute,
            f"offloading {_amount(self.offload_bytes)}activations": self.offload,
            f"{self.micro_batch} {'sample' if self.micro_batch == 1 else 'samples'} at a time": self.micro_batch,
            "at {}x{}".format(*(self.resolution or (0, 0))): self.resolution,
            f"in tiles of up to {self.tile} pixels": self.tile,
        }
        return ", ".join(text for text, on in parts.items() if on) or "as written"


def _amount(size: int | None) -> str:
    return "" if size is None else f"{format_size(size)} of "


class PlanHistory:
    """The plans that led down to the current one, and when to try the one above."""

    def __init__(self, options: Options, size: int = 0) -> None:
        self._options = options
        self.size = size
        """It serves batches from this many bytes up, as far as the next history's size."""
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
        self._trail.append(plan)
        self._too_large = self._trial = None
        self._wait(longer=self._climbed)

    def forget(self) -> None:
        """Take back this call's moves down."""
        self._trail = self._at_start[:]

    def for_size(self, size: int) -> PlanHistory:
        """A copy that larger batches can go down on their own."""
        twin = copy.copy(self)
        twin.size, twin._trail, self._trial = size, self._trail[:], None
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

    def take_amounts(self) -> tuple[int, int]:
        """Keep only the plans' sizes, and their orders to free everything. Returns the last one's amounts."""
        last = self._trail[-1]
        plans = (
            replace(
                each.sizes,
                recompute=each.recompute and not each.recompute_bytes,
                offload=each.offload and not each.offload_bytes,
            )
            for each in self._trail
        )
        self._trail = list(dict.fromkeys(plans))
        return last.recompute_bytes or 0, last.offload_bytes or 0

    def _permitted(self, plan: Plan) -> Plan:
        size, floor, rungs = plan.resolution, self._options.min_resolution, self._options.rungs
        if not (plan.micro_batch is None or is_count(plan.micro_batch)) or not (
            size is None or is_size(size)
        ):
            raise ValueError(plan)
        if not all(
            amount is None or is_count(amount)
            for amount in (plan.recompute_bytes, plan.offload_bytes, plan.tile)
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


class Plans:
    """One guard's: a history for each size of batch, so that one large image doesn't slow the others."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.history = PlanHistory(options)
        """That of the latest batch."""
        self._histories = [self.history]
        self._size = 0
        self.dropped = self.moved = 0
        """The bytes that the latest call recomputed and offloaded. The guard decides that as it goes."""
        self.deferred: Plan | None = None
        """A lower resolution that waits for the `hold` to end."""
        self._holds = self._calls_in_hold = 0
        self._windows = 0  # counts calls and holds, and so seeds each one's crop

    @property
    def plan(self) -> Plan:
        return self._with_amounts(self.history.plan)

    def _with_amounts(self, plan: Plan) -> Plan:
        if self.dropped:
            plan = replace(plan, recompute=True, recompute_bytes=self.dropped)
        return replace(plan, offload=True, offload_bytes=self.moved) if self.moved else plan

    @property
    def holding(self) -> bool:
        return self._holds > 0

    @contextmanager
    def hold(self) -> Iterator[None]:
        if not self._holds:
            self._windows += 1
            self._calls_in_hold = 0
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds and self.deferred is not None:
                self.descend(self.deferred)
                self.deferred = None

    def begin(self, size: int) -> None:
        """A call starts, with a batch of so many bytes. The calls in a `hold` go by their first one's."""
        self._windows += not self.holding
        if not (self.holding and self._calls_in_hold):
            self._size = size
            if len(self._histories) > 1:
                self.history = max(
                    (each for each in self._histories if each.size <= size), key=attrgetter("size")
                )
        self.history.begin(fixed_resolution=self.holding and self._calls_in_hold > 0)
        self._calls_in_hold += 1

    def descend(self, plan: Plan) -> None:
        if self.holding and plan.resolution != self.history.plan.resolution:
            self.deferred = plan
            return
        if self._size > self.history.size:  # smaller batches keep their plan
            self.history = self.history.for_size(self._size)
            # The first serves all the smallest batches, so the next oldest makes way.
            del self._histories[1 : max(1, len(self._histories) - _MOST_SIZES + 2)]
            self._histories.append(self.history)
        self.history.descend(plan)

    def window(self) -> tuple[float, float]:
        """Where to crop. It follows torch's seed, and takes nothing from the generators that training uses."""
        source = random.Random(f"{torch.initial_seed()} {self._windows}")
        return source.random(), source.random()

    def state_dict(self) -> dict[str, Any]:
        latest = self.history.state_dict()
        if self.dropped or self.moved:  # so that a run that resumes records from its first operation
            latest["plans"].append(asdict(self._with_amounts(Plan(**latest["plans"][-1]))))
        others = [each.state_dict() for each in self._histories if each is not self.history]
        return {"format": FORMAT, **latest, "other_sizes": others, "windows": self._windows, "dropped": 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Either all of it is loaded, or none."""
        version = state.get("format") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(
                f"This oom_guard state has format {version}, from a newer safetrain. Upgrade safetrain."
            )
        try:
            if version == 1:
                state = {**state, "size": 0, "other_sizes": []}
            elif version != FORMAT:
                raise ValueError(f"format {version!r}")
            histories = [PlanHistory(self._options) for _ in range(1 + len(state["other_sizes"]))]
            for history, saved in zip(histories, (state, *state["other_sizes"]), strict=True):
                history.load_state_dict(saved)
            if (windows := int(state["windows"])) < 0 or min(history.size for history in histories):
                raise ValueError(state)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                "This isn't the state of an oom_guard. Pass what its state_dict() returned."
            ) from error
        self.history, self._histories = histories[0], sorted(histories, key=attrgetter("size"))
        self._size, self._windows = self.history.size, windows
        self.dropped, self.moved = self.history.take_amounts()
