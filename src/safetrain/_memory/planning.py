"""Chooses the next plan from what an attempt measured."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from safetrain._memory import batch, tiles
from safetrain._memory.failure import went_on
from safetrain._memory.guard_state import GuardState
from safetrain._memory.options import Options, Size
from safetrain._memory.plan import Plan, finer, piece_sizes
from safetrain._memory.recompute import can_recompute
from safetrain._memory.watch import Watch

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


def after_success(
    guard: GuardState,
    plan: Plan,
    watch: Watch,
    seen: Measured,
    networks: Sequence[nn.Module],
    total: int,
    seconds: float,
) -> None:
    """A batch of `total` samples is done. Set the plan so that later calls neither fail nor do too much."""
    ladder, options = guard.ladder, guard.options
    if not watch.store.was_pressed or (plan.offload and plan.offload_bytes is None):
        if (
            ladder.failed is not None
            and watch.meter is not None
            and not ladder.on_trial
            and plan == ladder.plan
        ):
            (failed, room), ladder.failed = ladder.failed, None
            if (better := _refined(plan, seen, failed, room, total, options)) != plan:
                ladder.adjust(better)
                ladder.failed = failed, room - watch.meter.live  # the next call measures again
    elif ladder.on_trial:
        ladder.retreat(seen.count)
    else:
        usable = {
            "recompute": not guard.saw_compiled and can_recompute(networks),
            "offload": True,
            "split": not guard.steps_itself and guard.rank_sync.obstacle is None,
        }
        better = _ahead(plan, seen, [rung for rung in options.rungs if usable.get(rung)], total, options)
        if better.recompute and better.offload and guard.steps_itself:
            better = _offloading_alone(better)  # such a function gets no second try
        guard.descend(better)
        slow = " Offloading can be slower than a split: step.rehearse(batch) compares them." * better.offload
        guard.log_once(
            f"in place {better.recompute} {better.offload} {better.micro_batch is None}",
            logging.WARNING,
            f"{went_on(guard.name, watch, seconds)} From now on it runs {better.describe()}.{slow}",
        )


def after_failure(
    guard: GuardState,
    plan: Plan,
    watch: Watch | None,
    networks: Sequence[nn.Module],
    count: Callable[[], int],
    image_size: Callable[[], Size | None],
    size_to_tile: Callable[[], Size | None],
) -> Plan | None:
    """The next plan to try, or None. The batch is only measured if that is needed, since not every batch can be."""
    options, failure = guard.options, watch.failure if watch is not None else None
    # If the watch has moved every activation away in vain, no plan for the activations will do better.
    in_vain = watch and failure and watch.store.may_move and not watch.store.obstacle
    helps = torch.is_grad_enabled() and (guard.saw_compiled or not in_vain)
    has_activations = (
        watch is None or watch.saw_compiled or bool(watch.store.device and not watch.store.obstacle)
    )
    if in_vain and plan.recompute and plan.offload and not guard.saw_compiled:
        return _offloading_alone(plan)
    for rung in options.rungs:
        if rung == "recompute" and helps and can_recompute(networks):
            if (lower := replace(plan, recompute=True, recompute_bytes=None)) != plan:
                return lower
        elif rung == "offload" and helps and has_activations:
            if (lower := replace(plan, offload=True, offload_bytes=None)) != plan:
                return lower
        elif rung == "split":
            in_forward = (
                failure is not None and failure.room > 0 and failure.in_forward and not guard.steps_itself
            )
            if (fewer := _guess(plan, count(), options, in_forward=in_forward)) is not None:
                return replace(plan, micro_batch=fewer)
        elif rung == "resolution" and options.min_resolution and (full := image_size()):
            cap = plan.resolution or full
            size = min(full[0], cap[0]), min(full[1], cap[1])
            if smaller := batch.smaller(size, options.min_resolution, options.multiple_of):
                return replace(plan, resolution=smaller)
        elif rung == "tile" and (side := tiles.smaller(plan.tile, size_to_tile(), options)):
            return replace(plan, tile=side)
    return None


def _offloading_alone(plan: Plan) -> Plan:
    """This has the lowest peak. Backward rebuilds a whole stretch of activations at once, and those can't be moved."""
    return replace(plan, recompute=False, recompute_bytes=None, offload_bytes=None)


def _ahead(plan: Plan, seen: Measured, rungs: list[str], total: int, options: Options) -> Plan:
    """The attempt got through by moving more than planned. Make that room beforehand, with the first of `rungs`."""
    lacking = math.ceil((seen.moved - (plan.offload_bytes or 0)) * _MARGIN)
    # The plan moves enough, but too late: what backward rebuilds or brings back is in the way.
    if lacking <= 0:
        return _offloading_alone(plan)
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


def _guess(plan: Plan, total: int, options: Options, *, in_forward: bool) -> int | None:
    """A piece size to try after a real failure, or None if no piece can get smaller.

    A failure in forward doesn't tell how much more would have come. So the guess is a small one, which will most
    likely fit, and `_refined` then works out the right size from what it took.
    """
    if (next_size := finer(total, plan.micro_batch, options)) is None or not in_forward:
        return next_size
    failed = min(plan.micro_batch or total, total)
    small = max(failed // 16, _SAFE_PIECE if failed > _SAFE_PIECE else 2)
    return min(next_size, _piece(small, total, options))


def _refined(plan: Plan, seen: Measured, failed: Plan, room: int, total: int, options: Options) -> Plan:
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
