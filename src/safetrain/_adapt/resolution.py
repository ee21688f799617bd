"""Makes a batch's images smaller, by cropping or resizing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from safetrain._errors import UsageError
from safetrain._memory.options import Size

_STEP = 0.75  # of each side, which nearly halves the activations


def spatial_size(tensors: Sequence[Tensor]) -> Size | None:
    """The largest height and width among images (N, C, H, W) and videos (N, T, C, H, W)."""
    return max((_size(tensor) for tensor in tensors if _is_image(tensor)), key=math.prod, default=None)


def smaller(size: Size, min_resolution: int | Size, multiple_of: int) -> Size | None:
    """The next size down, or None at the floor. Both sides shrink alike until one of them gets there."""
    floors = (min_resolution, min_resolution) if isinstance(min_resolution, int) else min_resolution

    def lower(side: int, floor: int) -> int:
        multiples = max(int(side * _STEP) // multiple_of, math.ceil(floor / multiple_of))
        return min(side, multiples * multiple_of)

    result = lower(size[0], floors[0]), lower(size[1], floors[1])
    return None if result == tuple(size) else result


def shrink(
    tensors: Sequence[Tensor], size: Size, how: Literal["crop", "resize"], window: tuple[float, float]
) -> list[Tensor]:
    """Bring every tensor of the largest spatial size down to `size`, and pass the others through.

    `window` places a crop, as fractions of the room above it and to its left. A side is never enlarged.
    """
    full = spatial_size(tensors)
    if full is None or (size := (min(size[0], full[0]), min(size[1], full[1]))) == full:
        return list(tensors)
    _require_one_size(tensors, full)
    return [
        (_crop(tensor, size, window) if how == "crop" else _laid_out_like(tensor, _resize(tensor, size)))
        if tensor.dim() >= 3 and _size(tensor) == full
        else tensor
        for tensor in tensors
    ]


def _size(tensor: Tensor) -> Size:
    return tensor.shape[-2], tensor.shape[-1]


def _is_image(tensor: Tensor) -> bool:
    """Noise shaped (N, Z, 1, 1) isn't one."""
    return tensor.dim() >= 4 and math.prod(_size(tensor)) > 1


def _require_one_size(tensors: Sequence[Tensor], full: Size) -> None:
    for tensor in tensors:
        # With three dimensions it may be a label map or a sequence. Only a map has the image's proportions.
        is_map = tensor.dim() == 3 and min(_size(tensor)) > 1 and _is_fraction(_size(tensor), full)
        if (is_map or _is_image(tensor)) and _size(tensor) != full:
            raise UsageError(
                f"oom_guard can't shrink a batch that holds both {full[0]}x{full[1]} images "
                f"and a tensor of shape {list(tensor.shape)}: it can't tell how they line up. Pass "
                "`shrink=lambda args, size: ...`, which returns the args at size = (height, width)."
            )


def _is_fraction(size: Size, full: Size) -> bool:
    return full[0] % size[0] == 0 and size[0] * full[1] == size[1] * full[0]


def _crop(tensor: Tensor, size: Size, window: tuple[float, float]) -> Tensor:
    for dim, side, fraction in zip((-2, -1), size, window, strict=True):
        spare = tensor.shape[dim] - side
        tensor = tensor.narrow(dim, min(spare, int(fraction * (spare + 1))), side)
    return tensor.clone()  # models call `.view` on their input


def _laid_out_like(original: Tensor, tensor: Tensor) -> Tensor:
    if not original.is_contiguous() and original.is_contiguous(memory_format=torch.channels_last):
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor


def _resize(tensor: Tensor, size: Size) -> Tensor:
    if tensor.is_complex():
        return torch.complex(_blend(tensor.real, size), _blend(tensor.imag, size))
    # Masks and label maps are often stored as floats.
    if tensor.is_floating_point() and not torch.equal(tensor, tensor.round()):
        return _blend(tensor, size)
    for dim, side in zip((-2, -1), size, strict=True):
        centres = (2 * torch.arange(side, device=tensor.device) + 1) * tensor.shape[dim] // (2 * side)
        tensor = tensor.index_select(dim, centres)
    return tensor


def _blend(tensor: Tensor, size: Size) -> Tensor:
    planes = tensor.reshape(-1, 1, *_size(tensor)).to(torch.promote_types(tensor.dtype, torch.float32))
    blended = F.interpolate(planes, size, mode="bilinear", antialias=True)
    # Rounding can take a value just past 1, which binary cross-entropy refuses.
    low, high = planes.detach().amin((2, 3), keepdim=True), planes.detach().amax((2, 3), keepdim=True)
    return blended.clamp(low, high).reshape(*tensor.shape[:-2], *size).to(tensor.dtype)
