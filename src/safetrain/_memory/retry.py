"""One call of a guarded function: attempts, until one fits or there is nothing left to try.

find the state that the function can reach, and copy what it is known to change
loop:
    run the function under the current plan, whole or in pieces (replay.py)
    if running out of memory is likely, watch it, so that a failed operation is retried in place (watch.py)
    if it ends, plan later calls from what was measured, join the pieces' results and return
    if it runs out of memory all the same:
        undo the attempt, back to the last phase that was applied
        try once more as it was, and after that take the next rung (planning.py), or raise
"""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from safetrain._errors import FreedGraphError, SplitWarning, UsageError
from safetrain._explain.notes import annotate
from safetrain._memory import guard_state, planning, tiles
from safetrain._memory.batch import Batch
from safetrain._memory.failure import OutOfMemory, OutOfMemoryError, take_census
from safetrain._memory.guard_state import GuardState
from safetrain._memory.limit import Limit, free_memory, in_use, refusals
from safetrain._memory.operations import Journal
from safetrain._memory.options import Size
from safetrain._memory.plan import Plan, piece_sizes, spans
from safetrain._memory.progress import Attempt, BatchProgress, drain_autograd
from safetrain._memory.recompute import recomputing
from safetrain._memory.replay import run_attempt
from safetrain._memory.results import Merger
from safetrain._memory.run import Span, StepsItself
from safetrain._memory.snapshot import Arguments
from safetrain._memory.split_state import instance_norm_fixed
from safetrain._memory.store import Store
from safetrain._memory.tracked import TrackedState
from safetrain._memory.watch import Failure, Meter, Watch
from safetrain._out_of_memory import is_out_of_memory
from safetrain._step.report import StepReport, extend
from safetrain._torch import modes

log = logging.getLogger("safetrain")

_FREED = "backward through the graph a second time"
_SMALL_PIECES = " If pieces can't be that small, set min_batch or batch_multiple."
_MORE = {
    "recompute": "add 'recompute' to rungs",
    "offload": "add 'offload' to rungs",
    "split": "add 'split' to rungs",
    "resolution": "allow smaller images with min_resolution=",
}


class RetryLoop:
    def __init__(
        self,
        guard: GuardState,
        function: Callable[..., Any],
        modules: tuple[nn.Module, ...],
        batch: Batch,
        *,
        code: object = None,
        skip: Sequence[object] = (),
    ) -> None:
        """The walk starts at `code`, if `function` only wraps the user's, and leaves out what is in `skip`."""
        self.guard, self.options, self.name = guard, guard.options, guard.name
        self.function, self.given = function, batch
        self.arguments = Arguments((batch.args, batch.kwargs), backed_up=guard.writes_to_arguments)
        roots = [("self", function if code is None else code), *batch.by_name()]
        self.tracked = TrackedState(
            roots, modules, self.options.state, self.arguments.tensors, guard.known, skip
        )
        self.modules = (*modules, *self.arguments.modules) if modules else self.tracked.networks
        self.progress = BatchProgress(self.tracked)
        self.tried: list[Plan] = []
        self._shrunk: tuple[Size, Batch, Arguments] | None = None
        self._runs = self._dropped = 0
        self.no_tiles = ""
        """Why this call can't run in tiles, once that has shown."""
        self._size = sum(t.nbytes for t in self.arguments.tensors if t.layout is torch.strided)
        self._watch: Watch | None = None
        """That of the latest attempt, if it was watched."""

    @property
    def peak(self) -> int:
        return self._watch.meter.peak if self._watch is not None and self._watch.meter is not None else 0

    @property
    def _failure(self) -> Failure | None:
        return self._watch.failure if self._watch is not None else None

    def run(self) -> Any:
        guard = self.guard
        guard.begin(self._size)
        try:
            with guard.rank_sync.enter(self.modules):
                results = self._attempts()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            guard.writes_to_arguments |= self.arguments.written(self.tracked.stepped)
            self._let_go()
        try:
            guard.rank_sync.finish(
                self.progress.team, own_backward=bool(self.progress.own_steps or self.progress.own_backward)
            )
            guard.succeed(self.tracked.device, self._size)
            if len(results) != 1:
                return self._merge(results)
        except BaseException as error:
            self._attach_report(error)
            raise
        if not guard.shapes.by_count:
            self._note_shapes(results[0][0])
        return results[0][0]

    def _let_go(self) -> None:
        """The copies of the weights mustn't wait for the garbage collector."""
        self.progress.close()
        if self._watch is not None:
            self._watch.journal, self._watch.last_resort = None, bool

    def _note_shapes(self, result: Any) -> None:
        count = 0
        with contextlib.suppress(UsageError):  # the lengths only have to agree for a split
            count = self.given.size if self.progress.span is None else 0
        self.guard.shapes.note(result if count > 1 else None, count if count > 1 else 0)

    def _merge(self, results: list[tuple[Any, int]]) -> Any:
        merger = Merger(
            self.options, self.given.dims(), self.guard.shapes, partial(guard_state.unsure, self.guard)
        )
        return self._try_twice(
            partial(merger.merge, results),
            "finished every piece, and its updates are applied, but there is no room to join its results. Return "
            "less, or move the results to the CPU inside the function.",
        )

    def _undo(self) -> None:
        def undo() -> None:
            drain_autograd(self.tracked.accelerators)
            torch.clear_autocast_cache()
            free_memory(self.tracked.device)
            self.progress.undo()

        self._try_twice(
            undo,
            "ran out of memory, and again while undoing that attempt. The weights are sound, and this error's .report "
            "has the updates that were applied. Gradients, buffers and state= objects may be as the attempt left "
            "them: free some memory and zero the gradients to go on, or resume from a checkpoint.",
        )

    def _try_twice(self, task: Callable[[], Any], failure: str) -> Any:
        """Do one of the guard's own tasks, which no rung makes smaller."""
        for _ in range(2):
            try:
                return task()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                oom = OutOfMemory.of(error)
            free_memory(self.tracked.device)
        raise self._error(f"{self.name} {failure}", oom)

    def _attempts(self) -> list[tuple[Any, int]]:
        guard = self.guard
        todo = deque([self.progress])
        results: list[tuple[Any, int]] = []
        handled = sys.exception()
        while todo:
            self.progress = progress = todo[0]
            plan, pieces, oom = guard.plan, None, None
            if plan.tile and (self.no_tiles or guard.rank_sync.obstacle is not None):
                plan = replace(plan, tile=None)
            before, start = refusals(self.tracked.accelerators), time.perf_counter()
            try:
                pieces = self._pieces(plan)
                if pieces and guard.steps_itself:
                    todo.popleft()
                    todo.extendleft(progress.part(span) for span in reversed(pieces))
                    continue
                outputs = self._attempt(plan, pieces)
            except StepsItself:
                guard.steps_itself = True
            except tiles.CannotTile as refusal:
                if guard.is_rehearsing:
                    raise UsageError(f"It can't run in tiles: {refusal}.") from None
                self.no_tiles = str(refusal)
            except Exception as error:
                oom = OutOfMemory.behind(
                    error, handled, self._failure, refused=refusals(self.tracked.accelerators) > before
                )
                if oom is None:
                    self._blame_outer_graph(error)
                    raise
            else:
                guard.steps_itself |= bool(progress.own_steps)
                self._plan_ahead(plan, pieces, time.perf_counter() - start)
                sizes = [stop - start for start, stop in pieces or [progress.span or (0, 1)]]
                results += zip(outputs, sizes, strict=True)
                todo.popleft()
                if todo:
                    progress.rewind_scalers()  # the caller may be the one who updates the scale
                    progress.close()
                continue
            # Out here, the exception no longer keeps the attempt's tensors alive.
            if oom is None:
                self._undo()
                continue
            self._recover(plan, pieces, oom)
            if progress.own_steps:
                self._drop()
                todo.popleft()
        return results

    def _blame_outer_graph(self, error: BaseException) -> None:
        """A graph that was built before the call serves one backward pass, and not one for each run."""
        if self._runs < 2 or not (isinstance(error, FreedGraphError) or _FREED in str(error)):
            return
        cure = "Run that forward pass inside the guarded function: step(z), not step(G(z))."
        if all(tensor.is_leaf for tensor in self.arguments.tensors):
            error.add_note(
                f"{self.name} ran several times, so it can't use a graph from before the call. {cure}"
            )
            return
        self.guard.ladder.forget()
        refusal = OutOfMemoryError(
            f"To fit in memory {self.name} must run several times, but an argument has a graph from before the "
            f"call, which one backward pass frees. {cure}"
        )
        refusal.report = self._applied()
        raise refusal from None

    def _pieces(self, plan: Plan) -> list[Span] | None:
        """How the current work is split under this plan. None if it isn't."""
        if plan.micro_batch is None or self.guard.rank_sync.obstacle is not None:
            return None
        start, stop = self._span()
        sizes = piece_sizes(stop - start, plan.micro_batch, self.options)
        if len(sizes) == 1:
            return None
        if self.guard.steps_itself:
            self.guard.rank_sync.note_own_backward()
            if self.guard.rank_sync.obstacle is not None:
                raise OutOfMemoryError(f"{self.name} can't be split: {self.guard.rank_sync.obstacle}.")
        guard_state.split(self.guard, self.given, stop - start, sizes)
        return spans(start, sizes)

    def _span(self) -> Span:
        if (
            self.progress.span is None and self._runs
        ):  # a failed attempt may have taken things out of the batch
            self.arguments.restore(self.tracked.stepped)
        return self.progress.span or (0, self.given.size)

    def _attempt(self, plan: Plan, pieces: list[Span] | None) -> list[Any]:
        batch, arguments = self._at(plan.resolution)
        guard, device = self.guard, self.tracked.device
        if (
            self.progress.span is not None and not self.progress.snapshots
        ):  # what earlier pieces wrote to them stands
            arguments = Arguments((batch.args, batch.kwargs), backed_up=guard.writes_to_arguments)
        elif self.progress.snapshots and self.progress.span is not None:
            arguments = self.progress.attempt.arguments

        def run(span: Span | None) -> Any:
            if self._runs:
                torch.clear_autocast_cache()  # an enclosing region would serve weights from before a run's own step
            self._runs += 1
            part = batch if span is None else batch.take(*span)
            with contextlib.ExitStack() as stack:
                if span is not None:
                    stack.enter_context(batch.writing_back(part, span, guard.findings.state))
                if plan.offload and plan.offload_bytes is None and guard.saw_compiled:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))  # or the hooks see nothing
                if span is not None and span[1] - span[0] == 1 and not self.tracked.accelerators:
                    stack.enter_context(instance_norm_fixed(self.tracked.layers))
                if plan.recompute:
                    recorder = stack.enter_context(recomputing(self.tracked.networks, plan.recompute_bytes))
                    stack.callback(
                        lambda: setattr(self, "_dropped", max(self._dropped, recorder.most_dropped))
                    )
                if plan.tile:
                    return tiles.Tiler(guard, self.tracked, self.function, part, plan.tile).run()
                return self.function(*part.args, **part.kwargs)

        attempt = Attempt(run, guard, arguments, batch.dims, None, _watching_briefly)
        self._watch, self._dropped = None, 0
        if not (self._runs or self.tried or guard.should_watch(device, self._size)):
            with guard.limit.enforced(device) if self.tracked.accelerators else contextlib.nullcontext():
                return run_attempt(self.progress, attempt, pieces)
        wanted = (plan.offload_bytes or math.inf) if plan.offload else 0
        store = Store(may_move="offload" in self.options.rungs, wanted=wanted)
        self._watch = attempt.watch = watch = Watch(
            store, guard.limit, meter=Meter(self._size) if guard.is_unsettled(self._size) else None
        )
        try:
            with watch.watching(device):
                return run_attempt(self.progress, attempt, pieces)
        finally:
            guard.saw_compiled |= watch.saw_compiled

    def _note_oom(self) -> None:
        guard = self.guard
        guard.note_oom()
        if guard.census is None:
            guard.census = take_census(self.tracked.device, self.modules, self.arguments.tensors)

    def _plan_ahead(self, plan: Plan, pieces: list[Span] | None, seconds: float) -> None:
        """The attempt has succeeded. Use what it measured, so that later calls neither fail nor do too much."""
        guard, watch = self.guard, self._watch
        if watch is None or not (watch.oom_count or guard.ladder.failed):
            return
        if watch.oom_count:
            self._note_oom()
        total = 1
        with contextlib.suppress(UsageError):  # the lengths only have to agree for a split
            total = self.given.size
        count = max(stop - start for start, stop in pieces or [self.progress.span or (0, total)])
        peak = watch.meter.peak if watch.meter else 0
        seen = planning.Measured(peak, watch.store.most_away, self._dropped, count)
        planning.after_success(guard, plan, watch, seen, self.tracked.networks, total, seconds)

    def _at(self, size: Size | None) -> tuple[Batch, Arguments]:
        """The batch at this resolution. Every attempt at one size sees the same window."""
        if size is None:
            return self.given, self.arguments
        if self._shrunk is None or self._shrunk[0] != size:
            self._shrunk = None
            self.arguments.restore(self.tracked.stepped)
            batch = self.given.shrunk(size, self.guard.window(), held=self.guard.holding)
            self._shrunk = (
                size,
                batch,
                Arguments((batch.args, batch.kwargs), backed_up=self.guard.writes_to_arguments),
            )
        return self._shrunk[1:]

    def _recover(self, plan: Plan, pieces: list[Span] | None, oom: OutOfMemory) -> None:
        """Undo the attempt and choose the next, or raise."""
        guard, progress = self.guard, self.progress
        head = f"{self.name} ran out of memory{oom.line}"
        guard.note_oom()
        # The watch has made room and tried again already, if it saw the operation that failed.
        failure = self._failure
        retried = failure is not None
        if progress.committed:
            cure = (
                "Adam allocates twice the parameters' size in its first step; fused=True or foreach=False needs the "
                "least on top of that."
                if self._watch is not None
                else "The guard wasn't watching this call. `with oom_guard():` around the loop watches every one."
            )
            raise self._error(
                f"{head} inside optimizer.step, or on the way to it with the other ranks. That may have changed some "
                f"weights, so it isn't retried: resume from a checkpoint. {cure}",
                oom,
            )
        if progress.own_steps or progress.own_backward:
            guard.steps_itself |= bool(progress.own_steps)
            guard.rank_sync.note_own_backward()
        guard.rank_sync.note_own_collectives()
        if guard.rank_sync.obstacle is not None:
            raise self._error(f"{head}, and can't be retried: {guard.rank_sync.obstacle}.", oom)
        self._undo()
        self._note_oom()

        if guard.ladder.on_trial:
            largest = max(stop - start for start, stop in pieces) if pieces else None
            guard.ladder.retreat(largest or (self._count() if guard.ladder.splits_more(plan) else None))
            log.info(
                "%s still doesn't fit %s; staying %s.", self.name, plan.describe(), guard.plan.describe()
            )
            return
        first = not self.tried
        self.tried.append(plan)
        if first and not retried and not progress.own_steps:
            log.warning("%s (%s); trying once more.", head, oom.reason())
            return
        if not guard.deferred and (lower := self._below(plan)) is not None:
            log.warning("%s (%s); now %s.", head, oom.reason(), lower.describe())
            guard.descend(lower)
            guard.ladder.failed = (plan, failure.room) if failure is not None and failure.room else None
            if not guard.deferred:
                return
        if guard.deferred:
            raise self._error(
                f"{head} and needs a lower resolution, which can't change inside hold(). It takes effect at the next "
                "hold(): catch this error outside the `with`, and go on to the next sequence.",
                oom,
            )
        guard.ladder.forget()  # none of them helped, and the next batch may fit as before
        tried = "; ".join(each.describe() for each in dict.fromkeys(self.tried))
        tried += f". It can't run in tiles: {self.no_tiles}" * bool(self.no_tiles)
        ways = [way for rung, way in _MORE.items() if rung not in self.options.rungs]
        if not torch.is_grad_enabled() and "tile" not in self.options.rungs and self.given.spatial_size():
            ways.insert(0, "add 'tile' to rungs if it returns images")
        ways += ["pass the batch in as tensors, so that it can be split"] * (not self.arguments.tensors)
        ways += ["raise memory_limit"] * (self.options.memory_limit is not None)
        ways += ["use autocast or a smaller network"]
        raise self._error(
            f"{head}, and no rung is left. Tried: {tried}. To go on, {', or '.join(ways)}.", oom
        )

    def _count(self) -> int:
        start, stop = self._span()
        return stop - start

    def _below(self, plan: Plan) -> Plan | None:
        def size_to_tile() -> Size | None:
            return None if self.no_tiles else tiles.image_size(self._at(plan.resolution)[0])

        lower = planning.after_failure(
            self.guard,
            plan,
            self._watch,
            self.tracked.networks,
            self._count,
            self.given.spatial_size,
            size_to_tile,
        )
        # A batch that can't be shrunk must not leave that in the plan. In a hold, the arguments include history at the
        # old size.
        if lower is not None and lower.resolution != plan.resolution and not self.guard.holding:
            self._try_twice(
                partial(self._at, lower.resolution), "has no room for a smaller copy of its batch."
            )
        return lower

    def _drop(self) -> None:
        count = self._count()
        self.guard.dropped += count
        what = f"{count} sample{'s' * (count != 1)}" if self.arguments.tensors else "this batch"
        message = (
            f"{self.name} ran out of memory after it had called optimizer.step(). Running it again would repeat that "
            f"step, so the rest of its work on {what} is dropped, and counted in the guard's .dropped."
        )
        log.warning("%s", message)
        self.guard.warn_once(
            SplitWarning, "dropped", f"{message} With safetrain.gan_step, nothing is dropped."
        )

    def _error(self, message: str, oom: OutOfMemory) -> OutOfMemoryError:
        guard, watch, device = self.guard, self._watch, self.tracked.device
        failure = watch.failure if watch is not None else None
        activations = failure.activations if failure is not None else {}
        growth = 0 if guard.baseline is None else in_use(device) - guard.baseline
        census = take_census(device, self.modules, self.arguments.tensors)
        leak, holders = census.describe(activations, guard.census, growth)
        full = f" {watch.store.obstacle}" if watch is not None and watch.store.obstacle else ""
        error = OutOfMemoryError(
            f"{leak}{message}{full}\n{holders}\nThe last attempt ended with: {oom.message}"
        )
        error.report = self._applied()
        return error

    def _applied(self) -> StepReport:
        applied = StepReport()
        for each in self.progress.applied:
            extend(applied, each.report)
        return applied

    def _attach_report(self, error: BaseException) -> None:
        """gan_step's own report has only its call's phases, and knows only one run. It does know a step cut short."""
        applied, own = self._applied(), getattr(error, "report", None)
        if own is not None and not isinstance(own, StepReport):
            return
        if own is not None and self.progress.committed:
            applied.stepped += tuple(name for name in own.stepped if name not in applied.stepped)
        with contextlib.suppress(AttributeError):
            error.report = applied  # type: ignore[attr-defined]

    def _abandon(self, error: BaseException) -> None:
        progress = self.progress
        try:
            # The device may be beyond use, and `error` says why.
            with contextlib.suppress(RuntimeError, MemoryError):
                progress.abandon(was_repeated=self._runs > 1 or isinstance(error, OutOfMemoryError))
            self._attach_report(error)
            if isinstance(error, Exception) and not isinstance(error, OutOfMemoryError):
                annotate(error)
                if (plan := self.guard.plan) != Plan():
                    hint = _SMALL_PIECES if plan.micro_batch else ""
                    error.add_note(f"oom_guard was running {self.name} {plan.describe()}.{hint}")
        finally:
            self.guard.rank_sync.give_up(progress.team, error, stepping=progress.committed)


def _watching_briefly(journal: Journal) -> AbstractContextManager[None]:
    """Only for the journal's sake. Without hooks there are no activations to move."""
    watch = Watch(Store(may_move=False), Limit(None))
    watch.journal = journal
    return contextlib.nullcontext() if modes.in_compiled_code() else modes.seeing(watch)
