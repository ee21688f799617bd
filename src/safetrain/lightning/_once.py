"""What a LightningModule's step does besides computing, made to count once however often the step runs.

Each thing here is one of the guard's `state=` objects, and so is rolled back as running statistics are.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from safetrain._memory.call import RetryLoop
from safetrain._memory.run import Span, StepsItself, current_run
from safetrain._memory.torch_calls import eager
from safetrain._step.report import StepReport
from safetrain._torch.trainer import metric_attributes, replaced


class StepStatus:
    """Where a guarded call is."""

    call: RetryLoop

    @property
    def span(self) -> Span | None:
        """The samples that are running, or None for all."""
        return None if (run := current_run()) is None else run.span

    @property
    def report(self) -> StepReport | None:
        """What the phase that the pieces share had done when this piece left it."""
        return None if (run := current_run()) is None else run.report

    @property
    def ends_batch(self) -> bool:
        return self.span is None or self.span[1] == self.call.given.size

    @property
    def stepping(self) -> bool:
        """Whether weights are changing. This stretch runs once, and is never rolled back."""
        return self.call.progress.committed

    def before_step(self) -> None:
        """The guard itself would stop a piece only after Lightning had counted the step and unscaled."""
        if not self.stepping and self.span != self.call.progress.span:
            raise StepsItself


def keeps() -> None:
    """Tell the guard that a value outlives the run, so that it isn't computed from weights that have yet to step."""
    if (run := current_run()) is not None:
        run.keeps()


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


def metrics_in(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, Metric | MetricCollection)]


class Metrics:
    """The states of torchmetrics objects, which aren't buffers.

    Only those that the step uses are copied. An idle FID holds 64 MiB.
    """

    def __init__(self, metrics: list[nn.Module]) -> None:
        self._metrics = [metric for metric in metrics if isinstance(metric, Metric)]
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
            self._note(index)
            return method(*args, **kwargs)

        return noting

    @eager
    def _note(self, index: int) -> None:
        keeps()
        if index not in self._initial:
            self._initial[index] = self._copy(index)

    def _copy(self, index: int) -> dict[str, Any]:
        metric = self._metrics[index]
        return {name: _copied(getattr(metric, name)) for name in metric_attributes(metric)}

    def state_dict(self) -> Saved:
        return Saved({index: self._copy(index) for index in self._initial})

    def load_state_dict(self, state: Saved) -> None:
        for index, values in (self._initial | state.value).items():
            for name, value in values.items():
                setattr(self._metrics[index], name, _copied(value))


class Schedulers:
    """Manual optimization steps its schedulers inside `training_step`."""

    def __init__(self, trainer: Any, status: StepStatus) -> None:
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._status = status

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scheduler in self._schedulers:
                stack.enter_context(replaced(scheduler, "step", self._at_end_of_batch(scheduler.step)))
            yield

    def _at_end_of_batch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: step(*args, **kwargs) if self._status.ends_batch else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "groups": [
                {key: value for key, value in group.items() if key != "params"} for group in self._groups
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        for group, saved in zip(self._groups, state["groups"], strict=True):
            group.update(saved)
