"""Runs a function from images to images on overlapping tiles, and joins the results.

A convolution is wrong near a tile's border, where it sees padding, and right further in. So:

    for each layout, from the smallest overlap up:
        run one tile, and a slightly smaller one, to see how the results' sizes follow the input's
        join each row of tiles, and then the rows, cutting in the middle of what two neighbours share
        if the neighbours agree along every cut, that is the untiled result
    if no layout gives that, fade from each neighbour into the next, and warn

All tiles have one size, so one that is too large fails at once. They start at multiples of `align`. If the network's
stride divides that, each tile meets the same grid as the whole image, and has the same remainder at its far edges.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain import _trees
from safetrain._adapt import seams
from safetrain._adapt.batch import Batch
from safetrain._adapt.knowledge import Knowledge
from safetrain._adapt.resolution import spatial_size
from safetrain._adapt.scope import Scope
from safetrain._memory.contents import Contents
from safetrain._memory.options import Options, Size
from safetrain._out_of_memory import is_out_of_memory
from safetrain._threads import BEFORE_BACKWARD

log = logging.getLogger("safetrain")

_SHRINK = 0.7  # of a tile's side at each failure, which halves its memory
_SMALLEST = 8  # pixels. A smaller tile is all border.
_USUAL_ALIGN = 32  # Few networks halve an image more than five times.
_FIRST_OVERLAP = 4  # enough for two 3x3 convolutions. It doubles, and each failure costs about two tiles.
_NORMS = nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm

_GRADIENTS = "gradients are on, and tiles can't train. For inference, call it under torch.no_grad()"


class CannotTile(BaseException):
    """Its text says why. The function's own `except Exception` mustn't catch it."""


class _Disagreement(Exception):
    def __init__(self, gap: float) -> None:
        self.gap = gap


class Layout(NamedTuple):
    align: int
    overlap: int
    blends: bool = False
    """Whether it goes on where neighbours disagree."""


def image_size(batch: Batch) -> Size | None:
    """That of the largest image. An argument that batch_dim passes whole counts only if there is no other."""
    everything = _tensors(batch)
    for tensors in (_tensors(batch, whole=False), everything):
        if size := spatial_size(tensors) or spatial_size([t[None] for t in tensors]):
            return size
    return None


def smaller(side: int | None, full: Size | None, options: Options) -> int | None:
    """The next side of a tile, or None if it can't get smaller."""
    if full is None:
        return None
    side = min(side or max(full), max(full))
    floor = max(_SMALLEST, 2 * options.multiple_of, (options.overlap or 0) * 5 // 4 + seams.COMPARED)
    return max(floor, int(side * _SHRINK)) if side > floor else None


def _tensors(batch: Batch, *, whole: bool = True) -> list[Tensor]:
    values = [value for _, dim, value in batch.named() if whole or dim is not None]
    return [t for t in _trees.tensors(values) if t.dim() >= 2 and not isinstance(t, nn.Parameter)]


@dataclass(frozen=True)
class _Sample:
    """What the first tile shows, for one `align`."""

    window: Size
    result: Any
    scales: dict[str, tuple[Fraction, Fraction]]
    """For each image in the result, by its path, how many pixels it has for one of the input's."""


class Tiler:
    """One call of the function, in tiles of at most `side` pixels."""

    def __init__(
        self, knowledge: Knowledge, scope: Scope, function: Callable[..., Any], batch: Batch, side: int
    ) -> None:
        self._knowledge, self._scope, self._function, self._batch = knowledge, scope, function, batch
        self._side, self._full = side, image_size(batch) or (0, 0)
        self._ratios = self._find_images()
        self._norms: dict[nn.Module, set[torch.Size]] = {}
        self._reach = 0.0
        """How many pixels across one pixel of the result may depend on, as far as convolutions tell."""
        self._worst = 0.0
        self._wrote_to_arguments = False

    def _find_images(self) -> dict[int, int]:
        """The arguments to cut, by id, each with how many times smaller than the largest it is."""
        ratios, cut = {}, set(map(id, _tensors(self._batch, whole=False)))
        for tensor in _tensors(self._batch):
            height, width = tensor.shape[-2:]
            ratio = self._full[0] // max(1, height)
            is_level = tensor.dim() >= 3 and id(tensor) in cut and min(height, width) > 1
            if (height * ratio, width * ratio) == self._full and (ratio == 1 or is_level):
                ratios[id(tensor)] = ratio
        return ratios

    def run(self) -> Any:
        if max(self._full) <= self._side:
            return self._function(*self._batch.args, **self._batch.kwargs)
        before = self._scope.contents()
        with _refusing_to_train():
            result = self._search()
        self._warn(before)
        return result

    def _aligns(self) -> list[int]:
        """The likeliest first: powers of two, and then some for a stride of 3."""
        unit = math.lcm(self._knowledge.options.multiple_of, *self._ratios.values())
        usual = unit
        while 2 * usual <= min(
            _USUAL_ALIGN, self._side // 4, (self._side - (self._knowledge.options.overlap or 0)) // 2
        ):
            usual *= 2
        larger = [usual << n for n in range(1, (self._side // usual).bit_length())]
        thirds = [math.lcm(unit, 3 * max(1, usual >> n)) for n in (2, 1)]
        smaller = [usual >> n for n in range(1, (usual // unit).bit_length())]  # leave room for more overlap
        found = [usual, *(each for each in (*larger, *thirds, *smaller[:2]) if 2 * each <= self._side)]
        return list(dict.fromkeys(found))

    def _overlaps(self) -> list[int]:
        if (given := self._knowledge.options.overlap) is not None:
            return [given]
        most = self._side * 3 // 4  # Each pixel is then computed 16 times.
        # Where a mask hides the network's work, neighbours agree at any overlap. So it starts from how far the layers
        # can see. That is capped, since most of a deep network's reach is lost in rounding.
        first = max(_FIRST_OVERLAP, min(math.ceil(self._reach), self._side // 2))
        return [*(n for shift in range(32) if (n := first << shift) < most), most]

    def _search(self) -> Any:
        known = self._knowledge.layouts.get(self._side)
        fade = max(self._side // 8, min(self._side // 4, 32))  # pixels, enough to hide a seam
        gaps: dict[Layout, float] = {}
        refusal: BaseException | None = None
        for align in dict.fromkeys([*([known.align] if known else []), *self._aligns()]):
            try:
                sample = self._sample(align)
            except _Unfit as unfit:
                refusal = refusal or unfit.error
                continue
            if known and known.blends and known.align == align:
                return self._lay(sample, known)
            if self._mixing_layer() is not None:
                overlap = self._knowledge.options.overlap
                return self._lay(sample, Layout(align, fade if overlap is None else overlap, True))
            tried = set()
            for overlap in self._overlaps():
                layout = Layout(align, overlap)
                if (steps := self._steps(sample, layout)) in tried or (known and overlap < known.overlap):
                    continue
                tried.add(steps)
                try:
                    return self._lay(sample, layout)
                except _Disagreement as found:
                    gaps[layout] = found.gap
        if not gaps:
            assert refusal is not None
            raise refusal
        # More overlap costs time, so it has to bring the neighbours closer.
        align, overlap, _ = next(each for each, gap in gaps.items() if gap <= 4 * min(gaps.values()))
        if self._knowledge.options.overlap is None:
            overlap = max(overlap, fade)
        return self._lay(self._sample(align), Layout(align, overlap, True))

    def _sample(self, align: int) -> _Sample:
        height, width = (
            side if side <= self._side else self._side - (self._side - side) % align for side in self._full
        )
        window = height, width
        less = [align * (side < whole) for side, whole in zip(window, self._full, strict=True)]
        if min(window[0] - less[0], window[1] - less[1]) < 1:
            raise _Unfit(CannotTile(f"tiles of {self._side} pixels are too small for its arguments"))
        try:
            with self._noting_layers(width):  # A CUDA graph returns the same memory every time.
                result = _trees.map_tensors(torch.clone, self._call(0, 0, window))
            with self._noting_layers(width - less[1]):
                other = dict(_trees.named_leaves(self._call(0, 0, (height - less[0], width - less[1]))))
        except (RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            error.add_note("If a tile's sides must be multiples of some number, pass that as multiple_of.")
            raise _Unfit(error) from None
        scales = {}
        for path, value in _trees.named_leaves(result):
            if not seams.is_same(value, other.get(path)):
                scales[path] = _scale(path, value, other.get(path), window, less)
        if not scales:
            raise CannotTile("it returns no image whose size follows the input's")
        return _Sample(window, result, scales)

    @contextmanager
    def _noting_layers(self, width: int) -> Iterator[None]:
        def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
            if args and (layer.training or getattr(layer, "running_mean", None) is None):
                self._norms.setdefault(layer, set()).add(args[0].shape)

        def add_reach(layer: Any, args: tuple[Any, ...]) -> None:
            if args and args[0].shape[-1]:
                span = max((k - 1) * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True))
                self._reach += span * width / args[0].shape[-1]

        self._reach = 0.0
        with ExitStack() as stack:
            for layer in self._scope.layers:
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    stack.enter_context(layer.register_forward_pre_hook(add_reach))
                if isinstance(layer, _NORMS):
                    stack.enter_context(layer.register_forward_pre_hook(note))
            yield

    def _mixing_layer(self) -> nn.Module | None:
        """One that takes statistics over a tile. Neighbours may agree all the same, where a mask hides its work."""
        return next((layer for layer, shapes in self._norms.items() if len(shapes) > 1), None)

    def _steps(self, sample: _Sample, layout: Layout) -> tuple[int, ...]:
        """From one tile's start to the next, down and across."""
        steps = []
        for axis, side in enumerate(sample.window):
            room = min(
                math.floor((value.shape[axis - 2] - seams.COMPARED) / sample.scales[path][axis])
                for path, value in _trees.named_leaves(sample.result)
                if path in sample.scales
            )
            steps.append(max(1, (min(side, room) - layout.overlap) // layout.align) * layout.align)
        return tuple(steps)

    def _call(self, top: int, left: int, window: Size) -> Any:
        cuts: dict[int, Tensor] = {}

        def cut(tensor: Tensor) -> Tensor:
            if (n := self._ratios.get(id(tensor))) is None:
                return tensor
            if id(tensor) not in cuts:  # A copy, since models call `.view` on their input, or write to it.
                part = tensor[..., top // n : (top + window[0]) // n, left // n : (left + window[1]) // n]
                cuts[id(tensor)] = part.clone()
            return cuts[id(tensor)]

        args, kwargs = _trees.map_tensors(cut, (self._batch.args, self._batch.kwargs))
        versions = [(t, t._version) for t in cuts.values() if not t.is_inference()]
        result = self._function(*args, **kwargs)
        self._wrote_to_arguments |= any(t._version != version for t, version in versions)
        if any(t.grad_fn is not None for t in _trees.tensors(result)):
            raise CannotTile(_GRADIENTS)
        return result

    def _lay(self, sample: _Sample, layout: Layout) -> Any:
        first = dict(_trees.named_leaves(sample.result))
        tops, lefts = (
            [*range(0, whole - side, step), whole - side]
            for whole, side, step in zip(self._full, sample.window, self._steps(sample, layout), strict=True)
        )

        def tile(top: int, left: int) -> dict[str, Tensor]:
            found = dict(_trees.named_leaves(self._call(top, left, sample.window))) if top or left else first
            for path, value in first.items():
                if path not in sample.scales and not seams.is_same(value, found.get(path)):
                    raise _not_an_image(path, value)
                if getattr(found.get(path), "shape", None) != getattr(value, "shape", None):
                    raise _not_an_image(path, value)
            log.debug(
                "Tile %d of %d", tops.index(top) * len(lefts) + lefts.index(left) + 1, len(tops) * len(lefts)
            )
            return {path: found[path] for path in sample.scales}

        def row(top: int) -> dict[str, Tensor]:
            return self._join(lefts, lambda left: tile(top, left), -1, sample, layout)

        self._worst = 0.0
        whole = self._join(tops, row, -2, sample, layout)
        self._knowledge.layouts[self._side] = layout
        joined = {id(first[path]): image for path, image in whole.items()}
        return _trees.map_tensors(lambda t: joined.get(id(t), t), sample.result)

    def _join(
        self,
        starts: list[int],
        make: Callable[[int], dict[str, Tensor]],
        dim: int,
        sample: _Sample,
        layout: Layout,
    ) -> dict[str, Tensor]:
        """Tiles into a row, or rows into the whole. Only one part is alive at a time."""
        if len(starts) == 1:
            return make(0)
        joined: dict[str, Tensor] = {}
        for before, start in zip([0, *starts], starts, strict=False):
            for path, part in make(start).items():
                scale, length = sample.scales[path][dim], part.shape[dim]
                if not start:
                    shape = list(part.shape)
                    shape[dim] += int(starts[-1] * scale)
                    # Not `empty`, which a CPU wouldn't count until it is used.
                    joined[path] = part.new_zeros(shape)
                place = joined[path].narrow(dim, int(start * scale), length)
                shared = length - int((start - before) * scale) if start else 0
                if start and shared < 1:
                    raise CannotTile(f"tiles of {self._side} pixels are too small to overlap")
                gap = seams.join(place, part, dim, shared)
                if gap and not layout.blends:
                    raise _Disagreement(gap)
                self._worst = max(self._worst, gap)
            del part
        return joined

    def _warn(self, before: Contents) -> None:
        knowledge = self._knowledge
        head = f"{knowledge.name} runs in tiles of up to {self._side} pixels to fit in memory"
        cause = None
        if (layer := self._mixing_layer()) is not None:
            cause = (
                f"its {type(layer).__name__} takes statistics over each tile, and not over the whole image"
            )
            if getattr(layer, "running_mean", None) is not None:
                cause += ". Call .eval() on the network"
        elif self._worst:
            cause = (
                f"neighbouring tiles differ by up to {self._worst:.2g} of the largest value. It may use the whole "
                "image's statistics, random numbers, or pixels further away than the tiles overlap"
            )
            if knowledge.options.overlap is not None:
                cause += ". Raise overlap=, or leave it out"
            cause += ". If the network's total stride isn't a small power of two, pass it as multiple_of"
        if cause is not None:
            knowledge.findings.say(
                "tiles differ",
                f"{head}. They are blended, and the result differs from the untiled one, because {cause}.",
            )
        names = [f"`{name}`" for name, _ in before.changes()]
        if names := names + ["an argument, of which each tile gets a copy"] * self._wrote_to_arguments:
            knowledge.findings.say(
                "tiles change state",
                f"{head}, and each tile changes {', '.join(names)}. Return the image, and keep, count or change "
                "things outside the guarded function.",
            )


class _Unfit(Exception):
    """Tiles of this size don't suit the function. Those of another `align` may."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _not_an_image(path: str, value: Any) -> CannotTile:
    what = (
        f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
    return CannotTile(
        f"the result{path} is {what} for one tile, and not an image (..., height, width) whose size follows the "
        "input's. Return only images, and compute the rest outside the guarded function"
    )


def _scale(path: str, one: Any, other: Any, window: Size, less: Sequence[int]) -> tuple[Fraction, Fraction]:
    """`one` came from a window, and `other` from one that is `less` smaller. Sizes alone would mislead, by rounding."""
    if not all(
        isinstance(t, Tensor) and t.dim() >= 2 and t.shape[:-2] == one.shape[:-2] for t in (one, other)
    ):
        raise _not_an_image(path, one)
    scales = []
    for dim in (-2, -1):
        scale = Fraction(one.shape[dim] - other.shape[dim], less[dim]) if less[dim] else Fraction(1)
        # An `align` that the stride doesn't divide gives fractions such as 11/32.
        is_simple = scale.numerator == 1 or scale.denominator <= 4 or one.shape[dim] == window[dim] * scale
        # Rounding can add a part of one stride to a result, and no more.
        if (
            scale <= 0
            or not is_simple
            or (less[dim] and one.shape[dim] >= (window[dim] + less[dim]) * scale + 1)
        ):
            raise _Unfit(_not_an_image(path, one))
        scales.append(scale)
    return scales[0], scales[1]


@contextmanager
def _refusing_to_train() -> Iterator[None]:
    """The function may turn gradients off itself, so this waits for it to use them."""

    def refuse(_: object) -> None:
        raise CannotTile(_GRADIENTS)

    with (
        torch.autograd.graph.saved_tensors_hooks(refuse, lambda saved: saved),
        BEFORE_BACKWARD.holding(refuse),
    ):
        yield
