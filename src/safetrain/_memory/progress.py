"""How far one batch has got, and the copies that can take it back to where it began."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from safetrain._memory import python_state
from safetrain._memory.guard_state import GuardState
from safetrain._memory.operations import Journal
from safetrain._memory.plan import Span
from safetrain._memory.python_state import Change, Streams
from safetrain._memory.reach import Box, name_of
from safetrain._memory.snapshot import Arguments, Copies, HeldGradients, OldWeights, Snapshot, Switches
from safetrain._memory.tracked import TrackedState
from safetrain._memory.watch import Watch
from safetrain._step.ranks import RankGroup
from safetrain._step.report import StepReport
from safetrain._torch import nodes
from safetrain._torch.optimizers import Stages

LARGEST_COPY = 2**26  # bytes of a plain tensor. A larger one that changes is data, such as a replay buffer.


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


class Position(Protocol):
    """Where the function is right now. `Run` has these."""

    phase: int
    in_phase: bool
    stepping: set[int]


@dataclass
class Attempt:
    """How to run the function, for one attempt."""

    run: Callable[[Span | None], Any]
    """Calls it on these samples, or on all of them."""
    guard: GuardState
    arguments: Arguments
    dims: Callable[[], Sequence[int]]
    """Where the arguments have their samples."""
    watch: Watch | None
    watch_briefly: Callable[[Journal], AbstractContextManager[object]]
    """For a stretch of an attempt that isn't watched."""


@dataclass
class Applied:
    """A phase that has been applied to these samples."""

    report: StepReport
    weights: OldWeights
    changes: list[Change]
    """What hooks did to the Python state during its backward passes and steps."""
    tensors: Copies
    """And to plain tensors."""


@dataclass
class BatchProgress:
    """A batch, over all its attempts. If the function calls optimizer.step() itself, each piece has its own."""

    tracked: TrackedState
    span: Span | None = None
    applied: list[Applied] = field(default_factory=list)
    names: list[Sequence[str]] = field(default_factory=list)
    """The updates of each phase that has begun. Every run must have the same."""
    snapshots: list[Snapshot] = field(default_factory=list)
    team: RankGroup | None = None
    committed: bool = False
    """gan_step, or an optimizer that the function steps itself, is changing weights right now."""
    own_steps: int = 0
    own_backward: bool = False
    runs: int = 0
    scalers: dict[object, Stages] = field(default_factory=dict)
    stepping: OldWeights | None = None
    """Those of the phase that is being applied."""
    is_shared: bool = False
    """Whether another thread has stepped an optimizer that the function can reach."""

    def __post_init__(self) -> None:
        self.switches = Switches(self.tracked)
        self.run: Position | None = None
        self.journal: Journal | None = None
        self._is_rewound = True
        self._was_blind = False  # an attempt has run that no watch saw
        self._blind_until = -1  # the phase in which it failed
        self._drained: list[Box] = []
        self._lost: dict[str, str] = {}
        self._too_large: list[str] = []
        self._aliases: list[tuple[Tensor, Tensor]] = []

    def part(self, span: Span) -> BatchProgress:
        """Some of these samples, which from here on step on their own."""
        return BatchProgress(self.tracked, span, list(self.applied), list(self.names))

    @contextlib.contextmanager
    def attempting(self, attempt: Attempt) -> Iterator[None]:
        """Around one attempt. The first takes the copies that `undo` and `rewind` go back to."""
        tracked, self.attempt = self.tracked, attempt
        if not self.snapshots:
            self.start = tracked.reach if self.span is None else tracked.walk()
            self.held, self.loose, self.streams = (
                HeldGradients(tracked),
                Copies(tracked.loose),
                Streams(self.start),
            )
            self.versions = {id(tensor): _version(tensor) for _, tensor in self.start.tensors}
            self.snapshots = [Snapshot(tracked, len(self.applied))] * (len(self.applied) + 1)
        self.journal, self._aliases = None, []
        if attempt.watch is None:
            try:
                yield
            finally:
                self._was_blind = True
            return
        attempt.watch.last_resort = self.shed
        if attempt.guard.rank_sync.obstacle is None:
            attempt.watch.journal = self.open_journal()
        with self.streams.following():
            yield

    def open_journal(self) -> Journal:
        if self.journal is None:
            tensors = self.tracked.uncopied()
            self._aliases = [(tensor, tensor.data) for tensor in tensors]
            self.journal = Journal([*tensors, *self.attempt.arguments.unsaved()], self._before_write)
            self.journal.stacked = self.attempt.guard.shapes.stacked
        return self.journal

    def _before_write(self, tensor: Tensor, target: Tensor) -> bool:
        if self.run is None or id(tensor) in self.run.stepping:
            return False
        if self.attempt.arguments.holds(tensor):
            self.attempt.arguments.back_up(self.tracked.stepped)
            self.attempt.guard.writes_to_arguments = True
        elif not self.own_steps or self.attempt.guard.is_rehearsing:  # after those, nothing is put back
            # A write through `.data` doesn't show in the version, so an unwatched attempt may have made it already.
            is_untouched = target is tensor and self.versions.get(id(tensor)) == _version(tensor)
            self._found_written(tensor, None, is_sure=is_untouched or not self._was_blind)
        return True

    def notice_rebinding(self) -> None:
        """`p.data = ...` isn't an operation, so the watch doesn't see it."""
        stepping = self.run.stepping if self.run is not None else ()
        for index, (tensor, alias) in enumerate(self._aliases):
            if tensor.data_ptr() != alias.data_ptr():
                self._aliases[index] = tensor, tensor.data
                if (
                    id(tensor) not in stepping
                    and self.tracked.key_of(tensor) not in self.tracked.known.written
                ):
                    self._found_written(tensor, alias, is_sure=not self._was_blind)

    def _found_written(self, tensor: Tensor, value: Tensor | None, *, is_sure: bool) -> None:
        tracked, run = self.tracked, self.run
        name, phase = f"`{name_of(tracked.path_of(tensor))}`", len(self.applied) if run is None else run.phase
        is_data = not isinstance(tensor, torch.nn.Parameter) and tensor.nbytes > LARGEST_COPY
        if is_data and not self.attempt.guard.is_rehearsing:
            self._too_large.append(name)
            return
        if not is_sure and phase <= self._blind_until:
            self._lost[name] = "it hadn't been seen to change before, so there was no copy"
        steps = [
            i for i, each in enumerate(self.applied) if any(p is tensor for p in each.weights.parameters)
        ]
        phases = (
            max((i + 1 for i in steps if i < phase), default=0),
            min((i for i in steps if i >= phase), default=math.inf),
        )
        tracked.start_copying(tensor, tensor.detach().clone() if value is None else value, phases)
        if run is not None and run.in_phase:
            tracked.known.in_phase.add(tracked.key_of(tensor))
            tracked.known.once.add(tracked.key_of(tensor))

    def shed(self) -> bool:
        """The watch has nothing else to free, so the copies of the weights must go."""
        guard = self.attempt.guard
        to_host = bool(self.tracked.accelerators) and "offload" in guard.options.rungs
        copies = [*(each.weights for each in self.applied), *filter(None, [self.stepping])]
        if freed := any(weights.shed(to_host=to_host) for weights in reversed(copies)):
            guard.lacks_room = True
        return freed

    def rewind(self) -> None:
        """Put the arguments and the Python state back as the call found them, which also frees a graph kept there."""
        if self._is_rewound:
            return
        self.notice_rebinding()
        self.note_lost()
        self.attempt.arguments.restore(self.tracked.stepped)
        if self.is_shared:
            changed = (f"`{name_of(change.path)}`" for change in python_state.changes(self.start.boxes))
            self._lost |= dict.fromkeys(changed, "another thread trains with it meanwhile")
        else:
            self._drained += python_state.restore(self.start)
        self.loose.restore(self.tracked.loose, self.tracked.first_value)
        self._is_rewound = True

    def begin_run(self, run: Position) -> None:
        self.run, self._is_rewound = run, False
        self.runs += 1

    def add_applied(self, report: StepReport, changes: list[Change]) -> Applied:
        self.applied.append(Applied(report, self.stepping or OldWeights("", ()), changes, Copies([])))
        self.stepping = None
        return self.applied[-1]

    def note_lost(self) -> None:
        self._lost |= {f"`{name_of(path)}`": "an iterator, a file or a queue" for path in self.streams.used()}
        self._lost |= dict.fromkeys(self._too_large, "a tensor of more than 64 MiB")
        if self.start.is_cut_short:
            self._lost["all of its state"] = "it reaches more objects than the guard walks"

    def announce(self) -> None:
        """Weights are about to change, or the function has ended."""
        findings = self.attempt.guard.findings
        if self.runs > 1:
            if self._was_blind:  # a generator doesn't show whether that attempt used it
                self._lost |= {f"`{name_of(path)}`": "an iterator" for path in self.streams.used(unseen=True)}
            # A list that was emptied in order to be filled again is no queue.
            drained = (box for box in self._drained if python_state.only_lost(box))
            self._lost |= {
                f"`{name_of(box.path or ('globals',))}`": "items were taken out" for box in drained
            }
            for name, why in self._lost.items():
                findings.lost(name, why)
        findings.announce()

    def learn(self) -> None:
        """What a watched call shows, for the later ones."""
        guard = self.attempt.guard
        guard.phases = len(self.applied)
        if self.attempt.watch is None:
            return
        self.notice_rebinding()
        changes = list(python_state.changes(self.start.boxes))
        queues = [
            c.box.path
            for c in changes
            if python_state.only_lost(c.box) and not self.attempt.arguments.holds(c.box.owner)
        ]
        guard.used_up.update(f"`{name_of(path)}`" for path in (*self.streams.used(), *queues) if path)
        guard.used_up.update(self._too_large)
        if (
            self.runs == 1 and self.applied
        ):  # a count of batches, which pieces of one sample can't tell from samples
            self.tracked.known.once.update(change.path for change in changes if change.is_count)

    def rewind_scalers(self) -> None:
        """Or the next run's gradients would count as unscaled already."""
        while self.scalers:
            self.scalers.popitem()[1].rewind()

    def skip(self) -> None:
        """The next phase is non-finite. Its forward pass may have run before any phase so far."""
        start = len(self.applied)
        while start and not self.applied[start - 1].report.losses:
            start -= 1
        self.snapshots[start].restore(random=False, weights=False)
        for snapshot in reversed(self.snapshots[:start]):
            snapshot.restore_nonfinite()

    def undo(self, *, python_state_too: bool = True) -> None:
        """Back to the end of the last phase that was applied, with the Python state of the call's start."""
        self.switches.restore()
        self.rewind_scalers()
        del self.names[len(self.applied) :]
        self.stepping = None
        if not self.snapshots:
            return
        if self.attempt.watch is None:
            self._blind_until = len(self.applied)
        # The function's own step has used up the gradients that it started with. What led up to it stands.
        self.held.restore(empty=self.tracked.parameters if self.own_steps else ())
        if self.own_steps:
            return
        if python_state_too:
            self.rewind()
        self.run = None
        if len(self.snapshots) > len(self.applied):
            self.snapshots[-1].restore(weights=not self.committed)
        else:  # there was no room for it after the step, and nothing has run since
            self.snapshots.append(Snapshot(self.tracked, len(self.applied)))

    def abandon(self, *, was_repeated: bool) -> None:
        """The call ends in an error. A plain one leaves the Python state as it would without the guard."""
        self.undo(python_state_too=was_repeated)
        for each in self.applied if was_repeated and self.snapshots and not self.own_steps else ():
            self.repeat_hooks(each)

    def close(self) -> None:
        """Break the cycles, which would keep the batch and the copies until the garbage collector ran."""
        vars(self).pop("attempt", None)
        self.run = self.journal = None

    def repeat_hooks(self, applied: Applied) -> None:
        if applied.changes:
            python_state.repeat(applied.changes, self.tracked.walk())
        applied.tensors.restore(applied.tensors.tensors)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
