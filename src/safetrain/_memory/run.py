"""One run of the guarded function, on one piece of the batch. `replay.py` says how runs follow each other."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._errors import UsageError
from safetrain._memory import python_state
from safetrain._memory.operations import Ahead
from safetrain._memory.plan import Span
from safetrain._memory.progress import BatchProgress
from safetrain._memory.reach import Reach
from safetrain._memory.results import copied, detached
from safetrain._memory.snapshot import Copies, OldWeights, Snapshot
from safetrain._memory.split_state import SplitState
from safetrain._memory.tracked import UnlistedModules
from safetrain._out_of_memory import is_out_of_memory
from safetrain._patch import Patch
from safetrain._step import piece
from safetrain._step.gradients import GradientSum
from safetrain._step.graph import Graph
from safetrain._step.optimizers import parameters_of
from safetrain._step.ranks import RankGroup
from safetrain._step.report import StepReport
from safetrain._threads import BEFORE_BACKWARD, calling_thread
from safetrain._torch import optimizers
from safetrain._torch.calls import eager, is_dense
from safetrain._torch.guard_hooks import backward_id
from safetrain._torch.optimizers import GATE, Stages


class StepsItself(BaseException):
    """A piece was about to call `optimizer.step()`, which sharing a phase with other pieces would repeat."""


class NextRound(BaseException):
    """The piece has come to a phase that must wait until the other pieces have been through this one."""


class NeedsAnotherSize(BaseException):
    """Whether this loss is a mean or a sum can only be told beside a piece of another size."""

    def __init__(self, name: str) -> None:
        self.name = name


def different_calls() -> UsageError:
    return UsageError(
        "To fit in memory this function ran several times for one batch, and made different gan_step calls. Make the "
        "same calls for any samples, with a loss of None where an update doesn't apply, and keep what decides on "
        "them outside the guarded function."
    )


@dataclass
class Round:
    """What the pieces of one round share."""

    next_snapshots: list[Snapshot]
    """The buffers and random state with which the next piece is to start each phase."""
    pieces: SplitState | None = None
    may_ask: bool = False
    probes: str | None = None
    """The loss that this round only goes to look at."""
    tally: GradientSum = field(default_factory=GradientSum)
    stops_at_phase: bool = False
    """The code after the last phase uses the new weights, so it has to wait for a round of its own."""


class Run:
    """gan_step sees it as a `Piece`."""

    def __init__(
        self, progress: BatchProgress, round: Round, fraction: float, *, first: bool, last: bool
    ) -> None:
        self._guard = progress.attempt.guard
        self.options = self._guard.options
        self.share = fraction if self.options.reduction == "mean" else 1.0
        self.last, self.tally = last, round.tally
        self._progress, self._round, self._fraction = progress, round, fraction
        self._first, self._alone = first, first and last
        self._live = len(round.next_snapshots) - 1  # the first phase that isn't applied
        self.span: Span | None = None
        self.report: StepReport | None = None
        """That of the live phase, once this piece is through it. Only the last piece's is complete."""
        self.phase = 0
        self.in_phase = False
        """Whether gan_step is between a phase's losses and its end. A replay leaves that stretch out."""
        self.stepping: set[int] = set()
        """The ids of the parameters that an optimizer is stepping."""
        self._before_phase: Reach | None = None
        self._depth = 0  # of the function's own optimizer steps, which can nest
        self._backward_passes = 0
        self._ahead: Ahead | None = None
        self._unlisted: UnlistedModules | None = None
        self._has_kept = False
        self._thread = threading.get_ident()

    def call(self, span: Span | None) -> Any:
        progress, pieces = self._progress, self._round.pieces
        self.span = span
        with contextlib.ExitStack() as self._stack:
            self._stack.enter_context(self._rewound())
            if progress.runs or not self._alone:
                with self._unseen():
                    if pieces is not None and not self._first:
                        pieces.begin_next()
                    self._enter(0)
            progress.begin_run(self)
            self._stack.enter_context(self._current())
            result = detached(progress.attempt.run(span))
        if self.phase < len(progress.names):
            raise different_calls()
        if pieces is not None:
            self._observe(None)
            if not self.last:
                if self._ahead is not None and self._used_old_weights(self._ahead, pieces, result):
                    self._round.stops_at_phase = True
                    raise NextRound
                self._carry(self._live)
        is_followed = span is not None and not (self.last and progress.span is None)
        return copied(result, progress.attempt.arguments.tensors) if is_followed else result

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        progress = self._progress
        with contextlib.ExitStack() as stack:
            stack.enter_context(piece.current.holding(self))
            stack.enter_context(optimizers.before_steps(self._stepping))
            stack.enter_context(optimizers.after_steps(self._stepped))
            stack.enter_context(WATCHED)
            if self._first and not self._alone:
                stack.enter_context(BEFORE_BACKWARD.holding(self._before_own_backward))
            if (
                self._first
                and (progress.runs > 1 or self.span)
                and progress.attempt.watch
                and not self._guard.saw_compiled
            ):
                self._unlisted = stack.enter_context(
                    UnlistedModules(progress.tracked, self._guard.findings).meeting()
                )
            yield

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Start from the weights that the call began with. `end` moves them on, one phase at a time."""
        old = [each.weights for each in self._progress.applied]
        for weights in old:
            weights.prepare()
            if weights.is_missing:
                self._guard.findings.lost(f"the weights of {weights.name}", "there was no room for a copy")
        try:
            with self._unseen():
                for weights in reversed(old):
                    weights.show(True)
            yield
        finally:
            with self._unseen():
                for weights in old:
                    weights.show(False)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """The guard's own writes aren't the function's."""
        journal = self._progress.journal
        if journal is None:
            yield
            return
        journal.paused, journal.ahead = True, None
        try:
            yield
        finally:
            journal.paused = False

    def _announce(self) -> None:
        if self._unlisted is not None:
            self._unlisted.check()
        self._progress.announce()

    def _enter(self, phase: int) -> None:
        self._progress.notice_rebinding()
        self._round.next_snapshots[phase].restore(once_from=self._progress.snapshots[phase])

    def _carry(self, phase: int) -> None:
        self._progress.notice_rebinding()
        self._round.next_snapshots[phase] = Snapshot(self._progress.tracked, phase)
        if self._round.pieces is not None and phase == self._live:
            self._round.pieces.carry()

    def _observe(self, phase: int | None) -> None:
        if (pieces := self._round.pieces) is not None and self.span is not None:
            self._progress.notice_rebinding()
            snapshot = self._progress.snapshots[min(self.phase, self._live)] if self._first else None
            pieces.observe(phase, self.span[1] - self.span[0], snapshot)

    def _used_old_weights(self, ahead: Ahead, pieces: SplitState, result: object) -> bool:
        """Whether what this piece computed from weights that had yet to step can outlive it."""
        if not ahead.has_read:
            return False
        return self._has_kept or _may_hold(result, ahead) or pieces.has_moved_since_carry(ahead)

    def keeps(self) -> None:
        """The function has handed a value to something that outlives the run."""
        self._has_kept |= self._ahead is not None and self._ahead.has_read

    # ---- What gan_step calls

    def begin(self, team: RankGroup | None, names: Sequence[str] = ()) -> StepReport | None:
        progress, phase = self._progress, self.phase
        progress.team = team or progress.team
        if phase > self._live:
            if not self._alone:
                raise NextRound
            self.tally = GradientSum()
        if self._first and phase >= self._live:
            progress.names[phase:] = [names]
        elif progress.names[phase : phase + 1] != [names]:
            raise different_calls()
        if phase >= self._live:
            return None
        report = progress.applied[phase].report
        if self.options.reduction == "mean":
            return report
        # The pieces' reports will be added up.
        return replace(report, losses={name: loss * self._fraction for name, loss in report.losses.items()})

    def weigh(self, losses: Iterable[tuple[str, Graph]]) -> None:
        self.in_phase = True
        if self._first and not self._alone:
            self._judge([(f"the loss of {name!r}", graph) for name, graph in losses])
        self._observe(self.phase)
        if self.last and self.phase >= self._live:
            self._before_phase = self._progress.tracked.walk()

    def _before_own_backward(self, outputs: Sequence[Any]) -> None:
        if not self.in_phase and backward_id() is None:
            self._backward_passes += 1
            name = (
                "the loss"
                if self._backward_passes == 1
                else f"the loss of backward pass {self._backward_passes}"
            )
            self._judge(
                [(name, Graph(each for each in outputs if isinstance(each, Tensor) and each.numel() == 1))]
            )

    def _judge(self, losses: list[tuple[str, Graph]]) -> None:
        assert self.span is not None
        judge, this = self._guard.losses, self._round
        count, dims = self.span[1] - self.span[0], self._progress.attempt.dims()
        for name, graph in losses:
            if this.probes is not None:
                judge.note(name, graph, count, dims)
            elif not judge.judge(name, graph, count, dims, may_ask=this.may_ask):
                raise NeedsAnotherSize(name)
        if this.probes in dict(losses):
            raise NextRound

    def before_step(self, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        progress, guard = self._progress, self._guard
        self._announce()
        progress.notice_rebinding()
        self.stepping = set(map(id, parameters))
        progress.stepping = weights = OldWeights(" and ".join(map(repr, names)), parameters)
        is_final = self.phase + 1 == guard.phases and not self._round.stops_at_phase
        if guard.rank_sync.obstacle is not None or (guard.lacks_room and is_final):
            return
        if all(map(is_dense, parameters)):
            may_move = bool(progress.tracked.accelerators) and "offload" in self.options.rungs
            for to_host in (False, True)[: 1 + may_move]:
                try:
                    weights.copy(to_host=to_host)
                    return
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    guard.lacks_room = True
                    if progress.attempt.watch is not None:
                        progress.attempt.watch.failure = None  # it is survived

    def commit(self) -> None:
        self._guard.rank_sync.check_collectives(ours=self._progress.committed)
        self._progress.committed = True

    def end(self, report: StepReport, moved: Sequence[Tensor] = (), *, nonfinite: bool = False) -> None:
        progress, phase = self._progress, self.phase
        self._guard.rank_sync.check_collectives(ours=progress.committed)
        if phase == self._live:
            self.report = report
        if not self.last:
            self._carry(phase)
        if phase < self._live:
            with self._unseen():
                progress.applied[phase].weights.show(False)
                progress.repeat_hooks(progress.applied[phase])
                self._enter(phase + 1)
        elif self.last:
            self._record(report, moved, nonfinite=nonfinite)
        self.phase, self.in_phase = phase + 1, False
        if phase >= self._live and not self._alone:
            if self._round.stops_at_phase:
                raise NextRound
            if not self.last:
                self._run_ahead()

    def _record(self, report: StepReport, moved: Sequence[Tensor], *, nonfinite: bool) -> None:
        progress, tracked = self._progress, self._progress.tracked
        progress.notice_rebinding()
        if nonfinite:
            progress.skip()
        changes = [] if self._before_phase is None else list(python_state.changes(self._before_phase.boxes))
        applied = progress.add_applied(report, changes)
        tracked.known.once.update(change.path for change in changes if not self._alone or change.is_count)
        tracked.stepped.update(map(id, moved))
        progress.held.forget(moved)
        self._before_phase, stepped, self.stepping, progress.committed = None, self.stepping, set(), False
        hooked = [t for t in tracked.loose if id(t) in stepped or tracked.key_of(t) in tracked.known.in_phase]
        applied.tensors = Copies(hooked)
        progress.snapshots.append(
            Snapshot(tracked, len(progress.applied))
        )  # with what the step and its hooks have changed

    def _run_ahead(self) -> None:
        """This piece goes on before its phase has stepped. If that turns out to matter, the stretch is run again."""
        progress = self._progress
        keys = {key for found in self.tally.gradients.values() for key in found}
        pending = [
            tensor
            for tensor in (*progress.tracked.parameters.values(), *(t for _, t in progress.start.tensors))
            if id(tensor) in keys
        ]
        journal = progress.open_journal()
        journal.ahead = self._ahead = Ahead(pending, self._guard.rank_sync.refuse_collective)
        if progress.attempt.watch is None:
            self._stack.enter_context(progress.attempt.watch_briefly(journal))
        for optimizer in progress.tracked.reach.optimizers:
            optimizers.count_as_called(optimizer)

    # ---- What the function does without gan_step

    def scaling(self, scaler: object, *, steps: bool) -> None:
        """A GradScaler is about to be used. After an overflow its step never gets to the optimizer's."""
        if steps and not self._alone and not self._progress.committed:
            raise StepsItself
        self._guard.on_scaler(scaler)
        if scaler not in self._progress.scalers:
            self._progress.scalers[scaler] = Stages(scaler)

    def _stepping(self, optimizer: Optimizer, *_: object) -> None:
        progress = self._progress
        if piece.current.get() is not self:
            progress.is_shared |= (
                calling_thread() != self._thread and optimizer in progress.tracked.reach.optimizers
            )
        elif self._depth or not progress.committed:
            if not self._alone:
                raise StepsItself
            self._announce()
            progress.notice_rebinding()
            self.stepping.update(parameters_of(optimizer))
            self._depth += 1
            self.commit()
            progress.own_steps += 1

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if piece.current.get() is self and self._depth:
            progress = self._progress
            progress.tracked.stepped.update(
                k for k, p in parameters_of(optimizer).items() if p.grad is not None
            )
            progress.notice_rebinding()
            self._depth -= 1
            progress.committed = self._depth > 0
            self.stepping = self.stepping if self._depth else set()


def current_run() -> Run | None:
    """The run of a guarded function that this code is inside, if any."""
    run = piece.current.get()
    return run if isinstance(run, Run) else None


def _may_hold(result: object, ahead: Ahead) -> bool:
    """A number may have been read from any tensor."""
    if isinstance(result, Tensor):
        return ahead.is_marked(result)
    if isinstance(result, StepReport | str | None):
        return False
    children = _trees.children(result)
    return children is None or any(_may_hold(child, ahead) for child in children.values())


@eager
def _gate(scaler: GradScaler, method: str) -> Any:
    if (run := current_run()) is not None:
        run.scaling(scaler, steps=method == "step")
    return WATCHED.original(scaler, method)


WATCHED = Patch(GradScaler, GATE, _gate)
