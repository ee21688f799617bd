"""One call of a function that may adapt: attempts, until one fits or there is nothing left to try.

loop:
    run the function under the current plan, whole or in pieces (split.py), retrying each operation in place
    if it ends, split later calls if this one needed more than recomputing, join the pieces' results and return
    if an operation can't be saved, undo back to the last phase that was applied, and take the next rung or raise
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import _trees
from safetrain._adapt import resolution, tiles
from safetrain._adapt.batch import Batch
from safetrain._adapt.inspection import Inspection
from safetrain._adapt.knowledge import Knowledge
from safetrain._adapt.pieces import Span, finer, largest_piece, piece_sizes, spans
from safetrain._adapt.progress import Progress, drain_autograd
from safetrain._adapt.results import Merger
from safetrain._adapt.scope import Scope
from safetrain._adapt.snapshot import Arguments, noting_schedulers
from safetrain._adapt.split import Attempt, CannotRewind, StepsItself
from safetrain._errors import FreedGraphError, UsageError
from safetrain._explain.notes import annotate
from safetrain._memory import once
from safetrain._memory.guard import Guard
from safetrain._memory.limit import collect_garbage
from safetrain._memory.options import Size
from safetrain._memory.plan import Plan
from safetrain._memory.report import OutOfMemoryError, Shortage, log, shortage_behind
from safetrain._torch import nodes
from safetrain._torch.shortcuts import viewed

_INSPECTED_CALLS, _INSPECT_EVERY = 3, 100  # of the calls that run the function more than once
_COPY_PENALTY = 4  # A copy makes later calls split, so it must be this much faster than recomputing.
_MARGIN = 1.05  # Measurements are of tensors, and leave out the allocator's rounding and the kernels' scratch space.


class Call:
    def __init__(
        self, guard: Guard, knowledge: Knowledge, function: Callable[..., Any], batch: Batch, scope: Scope
    ) -> None:
        self.guard, self.knowledge, self.options, self.name = guard, knowledge, guard.options, guard.name
        self._function, self.given, self.scope = function, batch, scope
        self.arguments = Arguments((batch.args, batch.kwargs))
        self._size = once.size_of(self.arguments.tensors)
        self._networks = [network for _, network in scope.networks]
        self._tried: list[Plan] = []
        self._shrunk: tuple[Size, Batch, Arguments] | None = None
        self._runs = self._own_steps = 0
        self._doubtful: list[str] = []
        self._no_tiles = ""  # why this call can't run in tiles, once that has shown
        self.is_rehearsal = False

    def run(self) -> Any:
        guard, ranks = self.guard, self.knowledge.ranks
        guard.plans.begin(self._size)
        with guard.watching(), guard.explaining(self._own_failure):
            self.progress = Progress(self.scope, guard.mode)
            try:
                with ranks.enter(self._networks):
                    results = self._attempts()
            except BaseException as error:
                self._abandon(error)
                raise
            try:
                if self.progress.own_steps or self.progress.own_backward:
                    ranks.note_own_backward()
                ranks.note_own_collectives()
                ranks.finish(self.progress.team)
                if guard.plans.history.on_trial:
                    log.warning("%s has room again; now %s.", self.name, guard.plans.plan.describe())
                guard.plans.history.succeed()
                self.knowledge.repeats += self._runs > 1
                return self._joined(results)
            except BaseException as error:
                once.attach_report(error, self.progress.report, was_stepping=False)
                raise

    def _own_failure(self, shortage: Shortage) -> OutOfMemoryError:
        progress = getattr(self, "progress", None)
        applied = self._applied() if progress else "No update was applied."
        what = f"{self.guard.reporter.head(shortage)}, while the guard copied state or joined the pieces' results."
        error = self.guard.reporter.error(
            shortage, f"{what} {applied}", ["return less, or move results to the CPU"]
        )
        if progress is not None:
            error.report = progress.report
        return error

    def _applied(self) -> str:
        progress = self.progress
        steps = self._own_steps + progress.own_steps
        return once.what_was_applied(progress.report, steps, was_stepping=progress.committed)

    def _joined(self, results: list[tuple[Any, int]]) -> Any:
        knowledge = self.knowledge
        if len(results) == 1:
            if not knowledge.shapes.by_count:
                count = self._total() if self.progress.span is None else 0
                knowledge.shapes.note(results[0][0] if count > 1 else None, count if count > 1 else 0)
            return once.without_spent_graphs(results[0][0])
        merger = Merger(self.options, self.given.dims(), knowledge.shapes, self._warn_of_merge)
        merged = merger.merge(results)
        if not knowledge.has_told_of_split and not self.is_rehearsal:
            knowledge.has_told_of_split = True
            told = ", and ".join(filter(None, [knowledge.findings.cuts, merger.describe()]))
            log.warning("%s runs in %d pieces: %s.", self.name, len(results), told)
        leaves = [dict(_trees.named_leaves(result, "the result")) for result, _ in results]
        if names := [
            name
            for name in self._doubtful
            if not name.startswith(merger.concatenated())
            and not _is_constant([each.get(name) for each in leaves], self.options.reduction)
        ]:
            knowledge.findings.say(
                "numbers",
                f"oom_guard split a batch of {self.name}, and merges single numbers as a {self.options.reduction} over "
                f"the samples, or whole ones as a sum. That may be wrong for {' and '.join(names)}. Return one value "
                "for each sample, which are concatenated, and reduce them outside the function.",
            )
        return merged

    def _warn_of_merge(self, what: str) -> None:
        self.knowledge.findings.say(
            "merge",
            f"oom_guard split a batch of {self.name}, which returned {what}. To have results concatenated, return "
            "tensors with the samples in their first dimension, in tuples, lists, dicts or dataclasses.",
        )

    def _attempts(self) -> list[tuple[Any, int]]:
        guard, knowledge = self.guard, self.knowledge
        # A function that steps itself goes through its pieces one by one.
        todo: deque[Span | None] = deque([None])
        results: list[tuple[Any, int]] = []
        handled = sys.exception()
        while todo:
            if self.progress.span != todo[0]:
                self._own_steps += self.progress.own_steps
                self.progress.rewind_scalers()  # the caller may be the one who updates the scale
                self.progress = Progress(self.scope, guard.mode, todo[0])
            progress, plan, pieces, shortage = self.progress, guard.plans.history.plan, None, None
            if plan.tile and (self._no_tiles or knowledge.ranks.obstacle is not None):
                plan = replace(plan, tile=None)
            try:
                pieces = self._pieces(plan)
                if pieces and knowledge.steps_itself:
                    todo.popleft()
                    todo.extendleft(reversed(pieces))
                    continue
                outputs = self._attempt(plan, pieces)
            except StepsItself:
                knowledge.steps_itself = True
                if progress.applied:
                    raise UsageError(
                        f"{self.name} must be split to fit in memory, but calls both gan_step and optimizer.step(). "
                        "Give every update to gan_step."
                    ) from None
            except CannotRewind:
                knowledge.phases = len(progress.applied) + 1
                raise OutOfMemoryError(
                    f"{self.name} must run again for this batch, but there was no room for a copy of the weights from "
                    f"before its step. {self._applied()} Add 'offload' to rungs, or give the losses as tensors."
                ) from None
            except tiles.CannotTile as refusal:
                if self.is_rehearsal:
                    raise UsageError(f"It can't run in tiles: {refusal}.") from None
                self._no_tiles = str(refusal)
            except Exception as error:
                if (cause := shortage_behind(error, handled, refused=guard.mode.failure is not None)) is None:
                    self._blame_outer_graph(error)
                    raise
                try:
                    shortage = self._judge_failure(plan, pieces, error, cause)
                finally:
                    del cause  # Its traceback holds this frame, which would make a cycle.
            else:
                knowledge.steps_itself |= bool(progress.own_steps)
                knowledge.phases = len(progress.applied)
                sizes = [stop - start for start, stop in pieces or [progress.span or (0, 1)]]
                results += zip(outputs, sizes, strict=True)
                todo.popleft()
                if not todo:
                    self._plan_ahead(plan, max(sizes) if pieces or progress.span else self._total())
                continue
            # Out here, the exception no longer keeps the attempt's tensors alive.
            drain_autograd(self.scope.accelerators)
            if shortage is not None:
                collect_garbage()
            progress.undo()
        return results

    def _total(self) -> int:
        with contextlib.suppress(UsageError):  # the lengths only have to agree for a split
            return self.given.size
        return 1

    def _span(self) -> Span:
        # A failed attempt may have taken things out of the batch.
        if self.progress.span is None and self._runs:
            self.arguments.restore()
        return self.progress.span or (0, self.given.size)

    def _pieces(self, plan: Plan) -> list[Span] | None:
        """How the current work is split under this plan. None if it isn't."""
        knowledge, findings = self.knowledge, self.knowledge.findings
        if plan.micro_batch is None or knowledge.ranks.obstacle is not None:
            return None
        start, stop = self._span()
        if len(sizes := piece_sizes(stop - start, plan.micro_batch, self.options)) == 1:
            return None
        findings.sizes, findings.cuts = sizes, findings.cuts or self.given.describe_cut()
        head = f"{self.name} runs its {stop - start} samples in {len(sizes)} pieces to fit in memory"
        if (doubt := self.given.doubt()) is not None:
            name, is_split = doubt
            findings.say(
                "doubt",
                f"{head}, and splits {name} too, since it has as many numbers. Say which is meant: "
                f"batch_dim={{{name!r}: 0}} for one a sample, or batch_dim={{{name!r}: None}} to pass it whole."
                if is_split
                else f"{head}, and gives each the whole tuple of numbers in {name}. If that has one number a sample, "
                f"make it a list or a tensor. If not, say batch_dim={{{name!r}: None}}.",
            )
        if knowledge.steps_itself:
            knowledge.ranks.note_own_backward()
            if knowledge.ranks.obstacle is not None:
                raise OutOfMemoryError(f"{self.name} can't be split: {knowledge.ranks.obstacle}.")
            findings.say(
                "own steps",
                f"{head}, and since it calls optimizer.step() itself, each piece is a real step on a smaller batch. "
                "To keep one step for each batch, use safetrain.gan_step.",
            )
        else:
            findings.split()
        return spans(start, sizes)

    def _attempt(self, plan: Plan, pieces: list[Span] | None) -> list[Any]:
        guard, knowledge, progress, mode = self.guard, self.knowledge, self.progress, self.guard.mode
        batch, arguments = self._at(plan.resolution)

        def call(span: Span | None) -> Any:
            if self._runs:
                arguments.restore()
                torch.clear_autocast_cache()  # An enclosing region would serve the weights that it saw last.
            self._runs += 1
            part = batch if span is None else batch.take(*span)
            with contextlib.ExitStack() as stack:
                if span is not None:
                    stack.enter_context(batch.writing_back(part, span, knowledge.findings.tensor))
                if span is not None and span[1] - span[0] == 1 and not self.scope.accelerators:
                    stack.enter_context(_instance_norm_fixed(self.scope.layers))
                if plan.tile:
                    return tiles.Tiler(knowledge, self.scope, self._function, part, plan.tile).run()
                return self._function(*part.args, **part.kwargs)

        if pieces:
            progress.journal.follow(
                [_trees.tensors(value) if dim is not None else () for _, dim, value in batch.named()],
                [table[name] for table, name in self.scope.slots if name == "num_batches_tracked"],
            )
        is_due = knowledge.repeats < _INSPECTED_CALLS or knowledge.repeats % _INSPECT_EVERY == 0
        if (pieces or progress.runs) and is_due and not plan.tile:
            told = self.options.batch_dim if isinstance(self.options.batch_dim, Mapping) else ()
            names = [None if name in told else name for name, _ in batch.by_name()]
            progress.inspection = Inspection(self.scope, progress.journal, knowledge.findings, names)
            progress.inspection.stacked = knowledge.shapes.stacked
        attempt = Attempt(progress, knowledge, call, batch.dims)
        with guard.measuring(self._size), contextlib.ExitStack() as stack:
            stack.enter_context(progress.journal.observing())
            stack.enter_context(noting_schedulers(progress.journal))
            stack.callback(setattr, mode, "last_resort", mode.last_resort)
            mode.last_resort = progress.give_up_copies
            if self._splits_before("offload") and self._can_split(plan):
                mode.store.copy_penalty = _COPY_PENALTY
            self._was_recording = mode.is_recording
            if guard.is_new(self._size) and torch.is_grad_enabled() and "recompute" in self.options.rungs:
                mode.start_recording()  # so that a first shortage shows whether recomputing is enough
                stack.callback(self._stop_recording)
            outputs = attempt.run(pieces)
        self._doubtful = attempt.doubtful
        return outputs

    def _stop_recording(self) -> None:
        mode = self.guard.mode
        if not (
            self._was_recording
            or self.guard.tally().both
            or mode.store.is_in_use
            or not mode.store.may_offload
        ):
            mode.stop_recording()

    def _splits_before(self, rung: str) -> bool:
        rungs: Sequence[str] = self.options.rungs
        return "split" in rungs and rung in rungs[rungs.index("split") :]

    def _can_split(self, plan: Plan) -> bool:
        return (
            self.knowledge.ranks.obstacle is None
            and finer(self._total(), plan.micro_batch, self.options) is not None
        )

    def _plan_ahead(self, plan: Plan, count: int) -> None:
        """The call was finished in place, with pieces of `count` samples. A split may be faster than what that took."""
        guard, plans = self.guard, self.guard.plans
        is_slow = (plans.moved and self._splits_before("offload")) or (
            plans.dropped and self._splits_before("recompute")
        )
        if not is_slow or plan.recompute or plan.offload or not self._can_split(plan):
            return
        if plans.history.on_trial:
            plans.history.retreat(count)
            return
        size = largest_piece(
            count * guard.need / (guard.need + guard.tally().both * _MARGIN), self._total(), self.options
        )
        if any(map(once.takes_batch_statistics, self.scope.layers)):  # BatchNorm may refuse a lone sample.
            while size < count and min(piece_sizes(self._total(), size, self.options)) == 1:
                size += self.options.batch_multiple
        if size < count:
            plans.descend(replace(plan, micro_batch=size))
            plans.dropped = plans.moved = 0
            log.warning("From now on %s runs %s, which is faster.", self.name, plans.plan.describe())

    def _at(self, size: Size | None) -> tuple[Batch, Arguments]:
        """The batch at this resolution. Every attempt at one size sees the same window."""
        if size is None:
            return self.given, self.arguments
        if self._shrunk is None or self._shrunk[0] != size:
            self._shrunk = None
            self.arguments.restore()
            batch = self.given.shrunk(size, self.guard.plans.window(), held=self.guard.plans.holding)
            self._shrunk = size, batch, Arguments((batch.args, batch.kwargs))
        return self._shrunk[1:]

    def _judge_failure(
        self, plan: Plan, pieces: list[Span] | None, error: Exception, cause: BaseException
    ) -> Shortage:
        """Choose the next plan, or raise."""
        guard, progress, ranks = self.guard, self.progress, self.knowledge.ranks
        plans, history, reporter = guard.plans, guard.plans.history, guard.reporter
        shortage = reporter.shortage(error, cause, in_full=False)

        def final(why: str, ways: Sequence[str] = ()) -> OutOfMemoryError:
            what = f"{reporter.head(shortage)}{why} {self._applied()}"
            return reporter.error(reporter.shortage(error, cause), what, ways)

        if progress.committed:
            raise final(".", ["give the optimizer fused=True, which needs no temporary memory"]) from error
        if progress.own_steps or progress.own_backward:
            self.knowledge.steps_itself |= bool(progress.own_steps)
            ranks.note_own_backward()
        ranks.note_own_collectives()
        if ranks.obstacle is not None:
            raise final(
                f", and can't run again on this rank alone: {ranks.obstacle}.", guard.ways([])
            ) from error
        if history.on_trial:
            largest = max(stop - start for start, stop in pieces) if pieces else self._total()
            history.retreat(largest if history.splits_more(plan) else None)
            log.info("%s still doesn't fit %s.", self.name, plan.describe())
        else:
            self._tried.append(plan)
            if plans.deferred is None and (lower := self._below(plan)) is not None:
                log.warning("%s (%s); now %s.", reporter.head(shortage), shortage.reason(), lower.describe())
                plans.descend(lower)
            elif plans.deferred is None:
                history.forget()  # none of them helped, and the next batch may fit as before
                tried = "; ".join(each.describe() for each in dict.fromkeys(self._tried))
                tried += f". It can't run in tiles: {self._no_tiles}" if self._no_tiles else ""
                more = once.ways_to_adapt(
                    self.arguments.tensors, self.scope.networks, steps_itself=self.knowledge.steps_itself
                )
                ways = [
                    way
                    for rung, way in more.items()
                    if rung not in self.options.rungs or not self.arguments.tensors
                ]
                raise final(f", and no rung is left. Tried: {tried}.", guard.ways(ways)) from error
        if plans.deferred is not None:
            raise final(
                " and needs a lower resolution, which can't change inside hold(). It takes effect at the next hold(): "
                "catch this error outside the `with`, and go on to the next sequence."
            ) from error
        if progress.own_steps:
            raise final(
                " after it had called optimizer.step(), so it can't run again for this batch. Later calls run "
                f"{plans.plan.describe()}.",
                ["use safetrain.gan_step, with which a batch can be finished in pieces"],
            ) from error
        return shortage

    def _below(self, plan: Plan) -> Plan | None:
        """The next plan to try. The batch is only measured if that is needed, since not every batch can be."""
        options = self.options
        for rung in () if self.is_rehearsal else options.rungs:
            if rung == "split":
                start, stop = self._span()
                if (fewer := finer(stop - start, plan.micro_batch, options)) is not None:
                    return replace(plan, micro_batch=fewer)
            elif rung == "resolution" and options.min_resolution and (full := self.given.spatial_size()):
                cap = plan.resolution or full
                size = min(full[0], cap[0]), min(full[1], cap[1])
                if smaller := resolution.smaller(size, options.min_resolution, options.multiple_of):
                    # A batch that can't be shrunk mustn't leave that in the plan. In a hold, the arguments include
                    # history at the old size.
                    if not self.guard.plans.holding:
                        self._at(smaller)
                    return replace(plan, resolution=smaller)
            elif rung == "tile" and not self._no_tiles:
                side = tiles.smaller(plan.tile, tiles.image_size(self._at(plan.resolution)[0]), options)
                if side:
                    return replace(plan, tile=side)
        return None

    def _blame_outer_graph(self, error: BaseException) -> None:
        """A graph that was built before the call serves one backward pass, and not one for each run."""
        if self._runs < 2 or not (isinstance(error, FreedGraphError) or nodes.FREED in str(error)):
            return
        cure = "Run that forward pass inside the guarded function: step(z), not step(G(z))."
        if all(tensor.is_leaf for tensor in self.arguments.tensors):
            error.add_note(
                f"{self.name} ran several times, so it can't use a graph from before the call. {cure}"
            )
            return
        self.guard.plans.history.forget()
        raise OutOfMemoryError(
            f"To fit in memory {self.name} must run several times, but an argument has a graph from before the "
            f"call, which one backward pass frees. {cure}"
        ) from None

    def _abandon(self, error: BaseException) -> None:
        progress, ranks = self.progress, self.knowledge.ranks
        try:
            # The device may be beyond use, and `error` says why.
            with contextlib.suppress(RuntimeError, MemoryError):
                progress.undo(for_good=True)
            once.attach_report(error, progress.report, was_stepping=progress.committed)
            if isinstance(error, Exception) and not isinstance(error, OutOfMemoryError):
                annotate(error)
                if (plan := self.guard.plans.plan.sizes) != Plan():
                    hint = (
                        " If pieces can't be that small, set min_batch or batch_multiple."
                        if plan.micro_batch
                        else ""
                    )
                    error.add_note(f"oom_guard was running {self.name} {plan.describe()}.{hint}")
        finally:
            ranks.give_up(
                progress.team,
                self._networks,
                error,
                stepping=progress.committed,
                silent=ranks.obstacle is None,
            )


def _is_constant(values: Sequence[Any], reduction: str) -> bool:
    """A mean of equal floats is right, whatever they are."""
    return reduction == "mean" and all(isinstance(value, float) and value == values[0] for value in values)


@contextlib.contextmanager
def _instance_norm_fixed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """On a CPU, InstanceNorm's backward pass is silently wrong for one sample and a channels_last gradient.

    A model that is right on its whole batch must not meet that fault of torch's because the guard split it.
    """

    def plainly_strided(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.clone(memory_format=torch.contiguous_format)

    def fix(_layer: nn.Module, _args: object, output: Tensor) -> None:
        if output.requires_grad and not torch.compiler.is_compiling():
            # An in-place ReLU on a view, which InstanceNorm returns, would bypass a hook on the view.
            viewed(output).register_hook(plainly_strided)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d):
                hooks.enter_context(layer.register_forward_hook(fix))
        yield
