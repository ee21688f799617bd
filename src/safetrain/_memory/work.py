"""Takes some samples through the guarded function's phases, applying each phase exactly once.

The function's code falls into segments: segment s ends where phase s does, and the last ends at the return.
A split batch needs one round for each phase. In a round every piece runs the function, passes over the phases
that are applied already, and adds its gradient to the first that isn't.

`entries[s]` is the state (buffers, generators) in which the batch first entered segment s. A run that passes over a
segment enters it in that state again, so it draws the same noise. What it then does to the buffers is overwritten
on entering the next, so running statistics count each sample once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from safetrain._errors import UsageError
from safetrain._internals import nodes
from safetrain._internals.activations import viewed
from safetrain._internals.scalers import Stages
from safetrain._memory import scalers
from safetrain._memory.look import Look
from safetrain._memory.merge import detached
from safetrain._memory.snapshot import HeldGradients, Scope, Snapshot, Switches
from safetrain._step import gradients, piece
from safetrain._step.ledger import parameters_of
from safetrain._step.ranks import Team
from safetrain._step.report import StepReport
from safetrain._step.tally import Tally

if TYPE_CHECKING:
    from safetrain._memory.history import History

Span = tuple[int, int]


class StepsItself(BaseException):
    """A piece was about to call `optimizer.step()`, which sharing a phase with other pieces would repeat."""


class _NextRound(BaseException):
    """The piece has come to a phase that must wait until the other pieces have been through this one."""


def _different_calls() -> UsageError:
    return UsageError(
        "To fit in memory this function ran several times for one batch, and made different gan_step calls. Make the "
        "same calls for any samples, with a loss of None where an update doesn't apply, and keep counters that "
        "decide on them outside the guarded function."
    )


def drain_autograd(accelerators: Sequence[torch.device]) -> None:
    """After an error, autograd's queues hold the graph's other branches. This returns once they are let go.

    The CPU's queue is emptied by the next backward pass. A device's thread empties its own, but only after the error
    has reached the caller, so a pass that is served last is queued behind them.
    """
    with torch.inference_mode(False), torch.enable_grad():
        for device in (*accelerators, torch.device("cpu")):
            leaf = torch.empty(0, device=device, requires_grad=True)
            nothing = leaf.view(0)
            nodes.serve_last(nothing.grad_fn)
            torch.autograd.grad(nothing, leaf, leaf.detach())


@dataclass
class Job:
    """How to run the function, for one attempt."""

    run: Callable[[Span | None], Any]
    """Calls it on these samples, or on all of them."""
    mean: bool
    history: History
    repeats: bool
    """Whether the function runs more than once for this batch."""


@dataclass
class Work:
    """Samples that share their updates."""

    scope: Scope
    span: Span | None = None
    applied: list[StepReport] = field(default_factory=list)
    moved: list[Sequence[Tensor]] = field(default_factory=list)
    names: list[Sequence[str]] = field(default_factory=list)
    """The updates of each phase that has begun. Every run must have the same."""
    entries: list[Snapshot] = field(default_factory=list)
    team: Team | None = None
    committed: bool = False
    """gan_step, or an optimizer that the function steps itself, is changing weights right now."""
    own_steps: int = 0
    own_backward: bool = False
    skipped: bool = False
    scalers: dict[object, Stages] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.switches = Switches(self.scope)

    def part(self, span: Span) -> Work:
        """Some of these samples, which from here on step on their own."""
        return Work(self.scope, span, list(self.applied), list(self.moved), list(self.names))

    def attempt(self, job: Job, spans: Sequence[Span] | None) -> list[Any]:
        """Each piece's result. Whatever stops it, `undo` must follow."""
        if not self.entries:
            self.held = HeldGradients(self.scope)
            self.entries = [Snapshot(self.scope)] * (len(self.applied) + 1)
        if spans is None:
            result = _Run(self, job, self.entries[:], Tally(), 1.0, first=True, last=True).call(self.span)
            self.own_backward = self.held.changed()
            return [result]
        while True:
            if (results := self._round(job, spans)) is not None:
                return results

    def _round(self, job: Job, spans: Sequence[Span]) -> list[Any] | None:
        """The results, or None if the function has a further phase."""
        cursors, tally, results = self.entries[:], Tally(), []
        total = spans[-1][1] - spans[0][0]
        own: gradients.Gradients = {}
        for span in spans:
            fraction, first = (span[1] - span[0]) / total, span is spans[0]
            run = _Run(self, job, cursors, tally, fraction, first=first, last=span is spans[-1])
            self.switches.restore()
            # Each piece starts from the gradients that the caller left, since only the function knows whether it
            # clears them. Under a mean the shares add up to one such start.
            self.held.restore(empty=() if job.mean or first else self.scope.parameters)
            with contextlib.suppress(_NextRound):
                results.append(run.call(span))
            if not run.last:
                job.history.together.check_silent()
            if self.held.changed():
                self.own_backward = True
                found = {key: p.grad for key, p in self.scope.parameters.items() if p.grad is not None}
                gradients.add(own, {key: gradient * run.share for key, gradient in found.items()})
                del found
        if 0 < len(results) < len(spans):
            raise _different_calls()
        for key, gradient in own.items() if results else ():
            self.scope.parameters[key].grad = gradient
        return results or None

    def rewind_scalers(self) -> None:
        """Or the next run's gradients would count as unscaled already."""
        while self.scalers:
            self.scalers.popitem()[1].rewind()

    def skip(self) -> None:
        """The next phase is non-finite. Its forward pass may have run in any segment so far."""
        self.skipped, start = True, len(self.applied)
        while start and not self.applied[start - 1].losses:
            start -= 1
        self.entries[start].restore(random=False)
        for entry in reversed(self.entries[:start]):
            entry.heal()

    def undo(self) -> None:
        """Back to the end of the last phase that was applied."""
        self.switches.restore()
        self.rewind_scalers()
        del self.names[len(self.applied) :]
        if not self.entries:
            return
        # The function's own step has used up the gradients that it started with. What led up to it stands.
        self.held.restore(empty=self.scope.parameters if self.own_steps else ())
        if self.own_steps:
            return
        if len(self.entries) > len(self.applied):
            self.entries[-1].restore()
        else:  # there was no room for it after the step, and nothing has run since
            self.entries.append(Snapshot(self.scope))


class _Run:
    """One run of the function. gan_step sees it as a `Piece`."""

    def __init__(
        self,
        work: Work,
        job: Job,
        cursors: list[Snapshot],
        tally: Tally,
        fraction: float,
        *,
        first: bool,
        last: bool,
    ) -> None:
        self.share, self.last, self.tally = fraction if job.mean else 1.0, last, tally
        self.options = job.history.options
        self._work, self._job, self._fraction = work, job, fraction
        self._first, self._alone = first, first and last
        self._cursors = cursors  # the state in which this piece is to enter each segment
        self._live = len(cursors) - 1  # the first phase that isn't applied
        self.report: StepReport | None = None
        """That of the live phase, once this piece is through it. Only the last piece's is complete."""
        self._phase = 0
        self._depth = 0  # of the function's own optimizer steps, which can nest
        self._look: Look | None = None

    def call(self, span: Span | None) -> Any:
        work, job = self._work, self._job
        self.span = span
        if job.repeats and self._first and job.history.looks.due(work.moved, self._fraction):
            self._look = Look(job.history, work.scope, work.moved, self._fraction)
        if self._live or not self._alone:
            self._enter(0)
        with (
            self._current(),
            self._look.following() if self._look else contextlib.nullcontext(),
        ):
            result = job.run(span)
        if self._phase < len(work.names):
            raise _different_calls()
        if self._look is not None:
            self._look.check_lasting(result)
            self._look.finish()
        if not self.last:
            self._cursors[self._live] = Snapshot(work.scope)
        return detached(result)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with (
            piece.current.holding(self),
            register_optimizer_step_pre_hook(self._stepping),
            register_optimizer_step_post_hook(self._stepped),
            scalers.WATCHED,
        ):
            yield

    def _enter(self, segment: int) -> None:
        self._cursors[segment].restore(spectral_from=self._work.entries[segment])
        if self._look is not None:
            self._look.enter(segment)

    def keeps(self, value: object) -> None:
        """The function has handed this to something that the guard holds back or rolls back."""
        if self._look is not None:
            self._look.keeps(value)

    def begin(self, team: Team | None, names: Sequence[str] = ()) -> StepReport | None:
        work, phase = self._work, self._phase
        work.team = team or work.team
        if phase > self._live:
            if not self._alone:
                if self._look is not None:
                    self._look.finish()
                raise _NextRound
            self.tally = Tally()
        if self._first and phase >= self._live:
            work.names[phase:] = [names]
        elif work.names[phase : phase + 1] != [names]:
            raise _different_calls()
        if phase >= self._live:
            return None
        report = work.applied[phase]
        if self._job.mean:
            return report
        # The pieces' reports will be added up.
        return replace(report, losses={name: loss * self._fraction for name, loss in report.losses.items()})

    def mend(self, loss: Tensor, value: Tensor | None) -> None:
        if value is not None and not loss.is_leaf and viewed(loss) is loss:
            loss.data.copy_(value.reshape(loss.shape))
            if self._look is not None:
                self._look.rebuilt.forget(loss)

    def weigh(self, losses: Iterable[Tensor]) -> None:
        if self._job.repeats:
            losses = list(losses)
            self._job.history.looks.meet((self._phase, *self._work.names[self._phase], len(losses)))
            if self._look is not None:
                self._look.weigh(losses)

    def commit(self) -> None:
        history, scope = self._job.history, self._work.scope
        history.together.listen(ours=self._work.committed)
        history.running.compare(scope.stepped)
        self._work.committed = True

    def end(self, report: StepReport, moved: Sequence[Tensor] = (), *, nonfinite: bool = False) -> None:
        work, phase = self._work, self._phase
        self._phase += 1
        self._job.history.together.listen(ours=work.committed)
        if phase == self._live:
            self.report = report
        if self._look is not None and phase >= self._live:
            self._look.rebuilt.paused = False
            if not self.last:
                self._look.outrun(key for found in self.tally.gradients.values() for key in found)
        if not self.last:
            self._cursors[phase] = Snapshot(work.scope)
        if phase < self._live:
            self._enter(phase + 1)
        elif self.last:
            if nonfinite:
                work.skip()
            work.applied.append(report)
            work.moved.append(moved)
            work.scope.stepped.update(map(id, moved))
            work.held.forget(moved)
            work.committed = False
            work.entries.append(Snapshot(work.scope))  # with what the step and its hooks have changed
            self._job.history.running.watch(work.scope.frozen)

    def scaling(self, scaler: object, *, steps: bool) -> None:
        """A GradScaler is about to be used. After an overflow its step never gets to the optimizer's."""
        if steps and not self._alone and not self._work.committed:
            raise StepsItself
        if scaler not in self._work.scalers:
            self._work.scalers[scaler] = Stages(scaler)

    def _stepping(self, *_: object) -> None:
        if piece.current.get() is self and (self._depth or not self._work.committed):
            if self._look is not None:
                self._look.check_strangers()  # while they have their gradients
            if not self._alone:
                raise StepsItself
            self._depth += 1
            self.commit()
            self._work.own_steps += 1

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        if piece.current.get() is self and self._depth:
            self._work.scope.stepped.update(
                k for k, p in parameters_of(optimizer).items() if p.grad is not None
            )
            self._depth -= 1
            self._work.committed = self._depth > 0
