"""How many samples go in each piece of a batch."""

from __future__ import annotations

import itertools
import math

from safetrain._memory.options import Options

Span = tuple[int, int]
"""A piece of a batch: its first sample, and the one after its last."""


def piece_sizes(count: int, micro_batch: int | None, options: Options) -> list[int]:
    """Pieces of nearly equal size, so that none is a lone sample that BatchNorm would choke on."""
    if micro_batch is None or count <= micro_batch:
        return [count]
    group = options.batch_multiple
    groups, loose = divmod(count, group)
    wanted = math.ceil(math.ceil(count / group) / max(1, micro_batch // group))
    pieces = max(1, min(wanted, groups // math.ceil(options.min_batch / group)))
    each, extra = divmod(groups, pieces)
    sizes = [(each + (index < extra)) * group for index in range(pieces)]
    sizes[-1] += loose
    return sizes


def spans(start: int, sizes: list[int]) -> list[Span]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=start)))


def finer(count: int, micro_batch: int | None, options: Options) -> int | None:
    """The next micro-batch down, or None if no piece can get smaller.

    The batch goes into 2, 4, 7, 11, 17... pieces. Each piece costs time, so the more there are, the more it costs
    to overshoot, and the less to fail, which happens in the first one.
    """
    group, sizes = options.batch_multiple, piece_sizes(count, micro_batch, options)
    groups = min(math.ceil(count // group / (3 * len(sizes) // 2 + 1)), max(sizes) // group - 1)
    lower = max(groups, math.ceil(options.min_batch / group)) * group
    return lower if max(piece_sizes(count, lower, options)) < max(sizes) else None


def largest_piece(at_most: float, total: int, options: Options) -> int:
    """The micro-batch that cuts the batch evenly into pieces of at most this size, within the limits on pieces."""
    group = options.batch_multiple
    size = max(int(at_most) // group, math.ceil(options.min_batch / group)) * group
    return size if size >= total else max(piece_sizes(total, size, options)) // group * group
