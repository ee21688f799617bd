"""Judges a phase's gradients, and then skips the phase, holds them for `accumulate`, or clips and steps."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SparseAdam

from safetrain._signals import HeldSignals
from safetrain._step import gradients, health, nonfinite, scaling, settings
from safetrain._step.gradients import Gradients, GradientSum
from safetrain._step.nonfinite import Fault
from safetrain._step.optimizers import RECORDS, Kind, OptimizerAdapter, Source, remember
from safetrain._step.piece import Piece
from safetrain._step.ranks import PhaseSync
from safetrain._step.report import StepReport
from safetrain._step.scaling import Scaling
from safetrain._step.terms import warn_of_constant
from safetrain._step.updates import StepOptions, Update
from safetrain._torch import optimizers


class Phase:
    """The updates of a phase that have a loss, with each optimizer's gradient."""

    def __init__(self, updates: Sequence[Update], sums: GradientSum, options: StepOptions) -> None:
        self.options = options
        self.turns = sums.turns
        self.updates: list[Update] = []
        self.gradients: dict[OptimizerAdapter, Gradients] = {}
        self.report = report = StepReport({}, {})
        for update in updates:
            if (name := update.name) not in sums.turns:
                continue
            self.updates.append(update)
            report.losses[name] = sums.report.losses[name]
            if name in sums.report.terms:
                report.terms[name] = self.turns[name].terms = dict(sums.report.terms[name])
            for adapter in update.adapters:
                self.gradients[adapter] = sums.gradients.setdefault(adapter.record, {})
        self.norms: dict[OptimizerAdapter, Tensor] = {}
        self.sizes: dict[OptimizerAdapter, float] = {}
        """The norms on the host, if the phase has waited for them."""
        self.sources: dict[OptimizerAdapter, tuple[Source, ...]] = {}
        """Whose losses each optimizer's gradient comes from, the accumulated ones included."""
        self.values: dict[int, float] = {}
        """Other scalars that the wait has fetched, by the tensor's id."""
        self.spikes: list[health.Spike] = []
        self.moved: list[Tensor] = []
        self.stepping = False
        """Whether the optimizers have begun to step, and not finished."""

    def measure(self) -> None:
        """Take the norm of each optimizer's mean gradient."""
        self._check_layouts()
        self._take_norms({adapter: gradients.norm(found) for adapter, found in self.gradients.items()})

    def _check_layouts(self) -> None:
        for adapter, found in self.gradients.items():
            if gradients.coalesce(found) or isinstance(adapter.optimizer, SparseAdam):
                settings.check_layouts(adapter, found)

    def _take_norms(self, of_sums: Mapping[OptimizerAdapter, Tensor]) -> None:
        self.norms = norms = {}
        for adapter, norm in of_sums.items():
            norms[adapter] = norm / (adapter.record.count + 1) if adapter.record.count else norm
        for update in self.updates:
            self.report.grad_norms[update.name] = gradients.joint_norm(
                [*map(norms.__getitem__, update.adapters)]
            )

    def finish(self, scaler: Scaling | None, sync: PhaseSync | None, piece: Piece | None) -> None:
        """Apply the phase or skip it. `report` then says which."""
        for adapter, found in self.gradients.items():
            if adapter.record.count:
                window = adapter.record.window
                gradients.add(
                    found, {k: g for k, g in window.items() if k in adapter.parameters}, borrowed=True
                )
        fault: Fault | None = None
        overflowed: list[OptimizerAdapter] = []
        if self.updates or sync is not None:
            is_checked = self.options.nonfinite != "ignore" or scaler is not None
            scale = self._wait(scaler, sync, piece, is_checked=is_checked)
            if is_checked:
                fault, overflowed = self._find_nonfinite(scale, sync)
        if self.updates and fault is None:
            fault = self._apply(overflowed, scaler, sync, piece)
            if fault is None and not self.spikes:
                return
        if sync is not None:
            sync.end()
        if fault is not None:
            self._skip(piece)
            nonfinite.report_skip(fault, self.updates, self.turns, self.options.nonfinite)
        elif self.spikes:
            self._skip(piece)
            health.report_spikes(self.spikes, self.report.skipped)

    def _wait(
        self, scaler: Scaling | None, sync: PhaseSync | None, piece: Piece | None, *, is_checked: bool
    ) -> float | None:
        """Average over the ranks, and fetch all that the host needs to know, at once. Returns the scaler's scale."""
        turns = list(map(self.turns.__getitem__, self.report.losses))
        kinds: list[float] = []
        own: list[Tensor] = []
        for turn in turns:
            kinds.append(sum(turn.kinds))
            if turn.terms or turn.activations:
                own += turn.scalars()
        shared = [*self.report.losses.values()]
        if scaler is not None and shared:
            shared.append(scaler.scale(shared[0].device))
        for adapter in self.gradients:
            for group in adapter.optimizer.param_groups:
                if type(rate := group.get("lr")) is Tensor and not rate.is_cpu and not rate.dim():
                    own.append(rate)

        values: list[float] = []
        if sync is None:
            self.measure()
            if is_checked:
                values = gradients.fetch([*self.norms.values(), *shared, *own])
        else:
            self._check_layouts()
            # The ranks' graphs may differ, but they must agree on the kind, or they would clip differently.
            commit = None if piece is None else piece.commit
            norms, values = sync.average(self.updates, self.gradients, shared, kinds, own, commit)
            self._take_norms(norms)
            start = len(norms) + len(shared)
            kinds = values[start : start + len(kinds)]

        for update, turn, kind in zip(self.updates, turns, kinds, strict=True):
            source = update.name, tuple(turn.terms), int(kind)
            for adapter in update.adapters:
                if source not in (sources := self.sources.setdefault(adapter, adapter.record.turns)):
                    self.sources[adapter] = *sources, source
        if not is_checked:
            return None
        self.sizes = dict(zip(self.norms, values, strict=False))
        if own:
            self.values = dict(zip(map(id, own), values[-len(own) :], strict=True))
        for turn, value in zip(turns, values[len(self.norms) :], strict=False):
            turn.value, turn.values = value, self.values
        return values[len(self.norms) + len(turns)] if scaler is not None and turns else None

    def _find_nonfinite(
        self, scale: float | None, sync: PhaseSync | None
    ) -> tuple[Fault | None, list[OptimizerAdapter]]:
        """What is non-finite, if anything is, and the optimizers that merely overflowed under the scaler."""
        where = " on some rank" if sync else ""
        for update in self.updates:
            if not math.isfinite(self.turns[update.name].value):
                return nonfinite.loss_fault(update, self.turns[update.name], where), []
        if math.isfinite(sum(self.sizes.values())):
            return None, []
        if scale is None and not any(map(math.isnan, self.sizes.values())):
            self.sizes = dict(zip(self.norms, self._wide_norms(sync), strict=True))
        bad = [adapter for adapter, size in self.sizes.items() if not math.isfinite(size)]
        if bad and (scale is None or scale <= scaling.FLOOR):
            update, has_scaler = self._blame(bad[0]), scale is not None
            return nonfinite.gradient_fault(update, self.turns[update.name], where, has_scaler=has_scaler), []
        return None, bad

    def _blame(self, adapter: OptimizerAdapter) -> Update:
        return next(update for update in self.updates if adapter in update.adapters)

    def _wide_norms(self, sync: PhaseSync | None) -> list[float]:
        """A norm is infinite, but perhaps only the squares of finite values overflowed."""
        if sync is not None:
            norms, values = sync.wide_norms(self.gradients)
            self._take_norms(norms)
            return values
        self._take_norms({adapter: gradients.wide_norm(found) for adapter, found in self.gradients.items()})
        return gradients.fetch(list(self.norms.values()))

    def _skip(self, piece: Piece | None) -> None:
        """Undo what the batch did to the buffers, and drop the accumulated gradients."""
        # The buffers come first, since that can run out of memory, and oom_guard's retry would count this turn again.
        if piece is not None:
            piece.skip()
        own = {adapter.record for adapter in self.gradients}
        for adapter in self.gradients:
            adapter.record.buffers = adapter.record.buffers.following(adapter.parameters)
        with HeldSignals():
            # The batch may have run through any network, such as a generator under no_grad. Under oom_guard, finite
            # statistics are left as the guard has put them back, from a later copy than this one.
            for record in list(RECORDS.values()):
                record.buffers.restore(all_statistics=record in own and piece is None)
            self.report.skipped = tuple(update.name for update in self.updates)
            for adapter in self.gradients:
                adapter.record.drop_window()
                adapter.skip()

    def _apply(
        self,
        overflowed: list[OptimizerAdapter],
        scaler: Scaling | None,
        sync: PhaseSync | None,
        piece: Piece | None,
    ) -> Fault | None:
        """Hold or step each optimizer.

        Nothing changes if a step would overflow an optimizer's state, which is returned, or if `spikes` gains one.
        """
        held, due = [], []
        for adapter in self.gradients:
            # An overflow stays in its window to the end, so that the players' windows stay in step.
            if adapter.record.count + 1 < self.options.accumulate:
                held.append(adapter)
            elif adapter not in overflowed:
                due.append(adapter)
                if adapter.record.count:
                    gradients.scale(self.gradients[adapter], 1 / (adapter.record.count + 1))
        factors, recent = self._clipping(due, overflowed) if self.options.limits else ({}, [])
        is_watched = self.options.nonfinite != "ignore"
        for adapter in due:
            if is_watched and self._overflows(adapter, factors.get(adapter), sync):
                update = self._blame(adapter)
                return nonfinite.overflow_fault(update, self.turns[update.name], adapter, self.sizes[adapter])

        hooked = []
        for adapter in due:
            if adapter.has_hooks and self._run_hooks(adapter, sync):
                hooked.append(adapter)
            settings.check_settings(adapter, self.gradients[adapter], self.values)
        notes = [self._judge(update, due, hooked) for update in self.updates] if is_watched else []
        if self.spikes:
            return None
        if is_watched:
            for adapter in self.gradients:
                adapter.record.buffers = adapter.record.buffers.following(adapter.parameters).updated()
        for adapter, factor in factors.items():
            gradients.scale(self.gradients[adapter], factor)
        if piece is not None:
            piece.before_step(self._names(due), [e.parameters[key] for e in due for key in self.gradients[e]])

        # Nothing has changed up to here, so oom_guard can retry, and a warning can be an error.
        if sync is not None:
            sync.agree_to_step()
        # A handler that saves a checkpoint, or raises into a `finally` that does, must not find half of a step.
        with HeldSignals():
            if piece is not None:
                piece.commit()
            for note in filter(None, notes):
                health.note_turn(*note)
            for update, kind, norms in recent:
                remember(update.adapters[0].record.norms, kind, norms)
            self._commit(held, due, [adapter for adapter in overflowed if adapter not in held], scaler)
        return None

    def _commit(
        self,
        held: list[OptimizerAdapter],
        due: list[OptimizerAdapter],
        overflowed: list[OptimizerAdapter],
        scaler: Scaling | None,
    ) -> None:
        """Keep the gradients of `held`, step `due`, and drop those of the optimizers that overflowed the scaler."""
        if scaler is not None and (due or overflowed):
            scaler.record(overflowed=bool(overflowed))
        for adapter in overflowed:
            adapter.record.drop_window()
            adapter.skip()
        for adapter in held:
            adapter.record.window, adapter.record.turns = self.gradients[adapter], self.sources[adapter]
            adapter.record.count += 1
        if overflowed:
            self.report.skipped = self._names(overflowed)
        done: list[OptimizerAdapter] = []
        self.stepping = True
        try:
            for adapter in due:
                if adapter.record.skips:
                    nonfinite.note_applied(adapter.record, self.sources[adapter])
                self.moved += map(adapter.parameters.__getitem__, self.gradients[adapter])
                step(adapter, self.gradients[adapter])
                done.append(adapter)
            self.stepping = False
        finally:
            self.report.stepped = self._names(done)

    def _overflows(self, adapter: OptimizerAdapter, factor: Tensor | None, sync: PhaseSync | None) -> bool:
        """Whether the clipped gradient would overflow the optimizer's state. It waits only if the norm says it may."""
        if self.sizes[adapter] <= nonfinite.SAFE_NORM:
            return False
        limit, is_float16 = nonfinite.largest_gradient(adapter)
        if self.sizes[adapter] <= limit or (factor is None and not is_float16):
            return self.sizes[adapter] > limit
        # float16's limit is low enough for a sound gradient's norm to pass it, so there the largest value decides.
        size = gradients.largest(self.gradients[adapter]) if is_float16 else self.norms[adapter]
        overflows = (size if factor is None else gradients.gather([size, factor]).prod()) > limit
        return bool(overflows) if sync is None else sync.any(overflows)

    def _judge(
        self, update: Update, due: list[OptimizerAdapter], hooked: list[OptimizerAdapter]
    ) -> tuple[Update, int, Kind | None, float] | None:
        """Look for a spike, and give the warnings that need the loss's values. Returns `note_turn`'s arguments."""
        turn = self.turns[update.name]
        for term in turn.constants:
            warn_of_constant(update, term, turn.read(turn.terms[term]))
        norm = math.hypot(*map(self.sizes.__getitem__, update.adapters))
        if not norm:
            return update, health.count_zeros(update, turn), None, norm
        if not math.isfinite(norm):  # the scaler's overflow, which counts for nothing
            return None
        if update.adapters[0] not in due:
            return update, 0, None, norm
        kind, limit = self._kind(update), self.options.limits.get(update.name, math.inf)
        # Hooks that changed the gradient have probably clipped it.
        is_hooked = any(adapter in hooked for adapter in update.adapters)
        if limit != "auto" and not is_hooked and health.is_spike(update, kind, min(norm, limit)):
            self.spikes.append(health.Spike(update, turn, kind, norm))
        return update, 0, kind, norm

    def _kind(self, update: Update) -> Kind:
        kinds = set()
        for adapter in update.adapters:
            for _, _, kind in self.sources[adapter]:
                kinds.add(kind)
        return update.name, sum(kinds)

    def _names(self, adapters: list[OptimizerAdapter]) -> tuple[str, ...]:
        if len(adapters) == len(self.gradients):
            return tuple(self.report.losses)
        chosen = set(adapters)
        return tuple([update.name for update in self.updates if not chosen.isdisjoint(update.adapters)])

    def _clipping(
        self, due: list[OptimizerAdapter], overflowed: list[OptimizerAdapter]
    ) -> tuple[dict[OptimizerAdapter, Tensor], list[tuple[Update, Kind, Tensor]]]:
        """Each optimizer's factor, and the norms that "auto" is to remember.

        An optimizer that several updates name gets the smallest of their factors.
        """
        factors: dict[OptimizerAdapter, Tensor] = {}
        recent = []
        for update in self.updates:
            clipped = [adapter for adapter in update.adapters if adapter in due]
            if not clipped or (limit := self.options.limits.get(update.name)) is None:
                continue
            norm = gradients.joint_norm(
                [self.norms[each] for each in update.adapters if each not in overflowed]
            )
            if limit == "auto":
                kind = self._kind(update)
                factor, norms = health.clip_automatically(update.adapters[0].record.norms, kind, norm)
                recent.append((update, kind, norms))
            else:
                factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            for adapter in clipped:
                factors[adapter] = (
                    gradients.gather([factor, factors[adapter]]).min() if adapter in factors else factor
                )
        return factors, recent

    def _run_hooks(self, adapter: OptimizerAdapter, sync: PhaseSync | None) -> bool:
        """Let a framework's hooks read or change the gradients. Says whether they changed the first."""
        found = self.gradients[adapter]
        for key, gradient in found.items():
            adapter.parameters[key].grad = gradient
        first = [(key, gradient, gradient._version) for key, gradient in itertools.islice(found.items(), 1)]
        with sync.group.in_user_code() if sync else contextlib.nullcontext():
            adapter.before_step()
        found.clear()
        for key, parameter in adapter.parameters.items():
            if parameter.grad is not None:
                found[key], parameter.grad = parameter.grad, None
        return any(
            found.get(key) is not before or before._version != version for key, before, version in first
        )


def step(adapter: OptimizerAdapter, found: Gradients) -> None:
    """Put these gradients in `.grad`, step, and clear `.grad`. `found` is emptied, so that they are freed."""
    record = adapter.record
    parameters = list(map(adapter.parameters.__getitem__, found))
    for parameter, gradient in zip(parameters, found.values(), strict=False):
        parameter.grad = gradient
    record.mark_stepped(parameters)
    found.clear()
    try:
        if record.has_state:
            adapter.step()
        else:
            _first_step(adapter, parameters)
    except BaseException as error:
        error.add_note(
            f"This happened inside the step of {record.name!r}'s optimizer, which may have changed some of its "
            "weights and state. Resume from a checkpoint."
        )
        raise
    finally:
        # Fused optimizers, and those that write to `.data`, hide their step from torch's own check.
        increment_version(parameters)
        torch.clear_autocast_cache()  # or an enclosing autocast region keeps serving the old weights
        for parameter in parameters:
            parameter.grad = None


def _first_step(adapter: OptimizerAdapter, parameters: list[Tensor]) -> None:
    """Adam and its like allocate their state in their first step, before they change anything.

    If that fails, torch leaves the state half built, and every later step raises KeyError. So it is taken away.
    """
    state = adapter.optimizer.state
    fresh, versions = {id(p) for p in parameters if p not in state}, [p._version for p in parameters]
    try:
        adapter.step()
    except (RuntimeError, MemoryError) as error:
        if optimizers.was_building_state(error):
            for parameter, version in zip(parameters, versions, strict=True):
                if id(parameter) in fresh and parameter._version == version:
                    state.pop(parameter, None)
        raise
    adapter.record.has_state = True
