"""gan_step: zero_grad, backward and step, for several losses and optimizers at once.

An *update* is a named loss and its optimizers. A *phase* is the updates that are differentiated together and then
stepped together: first all those whose loss is a tensor, then each callable by itself.

    for phase in phases:                                  # updates.py
        for each callable term, or just once:
            graphs = [walk(loss) for loss in phase]       # graph.py, terms.py; a callable runs now
            raise or warn if a graph is faulty            # checks.py
            for graph in graphs:
                loss.backward(inputs=its own parameters)  # backward.py
                move the gradients from .grad to a sum    # gradients.py
        average the sums over the ranks                   # ranks.py
        read the norms and losses: the one wait for the device
        if any is NaN or infinite, or a spike:            # nonfinite.py, health.py
            put the buffers back, and skip the phase      # buffers.py
        refuse an optimizer that would ruin the weights   # settings.py; nothing has changed so far
        hold for `accumulate`, or clip and step           # apply.py; Ctrl-C waits for this
    scaler.update()                                       # scaling.py

Under oom_guard the call may get one *piece* of a batch at a time. Then only the last piece steps, and a phase that
has stepped already is passed by. `piece.py` is all that this package knows of the guard.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Never, TypeVar

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from safetrain._errors import UnsupportedError
from safetrain._explain.notes import annotate
from safetrain._step import gradients, nonfinite, ranks
from safetrain._step.apply import Phase
from safetrain._step.backward import RetainedNodes, backward
from safetrain._step.checks import Summary, check_graph, clear_gradients, examine, unreachable_error
from safetrain._step.gradients import GradientSum
from safetrain._step.graph import Graph, LossGraph
from safetrain._step.optimizers import OptimizerAdapter
from safetrain._step.piece import current as current_piece
from safetrain._step.ranks import PhaseSync
from safetrain._step.report import StepReport, add_losses, extend, weighted
from safetrain._step.scaling import scaling_for
from safetrain._step.terms import Addend, graph_of, warn_of_dead_terms
from safetrain._step.updates import (
    ClipNorm,
    NonFinite,
    StepOptions,
    Turn,
    Update,
    UpdateArgument,
    read_options,
    read_updates,
)
from safetrain._torch import nodes, parallel
from safetrain._torch.calls import without_user_code_modes

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

F = TypeVar("F")
_uncompiled: Callable[[F], F] = torch.compiler.disable  # which has no types of its own
_has_autocast = functools.cache(torch.amp.is_autocast_available)
_NOTHING = contextlib.nullcontext()


@_uncompiled
def gan_step(
    updates: Mapping[str, UpdateArgument] | None = None,
    /,
    *misplaced: Never,
    accumulate: int = 1,
    clip_norm: ClipNorm = None,
    scaler: GradScaler | None = None,
    nonfinite: NonFinite = "skip",
    **named: UpdateArgument,
) -> StepReport:
    """Give each loss's gradient to its own optimizers, and step them. Replaces zero_grad, backward and step.

    An update is `name=(loss, optimizer)` or `name=(loss, [optimizers])`. Tensor losses are all differentiated before
    any optimizer steps. Each callable loss then runs in turn, and sees the weights as stepped so far. A loss of None
    leaves its update out. Nothing needs `detach` or freezing.

    A loss may also be a mapping of named terms, which are summed. Terms that are callables are computed,
    differentiated and freed one at a time, and the optimizer then steps once.

    Terms may share a graph from before the call, which is then kept until the last of them. On return, all that the
    backward passes ran through is freed, even while you hold the losses. The rest stays usable, so
    `gan_step(D=...)` and then `gan_step(G=...)` may share one `fake`.

    Example:
        The usual schedule, in which G plays against the D that has just stepped::

            fake = G(z)
            report = gan_step(
                D=({"real": softplus(-D(real)).mean(), "fake": softplus(D(fake)).mean()}, opt_d),
                G=(lambda: softplus(-D(fake)).mean(), opt_g),
            )
            print(report.terms["D"]["real"], report.stepped)  # tensor(0.6931) ('D', 'G')

    Args:
        updates: The updates in one mapping, for names that can't be keywords.
        accumulate: Step an optimizer on the mean of this many losses.
        clip_norm: The largest 2-norm of an update's gradient: a number, "auto" to clip only what is far above its
            recent norms, or a mapping of those by name. An optimizer that several updates name gets the strictest.
        scaler: The GradScaler for float16. Pass unscaled losses, and call none of its methods. With `accumulate`,
            an overflow skips the step at which the losses would have been applied, so the players stay in step.
        nonfinite: On a NaN or infinity, "skip" the phase with a warning, "raise", or "ignore" it unchecked.
            A spike, which is a gradient 1,000 times the recent ones, is skipped unless this is "ignore".
        named: The updates, by keyword.

    Returns:
        A `StepReport` with the detached losses and terms, the gradients' norms, and what stepped or was skipped.

    Raises:
        SafeTrainError: Before the faulty phase changes anything. Its `report` has what earlier phases applied.

    Note:
        A phase waits for the device once. With `nonfinite="ignore"` it never does, unless there is a scaler or there
        are ranks, and a learning rate that is a tensor on the device then goes unchecked. A norm that is large enough
        to overflow takes a second wait.

        A checkpointed block runs again for each loss that passes through it, and BatchNorm counts every run. If a
        network was frozen for a checkpointed forward pass and then stepped, that is found only if the checkpoint was
        given the network, one of its methods or a closure over it. Tensors that C++ extensions or your own
        `saved_tensors_hooks` have saved are freed only when you drop the loss.
    """
    phases, adapters = read_updates(updates, misplaced, named)
    names = () if clip_norm is None else [update.name for phase in phases for update in phase]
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
        "device",
        "distributed",
        "failed",
        "group",
        "is_plain",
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
        self.device = "cpu"  # the latest loss's type of device
        self.is_plain = True  # whether no autocast or function mode is on
        self.distributed = ranks.in_a_group()
        self.group = ranks.group_for(_parameters(adapters)) if self.distributed else None

    def run(self, updates: list[Update], rest: Sequence[list[Update]]) -> None:
        """One phase. `rest` are those after it."""
        piece, passes = self.piece, len(updates[0].passes)
        applied = None if piece is None else piece.begin(self.group, [update.name for update in updates])
        sums = GradientSum() if piece is None else piece.tally
        given = (
            sums.report if piece is None else StepReport()
        )  # this piece's losses, not weighted by its share
        addends: list[Addend] = []

        for index in range(passes):  # one, or one for each callable term
            is_last, start = index == passes - 1, nodes.now()
            graphs = self._graphs(updates, index)
            later = _stepped_later(graphs, rest)
            if passes > 1:
                self.retained.share(graphs, None if is_last else start)
            summaries = self._check(updates, graphs, later, addends) if applied is None else {}
            if piece is not None:
                piece.weigh(_by_term(graphs))
            if applied is None:
                with self._plainly():
                    self._differentiate(graphs, summaries, later, sums, given, is_last=is_last)
            else:
                self.retained.free_without_backward(graphs, later)
            del graphs, summaries  # before the next term or the optimizer allocates
            if piece is not None and not is_last:
                piece.next_term()

        if piece is not None and applied is not None:
            extend(self.report, applied)
            piece.end(applied)
            return
        if passes > 1 and given.losses:
            if not any(addend.is_live for addend in addends):
                raise unreachable_error(updates[0], [key for addend in addends for key in addend.parameters])
            warn_of_dead_terms(updates[0], addends)

        phase = Phase(updates, sums, self.options)
        try:
            if piece is None or piece.last:
                with self._plainly(steps=True):
                    phase.finish(self.scaling, self._sync(updates, rest), piece)
            else:
                phase.measure()
        finally:
            self.stepping = phase.stepping
            # The phase's own report has the whole batch's losses, and the call's has this piece's.
            report = phase.report
            extend(
                self.report,
                report if piece is None else replace(report, losses=given.losses, terms=given.terms),
            )
        if piece is not None:
            piece.end(phase.report, phase.moved)

    def _check(
        self, updates: list[Update], graphs: list[LossGraph], later: set[int], addends: list[Addend]
    ) -> dict[LossGraph, Summary]:
        """Raise and warn before backward. Callable terms are judged together, so theirs are added to `addends`."""
        for graph in graphs:
            check_graph(graph)
        if graphs:
            self.device = "cpu" if graphs[0].loss.is_cpu else graphs[0].loss.device.type
        self.is_plain = not has_torch_function_unary(None) and not _in_autocast(self.device)
        with self._plainly():
            for update in updates:
                clear_gradients(update.adapters)
        if not graphs:
            return {}
        summaries = dict(zip(graphs, examine(graphs, later), strict=True))
        for graph, summary in summaries.items():
            if len(graph.update.passes) > 1:
                addends += summary.addends
            elif summary.addends:
                warn_of_dead_terms(graph.update, summary.addends)
        return summaries

    def _graphs(self, updates: list[Update], index: int) -> list[LossGraph]:
        """The graph of each update's loss, for one backward pass. A callable runs now."""
        losses = [update.passes[index] for update in updates]
        if callable(losses[0]) and self.group is None:
            losses = [losses[0]()]
        elif self.group is not None:
            if callable(losses[0]):
                with self.group.in_user_code(), parallel.local_forward():
                    losses = [losses[0]()]
            # FSDP's ranks meet before backward, and DDP's after it.
            self.group.next = ranks.Next.NOTHING if self.group.shards else ranks.Next.USER_CODE
        aliases = ranks.sharded_aliases() if self.distributed else None
        return [*filter(None, map(graph_of, updates, losses, itertools.repeat(aliases)))]

    def _differentiate(
        self,
        graphs: list[LossGraph],
        summaries: Mapping[LossGraph, Summary],
        later: set[int],
        sums: GradientSum,
        given: StepReport,
        *,
        is_last: bool,
    ) -> None:
        """Run the backward passes, and add their gradients and losses to `sums`."""
        group, piece, scaling = self.group, self.piece, self.scaling
        if group is not None:
            group.before_backward([graph.update.name for graph in graphs])
        share = 1.0 if piece is None else piece.share
        is_probed = self.options.nonfinite != "ignore"
        waits = self.options.accumulate > 1 or not is_last or not (piece is None or piece.last)

        def run(graph: LossGraph, *, retain: bool) -> gradients.Gradients:
            # Backward adds in place to what earlier terms and pieces gave, so there is one set of gradients.
            held = sums.take(graph.update) if piece is not None or len(graph.update.passes) > 1 else {}
            if held and scaling is not None:
                gradients.scale(held, scaling.scale(graph.loss.device))
            places = summaries[graph].probes if is_probed else ()
            hooks = nonfinite.probe_terms(graph, places, sums.turns[graph.update.name]) if places else ()
            try:
                return backward(graph, self._seed(graph.loss, share), held, retain=retain)
            finally:
                for hook in hooks:
                    hook.remove()

        with _NOTHING if group is None else group.in_user_code():
            live = []
            for graph in graphs:
                _note_loss(graph, summaries[graph], sums, given, share, is_probed=is_probed)
                if graph.reached or graph.own_checkpoints():
                    live.append(graph)
            for done, (graph, found) in enumerate(self.retained.differentiate(live, run, later), 1):
                update = graph.update
                # A CUDA graph, which comes as a Python Function, writes its gradients to the same memory every time.
                if graph.custom and (waits or done < len(live)):
                    gradients.copy(found)
                if scaling is not None:
                    _unscale(update.name, found, scaling.scale(graph.loss.device))
                if is_probed and len(update.passes) > 1:
                    nonfinite.probe_sum(graph, found, sums.turns[update.name])
                sums.add(update, found)
        if group is not None and not is_last:
            group.next = ranks.Next.USER_CODE

    def _plainly(self, *, steps: bool = False) -> contextlib.AbstractContextManager[None]:
        return _NOTHING if self.is_plain else _without_modes(self.device, self.adapters if steps else ())

    def _sync(self, updates: list[Update], rest: Sequence[list[Update]]) -> PhaseSync | None:
        if self.group is None:
            return None
        # DDP broadcasts buffers as a forward pass starts. For the passes inside callables, it is done here instead.
        buffers_of = []
        if rest or callable(updates[0].passes[0]):
            now = {key for update in updates if update.passes[0] is not None for key in update.parameters}
            buffers_of = self.group.done_with(now, {key for (later,) in rest for key in later.parameters})
        return PhaseSync(self.group, buffers_of, is_last=not rest and self.piece is None)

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
        elif not isinstance(error, KeyboardInterrupt | SystemExit):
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


def _stepped_later(graphs: list[LossGraph], rest: Sequence[list[Update]]) -> set[int]:
    """The ids of the parameters that only the later phases step."""
    later: set[int] = set()
    for (waiting,) in rest:
        later.update(waiting.parameters)
    for graph in graphs:
        later.difference_update(graph.update.parameters)
    return later


def _by_term(graphs: list[LossGraph]) -> Iterator[tuple[str, Graph]]:
    """For oom_guard, whose warnings then name the term."""
    for graph in graphs:
        if not graph.terms:
            yield graph.update.name, graph
        for term, value in graph.terms.items():
            if value.requires_grad:
                yield f"{graph.update.name}/{term}", Graph([value])


def _note_loss(
    graph: LossGraph, summary: Summary, sums: GradientSum, given: StepReport, share: float, *, is_probed: bool
) -> None:
    """Keep what the report and the warnings need of this loss, before backward frees its graph."""
    name = graph.update.name
    turn = sums.turns.get(name) or sums.turns.setdefault(name, Turn())
    if summary.kind not in turn.kinds:
        turn.kinds += (summary.kind,)
    if given is sums.report and not graph.terms:
        given.losses[name] = _value(graph.loss)
    else:
        terms = {term: _value(value) for term, value in graph.terms.items()}
        loss = StepReport({name: _value(graph.loss)}, terms={name: terms} if terms else {})
        add_losses(given, loss)
        if given is not sums.report:
            add_losses(sums.report, loss if share == 1 else weighted(loss, share))
        turn.constants += tuple(term for term, value in graph.terms.items() if not value.requires_grad)
    if summary.cast is None:
        dtype = next(iter(graph.update.parameters.values()), graph.loss).dtype
    else:
        dtype = nodes.dtype_of(graph.operations[summary.cast])
    if dtype is torch.float16:
        turn.in_float16 = True
        if is_probed:
            nonfinite.probe_forward(graph, turn)


def _value(loss: Tensor) -> Tensor:
    """A copy, since the mean that mse_loss returns sits in the storage of all the errors."""
    value = loss.detach().clone()
    return value.reshape(()) if value.dim() else value


def _in_autocast(device: str) -> bool:
    return _has_autocast(device) and torch.is_autocast_enabled(device)


@contextlib.contextmanager
def _without_modes(device: str, stepping: Sequence[OptimizerAdapter]) -> Iterator[None]:
    """Under autocast, backward and the optimizers would lose precision. Under the guards, they would only be slow."""
    with (
        without_user_code_modes([adapter.optimizer for adapter in stepping]),
        torch.autocast(device, enabled=False) if _in_autocast(device) else _NOTHING,
    ):
        yield


def _unscale(name: str, found: gradients.Gradients, scale: Tensor) -> None:
    if any(gradient.dtype == torch.float16 for gradient in found.values()):
        raise UnsupportedError(
            f"{name!r}: unscaling float16 gradients would lose what the scaler saved. Keep the parameters in "
            "float32, and run the forward pass under torch.autocast."
        )
    gradients.coalesce(found)
    gradients.scale(found, scale.reciprocal())
