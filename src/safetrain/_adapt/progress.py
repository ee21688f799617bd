"""How far one batch has got, and the snapshots that can take it back to where it began."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from safetrain._adapt.inspection import Inspection
from safetrain._adapt.journal import Journal, key_of
from safetrain._adapt.pieces import Span
from safetrain._adapt.scope import Scope
from safetrain._adapt.snapshot import HeldGradients, Snapshot, Switches
from safetrain._memory.retry import RetryOnOOM
from safetrain._memory.state import Checkpoints, buffer_slots
from safetrain._step.ranks import RankGroup
from safetrain._step.report import StepReport, extend
from safetrain._torch import nodes
from safetrain._torch.optimizers import Stages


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
class Applied:
    """A phase that has been applied to these samples."""

    report: StepReport
    moved: Sequence[Tensor]


class Progress:
    """A batch, over all its attempts. If the function calls optimizer.step() itself, each piece has its own."""

    def __init__(self, scope: Scope, mode: RetryOnOOM, span: Span | None = None) -> None:
        self.scope, self.span = scope, span
        self.journal = Journal(mode)
        self.journal.known = set(map(key_of, scope.tensors))
        self.switches, self.held = Switches(scope), HeldGradients(scope.parameters.values())
        self.snapshots = [Snapshot(self.journal, scope)]
        """From the start of each phase, up to the first that isn't applied."""
        self.checkpoints = Checkpoints(buffer_slots(network for _, network in scope.networks), scope.state)
        self.applied: list[Applied] = []
        self.names: list[Sequence[str]] = []
        """The updates of each phase that has begun. Every run must have the same."""
        self.team: RankGroup | None = None
        self.committed = False
        """gan_step, or an optimizer that the function steps itself, is changing weights right now."""
        self.runs = self.own_steps = 0
        self.own_backward = False
        self.can_rewind = True
        """It can't once the copy of the weights from before a step has been given up."""
        self.scalers: dict[object, Stages] = {}
        self.inspection: Inspection | None = None

    @property
    def report(self) -> StepReport:
        report = StepReport()
        for each in self.applied:
            extend(report, each.report)
        return report

    def give_up_copies(self) -> bool:
        """An optimizer's step must not fail for the sake of a run that may never be needed."""
        has_copies = self.committed and any(log.tensors for log in self.journal.logs)
        if has_copies:
            self.stop_rewinding()
        return has_copies

    def stop_rewinding(self) -> None:
        self.can_rewind = False
        for log in self.journal.logs:
            log.tensors.clear()
        self.journal.logs.clear()

    def rewind_scalers(self) -> None:
        """Or the next run's gradients would count as unscaled already."""
        while self.scalers:
            self.scalers.popitem()[1].rewind()

    def undo(self, *, for_good: bool = False) -> None:
        """Back to the end of the last phase that was applied. If that is `for_good`, it needs no memory."""
        self.switches.restore()
        self.rewind_scalers()
        del self.names[len(self.applied) :]
        latest = self.snapshots[-1]
        if for_good:
            self.journal.logs.clear()
        with self.journal.paused():
            # The function's own step has used up the gradients that it started with. What led up to it stands.
            self.held.restore(empty=bool(self.own_steps))
            if self.committed and not self.own_steps:  # The weights must stay in step with their optimizer.
                self.checkpoints.restore()
            elif not self.own_steps and len(self.snapshots) > len(self.applied):
                latest.restore(random=not for_good)
