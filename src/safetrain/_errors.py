"""One class for each kind of fault. Nothing here imports torch, so `safetrain explain` starts fast."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from safetrain._step.report import StepReport


class SafeTrainError(RuntimeError):
    """Base of every error. Out of `gan_step`, `report` holds what earlier phases applied.

    What the mode, device and range guards find also comes in parts: the `problem`, its `fix`, and the `layer` at
    fault, if there is one.
    """

    report: StepReport | None = None
    problem = ""
    fix = ""
    layer: str | None = None

    @classmethod
    def _with_fix(cls, problem: str, fix: str, layer: str | None = None) -> Self:
        error = cls(f"{problem}\n{fix}")
        error.problem, error.fix, error.layer = problem, fix, layer
        return error


class UsageError(SafeTrainError, ValueError, TypeError):
    """An argument has the wrong shape, type or value. That includes an optimizer's learning rate."""


class UnsupportedError(SafeTrainError):
    """An optimizer, wrapper or layer that safetrain can't serve correctly."""


class LossError(SafeTrainError):
    """A loss isn't a scalar, has no graph, or reaches none of its optimizers' parameters."""


class FreedGraphError(SafeTrainError):
    """An earlier backward pass freed a part of the graph that this one needs."""


class StaleGraphError(SafeTrainError):
    """A weight or activation changed between the forward pass and its backward pass."""


class LostGradientError(SafeTrainError):
    """A gradient wouldn't reach the optimizer: backward didn't deliver it, or it was made outside `gan_step`."""


class NonFiniteError(SafeTrainError):
    """A loss or gradient is NaN or infinite."""


class RankError(SafeTrainError):
    """Another rank failed, or the ranks disagree about the step."""


class ModeError(SafeTrainError):
    """A module that is being trained ran in eval mode."""


class DeviceError(SafeTrainError):
    """A tensor, layer or optimizer isn't where the rest are."""


class ShapeError(SafeTrainError):
    """Operands' shapes don't fit together."""


class RangeError(SafeTrainError):
    """A label, index or probability is out of range."""


class SafeTrainWarning(UserWarning):
    """Base of every warning."""


class DeadTermWarning(SafeTrainWarning):
    """One term of a loss reaches none of the update's parameters."""


class ChainedGeneratorWarning(SafeTrainWarning):
    """A generator's loss depends on an earlier generator whose optimizer it doesn't list."""


class SharedParameterWarning(SafeTrainWarning):
    """Two updates of one phase step the same parameter, each with an optimizer of its own."""


class NonFiniteWarning(SafeTrainWarning):
    """A phase was skipped because a loss or gradient is NaN or infinite."""


class GradientSpikeWarning(SafeTrainWarning):
    """A phase was skipped because its gradient is far larger than any recent one."""


class ZeroGradientWarning(SafeTrainWarning):
    """An update's gradient has been zero many times in a row, so it has stopped learning."""


class SplitWarning(SafeTrainWarning):
    """Splitting the batch, or running the step again, may change what is learned."""
