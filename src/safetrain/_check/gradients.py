"""Keeps track of which backward passes are in each `.grad`, and judges what an optimizer is about to use.

Clearing is recognised by its result, so `zero_grad`, `.grad = None` and `.grad.data.zero_()` all count. So is a
gradient that the script assigns: it holds what the old one held if it has the same values, up to one factor.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain._check.recording import Pass, Recording, SeenOptimizer, Update, here
from safetrain._check.report import Finding, Line
from safetrain._guards.placement import placement_faults
from safetrain._torch.guard_hooks import readable
from safetrain._torch.shortcuts import version
from safetrain._torch.watching import inside_torch_func

_SAMPLE = 1024  # Values that stand for a whole tensor, so that large ones cost no more than small ones.
_MOST_PASSES = 256  # For a `.grad` that is never cleared.
_ROUNDING = 1e-5  # What scaling in float32 may lose.
_MIRRORED = -0.99  # The cosine between a gradient and its negative, with room for half precision.


def _values(tensor: Tensor) -> Tensor | None:
    """A dense tensor with this one's values on this rank, if they can be read."""
    if inside_torch_func():
        return None
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    values = readable(tensor)
    if values is None:
        return None
    if values.layout == torch.strided:
        # Between its uses, a sharded parameter keeps its shape and has no memory.
        return values if values.untyped_storage().nbytes() or not values.numel() else None
    return values.coalesce().values() if values.is_sparse else None


def sample(tensor: Tensor, size: int = _SAMPLE) -> Tensor | None:
    """A copy of some evenly spread values."""
    values = _values(tensor)
    if values is None or values.numel() == 0:
        return None
    return values.flatten()[:: values.numel() // size | 1].clone()


def is_zero(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    values = _values(gradient)
    # One value nearly always settles it.
    return values is not None and not (values.numel() and (values[(0,) * values.dim()] or values.any()))


def is_finite(gradient: Tensor) -> bool:
    values = _values(gradient)
    return values is None or bool(values.sum().isfinite() or values.isfinite().all())


def _are_rescaled(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether each new gradient is its old one, all times one positive number. NaNs may have been replaced."""
    olds, news = [], []
    for old, new in ((sample(old), sample(new)) for old, new in pairs):
        if old is None or new is None or old.shape != new.shape or old.is_complex():
            return False
        olds.append(old.cpu().double())
        news.append(new.cpu().double())
    before, after = torch.cat(olds), torch.cat(news)
    known = before.isfinite()
    before, after = before[known], after[known]
    if before.count_nonzero() < 2:
        return False
    factor = after.norm() / before.norm()
    return bool(factor > 0) and torch.allclose(after, factor * before, rtol=_ROUNDING, atol=0)


def is_flipped(before: Tensor | None, after: Tensor | None) -> bool:
    """Whether `after` is `before` times a negative number."""
    if before is None or after is None or before.shape != after.shape or not before.is_floating_point():
        return False
    one, two = sample(before), sample(after)
    if one is None or two is None:
        return False
    one, two = one.cpu().double(), two.cpu().double()
    return bool(one @ two < _MIRRORED * one.norm() * two.norm())


class Clip(NamedTuple):
    """A call of `clip_grad_norm_` or `clip_grad_value_`."""

    line: Line
    limit: float


@dataclass(eq=False)
class _Entry:
    """What one parameter's `.grad` holds."""

    gradient: Tensor
    passes: list[Pass] = field(default_factory=list)  # Those since the last step.
    spent_by: SeenOptimizer | None = None  # Who has stepped with what is still in it.
    version_spent: int = -1
    clips: set[Clip] = field(default_factory=set)  # Those since the last pass.


class GradientSources:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._entries: dict[int, _Entry] = {}
        # For each optimizer, one gradient as the last pass left it. It shows a sign that the script then flips.
        self._probes: dict[SeenOptimizer, tuple[Tensor, Tensor | None]] = {}

    def drop_cleared(self, parameters: Iterable[Tensor]) -> None:
        """Forget gradients that are gone, and those that the script has replaced with other values."""
        assigned: list[tuple[Tensor, Tensor]] = []
        for parameter in parameters:
            if (entry := self._entries.get(id(parameter))) is None:
                continue
            if parameter.grad is None or is_zero(parameter.grad):
                self._drop(parameter)
            elif parameter.grad is not entry.gradient:
                assigned.append((parameter, parameter.grad))
        if assigned:
            self._follow(assigned)

    def _drop(self, parameter: Tensor) -> None:
        for record in self._entries.pop(id(parameter)).passes:
            record.cleared |= self._recording.bit(parameter)

    def _follow(self, assigned: list[tuple[Tensor, Tensor]]) -> None:
        """All or none, since one small gradient can be a multiple of another by chance."""
        is_same = _are_rescaled([(self._entries[id(p)].gradient, new) for p, new in assigned])
        for parameter, new in assigned:
            if is_same:
                entry = self._entries[id(parameter)]
                entry.gradient, entry.version_spent = new, -1
            else:
                self._drop(parameter)
                self._recording.overwritten |= self._recording.bit(parameter)

    def deposit(self, record: Pass, parameters: Iterable[Tensor]) -> None:
        """A pass has added to these parameters' gradients. `gan_step` discards what was there."""
        recording, probed = self._recording, set()
        for parameter in parameters:
            key, gradient, bit = id(parameter), parameter.grad, recording.bit(parameter)
            weight, holders = recording.weights[key], recording.holders.get(key, ())
            record.filled |= bit
            weight.filled_at = recording.tick
            if gradient is None or is_zero(gradient):
                record.zero |= bit
                for earlier in self._entries[key].passes if key in self._entries else ():
                    earlier.zero |= bit  # The two have cancelled.
            else:
                weight.had_gradient = True
                if holders and holders[-1] not in probed:
                    probed.add(holders[-1])
                    self._probes[holders[-1]] = parameter, sample(gradient)
            if weight.stepped_at < 0 and holders and gradient is not None:
                weight.non_finite = not is_finite(gradient)
            if record.by_gan_step or gradient is None:
                self._entries.pop(key, None)
            else:
                entry = self._entries.setdefault(key, _Entry(gradient))
                entry.gradient, entry.passes = gradient, [*entry.passes[-_MOST_PASSES:], record]
                entry.clips.clear()
        for seen in recording.holding(record.filled):
            seen.followed, seen.is_unrelated = True, False

    def clips_of(self, parameters: Iterable[Tensor]) -> list[set[Clip]]:
        """For each gradient that waits for a step, how it has been clipped. The caller may add to these."""
        entries = (self._entries.get(id(parameter)) for parameter in parameters)
        return [entry.clips for entry in entries if entry is not None and entry.passes]

    def before_update(self, seen: SeenOptimizer) -> None:
        """The gradients are ready, and the optimizer is about to use them."""
        recording, parameters = self._recording, seen.parameters()
        self.drop_cleared(parameters)
        entries = [(p, self._entries[id(p)]) for p in parameters if id(p) in self._entries]
        used: dict[Pass, int] = {}
        for parameter, entry in entries:
            for record in entry.passes:
                used[record] = used.get(record, 0) | recording.bit(parameter)
        update = Update(seen, here(), recording.pass_count, frozenset(record.kind for record in used))
        for record, mask in used.items():
            # A gradient of zero, as a critic's last bias gets, looks like one that was cleared.
            record.applied |= mask | (record.zero & seen.mask)
            record.updates.append(update)
        gradients = [(p, p.grad) for p in parameters if p.grad is not None]
        has_any = not all(is_zero(gradient) for _, gradient in gradients)
        seen.steps_with_gradients += has_any
        seen.was_switched_off |= seen.is_switched_off
        seen.zero_steps = seen.zero_steps + 1 if seen.zero_from is not None and not has_any else 0
        if self._ascends(seen):
            recording.reversed |= seen.mask
        if not seen.reuses:
            self._judge_reuse(seen, entries)
        # A fused optimizer is handed the scaler's overflow, and skips by itself.
        if "non-finite" not in recording.findings and not getattr(seen.optimizer, "found_inf", False):
            self._judge_values(seen, [p for p, gradient in gradients if not is_finite(gradient)])
        if seen.steps == 0 and parameters:
            for error in placement_faults([seen.optimizer], {p.device for p in parameters}):
                recording.findings["device", here()] = Finding.at(
                    here(), "device", recording.trained_by(seen), error.problem, error.fix
                )

    def _ascends(self, seen: SeenOptimizer) -> bool:
        """Whether this step raises the loss on purpose."""
        if any(group.get("maximize") or (group.get("lr") or 0) < 0 for group in seen.optimizer.param_groups):
            return True
        parameter, before = self._probes.pop(seen, (None, None))
        return (
            parameter is not None
            and parameter.grad is not None
            and is_flipped(before, sample(parameter.grad))
        )

    def after_update(self, seen: SeenOptimizer) -> None:
        recording = self._recording
        for parameter in seen.parameters():
            if (weight := recording.weights.get(id(parameter))) is not None:
                is_missed = weight.filled_at <= seen.last_tick
                weight.missed = weight.missed + 1 if is_missed else 0
                weight.missed_frozen = (
                    weight.missed_frozen + 1 if is_missed and not parameter.requires_grad else 0
                )
                if parameter.grad is not None:
                    weight.stepped_at = recording.tick
            if (entry := self._entries.get(id(parameter))) is not None:
                entry.passes, entry.spent_by, entry.version_spent = [], seen, version(entry.gradient)
        self.note_changes()
        if "non-finite" not in recording.findings:
            self._judge_half_weights(seen)

    def note_changes(self) -> None:
        """Master weights and hand-written updates change parameters without an optimizer."""
        for weight in self._recording.weights.values():
            if weight.stepped_at < 0 and weight.changes < 2 and weight.sample is not None:
                now, before = sample(weight.parameter), weight.sample
                same = now is not None and now.shape == before.shape and torch.equal(now.to(before), before)
                weight.changes, weight.sample = weight.changes + (not same), now

    def _judge_reuse(self, seen: SeenOptimizer, entries: list[tuple[Tensor, _Entry]]) -> None:
        # With nothing added since, another optimizer may share the gradient, or the script may have rewritten it.
        reused = [
            (parameter, entry.spent_by)
            for parameter, entry in entries
            if entry.spent_by is not None
            and (entry.passes or (entry.spent_by is seen and version(entry.gradient) == entry.version_spent))
        ]
        if not reused:
            return
        recording, seen.reuses = self._recording, True
        network, earlier = recording.describe(parameter for parameter, _ in reused), reused[0][1]
        name = recording.names.get(seen.optimizer)
        whose = "its last step" if earlier is seen else f"the last step of {recording.label(earlier)}"
        message = (
            f"This step of {recording.label(seen)} uses gradients of {network} that {whose} has already "
            "applied: nothing cleared them in between, so they pile up."
        )
        fix = f"Call `{name or 'optimizer'}.zero_grad()` before the backward pass of each of its steps."
        recording.findings["reused", seen] = Finding.at(here(), "reused-gradient", network, message, fix)

    def _judge_half_weights(self, seen: SeenOptimizer) -> None:
        """The gradients were finite, so it is the optimizer's own arithmetic that has failed."""
        ruined = [p for p in seen.parameters() if p.dtype == torch.float16 and not is_finite(p)]
        if not ruined:
            return
        recording = self._recording
        network = recording.describe(ruined)
        message = (
            f"Step {seen.steps + 1} of {recording.label(seen)} wrote NaN or infinity into {network}, whose weights "
            "are float16. In float16, Adam's `eps` and the square of a small gradient both round to zero."
        )
        fix = "Remove `.half()`, so that the weights stay float32, and run the forward pass under `torch.autocast`."
        recording.findings["non-finite"] = Finding.at(here(), "non-finite", network, message, fix)

    def _judge_values(self, seen: SeenOptimizer, non_finite: list[Tensor]) -> None:
        if not non_finite:
            return
        recording = self._recording
        network = recording.describe(non_finite)
        message = (
            f"Step {seen.steps + 1} of {recording.label(seen)} applies a gradient that is NaN or infinite to "
            f"{network}. Those weights don't recover."
        )
        fix = (
            "`torch.autograd.set_detect_anomaly(True)` names the operation, often a `log`, `sqrt` or "
            "division at zero. `safetrain.gan_step` skips such a step."
        )
        # One finding: whatever is NaN later follows from this.
        recording.findings["non-finite"] = Finding.at(here(), "non-finite", network, message, fix)
