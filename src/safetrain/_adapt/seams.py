"""Where two tiles meet: whether they agree, and how they are joined."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

COMPARED = 2  # pixels along a cut, one on each side of it


def _is_close(gap: float, dtype: torch.dtype) -> bool:
    """Within rounding: about 1e-5 of the largest value in float32."""
    return gap <= (torch.finfo(dtype).eps ** 0.7 if dtype.is_floating_point or dtype.is_complex else 0)


def _gap(one: Tensor, other: Tensor) -> float:
    """The largest difference, as a share of the largest value."""
    wide = torch.promote_types(one.dtype, torch.float32)
    one, other = one.to(wide), other.to(wide)
    if not torch.equal(one.isnan(), other.isnan()):
        return 1.0
    if not (one.numel() and (apart := float((one - other).abs().nan_to_num(0, 0).max()))):
        return 0.0
    return apart / float(torch.maximum(one.abs(), other.abs()).nan_to_num(0, 0).max())


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and _is_close(_gap(one, other), one.dtype)
    return one is other or (isinstance(one, str | int | float) and one == other)


def join(place: Tensor, part: Tensor, dim: int, shared: int) -> float:
    """Write `part` to `place`, whose first `shared` pixels along `dim` hold its neighbour's.

    Returns 0 if the two agree in the middle of those, and are cut there. Otherwise it returns their gap, and one
    fades into the other.
    """
    count = min(shared, COMPARED)
    gap = _gap(*(each.narrow(dim, (shared - count) // 2, count) for each in (place, part)))
    gap, kept = 0.0 if _is_close(gap, part.dtype) else gap, shared // 2
    if gap and part.is_floating_point():  # A blend of two class numbers is neither.
        start = shared // 8  # The outermost pixels have seen the most padding.
        count, kept = shared - 2 * start, shared - start
        ramp = torch.linspace(0, 1, count + 2, dtype=part.dtype, device=part.device)[1:-1]
        place.narrow(dim, start, count).lerp_(
            part.narrow(dim, start, count), ramp if dim == -1 else ramp[:, None]
        )
    rest = part.shape[dim] - kept
    place.narrow(dim, kept, rest).copy_(part.narrow(dim, kept, rest))
    return gap
