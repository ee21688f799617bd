"""`with oom_guard():`, which watches a whole loop, and never runs any of it twice."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from safetrain._errors import SafeTrainError
from safetrain._memory.failure import (
    Census,
    OutOfMemory,
    OutOfMemoryError,
    nothing_left,
    take_census,
    went_on,
)
from safetrain._memory.limit import Limit, in_use
from safetrain._memory.options import Options
from safetrain._memory.plan import FIRST_PAUSE
from safetrain._memory.recompute import recomputing
from safetrain._memory.store import Store
from safetrain._memory.watch import CPU, Watch
from safetrain._out_of_memory import is_out_of_memory

log = logging.getLogger("safetrain")


_SETTLED = 10  # steps, by which every optimizer should have its state. Memory that grows later may be a leak.


class GuardedBlock:
    def __init__(self, options: Options, name: str = "The guarded block") -> None:
        self._options, self._name = options, name
        self._store = Store(may_move="offload" in options.rungs)
        self.watch = Watch(self._store, Limit(options.memory_limit))
        self.watch.on_step, self.watch.on_oom = self._after_step, self._on_oom
        self._census: Census | None = None
        self._baselines: dict[torch.device, int] = {}
        self._steps = 0
        self._logged = False
        self._since = time.perf_counter()
        self._clean, self._pause = 0, 2 * FIRST_PAUSE

    @contextmanager
    def guarding(self) -> Iterator[None]:
        options = self._options
        try:
            with ExitStack() as stack:
                stack.enter_context(self.watch.watching(None))
                if (
                    options.rungs == ("recompute",) and options.modules
                ):  # nothing can be moved when it is too late, so it starts now
                    stack.enter_context(recomputing(options.modules))
                yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, SafeTrainError) or not is_out_of_memory(
                error, refused=bool(self.watch.failure)
            ):
                raise
            raise self._error(error) from error
        self._log()

    def _on_oom(self) -> None:
        self._clean = 0
        if self._census is None:
            self._census = take_census(self._store.device or CPU, self._options.modules)

    def _after_step(self) -> None:
        self._log()
        self._since, self.watch.failure = time.perf_counter(), None
        self._clean += 1
        self._steps += 1
        if self._steps == _SETTLED:
            device = self._store.device or CPU
            self._baselines[device] = in_use(device)
        if self._clean == self._pause and self.watch.oom_count:  # whatever took the memory may have gone
            self._store.relax()
            self._pause *= 2

    def _log(self) -> None:
        if self._store.most_away and not self._logged:
            self._logged = True
            log.warning(
                "%s Later steps move as much beforehand, while they need to.",
                went_on(self._name, self.watch, time.perf_counter() - self._since),
            )

    def _error(self, error: BaseException) -> OutOfMemoryError:
        failure = self.watch.failure
        oom = OutOfMemory.of(error, failure)
        census = take_census(failure.device if failure else self._store.device or CPU, self._options.modules)
        growth = in_use(census.device) - self._baselines.get(census.device, math.inf)
        leak, holders = census.describe(failure.activations if failure else {}, self._census, growth)
        why = (
            nothing_left(self._store)
            if failure
            else "The guard can't retry that: it sees eager torch operations on this thread, and their backward passes."
        )
        ways = ["raise the memory limit"] * (self._options.memory_limit is not None)
        ways += ["use a smaller batch", "decorate the step with @oom_guard(G, D), which can split the batch"]
        return OutOfMemoryError(
            f"{leak}{self._name} ran out of memory{oom.line}. {why} To go on, {', or '.join(ways)}.\n"
            f"{holders}\nIt ended with: {oom.message}"
        )
