"""Makes `self.log` and torchmetrics count a batch once, however often an adapting guard runs the step.

Both are among the guard's `state=` objects, and so are put back as running statistics are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from safetrain._adapt.pieces import Span
from safetrain._adapt.split import current_run
from safetrain._step.report import StepReport
from safetrain._torch.calls import eager
from safetrain._torch.lightning import metric_attributes, replaced


def _keeps(value: object) -> None:
    """Tell the guard that a value outlives the run, so that it isn't computed from weights that have yet to step."""
    if (run := current_run()) is not None:
        run.keeps(value)


class Saved:
    """State that the guard's snapshots hold as it is, without a deep copy."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Saved:
        return self


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        with torch.inference_mode(value.is_inference()):  # or training couldn't update it after a validation
            return value.detach().clone()
    return list(value) if type(value) is list else value  # a metric's lists only grow, so items can be shared


class Metrics:
    """The states of torchmetrics objects, which aren't buffers.

    Only those that the step uses are copied. An idle FID holds 64 MiB.
    """

    def __init__(self, module: nn.Module) -> None:
        self._metrics = [layer for layer in module.modules() if isinstance(layer, Metric)]
        self._initial: dict[int, dict[str, Any]] = {}  # by index, from just before the metric was first used

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, metric in enumerate(self._metrics):
                for name in ("forward", "update", "reset"):
                    stack.enter_context(replaced(metric, name, self._noting(index, getattr(metric, name))))
            yield

    def _noting(self, index: int, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._note(index, (args, kwargs))
            return method(*args, **kwargs)

        return noting

    @eager
    def _note(self, index: int, given: object) -> None:
        _keeps(given)
        if index not in self._initial:
            self._initial[index] = self._copy(index)

    def _copy(self, index: int) -> dict[str, Any]:
        metric = self._metrics[index]
        return {name: _copied(getattr(metric, name)) for name in metric_attributes(metric)}

    def _held_values(self) -> list[Any]:
        """The states themselves, which the guard then knows are meant to go on from piece to piece."""
        return [getattr(metric, name) for metric in self._metrics for name in metric_attributes(metric)]

    def state_dict(self) -> Saved:
        return Saved({index: self._copy(index) for index in self._initial})

    def load_state_dict(self, state: Saved) -> None:
        for index, values in (self._initial | state.value).items():
            for name, value in values.items():
                setattr(self._metrics[index], name, _copied(value))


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
    def __init__(self, sink: Any) -> None:
        self._sink = sink
        self._entries: list[_Entry] = []
        self._final: list[_Entry] = []

    def deferred(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self._sink is None else replaced(self._sink, "log", self._record)

    @eager
    def _record(self, hook: str, name: str, value: Any, **options: Any) -> None:
        _keeps(value)
        run = current_run()
        entries = (
            self._final if run and run.progress.committed else self._entries
        )  # A step is never run again.
        entries.append(_Entry(hook, name, value, options, run and run.span, run and run.report))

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
