"""Puts the results of a batch's pieces together."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain import _trees
from safetrain._adapt.batch import FEW, is_array, is_list_of_samples, length
from safetrain._memory.options import Options
from safetrain._step.report import StepReport, add_losses, weighted

Parts = Sequence[tuple[Any, int]]  # each piece's result, and its number of samples
Path = tuple[Any, ...]  # the keys that lead to a part of a result

_MOST = 4  # counts of samples, and levels of nesting, for which shapes are remembered


def copied(result: Any) -> Any:
    """A result that can wait while the function runs again. A CUDA graph returns the same memory every time."""
    return _trees.map_tensors(lambda t: t if t.is_cpu or isinstance(t, Parameter) else t.clone(), result)


class Shapes:
    """The shapes that a function's results have had. Pieces of two samples can't tell two losses from two scores."""

    def __init__(self) -> None:
        self.by_count: dict[int, dict[Path, Sequence[int]]] = {}
        self.stacked: set[int] = set()
        """The lengths of the vectors that a piece was seen to build from single numbers."""

    def note(self, result: Any, count: int) -> None:
        if count not in self.by_count and len(self.by_count) < _MOST:
            self.by_count[count] = dict(_shapes(result, ()))

    def is_fixed(self, path: Path, dim: int, count: int) -> bool | None:
        """Whether a length of `count` stays so for another number of samples. None if that hasn't been seen."""
        others = [
            shapes[path] for other, shapes in self.by_count.items() if other != count and path in shapes
        ]
        return all(-len(s) <= dim < len(s) and s[dim] == count for s in others) if others else None


def _shapes(value: Any, path: Path) -> Iterator[tuple[Path, Sequence[int]]]:
    if isinstance(value, Tensor) or is_array(value):
        if not getattr(value, "is_nested", False):
            yield path, value.shape
        return
    if isinstance(value, list | tuple):
        yield path, (len(value),)
    if len(path) < _MOST and len(items := _trees.children(value) or {}) <= 64:
        for key, item in items.items():
            yield from _shapes(item, (*path, key))


def _name(path: Path) -> str:
    return "the result" + "".join(f"[{key!r}]" for key in path)


class Merger:
    def __init__(
        self, options: Options, dims: Sequence[int], shapes: Shapes, unsure: Callable[[str], None]
    ) -> None:
        """`dims` are where the arguments have their samples. `unsure` is told of a result that is in doubt."""
        self._shapes = shapes
        self._given, self._dims = dims, list(dict.fromkeys([*dims, 0]))
        self._mean = options.reduction == "mean"
        self._unsure = unsure
        self.how: dict[Path, str] = {}
        """How each part of the result was merged, in words."""

    def describe(self) -> str:
        named = [f"{_name(path)} is {how}" for path, how in self.how.items()]
        return ", ".join(named[:8] + (["and so on"] if len(named) > 8 else []))

    def concatenated(self) -> tuple[str, ...]:
        return tuple(_name(path) for path, how in self.how.items() if how == "concatenated")

    def merge(self, parts: Parts, path: Path = ()) -> Any:
        for result, count in () if path else parts:
            self._shapes.note(result, count)
        parts = [(value, count) for value, count in parts if value is not None]
        if len(parts) < 2:
            return parts[0][0] if parts else None
        values = [value for value, _ in parts]
        last = values[-1]
        self.how[path] = "averaged" if self._mean else "added up"
        if isinstance(last, StepReport):
            return self._reports(parts)
        if isinstance(last, bool):
            self.how[path] = "true if it is for any piece"
            return any(values)
        if isinstance(last, Tensor) and all(isinstance(value, Tensor) for value in values):
            return self._tensors(parts, path)
        if is_array(last):
            # They may hold strings.
            if all(len(value) == count for value, count in parts) and self._has_samples(parts, path, 0):
                self.how[path] = "concatenated"
                return sys.modules["numpy"].concatenate(values)
            return self._tensors([(torch.from_numpy(v.copy()), n) for v, n in parts], path).numpy()
        if hasattr(last, "__array_interface__") and not isinstance(last, Real) and hasattr(last, "item"):
            return sys.modules["numpy"].asarray(self.merge([(v.item(), n) for v, n in parts], (*path, 0)))
        if all(isinstance(value, Integral) for value in values):
            self.how[path] = "added up"
            if len(set(values)) == 1 and last not in (0, 1) and any(last % count for _, count in parts):
                self._unsure(f"the number {last} for every piece. Whole numbers are added up, like counts")
            return sum(values)
        if all(isinstance(value, Real | Tensor) for value in values):
            return self._average(parts)
        self.how[path] = "taken from the last piece"
        # An argument that was passed whole has been returned.
        if isinstance(last, tuple | list) and all(value is last for value in values):
            return last
        samples = all(is_list_of_samples(value, count, self._dims[0]) for value, count in parts)
        samples = samples and self._has_samples(parts, path, 0)
        if samples or (isinstance(last, list) and len(set(map(len, values))) > 1):
            self.how[path] = "concatenated"
            return type(last)(item for value in values for item in value)
        if _trees.children(last) is None:
            if hasattr(last, "__dict__") and any(value is not last for value in values):
                self._unsure(
                    f"a {type(last).__name__}, which it can't look into, so only the last piece's is kept"
                )
            return last
        del self.how[path]
        items = [(_trees.children(value) or {}, count) for value, count in parts]
        keys = dict.fromkeys(key for each, _ in items for key in each)
        return _trees.rebuild(
            last, {key: self.merge([(each.get(key), n) for each, n in items], (*path, key)) for key in keys}
        )

    def _has_samples(self, parts: Parts, path: Path, dim: int) -> bool:
        """Whether it is more than chance that each part is as long as its piece."""
        last, count = parts[-1]
        if any(other != count for _, other in parts):
            return True
        if (fixed := self._shapes.is_fixed(path, dim, count)) is not None:
            return not fixed
        if isinstance(last, tuple):  # of names
            return True
        if isinstance(last, list):
            if 1 < count <= FEW and all(isinstance(item, Tensor) and not item.dim() for item in last):
                self._unsure(
                    f"a list of {count} scalars for each piece of {count} samples, so they are averaged. Return losses "
                    "in a tuple or a dict"
                )
                return False
            doubtful = all(isinstance(item, float) for item in last)
        else:
            doubtful = last.ndim == 1 and count in self._shapes.stacked
        if doubtful and 1 < count <= FEW:
            self._unsure(
                f"{count} numbers for each piece of {count} samples, so they are concatenated. To have them averaged, "
                "return each on its own in a tuple or a dict"
            )
        return True

    def _average(self, parts: Parts) -> Any:
        total = sum(count for _, count in parts)
        return sum(value * (count / total) if self._mean else value for value, count in parts)

    def _tensors(self, parts: Parts, path: Path) -> Tensor:
        values = [value for value, _ in parts]
        first = values[0]
        fitting = [
            dim
            for dim in self._dims
            if all(length(value, dim) == count for value, count in parts)
            and self._has_samples(parts, path, dim)
        ]
        if fitting:
            self.how[path] = "concatenated"
            if len({dim % first.dim() for dim in fitting if dim in self._given}) > 1:
                self._unsure(
                    f"a tensor of shape {tuple(first.shape)}, whose samples it takes to be in dimension {fitting[0]}"
                )
            return torch.cat(values, fitting[0])
        if uneven := [dim for dim in range(first.dim()) if len({length(value, dim) for value in values}) > 1]:
            return torch.cat(values, uneven[0])
        if first.dtype is torch.bool:
            return torch.stack(values).any(0)
        if first.numel() > 1 and not all(torch.equal(first, value) for value in values):
            self._unsure(
                f"a tensor of shape {tuple(first.shape)} with no batch dimension, so it is merged like a scalar"
            )
        return (
            self._average(parts)
            if first.is_floating_point() or first.is_complex()
            else sum(values[1:], first)
        )

    def _reports(self, parts: Parts) -> StepReport:
        reports = [report for report, _ in parts]
        total = sum(count for _, count in parts)
        merged = StepReport()
        for report, count in parts:
            # A piece without some loss added nothing to its gradient either.
            add_losses(merged, weighted(report, count / total if self._mean else 1))
            merged.grad_norms.update(report.grad_norms)  # the last piece's is that of the whole batch
        merged.stepped = tuple(dict.fromkeys(name for report in reports for name in report.stepped))
        merged.skipped = tuple(dict.fromkeys(name for report in reports for name in report.skipped))
        return merged
