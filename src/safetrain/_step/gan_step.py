"""gan_step: zero_grad, backward and step, for several losses and optimizers at once.

An *update* is a named loss and its optimizers. A *phase* is the updates that are differentiated together and then
stepped together: first all those whose loss is a tensor, then each callable by itself.

    for phase in phases:                                  # updates.py
        graphs = [walk(loss) for loss in phase]           # graph.py; a callable loss runs now
        raise or warn if a graph is faulty                # checks.py
        for graph in graphs:
            loss.backward(inputs=its own parameters)      # backward.py
            move the gradients from .grad to a sum        # gradients.py
        average the sums over the ranks                   # ranks.py
        read the norms and losses: the one wait for the device
        skip, or hold for `accumulate`, or clip and step  # apply.py; nothing has changed before this
    scaler.update()                                       # scaling.py

Under oom_guard the call may get one *piece* of a batch at a time. Then only the last piece steps, and a phase that
has stepped already is passed by. `piece.py` is all that this package knows of the guard.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Never, TypeVar

import torch
from torch import Tensor

from safetrain._errors import UnsupportedError
from safetrain._explain.notes import annotate
from safetrain._host import keep_heap
from safetrain._step import gradients, ranks
from safetrain._step.apply import Phase
from safetrain._step.backward import RetainedNodes
from safetrain._step.checks import check_graph, check_loss, discard_gradients, warn_about
from safetrain._step.gradients import GradientSum
from safetrain._step.graph import LossGraph
from safetrain._step.optimizers import OptimizerAdapter
from safetrain._step.piece import current as current_piece
from safetrain._step.ranks import PhaseSync
from safetrain._step.report import StepReport, extend
from safetrain._step.scaling import scaling_for
from safetrain._step.updates import NonFinite, StepOptions, Update, UpdateArgument, read_options, read_updates
from safetrain._torch import parallel
from safetrain._torch.calls import without_user_code_modes

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

F = TypeVar("F")
_uncompiled: Callable[[F], F] = torch.compiler.disable  # which has no types of its own


@_uncompiled
def gan_step(
    updates: Mapping[str, UpdateArgument] | None = None,
    /,
    *misplaced: Never,
    accumulate: int = 1,
    clip_norm: float | Mapping[str, float | None] | None = None,
    scaler: GradScaler | None = None,
    nonfinite: NonFinite = "skip",
    **named: UpdateArgument,
) -> StepReport:
    """Give each loss's gradient to its own optimizers, and step them. Replaces zero_grad, backward and step.

    An update is `name=(loss, optimizer)` or `name=(loss, [optimizers])`. Tensor losses are all differentiated before
    any optimizer steps. Each callable loss then runs in turn, and sees the weights as stepped so far. A loss of None
    leaves its update out. Nothing needs `detach` or freezing.

    Example:
        The usual schedule, in which G plays against the D that has just stepped::

            fake = G(z)
            report = gan_step(
                D=(softplus(-D(real)).mean() + softplus(D(fake)).mean(), opt_d),
                G=(lambda: softplus(-D(fake)).mean(), opt_g),
            )
            print(report.losses["G"], report.stepped)  # tensor(0.6931) ('D', 'G')

    Args:
        updates: The updates in one mapping, for names that can't be keywords.
        accumulate: Step an optimizer on the mean of this many losses.
        clip_norm: The largest 2-norm of an update's gradient: one number, or a mapping by name.
        scaler: The GradScaler for float16. Pass unscaled losses, and call none of its methods.
        nonfinite: On a NaN or infinity, "skip" the phase with a warning, "raise", or "ignore" it unchecked.
        named: The updates, by keyword.

    Returns:
        A `StepReport` with the detached losses, the gradients' norms, and the names that stepped or were skipped.

    Raises:
        SafeTrainError: Before the faulty phase changes anything. Its `report` has what earlier phases applied.
    """
    phases, adapters = read_updates(updates, misplaced, named)
    names = (update.name for phase in phases for update in phase)
    call = _Step(adapters, read_options(names, accumulate, clip_norm, nonfinite), scaler)
    try:
        for index, phase in enumerate(phases):
            call.run(phase, phases[index + 1 :])
    except BaseException as error:
        call.fail(error)
        raise
    finally:
        call.close()
    return call.report


class _Step:
    """What the phases of one call share."""

    __slots__ = (
        "adapters",
        "distributed",
        "failed",
        "group",
        "options",
        "piece",
        "report",
        "retained",
        "scaling",
        "stepping",
    )

    def __init__(self, adapters: list[OptimizerAdapter], options: StepOptions, scaler: object) -> None:
        self.adapters = adapters
        self.options = options
        self.scaling = scaling_for(scaler, adapters)
        self.piece = current_piece.get()
        self.retained = RetainedNodes()
        self.report = StepReport({}, {})
        self.failed = self.stepping = False
        self.distributed = ranks.in_a_group()
        self.group = ranks.group_for(_parameters(adapters)) if self.distributed else None

    def run(self, updates: list[Update], rest: Sequence[list[Update]]) -> None:
        piece = self.piece
        applied = None if piece is None else piece.begin(self.group, [update.name for update in updates])
        graphs = self._graphs(updates)
        later: set[int] = set()
        for (waiting,) in rest:
            later.update(waiting.parameters)
        for graph in graphs if later else ():
            later.difference_update(graph.update.parameters)
        if piece is not None and applied is not None:
            piece.weigh((graph.update.name, graph) for graph in graphs)
            self.retained.free_without_backward(graphs, later)
            extend(self.report, applied)
            piece.end(applied)
            return

        for graph in graphs:
            check_graph(graph)
        with without_user_code_modes():
            for update in updates:
                discard_gradients(update.adapters)
        if graphs:
            warn_about(graphs, later)
            if graphs[0].loss.is_cpu:
                keep_heap(graphs[0].update.adapters[0].optimizer)
        if piece is not None:
            piece.weigh((graph.update.name, graph) for graph in graphs)
        with _without_autocast(graphs):
            sums = GradientSum() if piece is None else piece.tally
            if self.group is not None:
                self.group.before_backward([graph.update.name for graph in graphs])
            with self._in_user_code():
                losses = self._differentiate(graphs, later, sums)
            del graphs
            phase = Phase(updates, sums, self.options)
            try:
                if piece is None or piece.last:
                    with without_user_code_modes([adapter.optimizer for adapter in self.adapters]):
                        phase.finish(self.scaling, self._sync(updates, rest), piece)
                else:
                    phase.measure()
            finally:
                self.stepping = phase.stepping
                # The phase's own report has the whole batch's losses, and the call's has this piece's.
                extend(self.report, phase.report if piece is None else replace(phase.report, losses=losses))
        if piece is not None:
            piece.end(phase.report, phase.moved, nonfinite=phase.nonfinite)

    def _sync(self, updates: list[Update], rest: Sequence[list[Update]]) -> PhaseSync | None:
        if self.group is None:
            return None
        # DDP broadcasts buffers as a forward pass starts. For the passes inside callables, it is done here instead.
        buffers_of = []
        if rest or callable(updates[0].loss):
            now = {key for update in updates if update.loss is not None for key in update.parameters}
            buffers_of = self.group.done_with(now, {key for (later,) in rest for key in later.parameters})
        return PhaseSync(self.group, buffers_of, is_last=not rest and self.piece is None)

    def _in_user_code(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.group is None else self.group.in_user_code()

    def _loss(self, update: Update) -> object:
        if not callable(update.loss):
            return update.loss
        if self.group is None:
            return update.loss()
        with self.group.in_user_code(), parallel.local_forward():
            return update.loss()

    def _graphs(self, updates: list[Update]) -> list[LossGraph]:
        losses = list(map(self._loss, updates))
        if self.group is not None:  # FSDP's ranks meet before backward, and DDP's after it
            self.group.next = ranks.Next.NOTHING if self.group.shards else ranks.Next.USER_CODE
        aliases = ranks.sharded_aliases() if self.distributed else None
        return [
            LossGraph(update, check_loss(update.name, loss), aliases)
            for update, loss in zip(updates, losses, strict=True)
            if loss is not None
        ]

    @without_user_code_modes()
    def _differentiate(
        self, graphs: list[LossGraph], later: set[int], sums: GradientSum
    ) -> dict[str, Tensor]:
        """Add the losses' gradients to `sums`, and return the losses as they were given."""
        share = 1.0 if self.piece is None else self.piece.share
        losses, seeds = {}, {}
        for graph in graphs:
            losses[graph.update.name], seeds[graph] = graph.value(), self._seed(graph.loss, share)
        waits = self.options.accumulate > 1 or not (self.piece is None or self.piece.last)

        def so_far(graph: LossGraph) -> gradients.Gradients:
            """What earlier pieces gave. Backward adds to it in place, so a split holds one set of gradients."""
            held = {} if self.piece is None else sums.take(graph.update)
            if held and self.scaling is not None:
                gradients.scale(held, self.scaling.scale(graph.loss.device))
            return held

        for done, (graph, found) in enumerate(self.retained.differentiate(graphs, seeds, so_far, later), 1):
            update = graph.update
            # A CUDA graph, which comes as a Python Function, writes its gradients to the same memory every time.
            if graph.custom and (waits or done < len(graphs)):
                gradients.copy(found)
            if self.scaling is not None:
                _unscale(update.name, found, self.scaling.scale(graph.loss.device))
            sums.add(update, losses[update.name] if share == 1 else losses[update.name] * share, found)
        return losses

    def _seed(self, loss: Tensor, share: float) -> Tensor | None:
        if self.scaling is not None:
            scale = self.scaling.scale(loss.device).to(torch.promote_types(loss.dtype, torch.float32))
            return (scale * share).to(loss.dtype).reshape(loss.shape)
        return None if share == 1 else torch.full_like(loss, share)

    def fail(self, error: BaseException) -> None:
        self.failed = True
        for parameter in _parameters(self.adapters).values():
            parameter.grad = None
        if isinstance(error, Exception):
            annotate(error)
        elif not isinstance(error, KeyboardInterrupt):
            return
        with contextlib.suppress(AttributeError):
            error.report = self.report  # type: ignore[union-attr]
        if self.report.stepped:
            error.add_note(
                f"Before this, gan_step had stepped {' and '.join(map(repr, self.report.stepped))}."
            )
        if self.group is not None:
            # Under oom_guard the others may have left the call, after which only the guard knows what they do.
            if not (self.stepping and self.piece is not None):
                self.group.failed_in_step()
            if self.piece is None:  # oom_guard may yet recover, and tells them if it can't
                self.group.give_up(error, stepping=self.stepping)

    def close(self) -> None:
        self.retained.release()
        if self.scaling is None:
            return
        if self.piece is not None and (self.failed or not self.piece.last):
            self.scaling.postpone()  # oom_guard has more runs to make for this batch
        else:
            self.scaling.update(self.adapters, self.options.accumulate, resumes=self.piece is not None)


def _parameters(adapters: list[OptimizerAdapter]) -> dict[int, Tensor]:
    return {key: parameter for adapter in adapters for key, parameter in adapter.parameters.items()}


def _without_autocast(graphs: list[LossGraph]) -> contextlib.AbstractContextManager[Any]:
    """A backward pass or an optimizer that runs inside an autocast region would lose precision."""
    kind = graphs[0].loss.device.type if graphs else "cpu"
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _unscale(name: str, found: gradients.Gradients, scale: Tensor) -> None:
    if any(gradient.dtype == torch.float16 for gradient in found.values()):
        raise UnsupportedError(
            f"{name!r}: unscaling float16 gradients would lose what the scaler saved. Keep the parameters in "
            "float32, and run the forward pass under torch.autocast."
        )
    gradients.coalesce(found)
    gradients.scale(found, scale.reciprocal())
