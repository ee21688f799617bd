"""Keeps track of which backward passes are in each `.grad`, and judges what an optimizer is about to use.

Clearing is recognised by its result, so `zero_grad`, `.grad = None` and `.grad.data.zero_()` all count. So is a
gradient that the script assigns: it holds what the old one held if it has the same values, up to one factor.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from safetrain._check.recording import Pass, Recording, SeenOptimizer, Update, here
from safetrain._check.report import Finding
from safetrain._guards.placement import placement_faults
from safetrain._torch.guard_hooks import readable
from safetrain._torch.shortcuts import version

_SAMPLE = 1024
_MOST_PASSES = 256
_ROUNDING = 1e-5


def _values(tensor: Tensor) -> Tensor | None:
    """A dense tensor with this one's values on this rank, if they can be read."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    values = readable(tensor)
    if values is None:
        return None
    if values.layout == torch.strided:
        # Between its uses, a sharded parameter keeps its shape and has no memory.
        return values if values.untyped_storage().nbytes() or not values.numel() else None
    return values.coalesce().values() if values.is_sparse else None


def sample(tensor: Tensor) -> Tensor | None:
    """A copy of some evenly spread values."""
    values = _values(tensor)
    if values is None or values.numel() == 0:
        return None
    return values.flatten()[:: values.numel() // _SAMPLE | 1].clone()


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


@dataclass(eq=False)
class _Entry:
    gradient: Tensor
    passes: list[Pass] = field(default_factory=list)  # Those since the last step.
    spent_by: SeenOptimizer | None = None  # Who has stepped with what is still in it.
    version_spent: int = -1


class GradientSources:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._entries: dict[int, _Entry] = {}

    def drop_cleared(self, parameters: Iterable[Tensor]) -> None:
        """Forget gradients that are gone, and those that the script has replaced with other values."""
        assigned: dict[int, Tensor] = {}
        for parameter in parameters:
            if (entry := self._entries.get(id(parameter))) is None:
                continue
            if parameter.grad is None or is_zero(parameter.grad):
                del self._entries[id(parameter)]
            elif parameter.grad is not entry.gradient:
                assigned[id(parameter)] = parameter.grad
        if assigned:
            self._follow(assigned)

    def _follow(self, assigned: dict[int, Tensor]) -> None:
        """All or none, since one small gradient can be a multiple of another by chance."""
        is_same = _are_rescaled([(self._entries[key].gradient, new) for key, new in assigned.items()])
        for key, new in assigned.items():
            if is_same:
                self._entries[key].gradient, self._entries[key].version_spent = new, -1
            else:
                del self._entries[key]
                self._recording.overwritten |= self._recording.masks.get(key, 0)

    def deposit(self, record: Pass | None, parameters: Iterable[Tensor]) -> None:
        """After a pass. With no record, it was `gan_step`'s, which discards what was there."""
        for parameter in parameters:
            if record is None or parameter.grad is None:
                self._entries.pop(id(parameter), None)
                continue
            entry = self._entries.setdefault(id(parameter), _Entry(parameter.grad))
            entry.gradient = parameter.grad
            entry.passes = [*entry.passes[-_MOST_PASSES:], record]

    def before_update(self, owner: SeenOptimizer) -> None:
        """The gradients are ready, and the optimizer is about to use them."""
        recording, parameters = self._recording, owner.parameters()
        self.drop_cleared(parameters)
        entries = [(p, self._entries[id(p)]) for p in parameters if id(p) in self._entries]
        passes = list(dict.fromkeys(record for _, entry in entries for record in entry.passes))
        for record in passes:
            record.used_by |= owner.bit
        recording.updates.append(Update(owner, passes))
        gradients = [(p, p.grad) for p in parameters if p.grad is not None]
        owner.had_gradients = owner.had_gradients or not all(is_zero(grad) for _, grad in gradients)
        if not owner.reuses:
            self._judge_reuse(owner, entries)
        # A fused optimizer is handed the scaler's overflow, and skips by itself.
        if "non-finite" not in recording.findings and not getattr(owner.optimizer, "found_inf", False):
            self._judge_values(owner, [p for p, grad in gradients if not is_finite(grad)])
        if owner.steps == 0 and parameters:
            for error in placement_faults([owner.optimizer], {p.device for p in parameters}):
                recording.findings["device", here()] = Finding.at(
                    here(), "device", recording.trained_by(owner), error.problem, error.fix
                )

    def after_update(self, owner: SeenOptimizer) -> None:
        recording = self._recording
        for parameter in owner.parameters():
            if parameter.grad is not None and (weight := recording.weights.get(id(parameter))) is not None:
                weight.stepped_at = recording.tick
            if (entry := self._entries.get(id(parameter))) is not None:
                entry.passes, entry.spent_by, entry.version_spent = [], owner, version(entry.gradient)
        self.note_changes()

    def note_changes(self) -> None:
        """Master weights and hand-written updates change parameters without an optimizer."""
        for weight in self._recording.weights.values():
            if weight.stepped_at < 0 and weight.changes < 2 and weight.sample is not None:
                now, before = sample(weight.parameter), weight.sample
                same = now is not None and now.shape == before.shape and torch.equal(now.to(before), before)
                weight.changes, weight.sample = weight.changes + (not same), now

    def _judge_reuse(self, owner: SeenOptimizer, entries: list[tuple[Tensor, _Entry]]) -> None:
        # With nothing added since, another optimizer may share the gradient, or the script may have rewritten it.
        reused = [
            (parameter, entry.spent_by)
            for parameter, entry in entries
            if entry.spent_by is not None
            and (entry.passes or (entry.spent_by is owner and version(entry.gradient) == entry.version_spent))
        ]
        if not reused:
            return
        recording, owner.reuses = self._recording, True
        network, earlier = recording.describe(parameter for parameter, _ in reused), reused[0][1]
        name = recording.names.get(owner.optimizer)
        whose = "its last step" if earlier is owner else f"the last step of {recording.label(earlier)}"
        message = (
            f"This step of {recording.label(owner)} uses gradients of {network} that {whose} has already "
            "applied: nothing cleared them in between, so they pile up."
        )
        fix = (
            f"ModuleOutput `{name or 'optimizer'}.zero_grad()` before the backward pass of each of its steps."
        )
        recording.findings["reused", owner] = Finding.at(here(), "reused-gradient", network, message, fix)

    def _judge_values(self, owner: SeenOptimizer, spoiled: list[Tensor]) -> None:
        if not spoiled:
            return
        recording = self._recording
        network = recording.describe(spoiled)
        message = (
            f"Step {owner.steps + 1} of {recording.label(owner)} applies a gradient that is NaN or infinite to "
            f"{network}. Those weights don't recover."
        )
        fix = (
            "`torch.autograd.set_detect_anomaly(True)` names the operation, often a `log`, `sqrt` or "
            "division at zero. `safetrain.gan_step` skips such a step."
        )
        # One finding: whatever is spoiled later follows from this.
        recording.findings["non-finite"] = Finding.at(here(), "non-finite", network, message, fix)
