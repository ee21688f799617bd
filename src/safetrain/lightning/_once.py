"""What a LightningModule's step does besides computing, made to count once however often the step runs.

Each thing here is one of the guard's `state=` objects, and so is rolled back as running statistics are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from safetrain._internals.trainer import metric_attributes, replaced
from safetrain._memory.call import Call
from safetrain._memory.work import Span, StepsItself
from safetrain._step import piece


class Progress:
    """Where a guarded call is."""

    call: Call

    @property
    def span(self) -> Span | None:
        """The samples that are running, or None for all."""
        return getattr(piece.current.get(), "span", None)

    @property
    def ends_batch(self) -> bool:
        return self.span is None or self.span[1] == self.call.given.size

    @property
    def stepping(self) -> bool:
        """Whether weights are changing. This stretch runs once, and is never rolled back."""
        return self.call.work.committed

    def before_step(self) -> None:
        """The guard itself would stop a piece only after Lightning had counted the step and unscaled."""
        if not self.stepping and self.span != self.call.work.span:
            raise StepsItself


class Saved:
    """State that the guard's snapshots hold as it is, without a deep copy."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Saved:
        return self


def _copied(value: Any) -> Any:
    # A metric's lists only grow, so their items can be shared.
    return (
        value.detach().clone() if isinstance(value, Tensor) else list(value) if type(value) is list else value
    )


def metrics_in(module: nn.Module) -> list[Metric]:
    return [layer for layer in module.modules() if isinstance(layer, Metric)]


class Metrics:
    """The states of torchmetrics objects, which aren't buffers."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._slots = [(metric, name) for metric in metrics for name in metric_attributes(metric)]

    def _copy(self, values: list[Any]) -> list[Any]:
        # The members of a MetricCollection's compute group share their state, and must go on sharing it.
        copies = {id(value): value for value in values}
        copies = {key: _copied(value) for key, value in copies.items()}
        return [copies[id(value)] for value in values]

    def state_dict(self) -> Saved:
        return Saved(self._copy([getattr(metric, name) for metric, name in self._slots]))

    def load_state_dict(self, state: Saved) -> None:
        for (metric, name), value in zip(self._slots, self._copy(state.value), strict=True):
            setattr(metric, name, value)


class Schedulers:
    """Manual optimization steps its schedulers inside `training_step`."""

    def __init__(self, trainer: Any, progress: Progress) -> None:
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._progress = progress

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scheduler in self._schedulers:
                stack.enter_context(replaced(scheduler, "step", self._at_end_of_batch(scheduler.step)))
            yield

    def _at_end_of_batch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: step(*args, **kwargs) if self._progress.ends_batch else None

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
