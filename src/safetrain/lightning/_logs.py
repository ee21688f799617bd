"""Holds back a guarded step's `self.log` calls, and makes each once for the batch."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain._memory.run import Span
from safetrain._memory.torch_calls import eager
from safetrain._step.report import StepReport
from safetrain._torch.trainer import replaced
from safetrain.lightning._once import Saved, StepStatus, keeps


@dataclass(slots=True)
class _Entry:
    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    span: Span | None
    report: StepReport | None

    def continues(self, group: list[_Entry]) -> bool:
        """Whether this is the same call as the group's, made by a later piece."""
        last = group[-1]
        same = (last.hook, last.name) == (self.hook, self.name)
        return same and last.span is not None and self.span is not None and last.span[1] <= self.span[0]


class Logs:
    def __init__(self, sink: Any, status: StepStatus) -> None:
        self._sink, self._status = sink, status
        self._entries: list[_Entry] = []
        self._final: list[_Entry] = []

    def deferred(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self._sink is None else replaced(self._sink, "log", self._record)

    @eager
    def _record(self, hook: str, name: str, value: Any, **options: Any) -> None:
        keeps()
        entries = self._final if self._status.stepping else self._entries
        entries.append(_Entry(hook, name, value, options, self._status.span, self._status.report))

    def state_dict(self) -> Saved:
        return Saved(tuple(self._entries))

    def load_state_dict(self, state: Saved) -> None:
        self._entries = list(state.value)

    def write(self) -> None:
        groups: list[list[_Entry]] = []
        for entry in (*self._entries, *self._final):
            group = next((g for g in groups if entry.continues(g)), None) if entry.span else None
            if group is None:
                groups.append([entry])
            else:
                group.append(entry)
        # These communicate, and ranks that split differently may have met them in different orders.
        groups.sort(key=lambda group: (group[0].hook, group[0].name) if group[0].options["sync_dist"] else ())
        for group in groups:
            last = group[-1]
            value, options = (last.value, last.options) if len(group) == 1 else _merged(group)
            if len(group) > 1 and _is_a_norm(group):
                value = last.value
            self._sink.log(last.hook, last.name, value, **options)


def _is_a_norm(group: list[_Entry]) -> bool:
    """Whether each piece logged a norm from its report. The last one's is the whole batch's."""
    reports = [entry.report for entry in group if entry.report is not None]
    last = group[-1].value
    if len(reports) < len(group) or not (isinstance(last, Tensor) and last.is_floating_point()):
        return False
    values = torch.stack([entry.value for entry in group])
    return any(
        torch.equal(values, torch.stack([report.grad_norms[name] for report in reports]).to(values))
        for name in set.intersection(*(set(report.grad_norms) for report in reports))
    )


def _merged(group: list[_Entry]) -> tuple[Any, dict[str, Any]]:
    """What one call for the whole batch would have logged."""
    last = group[-1]
    if not isinstance(last.value, Tensor):  # a Metric, which has seen every piece
        return last.value, last.options
    options = dict(last.options)
    weights = [stop - start for entry in group for start, stop in [entry.span or (0, 1)]]
    given = [entry.options["batch_size"] for entry in group]
    # One batch_size for pieces of other sizes is a constant, which meant the whole batch.
    if None not in given and (given == weights or len(set(given)) > 1):
        weights, options["batch_size"] = given, sum(given)
    values = torch.stack([entry.value for entry in group])
    how = options["reduce_fx"]
    how = how.lower() if isinstance(how, str) else getattr(how, "__name__", "")
    if how in ("sum", "max", "min"):
        return getattr(values, how)(), options
    if not values.is_floating_point() or values.element_size() < 4:
        values = values.float()
    return (values * values.new_tensor(weights)).sum() / sum(weights), options
