"""A guarded function's arguments, cut into pieces or made smaller."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._adapt.resolution import shrink, spatial_size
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
                lose(f"`{name}`", "loses what the function puts in it, since each piece gets a copy")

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

    def describe_cut(self) -> str:
        """How each argument goes to a piece."""
        piece = self.take(0, 1)
        return ", ".join(
            f"{name} is passed whole" if part is whole else f"{name} is cut along dimension {dim}"
            for (name, dim, whole), (_, _, part) in zip(self.named(), piece.named(), strict=True)
        )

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
