"""Finite gradients that still harm a run: spikes, and zeros. Also the clipping that `clip_norm="auto"` does.

Norms are compared among turns of one *kind*: the same terms and the same sorts of operation. So a lazy regulariser, or
a discriminator that starts late, is measured against itself. benchmarks/health.py measures the constants.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from safetrain._errors import GradientSpikeWarning, ZeroGradientWarning
from safetrain._step.nonfinite import note_finite
from safetrain._step.optimizers import Kind, OptimizerRecord, remember
from safetrain._step.updates import Turn, Update
from safetrain._warn import warn

T = TypeVar("T")

# As for NaN: a hinge or a ReLU can give a few zeros, but not this many under a loss that still has something to say.
ZEROS_IN_A_ROW = 25

# Adam divides by the root of a mean over about 1,000 steps, so a spike of this size slows it 30-fold, for thousands.
SPIKE = 1000.0
# Bad batches can come a few in a row. After this many skips the rise is taken to last, as when a term starts late.
SPIKES_IN_A_ROW = 3
# The peak that a norm is compared with falls by this each step, and so to a third in 100 steps.
FORGETTING = 0.99

# "auto" keeps this many norms, and clips what is FAR times the largest but a twentieth of them. Up to five spikes
# among them don't raise the limit, and a lasting rise is accepted on its seventh step. FAR is several times any swing
# that was measured, and a spike just below it halves Adam's steps at worst.
NORMS_KEPT = 100
FAR = 50.0

# While a discriminator is winning its gradient shrinks, and a hard batch brings it back. That is no spike, and Adam
# still remembers the earlier level. So a spike must also be this many times a level that fades as Adam's memory does.
ABOVE_LEVEL = 10.0
ABOVE_LEVEL_TO_SKIP = 50.0  # This is higher, because skipping is on by default.
LEVEL_FORGETTING = 0.999

# Until a kind of turn has had this many steps, too little is known of it, and only a rise of FAR_AT_FIRST counts.
WARM_UP = 10
FAR_AT_FIRST = 1e4


class Spike(NamedTuple):
    update: Update
    turn: Turn
    kind: Kind
    norm: float


def count_zeros(update: Update, turn: Turn) -> int:
    """For a turn with no gradient: how many there have now been in a row. The 25th warns."""
    record = update.adapters[0].record
    count = record.zeros.get(update.name, 0) + 1 if turn.value else 0
    if count >= ZEROS_IN_A_ROW:
        underflow = (
            " In float16, small gradients round to zero without a GradScaler." if turn.in_float16 else ""
        )
        record.warn_once(
            ZeroGradientWarning,
            update.name,
            f"{update.name!r} has stopped learning: its gradient was zero {count} times in a row, though its loss is "
            f"{turn.value:.3g}{_terms(turn)}. Usually the discriminator has won and its sigmoid is saturated: give "
            "its logits to binary_cross_entropy_with_logits, and lower its learning rate. Otherwise look for dead "
            f"ReLUs, a saturated tanh or clamp, or a round, sign or argmax between the network and the loss."
            + underflow,
        )
    return count


def is_spike(update: Update, kind: Kind, norm: float) -> bool:
    """Whether to skip a step on a gradient of this norm. A rise that lasts is a new level, and no spike."""
    record = update.adapters[0].record
    count, peak, level = _history(record, kind)
    is_far = (
        norm > peak * (SPIKE if count >= WARM_UP else FAR_AT_FIRST) and norm > level * ABOVE_LEVEL_TO_SKIP
    )
    return is_far and record.spikes.get(kind, 0) < SPIKES_IN_A_ROW


def _history(record: OptimizerRecord, kind: Kind) -> tuple[int, float, float]:
    """The number of steps of this kind, their recent peak, and their earlier level."""
    if kind in record.peaks:
        return record.peaks[kind]
    _, peak, level = _latest(record.peaks, kind) or (0, math.inf, 0.0)
    return 0, peak, level


def report_spikes(spikes: Sequence[Spike], skipped: Sequence[str]) -> None:
    """Count the spikes for which a phase was skipped, and warn if one is the first in a row."""
    first = None
    for spike in spikes:
        counts = spike.update.adapters[0].record.spikes
        if first is None and spike.kind not in counts:
            first = spike
        remember(counts, spike.kind, counts.get(spike.kind, 0) + 1)
    if first is not None:
        update, turn, kind, norm = first
        _, peak, _ = _history(update.adapters[0].record, kind)
        warn(
            GradientSpikeWarning,
            f"{update.name!r}: the gradient's norm is {norm:.3g}, which is {norm / peak:,.0f} times the recent peak, "
            f"so {' and '.join(map(repr, skipped))} didn't step. Its loss is {turn.value:.3g}{_terms(turn)}. A step "
            "this large throws the weights off, and leaves Adam nearly still for thousands of steps. Check this "
            f"batch. If the gradient stays this large, training goes on after {SPIKES_IN_A_ROW} skipped steps. To "
            "apply such a gradient at a usual size instead, pass clip_norm='auto'.",
        )


def note_turn(update: Update, zeros: int, kind: Kind | None, norm: float) -> None:
    """Remember a finite turn. It has a `kind` if it steps on a gradient."""
    record = update.adapters[0].record
    if record.skipped:
        note_finite(update)
    if zeros:
        remember(record.zeros, update.name, zeros)
    elif record.zeros:
        record.zeros.pop(update.name, None)
    if kind is not None:
        record.spikes.pop(kind, None)
        count, peak, level = record.peaks.get(kind, (0, 0.0, 0.0))
        level = max(min(norm, peak), level * LEVEL_FORGETTING)  # one spike doesn't make a level
        remember(record.peaks, kind, (count + 1, max(norm, peak * FORGETTING), level))


def clip_automatically(norms: Mapping[Kind, Tensor], kind: Kind, norm: Tensor) -> tuple[Tensor, Tensor]:
    """The factor for a gradient of this norm, and what to remember with this one added.

    That is a vector of the level and then the recent norms, in which zeros are empty places. It is all worked out on
    the norm's device, so it needs no wait, and gives the same on every rank.
    """
    own = norms.get(kind)
    known = _latest(norms, kind) if own is None else own
    before = norm.new_zeros(1 + NORMS_KEPT) if known is None else known.to(norm)
    level, recent = before[0], before[1:]
    count = torch.count_nonzero(recent)
    high, usual = recent.sort(descending=True).values.gather(0, torch.stack([count // 20, count // 2]))
    is_warm = count >= (math.inf if own is None else WARM_UP)
    limit = torch.maximum(high * torch.where(is_warm, FAR, FAR_AT_FIRST), level * ABOVE_LEVEL)
    factor = torch.where((norm > limit) & (count > 0), usual / norm, 1.0)

    if own is None:
        before = torch.zeros_like(before)
    level = torch.maximum(usual * is_warm, before[0] * LEVEL_FORGETTING)
    after = torch.cat([level[None], before[2:], norm[None]])
    return factor, torch.where((norm > 0) & (norm < math.inf), after, before)


def _latest(table: Mapping[Kind, T], kind: Kind) -> T | None:
    """A new kind of turn is compared with the update's last one."""
    return next((value for (name, _), value in reversed(list(table.items())) if name == kind[0]), None)


def _terms(turn: Turn) -> str:
    listed = ", ".join(f"{term!r} {turn.read(value):.3g}" for term, value in turn.terms.items())
    return f" ({listed})" if listed else ""
