"""Chooses the next plan from what an attempt measured."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from safetrain._memory.ladder import Plan, finer, piece_sizes
from safetrain._memory.options import Options

# Measurements are of tensors, and leave out the allocator's rounding and the kernels' scratch space.
_MARGIN = 1.05
_SAFE_PIECE = 8  # a guess goes no lower, since BatchNorm's statistics get rough


@dataclass(frozen=True)
class Measured:
    """What one watched attempt showed, in bytes."""

    peak: int
    """Of the tensors that it made."""
    moved: int
    """The most that was away at once."""
    dropped: int
    """The most that recomputing saved at once."""
    count: int
    """The samples in its largest piece."""


def ahead(plan: Plan, seen: Measured, rungs: list[str], total: int, options: Options) -> Plan:
    """The attempt got through by moving more than planned. Make that room beforehand, with the first of `rungs`."""
    lacking = math.ceil((seen.moved - (plan.offload_bytes or 0)) * _MARGIN)
    if (
        lacking <= 0
    ):  # the plan moves enough, but too late: what backward rebuilds or brings back is in the way
        return replace(plan, recompute=False, recompute_bytes=None, offload_bytes=None)
    for rung in rungs:
        if rung == "recompute" and not (plan.recompute and plan.recompute_bytes is None):
            if not plan.recompute or seen.dropped >= (plan.recompute_bytes or 0):
                return replace(plan, recompute=True, recompute_bytes=seen.dropped + lacking)
            plan = replace(plan, recompute_bytes=None)  # it drops all that it can
        elif rung == "offload":
            return replace(plan, offload=True, offload_bytes=seen.moved)
        elif rung == "split" and seen.peak:
            size = _piece(seen.count * seen.peak / (seen.peak + lacking), total, options)
            if size < seen.count:
                return replace(plan, micro_batch=size)
    return plan


def guess(plan: Plan, total: int, options: Options, *, in_forward: bool) -> int | None:
    """A piece size to try after a real failure, or None if no piece can get smaller.

    A failure in forward doesn't tell how much more would have come. So the guess is a small one, which will most
    likely fit, and `refined` then works out the right size from what it took.
    """
    if (next_size := finer(total, plan.micro_batch, options)) is None or not in_forward:
        return next_size
    failed = min(plan.micro_batch or total, total)
    small = max(failed // 16, _SAFE_PIECE if failed > _SAFE_PIECE else 2)
    return min(next_size, _piece(small, total, options))


def refined(plan: Plan, seen: Measured, failed: Plan, room: int, total: int, options: Options) -> Plan:
    """`failed` ran out of `room`, and `plan` then fitted. Go back up as far as the measurements allow."""
    if plan.micro_batch != failed.micro_batch and seen.peak and plan.micro_batch is not None:
        size = _piece(seen.count * room / (seen.peak * _MARGIN), total, options)
        ceiling = finer(total, failed.micro_batch, options) or 0
        if plan.micro_batch < size < min(failed.micro_batch or total, total):
            return replace(plan, micro_batch=size if failed.micro_batch else min(size, ceiling))
    elif plan.recompute and plan.recompute_bytes is None and not failed.recompute:
        # Without recomputing, the peak would be this much at most.
        needed = math.ceil((seen.peak + seen.dropped) * _MARGIN - room)
        if 0 < needed < seen.dropped:
            return replace(plan, recompute_bytes=needed)
    return plan


def _piece(at_most: float, total: int, options: Options) -> int:
    """The size of the largest piece when the batch is cut evenly, within the limits on pieces."""
    group = options.batch_multiple
    size = max(int(at_most) // group, math.ceil(options.min_batch / group)) * group
    return max(
        size if size >= total else 0, math.ceil(max(piece_sizes(total, size, options)) // group) * group
    )
