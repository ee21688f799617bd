"""Puts the results of a batch's pieces together."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from safetrain._memory import trees
from safetrain._memory.batch import is_array, is_list_of_samples, is_numbers, length
from safetrain._memory.options import Options
from safetrain._step.report import StepReport

Parts = Sequence[tuple[Any, int]]  # each piece's result, and its number of samples


def detached(result: Any) -> Any:
    if result is None or type(result) is StepReport:
        return result
    return trees.map_tensors(lambda tensor: tensor.detach() if tensor.requires_grad else tensor, result)


class Merger:
    def __init__(self, options: Options, unsure: Callable[[str], None]) -> None:
        """`unsure` is told of a result that may not be merged as was meant."""
        given = options.batch_dim.values() if isinstance(options.batch_dim, Mapping) else (options.batch_dim,)
        self._dims = [*(dim for dim in given if dim is not None), 0]
        self._mean = options.reduction == "mean"
        self._unsure = unsure

    def merge(self, parts: Parts) -> Any:
        parts = [(value, count) for value, count in parts if value is not None]
        if len(parts) < 2:
            return parts[0][0] if parts else None
        values = [value for value, _ in parts]
        last = values[-1]
        if isinstance(last, StepReport):
            return self._reports(parts)
        if isinstance(last, bool):
            return any(values)
        if isinstance(last, Tensor) and all(isinstance(value, Tensor) for value in values):
            return self._tensors(parts)
        if is_array(last):
            if all(len(value) == count for value, count in parts):  # they may hold strings
                return sys.modules["numpy"].concatenate(values)
            return self._tensors([(torch.from_numpy(value.copy()), count) for value, count in parts]).numpy()
        if all(isinstance(value, Real | Tensor) for value in values):
            return (
                sum(values) if all(isinstance(value, Integral) for value in values) else self._average(parts)
            )
        # A returned tuple is a record, and a list of scalar tensors has losses, unless the lengths differ.
        names = isinstance(last, tuple) and all(isinstance(item, str) for item in last)
        plain = names or (isinstance(last, list) and not (is_numbers(last) and trees.tensors(last)))
        uneven = len({count for _, count in parts}) > 1
        samples = (plain or uneven) and all(is_list_of_samples(v, n, self._dims[0]) for v, n in parts)
        if samples or (isinstance(last, list) and len(set(map(len, values))) > 1):
            return type(last)(item for value in values for item in value)
        if trees.children(last) is None:
            if hasattr(last, "__dict__") and any(value is not last for value in values):
                self._unsure(
                    f"a {type(last).__name__}, which it can't look into, so only the last piece's is kept"
                )
            return last
        items = [(trees.children(value) or {}, count) for value, count in parts]
        keys = dict.fromkeys(key for each, _ in items for key in each)
        return trees.rebuild(
            last, {key: self.merge([(each.get(key), n) for each, n in items]) for key in keys}
        )

    def _average(self, parts: Parts) -> Any:
        total = sum(count for _, count in parts)
        return sum(value * (count / total) if self._mean else value for value, count in parts)

    def _tensors(self, parts: Parts) -> Tensor:
        values = [value for value, _ in parts]
        first = values[0]
        for dim in self._dims:
            if all(length(value, dim) == count for value, count in parts):
                return torch.cat(values, dim)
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
            for name, loss in report.losses.items():
                merged.losses[name] = merged.losses.get(name, 0) + loss * (count / total if self._mean else 1)
            merged.grad_norms.update(report.grad_norms)  # the last piece's is that of the whole batch
        merged.stepped = tuple(dict.fromkeys(name for report in reports for name in report.stepped))
        merged.skipped = tuple(dict.fromkeys(name for report in reports for name in report.skipped))
        return merged
