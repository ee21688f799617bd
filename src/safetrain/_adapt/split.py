"""Takes a batch's pieces through the guarded function's phases, applying each phase exactly once.

A *phase* is the updates that step together. It can only step once every piece has added its gradient. So a split
batch goes in rounds:

    until a round gets to the function's end:
        for each piece:
            put back the weights that the call began with, and run the function
            at a phase that is applied already, skip its backward pass and put in its new weights
            at the first that isn't, add the gradient; the last piece steps
            at the one after that, stop

A new run of a whole batch is a round of one piece, which doesn't stop. Each phase starts from a snapshot, so dropout
draws the same mask in every round, and running statistics count each sample once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._adapt.journal import key_of
from safetrain._adapt.knowledge import Knowledge
from safetrain._adapt.pieces import Span
from safetrain._adapt.progress import Applied, Progress
from safetrain._adapt.results import copied
from safetrain._adapt.snapshot import Snapshot
from safetrain._errors import RankError, UsageError
from safetrain._out_of_memory import is_out_of_memory
from safetrain._patch import Patch
from safetrain._step import gradients, piece
from safetrain._step.gradients import GradientSum
from safetrain._step.graph import Graph
from safetrain._step.optimizers import note_step
from safetrain._step.ranks import RankGroup
from safetrain._step.report import StepReport, weighted
from safetrain._threads import BEFORE_BACKWARD
from safetrain._torch import modes, nodes, optimizers, storages
from safetrain._torch.calls import is_dense
from safetrain._torch.optimizers import GATE, Stages


class StepsItself(BaseException):
    """A piece was about to call `optimizer.step()`, which sharing a phase with other pieces would repeat."""


class NextRound(BaseException):
    """The piece has come to a phase that must wait until the other pieces have been through this one."""


class NeedsAnotherSize(BaseException):
    """Whether this loss is a mean or a sum can only be told beside a piece of another size."""

    def __init__(self, name: str) -> None:
        self.name = name


class CannotRewind(BaseException):
    """Another run needs the weights from before a step, and there was no room for a copy."""


def different_calls() -> UsageError:
    return UsageError(
        "To fit in memory this function ran several times for one batch, and made different gan_step calls. Make the "
        "same calls for any samples, with a loss of None where an update doesn't apply. If a counter decides on "
        "them, list its name in oom_guard's state=."
    )


@dataclass
class Attempt:
    """One try at a batch, under one plan."""

    progress: Progress
    knowledge: Knowledge
    call: Callable[[Span | None], Any]
    """Calls the function on these samples, or on all of them."""
    dims: Callable[[], Sequence[int]]
    """Where the arguments have their samples."""
    doubtful: list[str] = field(default_factory=list)
    """The results that can't be merged for certain."""

    def run(self, spans: Sequence[Span] | None) -> list[Any]:
        """Each piece's result. Whatever stops it, `Progress.undo` must follow."""
        progress = self.progress
        if spans is None:
            results = [
                Run(self, Round(progress.snapshots[:]), 1.0, first=True, last=True).call(progress.span)
            ]
            progress.own_backward |= progress.held.changed()
        else:
            while (found := self._round(spans)) is None:
                pass
            results = found
        self.knowledge.findings.announce()
        return results

    def _round(self, spans: Sequence[Span], *, may_ask: bool = True) -> list[Any] | None:
        """The results, or None if another round is needed."""
        progress, total, results = self.progress, spans[-1][1] - spans[0][0], []
        is_mean = self.knowledge.options.reduction == "mean"
        this, own = Round(progress.snapshots[:], total, may_ask), dict[int, Tensor]()
        for span in spans:
            run = Run(self, this, (span[1] - span[0]) / total, first=span is spans[0], last=span is spans[-1])
            with progress.journal.paused():
                progress.switches.restore()
                # Each piece starts from the gradients that the caller left, since only the function knows whether it
                # clears them. Under a mean the shares add up to one such start.
                progress.held.restore(empty=not (is_mean or span is spans[0]))
            try:
                results.append(run.call(span))
            except NextRound:
                pass
            except NeedsAnotherSize as question:
                asked = question.name
                break
            if not run.last:
                self.knowledge.ranks.check_silent()
            if progress.held.changed():
                progress.own_backward = True
                with progress.journal.paused():
                    _take_gradients(progress.held.parameters, own, run.share)
        else:
            if this.stops_at_phase or not results:
                return None
            if len(results) < len(spans):
                raise different_calls()
            for key, gradient in own.items():
                progress.held.parameters[key].grad = gradient
            return results
        del this, run
        self._probe(asked, spans[0], total)
        return self._round(spans, may_ask=False)

    def _probe(self, name: str, span: Span, total: int) -> None:
        """Run a piece of another size as far as that loss, to see which of its factors is the number of samples."""
        progress, options, size = self.progress, self.knowledge.options, span[1] - span[0]
        for other in (size - options.batch_multiple, size + options.batch_multiple):
            if options.min_batch <= other <= total:
                progress.held.restore()
                run = Run(
                    self, Round(progress.snapshots[:], probes=name), size / total, first=True, last=False
                )
                try:
                    run.call((span[0], span[0] + other))
                except NextRound:
                    return
                except RankError:
                    raise
                except Exception:  # it doesn't fit, or a layer needs more samples
                    progress.rewind_scalers()


def _take_gradients(parameters: dict[int, Tensor], total: gradients.Gradients, share: float) -> None:
    for key, parameter in parameters.items():
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            gradients.add(total, {key: gradient * share})


@dataclass
class Round:
    """What the pieces of one round share."""

    next_snapshots: list[Snapshot]
    """What the next piece is to start each phase with."""
    total: int = 0
    """The samples of all its pieces, if there are several."""
    may_ask: bool = False
    probes: str | None = None
    """The loss that this round only goes to look at."""
    tally: GradientSum = field(default_factory=GradientSum)
    stops_at_phase: bool = False
    """The code after the last phase uses the new weights, so it has to wait for a round of its own."""


class Run:
    """One run of the function, on one piece. gan_step sees it as a `Piece`."""

    def __init__(self, attempt: Attempt, round: Round, fraction: float, *, first: bool, last: bool) -> None:
        self._attempt, self._round, self._fraction = attempt, round, fraction
        self.progress, self._knowledge = attempt.progress, attempt.knowledge
        self.options, self._journal = attempt.knowledge.options, attempt.progress.journal
        self.share = fraction if self.options.reduction == "mean" else 1.0
        self.last, self.tally = last, round.tally
        self._first, self.is_alone = first, first and last
        self._live = len(round.next_snapshots) - 1  # the first phase that isn't applied
        self.span: Span | None = None
        self.report: StepReport | None = None
        """That of the live phase, once this piece is through it. Only the last piece's is complete."""
        self._phase = self._terms = self._backward_passes = 0
        self._depth = 0  # of the function's own optimizer steps, which can nest
        self._is_rerun = self.progress.runs > 0

    def call(self, span: Span | None) -> Any:
        progress, journal, inspection = self.progress, self._journal, self.progress.inspection
        self.span = span
        journal.begin_run()
        if self._is_rerun:
            if not progress.can_rewind:
                raise CannotRewind
            self._enter(0)
        else:
            self._knowledge.counters.begin(progress.scope.state, progress.snapshots[0])
        progress.runs += 1
        with contextlib.ExitStack() as stack:
            stack.callback(journal.begin_run)
            stack.enter_context(piece.current.holding(self))
            stack.enter_context(optimizers.before_steps(self._stepping))
            stack.enter_context(optimizers.after_steps(self._stepped))
            stack.enter_context(_GATE)
            stack.enter_context(BEFORE_BACKWARD.holding(self._before_own_backward))
            if inspection is not None and self._round.total:
                stack.enter_context(inspection.piece(self._count, self._round.total))
            result = self._attempt.call(span)
            if self._phase < len(progress.names):
                raise different_calls()
            self._look("end")
            if inspection is not None and self._round.total and self._first:
                self._attempt.doubtful = inspection.doubtful(result, self.options.reduction)
            if journal.ahead is not None and self._used_old_weights(result):
                self._round.stops_at_phase = True
                raise NextRound
        if not self.last:
            self._carry(self._live)
        if span is None:
            return result
        if self._phase or self._backward_passes:  # What is left of its graph would only hold memory.
            result = _trees.map_tensors(Tensor.detach, result)
        return result if self.last and progress.span is None else copied(result)

    @property
    def _count(self) -> int:
        return self.span[1] - self.span[0] if self.span else 0

    def _enter(self, phase: int) -> None:
        """Start a phase from where the piece before left what comes from samples, and the batch left the rest."""
        start = self.progress.snapshots[phase]
        self._round.next_snapshots[phase].restore(once_from=start)
        self._knowledge.counters.begin(self.progress.scope.state, start)
        torch.clear_autocast_cache()  # An enclosing region would serve the weights that it saw last.

    def _carry(self, phase: int) -> None:
        self._knowledge.counters.end(self._count)
        self._round.next_snapshots[phase] = Snapshot(self._journal, self.progress.scope)

    def _look(self, place: object) -> None:
        if (inspection := self.progress.inspection) is not None and self._round.probes is None:
            start = self.progress.snapshots[min(self._phase, self._live)]
            inspection.look(start, (self._live, place), is_split=bool(self._round.total))

    def _used_old_weights(self, result: object) -> bool:
        """Whether what this piece computed from weights that had yet to step can outlive it."""
        journal, ahead = self._journal, self._journal.ahead or set()
        rebound = self._round.next_snapshots[self._live].rebound()
        kept = [
            *_trees.tensors(result),
            *filter(journal.origin, [*rebound, *self.progress.scope.listed_tensors()]),
        ]
        return journal.used_old_weights or journal.read_old_weights or not ahead.isdisjoint(map(key_of, kept))

    def keeps(self, value: object) -> None:
        """The function has handed a value to something that outlives the run."""
        if self._journal.ahead is not None:
            self._journal.used_old_weights |= not self._journal.ahead.isdisjoint(
                map(key_of, _trees.tensors(value))
            )

    def begin(self, team: RankGroup | None, names: Sequence[str] = ()) -> StepReport | None:
        progress, phase = self.progress, self._phase
        progress.team = team or progress.team
        if phase > self._live:
            if not self.is_alone:
                raise NextRound
            self.tally = GradientSum()
        if self._first and phase >= self._live:
            progress.names[phase:] = [names]
        elif progress.names[phase : phase + 1] != [names]:
            raise different_calls()
        if phase >= self._live:
            return None
        report = progress.applied[phase].report
        # Under a sum, the pieces' reports will be added up.
        return report if self.options.reduction == "mean" else weighted(report, self._fraction)

    def weigh(self, losses: Iterable[tuple[str, Graph]]) -> None:
        self._journal.in_step = True
        if self._first and not self.is_alone:
            self._judge([(f"the loss of {name!r}", graph) for name, graph in losses])
        if self._phase >= self._live:
            self._terms += 1
            self._look((self._phase, self._terms))

    def next_term(self) -> None:
        self._journal.in_step = False

    def skip(self) -> None:
        self.progress.checkpoints.after_skip()

    def _before_own_backward(self, outputs: Sequence[Any]) -> None:
        if self._journal.in_step or storages.backward_number() != -1:
            return
        self._backward_passes += 1
        graph = Graph(each for each in outputs if isinstance(each, Tensor))
        leaves = map(nodes.variable, graph.leaves.values())
        with self._journal.paused():
            self.progress.held.add(leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter))
        if (
            self._first
            and not self.is_alone
            and all(isinstance(t, Tensor) and t.numel() == 1 for t in outputs)
        ):
            number = self._backward_passes
            self._judge([("the loss" if number == 1 else f"the loss of backward pass {number}", graph)])

    def _judge(self, losses: list[tuple[str, Graph]]) -> None:
        judge, this, dims = self._knowledge.losses, self._round, self._attempt.dims()
        for name, graph in losses:
            if this.probes is not None:
                judge.note(name, graph, self._count, dims)
            elif not judge.judge(name, graph, self._count, dims, may_ask=this.may_ask):
                raise NeedsAnotherSize(name)
        if this.probes in dict(losses):
            raise NextRound

    def before_step(self, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        progress, knowledge = self.progress, self._knowledge
        knowledge.findings.announce()
        if knowledge.ranks.obstacle is not None or not all(map(is_dense, parameters)):
            progress.stop_rewinding()
        try:
            for parameter in parameters:
                self._journal.before_write(parameter)
        except (RuntimeError, MemoryError) as error:
            is_needed = not self.is_alone and (
                self._round.stops_at_phase or self._phase + 1 < knowledge.phases
            )
            if is_needed or not is_out_of_memory(error):
                raise
            self._journal.mode.failure = None
            progress.stop_rewinding()

    def commit(self) -> None:
        self._knowledge.ranks.check_collectives(ours=self.progress.committed)
        self.progress.committed = True

    def end(self, report: StepReport, moved: Sequence[Tensor] = ()) -> None:
        progress, phase, journal = self.progress, self._phase, self._journal
        self._knowledge.ranks.check_collectives(ours=progress.committed)
        if phase == self._live:
            self.report = report
        if not self.last:
            self._carry(phase)
        if phase < self._live:
            self._enter(phase + 1)
            # A graph from before the step must be found stale, as it would be if the step had been taken now.
            increment_version(progress.applied[phase].moved)
            note_step(" and ".join(progress.names[phase]), progress.applied[phase].moved)
        elif self.last:
            progress.applied.append(Applied(report, moved))
            progress.held.forget(moved)
            progress.committed = False
            progress.snapshots.append(Snapshot(journal, progress.scope))
            if report.losses:
                progress.checkpoints.renew()
        self._phase, journal.in_step = phase + 1, False
        journal.once, journal.carried = {}, {}  # The writes that led up to this phase have been looked at.
        if phase >= self._live and not self.is_alone:
            if self._round.stops_at_phase:
                raise NextRound
            if not self.last:
                self._run_ahead()

    def _run_ahead(self) -> None:
        """This piece goes on before its phase has stepped. If that turns out to matter, the stretch is run again."""
        scope = self.progress.scope
        for _, optimizer in scope.optimizers:
            optimizers.count_as_called(optimizer)
        pending = {key for found in self.tally.gradients.values() for key in found}
        self._journal.ahead = {
            key_of(t) for t in (*scope.parameters.values(), *scope.tensors) if id(t) in pending
        }
        self._journal.on_collective = self._knowledge.ranks.refuse_collective

    def scaling(self, scaler: object, *, steps: bool) -> None:
        """A GradScaler is about to be used. After an overflow its step never gets to the optimizer's."""
        if steps and not self.is_alone and not self.progress.committed:
            raise StepsItself
        if self._knowledge.before_scaling is not None:
            self._knowledge.before_scaling(scaler)
        if scaler not in self.progress.scalers:
            self.progress.scalers[scaler] = Stages(scaler)

    @modes.uncompiled
    def _stepping(self, optimizer: Optimizer, *_: object) -> None:
        progress = self.progress
        if piece.current.get() is self and (self._depth or not progress.committed):
            if not self.is_alone:
                raise StepsItself
            self._look("step")
            self._knowledge.findings.announce()
            self._depth += 1
            self.commit()
            progress.own_steps += 1
            progress.stop_rewinding()  # Running it again would repeat this step.

    @modes.uncompiled
    def _stepped(self, *_: object) -> None:
        if piece.current.get() is self and self._depth:
            self._depth -= 1
            self.progress.committed = self._depth > 0


def current_run() -> Run | None:
    """The run of an adapting function that this code is inside, if any."""
    run = piece.current.get()
    return run if isinstance(run, Run) else None


@modes.uncompiled
def _gate(scaler: GradScaler, method: str) -> Any:
    if (run := current_run()) is not None:
        run.scaling(scaler, steps=method == "step")
    return _GATE.original(scaler, method)


_GATE = Patch(GradScaler, GATE, _gate)
