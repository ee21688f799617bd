"""A guarded function's arguments, cut into pieces or made smaller."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._errors import UsageError
from safetrain._memory.options import Options, Size

FEW = 4  # so many numbers are as likely to be a size, or a few losses, as one for each sample


def length(value: Any, dim: int) -> int | None:
    """The size of a tensor or array along the batch's dimension."""
    shape = value.shape
    return shape[dim] if -len(shape) <= dim < len(shape) else None


def is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__") and getattr(value, "ndim", 0) > 0


def is_list_of_samples(value: object, count: int, dim: int) -> bool:
    """Whether this has one item a sample, like file names. `[images, labels]` hasn't, even in a batch of two."""
    if not isinstance(value, list | tuple) or len(value) != count:
        return False
    # Names come as tuples from `zip(*samples)`. Any other tuple is a record, such as a size or some loss weights.
    if isinstance(value, tuple) and not all(isinstance(item, str) for item in value):
        return False
    if any(isinstance(item, nn.Module | nn.Parameter | Optimizer) for item in value):
        return False
    inside = [tensor for tensor in _trees.tensors(value) if tensor.dim()]
    return not inside or any(length(tensor, dim) != count for tensor in inside)


def _is_numbers(value: object) -> bool:
    """Whether this is a list or a plain tuple of single numbers."""
    return (isinstance(value, list) or type(value) is tuple) and all(
        isinstance(item, Real) or (isinstance(item, Tensor) and not item.dim()) for item in value
    )


class Batch:
    def __init__(
        self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> None:
        self.args, self.kwargs = args, kwargs
        self._signature, self._options = signature, options

    @cached_property
    def _dims(self) -> list[tuple[str, int | None]]:
        """The name and the batch dimension of each argument, the positional ones first."""
        parameters = self._signature.parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        names = (names + [rest] * len(self.args))[: len(self.args)]
        return [(name, self._options.dim_of(name)) for name in (*names, *self.kwargs)]

    def named(self) -> Iterator[tuple[str, int | None, Any]]:
        for (name, dim), value in zip(self._dims, (*self.args, *self.kwargs.values()), strict=True):
            yield name, dim, value

    def by_name(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, _, value in self.named()]

    @contextmanager
    def writing_back(
        self, part: Batch, span: tuple[int, int], lose: Callable[[str, str], None]
    ) -> Iterator[None]:
        """A piece's tensors are views where they can be. What the function writes to the others is copied back.

        Its containers are copies too. If it changes one, `lose` is told that argument's name.
        """
        copies, containers = [], []
        for (name, dim, whole), (_, _, value) in zip(self.named(), part.named(), strict=True):
            if value is whole or dim is None:
                continue
            wholes = _trees.tensors(whole)
            if len(wholes) == len(pieces := _trees.tensors(value)):
                pairs = (
                    (a, b) for a, b in zip(wholes, pieces, strict=True) if b is not a and not b.is_inference()
                )
                copies += [(a, b, dim, b._version) for a, b in pairs if b._base is None and not b.is_sparse]
            own = {id(each) for each, _ in _trees.walk(whole)}
            containers += [
                (name, each, items) for each, items in _trees.walk(value) if items and id(each) not in own
            ]
        yield
        for whole, copy, dim, version in copies:
            if copy._version != version:
                whole.detach().narrow(dim, span[0], span[1] - span[0]).copy_(copy.detach())
        for name, container, items in containers:
            now = _trees.children(container) or {}
            if any(items.get(key, items) is not value for key, value in now.items()):
                lose(name, "loses what the function puts in it, since each piece gets a copy")

    def _with(self, values: list[Any]) -> Batch:
        args, keywords = tuple(values[: len(self.args)]), values[len(self.args) :]
        return Batch(self._signature, args, dict(zip(self.kwargs, keywords, strict=True)), self._options)

    @cached_property
    def size(self) -> int:
        """The number of samples. 1 if the arguments hold no batch."""
        found = [
            entry
            for name, dim, value in self.named()
            if dim is not None
            for entry in _lengths(name, value, dim)
        ]
        count = next(
            (size for _, size, _ in sorted(found, key=lambda entry: entry[2]) if size is not None), 1
        )
        odd = [
            entry
            for name, dim, value in self.named()
            if dim is not None
            for entry in _lengths(name, value, dim, count)
            if entry[2] <= _IN_A_LIST and entry[1] != count
        ]
        if odd:
            sizes = ", ".join(
                f"{path} has {size or 'none'}" for path, size, rank in found[:8] if rank <= _IN_A_LIST
            )
            name = odd[0][0].partition("[")[0]
            raise UsageError(
                f"oom_guard needs to split this batch, but can't tell how many samples it holds: {sizes}. Say where "
                f"each argument has its samples, with None for one to pass whole: batch_dim={{{name!r}: None}}."
            )
        return count

    def doubt(self) -> tuple[str, bool] | None:
        """An argument with as many numbers as the batch has samples, if that may be chance, and whether it is split."""
        named = self._options.batch_dim if isinstance(self._options.batch_dim, Mapping) else ()
        for name, dim, value in self.named():
            for item, _ in _trees.walk(value) if dim is not None else ():
                if not _is_numbers(item) or len(item) != self.size:
                    continue
                if isinstance(item, tuple) and self.size > FEW:
                    return name, False
                if isinstance(item, list) and self.size < FEW and item is value and name not in named:
                    return name, True
        return None

    def dims(self) -> list[int]:
        """The dimensions in which the arguments' tensors have their samples, in the arguments' order."""
        found = [dim for _, dim, value in self.named() if dim is not None and _trees.tensors(value)]
        return list(dict.fromkeys(found))

    def take(self, start: int, stop: int) -> Batch:
        return self._with(
            [
                value if dim is None else _take(value, dim, self.size, start, stop)
                for _, dim, value in self.named()
            ]
        )

    def _images(self) -> list[Tensor]:
        # An argument that isn't split may still line up with the images, as a fixed mask does.
        return [t for t in _trees.tensors((self.args, self.kwargs)) if not isinstance(t, nn.Parameter)]

    def spatial_size(self) -> Size | None:
        return spatial_size(self._images())

    def shrunk(self, size: Size, window: tuple[float, float], *, held: bool) -> Batch:
        """At this size. In a `hold`, what the caller carries from earlier calls is that small already."""
        how, full = self._options.shrink, self.spatial_size()
        if full is None or (size := (min(size[0], full[0]), min(size[1], full[1]))) == full:
            return self
        if callable(how):
            bound = self._signature.bind(*self.args, **self.kwargs)
            args = how(bound.args, size)
            if not isinstance(args, tuple | list) or len(args) != len(bound.args):
                raise UsageError(
                    f"oom_guard: shrink must return a tuple of the {len(bound.args)} arguments it got."
                )
            return Batch(self._signature, tuple(args), bound.kwargs, self._options)
        images = [image for image in self._images() if not (held and _is_carried(image, size))]
        smaller = dict(zip(map(id, images), shrink(images, size, how, window), strict=True))
        return self._with(
            [_trees.map_tensors(lambda t: smaller.get(id(t), t), value) for *_, value in self.named()]
        )


def _is_carried(tensor: Tensor, size: Size) -> bool:
    """Whether it has this size, or is a level of a pyramid that starts there."""
    height, width = tensor.shape[-2:] if tensor.dim() >= 3 else (0, 0)
    return height > 0 and size[0] % height == 0 and height * size[1] == width * size[0]


# How much a length says about the batch's, the surest first.
_TENSOR, _IN_A_LIST, _ARRAY, _LIST = range(4)


def _lengths(
    path: str, value: Any, dim: int, count: int | None = None, rank: int = _TENSOR
) -> Iterator[tuple[str, int | None, int]]:
    """Where a batch could be, how long it is there, and how sure that is. Lists of `count` samples are left out."""
    if isinstance(value, Tensor):
        if value.dim() and not isinstance(value, nn.Parameter):
            yield path, length(value, dim), rank
    elif is_array(value):
        yield path, length(value, dim), _ARRAY
    elif count is None or not is_list_of_samples(value, count, dim):
        if isinstance(value, list):
            rank = _IN_A_LIST
            yield path, len(value) or None, _LIST
        for key, item in (_trees.children(value) or {}).items():
            yield from _lengths(f"{path}[{key!r}]", item, dim, count, rank)


def _take(value: Any, dim: int, count: int, start: int, stop: int) -> Any:
    if isinstance(value, Tensor):
        if not value.dim() or isinstance(value, nn.Parameter):
            return value
        if value.is_sparse:
            return value.narrow_copy(dim, start, stop - start)
        piece = value.narrow(dim, start, stop - start)
        return piece.contiguous() if value.is_contiguous() else piece  # models call `.view` on their input
    if is_array(value):
        return value.take(range(start, stop), dim) if length(value, dim) == count else value
    if is_list_of_samples(value, count, dim):
        return value[start:stop]
    items = _trees.children(value)
    if not items:
        return value
    return _trees.replace(value, {key: _take(item, dim, count, start, stop) for key, item in items.items()})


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
