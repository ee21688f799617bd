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
from functools import partial
from typing import Any

import torch
from torch import nn

from safetrain._errors import FreedGraphError, SplitWarning, UsageError
from safetrain._explain.notes import annotate
from safetrain._memory import announce, planning
from safetrain._memory.activations.recompute import recomputing
from safetrain._memory.activations.store import Store
from safetrain._memory.arguments import Arguments
from safetrain._memory.batch import Batch
from safetrain._memory.failure import OutOfMemoryError, Shortage
from safetrain._memory.history import History
from safetrain._memory.holders import take_census
from safetrain._memory.journal import Journal
from safetrain._memory.ladder import Plan, piece_sizes, spans
from safetrain._memory.limits.cap import Limit, free_memory, in_use, refusals
from safetrain._memory.lone import lone_sample_mended
from safetrain._memory.merge import Merger
from safetrain._memory.options import Size
from safetrain._memory.replay import run_attempt
from safetrain._memory.run import Span, StepsItself
from safetrain._memory.scope import Scope
from safetrain._memory.watch import Failure, Meter, Watch
from safetrain._memory.work import Job, Work, drain_autograd
from safetrain._shortage import is_out_of_memory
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


class Call:
    def __init__(
        self,
        history: History,
        function: Callable[..., Any],
        modules: tuple[nn.Module, ...],
        batch: Batch,
        *,
        code: object = None,
        skip: Sequence[object] = (),
    ) -> None:
        """The walk starts at `code`, if `function` only wraps the user's, and leaves out what is in `skip`."""
        self.history, self.options, self.name = history, history.options, history.name
        self.function, self.given = function, batch
        self.arguments = Arguments((batch.args, batch.kwargs), backed_up=history.writes_to_arguments)
        roots = [("self", function if code is None else code), *batch.by_name()]
        self.scope = Scope(roots, modules, self.options.state, self.arguments.tensors, history.known, skip)
        self.modules = (*modules, *self.arguments.modules) if modules else self.scope.networks
        self.work = Work(self.scope)
        self.tried: list[Plan] = []
        self._shrunk: tuple[Size, Batch, Arguments] | None = None
        self._runs = self._dropped = 0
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
        history = self.history
        history.begin(self._size)
        try:
            with history.together.enter(self.modules):
                results = self._attempts()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            history.writes_to_arguments |= self.arguments.written(self.scope.stepped)
            self._let_go()
        try:
            history.together.finish(
                self.work.team, own_backward=bool(self.work.own_steps or self.work.own_backward)
            )
            history.succeed(self.scope.device, self._size)
            if len(results) != 1:
                return self._merge(results)
        except BaseException as error:
            self._attach_report(error)
            raise
        if not history.shapes.by_count:
            self._note_shapes(results[0][0])
        return results[0][0]

    def _let_go(self) -> None:
        """The copies of the weights mustn't wait for the garbage collector."""
        self.work.close()
        if self._watch is not None:
            self._watch.journal, self._watch.last_resort = None, bool

    def _note_shapes(self, result: Any) -> None:
        count = 0
        with contextlib.suppress(UsageError):  # the lengths only have to agree for a split
            count = self.given.size if self.work.span is None else 0
        self.history.shapes.note(result if count > 1 else None, count if count > 1 else 0)

    def _merge(self, results: list[tuple[Any, int]]) -> Any:
        merger = Merger(
            self.options, self.given.dims(), self.history.shapes, partial(announce.unsure, self.history)
        )
        return self._insist(
            partial(merger.merge, results),
            "finished every piece, and its updates are applied, but there is no room to join its results. Return "
            "less, or move the results to the CPU inside the function.",
        )

    def _undo(self) -> None:
        def undo() -> None:
            drain_autograd(self.scope.accelerators)
            torch.clear_autocast_cache()
            free_memory(self.scope.device)
            self.work.undo()

        self._insist(
            undo,
            "ran out of memory, and again while undoing that attempt. The weights are sound, and this error's .report "
            "has the updates that were applied. Gradients, buffers and state= objects may be as the attempt left "
            "them: free some memory and zero the gradients to go on, or resume from a checkpoint.",
        )

    def _insist(self, task: Callable[[], Any], failure: str) -> Any:
        """Do one of the guard's own tasks, which no rung makes smaller."""
        for _ in range(2):
            try:
                return task()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                shortage = Shortage.of(error)
            free_memory(self.scope.device)
        raise self._error(f"{self.name} {failure}", shortage)

    def _attempts(self) -> list[tuple[Any, int]]:
        history = self.history
        todo = deque([self.work])
        results: list[tuple[Any, int]] = []
        handled = sys.exception()
        while todo:
            self.work = work = todo[0]
            plan, pieces, shortage = history.plan, None, None
            before, start = refusals(self.scope.accelerators), time.perf_counter()
            try:
                pieces = self._pieces(plan)
                if pieces and history.steps_itself:
                    todo.popleft()
                    todo.extendleft(work.part(span) for span in reversed(pieces))
                    continue
                outputs = self._attempt(plan, pieces)
            except StepsItself:
                history.steps_itself = True
            except Exception as error:
                shortage = Shortage.behind(
                    error, handled, self._failure, refused=refusals(self.scope.accelerators) > before
                )
                if shortage is None:
                    self._blame_outer_graph(error)
                    raise
            else:
                history.steps_itself |= bool(work.own_steps)
                self._plan_ahead(plan, pieces, time.perf_counter() - start)
                sizes = [stop - start for start, stop in pieces or [work.span or (0, 1)]]
                results += zip(outputs, sizes, strict=True)
                todo.popleft()
                if todo:
                    work.rewind_scalers()  # the caller may be the one who updates the scale
                    work.close()
                continue
            # Out here, the exception no longer keeps the attempt's tensors alive.
            if shortage is None:
                self._undo()
                continue
            self._recover(plan, pieces, shortage)
            if work.own_steps:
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
        self.history.ladder.forget()
        refusal = OutOfMemoryError(
            f"To fit in memory {self.name} must run several times, but an argument has a graph from before the "
            f"call, which one backward pass frees. {cure}"
        )
        refusal.report = self._applied()
        raise refusal from None

    def _pieces(self, plan: Plan) -> list[Span] | None:
        """How the current work is split under this plan. None if it isn't."""
        if plan.micro_batch is None or self.history.together.obstacle is not None:
            return None
        start, stop = self._span()
        sizes = piece_sizes(stop - start, plan.micro_batch, self.options)
        if len(sizes) == 1:
            return None
        if self.history.steps_itself:
            self.history.together.note_own_backward()
            if self.history.together.obstacle is not None:
                raise OutOfMemoryError(f"{self.name} can't be split: {self.history.together.obstacle}.")
        announce.split(self.history, self.given, stop - start, sizes)
        return spans(start, sizes)

    def _span(self) -> Span:
        if self.work.span is None and self._runs:  # a failed attempt may have taken things out of the batch
            self.arguments.restore(self.scope.stepped)
        return self.work.span or (0, self.given.size)

    def _attempt(self, plan: Plan, pieces: list[Span] | None) -> list[Any]:
        batch, arguments = self._at(plan.resolution)
        history, device = self.history, self.scope.device
        if self.work.span is not None and not self.work.entries:  # what earlier pieces wrote to them stands
            arguments = Arguments((batch.args, batch.kwargs), backed_up=history.writes_to_arguments)
        elif self.work.entries and self.work.span is not None:
            arguments = self.work.job.arguments

        def run(span: Span | None) -> Any:
            if self._runs:
                torch.clear_autocast_cache()  # an enclosing region would serve weights from before a run's own step
            self._runs += 1
            part = batch if span is None else batch.take(*span)
            with contextlib.ExitStack() as stack:
                if span is not None:
                    stack.enter_context(batch.writing_back(part, span, history.findings.state))
                if plan.offload and plan.offload_bytes is None and history.saw_compiled:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))  # or the hooks see nothing
                if span is not None and span[1] - span[0] == 1 and not self.scope.accelerators:
                    stack.enter_context(lone_sample_mended(self.scope.layers))
                if plan.recompute:
                    recorder = stack.enter_context(recomputing(self.scope.networks, plan.recompute_bytes))
                    stack.callback(
                        lambda: setattr(self, "_dropped", max(self._dropped, recorder.most_dropped))
                    )
                return self.function(*part.args, **part.kwargs)

        job = Job(run, history, arguments, batch.dims, None, _watching_briefly)
        self._watch, self._dropped = None, 0
        if not (self._runs or self.tried or history.should_watch(device, self._size)):
            with history.limit.enforced(device) if self.scope.accelerators else contextlib.nullcontext():
                return run_attempt(self.work, job, pieces)
        wanted = (plan.offload_bytes or math.inf) if plan.offload else 0
        store = Store(may_move="offload" in self.options.rungs, wanted=wanted)
        self._watch = job.watch = watch = Watch(
            store, history.limit, meter=Meter(self._size) if history.is_unsettled(self._size) else None
        )
        try:
            with watch.watching(device):
                return run_attempt(self.work, job, pieces)
        finally:
            history.saw_compiled |= watch.saw_compiled

    def _note_shortage(self) -> None:
        history = self.history
        history.note_shortage()
        if history.census is None:
            history.census = take_census(self.scope.device, self.modules, self.arguments.tensors)

    def _plan_ahead(self, plan: Plan, pieces: list[Span] | None, seconds: float) -> None:
        """The attempt has succeeded. Use what it measured, so that later calls neither fail nor do too much."""
        history, watch = self.history, self._watch
        if watch is None or not (watch.shortages or history.ladder.failed):
            return
        if watch.shortages:
            self._note_shortage()
        total = 1
        with contextlib.suppress(UsageError):  # the lengths only have to agree for a split
            total = self.given.size
        count = max(stop - start for start, stop in pieces or [self.work.span or (0, total)])
        peak = watch.meter.peak if watch.meter else 0
        seen = planning.Measured(peak, watch.store.most_away, self._dropped, count)
        planning.after_success(history, plan, watch, seen, self.scope.networks, total, seconds)

    def _at(self, size: Size | None) -> tuple[Batch, Arguments]:
        """The batch at this resolution. Every attempt at one size sees the same window."""
        if size is None:
            return self.given, self.arguments
        if self._shrunk is None or self._shrunk[0] != size:
            self._shrunk = None
            self.arguments.restore(self.scope.stepped)
            batch = self.given.shrunk(size, self.history.window(), held=self.history.holding)
            self._shrunk = (
                size,
                batch,
                Arguments((batch.args, batch.kwargs), backed_up=self.history.writes_to_arguments),
            )
        return self._shrunk[1:]

    def _recover(self, plan: Plan, pieces: list[Span] | None, shortage: Shortage) -> None:
        """Undo the attempt and choose the next, or raise."""
        history, work = self.history, self.work
        head = f"{self.name} ran out of memory{shortage.line}"
        history.note_shortage()
        # The watch has made room and tried again already, if it saw the operation that failed.
        failure = self._failure
        retried = failure is not None
        if work.committed:
            cure = (
                "Adam allocates twice the parameters' size in its first step; fused=True or foreach=False needs the "
                "least on top of that."
                if self._watch is not None
                else "The guard wasn't watching this call. `with oom_guard():` around the loop watches every one."
            )
            raise self._error(
                f"{head} inside optimizer.step, or on the way to it with the other ranks. That may have changed some "
                f"weights, so it isn't retried: resume from a checkpoint. {cure}",
                shortage,
            )
        if work.own_steps or work.own_backward:
            history.steps_itself |= bool(work.own_steps)
            history.together.note_own_backward()
        history.together.note_own_collectives()
        if history.together.obstacle is not None:
            raise self._error(f"{head}, and can't be retried: {history.together.obstacle}.", shortage)
        self._undo()
        self._note_shortage()

        if history.ladder.on_trial:
            largest = max(stop - start for start, stop in pieces) if pieces else None
            history.ladder.retreat(largest or (self._count() if history.ladder.splits_more(plan) else None))
            log.info(
                "%s still doesn't fit %s; staying %s.", self.name, plan.describe(), history.plan.describe()
            )
            return
        first = not self.tried
        self.tried.append(plan)
        if first and not retried and not work.own_steps:
            log.warning("%s (%s); trying once more.", head, shortage.reason())
            return
        if not history.deferred and (lower := self._below(plan)) is not None:
            log.warning("%s (%s); now %s.", head, shortage.reason(), lower.describe())
            history.descend(lower)
            history.ladder.failed = (plan, failure.room) if failure is not None and failure.room else None
            if not history.deferred:
                return
        if history.deferred:
            raise self._error(
                f"{head} and needs a lower resolution, which can't change inside hold(). It takes effect at the next "
                "hold(): catch this error outside the `with`, and go on to the next sequence.",
                shortage,
            )
        history.ladder.forget()  # none of them helped, and the next batch may fit as before
        tried = "; ".join(each.describe() for each in dict.fromkeys(self.tried))
        ways = [way for rung, way in _MORE.items() if rung not in self.options.rungs]
        ways += ["pass the batch in as tensors, so that it can be split"] * (not self.arguments.tensors)
        ways += ["raise memory_limit"] * (self.options.memory_limit is not None)
        ways += ["use autocast or a smaller network"]
        raise self._error(
            f"{head}, and no rung is left. Tried: {tried}. To go on, {', or '.join(ways)}.", shortage
        )

    def _count(self) -> int:
        start, stop = self._span()
        return stop - start

    def _below(self, plan: Plan) -> Plan | None:
        lower = planning.after_failure(
            self.history, plan, self._watch, self.scope.networks, self._count, self.given.spatial_size
        )
        # A batch that can't be shrunk must not leave that in the plan. In a hold, the arguments include history at the
        # old size.
        if lower is not None and lower.resolution != plan.resolution and not self.history.holding:
            self._insist(partial(self._at, lower.resolution), "has no room for a smaller copy of its batch.")
        return lower

    def _drop(self) -> None:
        count = self._count()
        self.history.dropped += count
        what = f"{count} sample{'s' * (count != 1)}" if self.arguments.tensors else "this batch"
        message = (
            f"{self.name} ran out of memory after it had called optimizer.step(). Running it again would repeat that "
            f"step, so the rest of its work on {what} is dropped, and counted in the guard's .dropped."
        )
        log.warning("%s", message)
        self.history.warn_once(
            SplitWarning, "dropped", f"{message} With safetrain.gan_step, nothing is dropped."
        )

    def _error(self, message: str, shortage: Shortage) -> OutOfMemoryError:
        history, watch, device = self.history, self._watch, self.scope.device
        failure = watch.failure if watch is not None else None
        activations = failure.activations if failure is not None else {}
        growth = 0 if history.baseline is None else in_use(device) - history.baseline
        census = take_census(device, self.modules, self.arguments.tensors)
        leak, holders = census.describe(activations, history.census, growth)
        full = f" {watch.store.obstacle}" if watch is not None and watch.store.obstacle else ""
        error = OutOfMemoryError(
            f"{leak}{message}{full}\n{holders}\nThe last attempt ended with: {shortage.message}"
        )
        error.report = self._applied()
        return error

    def _applied(self) -> StepReport:
        applied = StepReport()
        for each in self.work.applied:
            extend(applied, each.report)
        return applied

    def _attach_report(self, error: BaseException) -> None:
        """gan_step's own report has only its call's phases, and knows only one run. It does know a step cut short."""
        applied, own = self._applied(), getattr(error, "report", None)
        if own is not None and not isinstance(own, StepReport):
            return
        if own is not None and self.work.committed:
            applied.stepped += tuple(name for name in own.stepped if name not in applied.stepped)
        with contextlib.suppress(AttributeError):
            error.report = applied  # type: ignore[attr-defined]

    def _abandon(self, error: BaseException) -> None:
        work = self.work
        try:
            # The device may be beyond use, and `error` says why.
            with contextlib.suppress(RuntimeError, MemoryError):
                work.abandon(was_repeated=self._runs > 1 or isinstance(error, OutOfMemoryError))
            self._attach_report(error)
            if isinstance(error, Exception) and not isinstance(error, OutOfMemoryError):
                annotate(error)
                if (plan := self.history.plan) != Plan():
                    hint = _SMALL_PIECES if plan.micro_batch else ""
                    error.add_note(f"oom_guard was running {self.name} {plan.describe()}.{hint}")
        finally:
            self.history.together.give_up(work.team, error, stepping=work.committed)


def _watching_briefly(journal: Journal) -> AbstractContextManager[None]:
    """Only for the journal's sake. Without hooks there are no activations to move."""
    watch = Watch(Store(may_move=False), Limit(None))
    watch.journal = journal
    return contextlib.nullcontext() if modes.in_compiled_code() else modes.seeing(watch)
