"""The one guard behind `safetrain run`, `with oom_guard():`, the decorator and Lightning's `OOMGuard`."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer

from safetrain._memory.limit import Room
from safetrain._memory.options import Options
from safetrain._memory.plan import FIRST_PAUSE, Plan, Plans
from safetrain._memory.report import IN_A_STEP, OutOfMemoryError, Reporter, Shortage, shortage_behind
from safetrain._memory.retry import RetryOnOOM, Tally
from safetrain._signals import HeldSignals
from safetrain._threads import Inherited, calling_thread
from safetrain._torch import modes
from safetrain._torch.optimizers import after_steps, before_steps

_FIRST_CALLS = 3  # Adam builds its state in the first, which the second then has to live with.
_LOOK_EVERY = 100  # calls, since a model may grow while its batch doesn't
_CALM_STEPS = (
    20  # with nothing to free, after which recording stops. Both players have had many turns by then.
)

_GUARDS: dict[int, Guard] = {}  # those that are watching, by the id of their mode
_IS_GUARDED = Inherited(False)  # While it is held, a device thread can find the line that called backward.


class Guard:
    def __init__(self, name: str, options: Options, *, is_quiet: bool = False) -> None:
        self.name, self.options = name, options
        self.plans = Plans(options)
        self._mode = RetryOnOOM(options.memory_limit)
        self._reporter = Reporter(name, self._mode, options.modules, is_quiet=is_quiet)
        self.need = 0
        """The most that the latest watched call added to the device's tensors, in bytes."""
        self._calls = self._need = 0
        self._largest = -1  # the largest batch that has been watched
        self._calm, self._relax_at, self._pause = 0, 0, FIRST_PAUSE
        self._counts: dict[Room, tuple[int, int, int]] = {}
        self._call = Tally()
        self._home: tuple[int, int] | None = None

    @property
    def _active(self) -> Guard:
        """A guard inside another borrows that one's mode, so that either can free what both hold."""
        return _GUARDS.get(id(modes.current_mode()), self)

    @property
    def mode(self) -> RetryOnOOM:
        return self._active._mode

    @property
    def reporter(self) -> Reporter:
        return self._active._reporter

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Retry the operations of this thread, and of the backward passes that it starts."""
        undo = ExitStack()
        try:
            with HeldSignals():
                self._install(undo)
            yield
        finally:
            with HeldSignals():
                undo.close()

    def _install(self, undo: ExitStack[Any]) -> None:
        mode, rungs, plan = self.mode, self.options.rungs, self.plans.history.plan
        store = mode.store
        if self._active is self and self._home is None:
            self._home = threading.get_ident(), os.getpid()
            undo.callback(self._leave)
            _GUARDS[id(mode)] = self
            undo.enter_context(_IS_GUARDED.holding(True))
            undo.enter_context(before_steps(self._before_step))
            undo.enter_context(after_steps(self._after_step))
            mode.install(undo)
            store.may_recompute = store.may_offload = True
        elif (
            self._active is self and modes.current_mode() is not mode
        ):  # Its record can't serve a second thread.
            undo.enter_context(Guard(self.name, self.options).watching())
            return
        elif self._active is not self and self.options.memory_limit is not None:
            undo.enter_context(mode.limited(self.options.memory_limit))
        for owner, name in (
            (store, "may_recompute"),
            (store, "may_offload"),
            (store, "copy_penalty"),
            (mode, "frees_everything"),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
        store.may_recompute &= "recompute" in rungs and (plan.recompute or not plan.offload)
        store.may_offload &= "offload" in rungs
        mode.frees_everything = plan.recompute or plan.offload
        # Without copying to fall back on, there must be a record by the time that memory runs out.
        if (
            mode.frees_everything
            or self.plans.dropped
            or self.plans.moved
            or (store.may_recompute and not store.may_offload)
        ):
            mode.start_recording()

    def _leave(self) -> None:
        mode = self._mode
        del _GUARDS[id(mode)]
        self._home = mode.parking.stepping = None
        if mode.is_recording:
            mode.store.before_unseen_writes()
            mode.bring_all_back()
        self._reporter.speak()

    @modes.uncompiled
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if (calling_thread(), os.getpid()) == self._home:
            self._mode.parking.optimizers.add(optimizer)
            self._mode.parking.stepping = optimizer

    @modes.uncompiled
    def _after_step(self, *_: object) -> None:
        if (calling_thread(), os.getpid()) == self._home:
            self._mode.parking.stepping = None
            self._end_step()

    def _end_step(self) -> None:
        """Learn from the stretch since the last optimizer step."""
        mode = self._mode
        mode.failure = None
        self._reporter.after_step()
        mode.ledger.step += 1
        self._calm = 0 if mode.tally.both else self._calm + 1
        for room in mode.rooms.values():
            room.look()
            if mode.is_recording:
                self._heed_the_allocator(room)
        self.tally()
        mode.tally = Tally()
        if (
            mode.is_recording
            and self._calm > _CALM_STEPS
            and mode.store.may_offload
            and not mode.store.is_in_use
        ):
            mode.stop_recording()
        if not any(room.fits < math.inf for room in mode.rooms.values()):
            self._relax_at = mode.ledger.step + self._pause
        elif (
            mode.ledger.step >= self._relax_at
        ):  # Whatever took the memory may have gone. One refusal will tell.
            self._pause *= 2
            self._relax_at = mode.ledger.step + self._pause
            for room in mode.rooms.values():
                room.fits = math.inf

    def _heed_the_allocator(self, room: Room) -> None:
        """It may have flushed its cache, which is slow, or refused a library that then did without."""
        now = room.count("num_alloc_retries"), room.count("num_ooms"), self._mode.refusals
        flushes, refused, retried = (a - b for a, b in zip(now, self._counts.get(room, now), strict=True))
        self._counts[room] = now
        if refused > retried:
            self._reporter.swallowed_refusal()
        if flushes or refused > retried:
            room.leave_more()

    def tally(self) -> Tally:
        """What the call in progress has freed so far."""
        call, step = self._active._call, self.mode.tally
        call.dropped, call.moved = max(call.dropped, step.dropped), max(call.moved, step.moved)
        call.both = max(call.both, step.both)
        return call

    def should_watch(self, size: int) -> bool:
        """A call may go unwatched only where its measured need leaves ample room. `size` is its batch's bytes."""
        mode = self._mode
        if self.is_new(size) or self._calls % _LOOK_EVERY == 0:
            return True
        # Another mode may refuse memory that the device has, and the price of watching is paid already.
        if mode.is_recording or modes.count_modes() or self.plans.plan != Plan():
            return True
        return not all(
            room.is_ample(self._need) for room in mode.rooms.values() if room is mode.room or room.peak
        )

    def watch_always(self) -> None:
        """The measured need has proved wrong."""
        self._need = sys.maxsize

    def is_new(self, size: int) -> bool:
        return self._calls < _FIRST_CALLS or size > self._largest

    @contextmanager
    def measuring(self, size: int) -> Iterator[None]:
        """Watch one call, and note what it needs."""
        with self.watching():
            active, mode = self._active, self.mode
            starts, step = {room: room.held for room in mode.rooms.values()}, mode.ledger.step
            for room in starts:
                room.peak = room.held
            self.tally()
            active._call, mode.tally, mode.failure = Tally(), Tally(), None
            yield
            tally = self.tally()
            self.need = max(room.peak - starts.get(room, 0) for room in mode.rooms.values())
            self._need = max(self._need, self.need + tally.both)
            self._calls, self._largest = self._calls + 1, max(self._largest, size)
            self.plans.dropped, self.plans.moved = tally.dropped, tally.moved
            if mode.ledger.step == step and active is self:
                self._end_step()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """The limit holds all the same. So does the watch over an accelerator's optimizer, which has few operations."""
        self._calls += 1
        self._mode.failure = None
        if (room := self._mode.room) is self._mode.host:
            yield
            return
        home = threading.get_ident()
        with room.capped(for_the_driver=False), ExitStack() as step:

            @modes.uncompiled
            def begin(*_: object) -> None:
                if threading.get_ident() == home and self._home is None:
                    step.enter_context(self.watching())

            @modes.uncompiled
            def end(*_: object) -> None:
                if threading.get_ident() == home:
                    step.close()

            with before_steps(begin), after_steps(end):
                yield

    @contextmanager
    def explaining(self, describe: Callable[[Shortage], OutOfMemoryError]) -> Iterator[None]:
        """Turn an error that ran out of memory into ours."""
        handled = sys.exception()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if shortage_behind(error, handled, refused=self.mode.failure is not None) is not error:
                raise
            raise describe(self.reporter.shortage(error, error)) from error

    def _describe(self, way: str, shortage: Shortage) -> OutOfMemoryError:
        what = f"{self.reporter.head(shortage)}. {self.reporter.nothing_left()}"
        if self.mode.parking.stepping is not None:
            what += f" {IN_A_STEP}"
        return self.reporter.error(shortage, what, self.ways(["use a smaller batch", way]))

    @contextmanager
    def around_a_loop(self) -> Iterator[None]:
        way = "put one batch's work in a function, under @oom_guard(min_batch=1), which may split the batch"
        with self.watching(), self.explaining(partial(self._describe, way)):
            yield

    @contextmanager
    def around_a_batch(self) -> Iterator[None]:
        """For a guarded call together with the backward pass and the step that follow it."""
        way = "pass min_batch=1, which may split the batch"
        # What the call needs is no measure of what follows it, so this is always watched.
        with self.watching(), self.explaining(partial(self._describe, way)):
            yield
            self.plans.dropped, self.plans.moved = self.tally().dropped, self.tally().moved

    def ways(self, own: Sequence[str]) -> list[str]:
        """What the user can do about running out of memory."""
        options = self.options
        ways = [f"add {rung!r} to rungs" for rung in ("recompute", "offload") if rung not in options.rungs]
        if options.memory_limit is not None:
            ways.append("raise the memory limit")
        return [*ways, *own, "use autocast or a smaller network"]
