"""What a guard remembers from call to call."""

from __future__ import annotations

import contextlib
import logging
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from safetrain._errors import SafeTrainWarning, UsageError
from safetrain._memory.ladder import Ladder, Plan
from safetrain._memory.limits.cap import Limit
from safetrain._memory.look import Looks
from safetrain._memory.merge import Shapes
from safetrain._memory.options import Options
from safetrain._memory.running import Running
from safetrain._memory.together import Together
from safetrain._where import warn

FORMAT = 1

log = logging.getLogger("safetrain")


class History:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.ladder = Ladder(options)
        self.limit = Limit(options.memory_limit)
        self.together = Together(name)
        self.running = Running()
        self.shapes = Shapes()
        self.dropped = 0
        self.steps_itself = False
        self.writes_to_arguments = False
        self.looks = Looks()
        self.deferred: Plan | None = None
        """A lower resolution that waits for the `hold` to end."""
        self._holds = 0
        self._calls_in_hold = 0
        self._windows = 0  # counts calls and holds, and so seeds each one's crop
        self._said: set[str] = set()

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
                self.ladder.descend(self.deferred)
                self.deferred = None

    def begin(self) -> None:
        self._windows += not self.holding
        self.ladder.begin(fixed_resolution=self.holding and self._calls_in_hold > 0)
        self._calls_in_hold += 1

    def succeed(self) -> None:
        if self.ladder.on_trial:
            log.warning("%s has room again; now %s.", self.name, self.plan.describe())
        self.ladder.succeed()

    def descend(self, plan: Plan) -> None:
        if self.holding and plan.resolution != self.plan.resolution:
            self.deferred = plan
        else:
            self.ladder.descend(plan)

    def window(self) -> tuple[float, float]:
        """Where to crop. It follows torch's seed, and takes nothing from the generators that training uses."""
        source = random.Random(f"{torch.initial_seed()} {self._windows}")
        return source.random(), source.random()

    def warn_once(self, category: type[SafeTrainWarning], cause: str, message: str) -> None:
        if cause not in self._said:
            warn(category, message)
            self._said.add(cause)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **self.ladder.state_dict(),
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
            if version != FORMAT:
                raise ValueError(f"format {version!r}")
            windows, dropped = int(state["windows"]), int(state["dropped"])
            self.ladder.load_state_dict(state)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                "This isn't the state of an oom_guard. Pass what its state_dict() returned."
            ) from error
        self._windows, self.dropped = windows, dropped
