"""What a guard remembers from call to call."""

from __future__ import annotations

import contextlib
import logging
import random
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from safetrain._errors import SafeTrainWarning, SplitWarning, UsageError
from safetrain._memory.batch import Batch
from safetrain._memory.failure import Census
from safetrain._memory.findings import Findings
from safetrain._memory.limit import Limit, in_use
from safetrain._memory.options import Options
from safetrain._memory.plan import Ladder, Plan
from safetrain._memory.ranks import RankSync
from safetrain._memory.results import Shapes
from safetrain._memory.split_losses import SplitLosses
from safetrain._memory.tracked import Learned
from safetrain._warn import warn_once

FORMAT = 2  # Format 1 had one ladder for every size of batch, and no dials.

_FIRST_CALLS = 3  # Adam builds its state in the first, which the second then has to live with.
_CALLS_AFTER_OOM = (
    20  # Memory that ran out once tends to again, and both players have had many turns by then.
)
_LOOK_EVERY = 100  # calls, for state that the function only starts to change later, such as an EMA
_MOST_LADDERS = 32  # Every clip may have a length of its own, and the saved state should stay small.

log = logging.getLogger("safetrain")


class GuardState:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.ladder = Ladder(options)
        """That of the latest batch."""
        self._ladders = [self.ladder]
        self._size = 0
        self.saw_compiled = False
        self.census: Census | None = None
        """From when memory first ran out. `baseline` is what was in use after the first calls. Both show a leak."""
        self.baseline: int | None = None
        self.calls = 0
        self._watch_until = _FIRST_CALLS
        self.limit = Limit(options.memory_limit)
        self.rank_sync = RankSync(name, in_place="offload" in options.rungs)
        self.known = Learned()
        self.findings = Findings(name, accepts_mixing=options.split_was_listed)
        self.losses = SplitLosses(self.findings, options.reduction)
        self.shapes = Shapes()
        self.layouts: dict[int, Any] = {}
        """How the last call in tiles of each side laid them out."""
        self.dropped = 0
        self.steps_itself = False
        self.writes_to_arguments = False
        self.used_up: set[str] = set()
        """The names of what the function has been seen to use up, and that can't be put back."""
        self.lacks_room = False
        """Whether a copy of the weights hasn't fitted."""
        self.phases = 0
        """How many the last call had."""
        self.is_rehearsing = False
        self.on_scaler: Callable[[Any], object] = id  # which does nothing, and pickles
        self.deferred: Plan | None = None
        """A lower resolution that waits for the `hold` to end."""
        self._holds = 0
        self._calls_in_hold = 0
        self._windows = 0  # counts calls and holds, and so seeds each one's crop
        self._said: set[Hashable] = set()

    @property
    def plan(self) -> Plan:
        return self.ladder.plan

    @property
    def holding(self) -> bool:
        return self._holds > 0

    @contextlib.contextmanager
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
            self.ladder = max(
                (each for each in self._ladders if each.size <= size), key=lambda each: each.size
            )
        self.ladder.begin(fixed_resolution=self.holding and self._calls_in_hold > 0)
        self._calls_in_hold += 1

    def rehearse(self, plan: Plan, known: Learned, heard: list[str], *, measured: bool) -> None:
        """Make the one call of a rehearsal follow this plan, and be watched only if it is `measured`."""
        self.is_rehearsing, self.known, self.findings.heard = True, known, heard
        self.ladder.descend(plan)
        if not measured:
            self._watch_until, self.ladder.largest = 0, sys.maxsize

    def is_unsettled(self, size: int) -> bool:
        """Whether it isn't known yet that a batch of this size fits under the plan."""
        return self.calls < self._watch_until or size > self.ladder.largest or self.ladder.on_trial

    def should_watch(self, device: torch.device, size: int) -> bool:
        """Whether running out of memory is likely in this call, or running it again would do harm."""
        if self.is_unsettled(size) or self.plan.offload or (device.type == "cpu" and self.limit.is_near()):
            return True
        harms = {
            "it calls optimizer.step() itself": self.steps_itself,
            self.rank_sync.obstacle: True,
            f"it uses up {' and '.join(sorted(self.used_up))}": self.used_up,
            "there is no room for a copy of the weights": self.lacks_room,
        }
        harm = next((text for text, holds in harms.items() if text and holds), None)
        if harm is None or "offload" not in self.options.rungs:
            return self.calls % _LOOK_EVERY == 0 and not self.is_rehearsing
        self.log_once(
            "watched",
            logging.INFO,
            f"{self.name} can't be run twice, since {harm}. So oom_guard watches every call, which adds about 10 "
            "microseconds to each torch operation.",
        )
        return True

    def note_oom(self) -> None:
        self._watch_until = self.calls + 1 + _CALLS_AFTER_OOM

    def succeed(self, device: torch.device, size: int) -> None:
        self.calls += 1
        self.ladder.largest = max(self.ladder.largest, size)
        if self.calls == _FIRST_CALLS:
            self.baseline = in_use(device)
        if self.ladder.on_trial:
            log.warning("%s has room again; now %s.", self.name, self.plan.describe())
        self.ladder.succeed()

    def descend(self, plan: Plan) -> None:
        if self.holding and plan.resolution != self.plan.resolution:
            self.deferred = plan
            return
        if self._size > self.ladder.size:  # smaller batches keep their plan
            self.ladder = self.ladder.for_size(self._size)
            # The first serves all the smallest batches, so the next oldest makes way.
            del self._ladders[1 : max(1, len(self._ladders) - _MOST_LADDERS + 2)]
            self._ladders.append(self.ladder)
        self.ladder.descend(plan)

    def window(self) -> tuple[float, float]:
        """Where to crop. It follows torch's seed, and takes nothing from the generators that training uses."""
        source = random.Random(f"{torch.initial_seed()} {self._windows}")
        return source.random(), source.random()

    def warn_once(self, category: type[SafeTrainWarning], cause: str, message: str) -> None:
        if self.findings.heard is not None:
            self.findings.heard.append(message)
        else:
            warn_once(self._said, cause, category, message)

    def log_once(self, cause: str, level: int, message: str) -> None:
        if cause not in self._said:
            log.log(level, "%s", message)
            self._said.add(cause)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **self.ladder.state_dict(),
            "other_sizes": [each.state_dict() for each in self._ladders if each is not self.ladder],
            "windows": self._windows,
            "dropped": self.dropped,
        }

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
            windows, dropped = int(state["windows"]), int(state["dropped"])
            ladders = [Ladder(self.options) for _ in range(1 + len(state["other_sizes"]))]
            for ladder, saved in zip(ladders, (state, *state["other_sizes"]), strict=True):
                ladder.load_state_dict(saved)
            if min(windows, dropped) < 0 or min(ladder.size for ladder in ladders):
                raise ValueError(state)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                "This isn't the state of an oom_guard. Pass what its state_dict() returned."
            ) from error
        self.ladder, self._ladders = ladders[0], sorted(ladders, key=lambda ladder: ladder.size)
        self._size, self._windows, self.dropped = self.ladder.size, windows, dropped


def split(guard: GuardState, batch: Batch, count: int, sizes: list[int]) -> None:
    head = f"{guard.name} runs its {count} samples in {len(sizes)} pieces to fit in memory"
    if (doubt := batch.doubt()) is not None:
        name, is_split = doubt
        guard.warn_once(
            SplitWarning,
            "doubt",
            f"{head}, and splits {name} too, since it has as many numbers. Say which is meant: "
            f"batch_dim={{{name!r}: 0}} for one a sample, or batch_dim={{{name!r}: None}} to pass it whole."
            if is_split
            else f"{head}, and gives each the whole tuple of numbers in {name}. If that has one number a sample, "
            f"make it a list or a tensor. If not, say batch_dim={{{name!r}: None}}.",
        )
    if guard.steps_itself:
        guard.warn_once(
            SplitWarning,
            "own steps",
            f"{head}, and since it calls optimizer.step() itself, each piece is a real step on a smaller batch. "
            "To keep one step for each batch, use safetrain.gan_step.",
        )
    else:
        guard.findings.sizes = sizes
        guard.findings.split()


def unsure(guard: GuardState, what: str) -> None:
    guard.warn_once(
        SplitWarning,
        "merge",
        f"oom_guard split a batch of {guard.name}, which returned {what}. To have results concatenated, return "
        "tensors with the samples in their first dimension, in tuples, lists, dicts or dataclasses.",
    )
