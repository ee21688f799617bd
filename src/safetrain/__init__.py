"""A step applies the update that was meant, or it changes nothing and says why."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from safetrain._errors import (
    ChainedGeneratorWarning,
    DeadTermWarning,
    DeviceError,
    FreedGraphError,
    GradientSpikeWarning,
    LossError,
    LostGradientError,
    ModeError,
    NonFiniteError,
    NonFiniteWarning,
    RangeError,
    RankError,
    SafeTrainError,
    SafeTrainWarning,
    ShapeError,
    SharedParameterWarning,
    SplitWarning,
    StaleGraphError,
    UnsupportedError,
    UsageError,
    ZeroGradientWarning,
)

# These load on first use, so that `safetrain explain` never imports torch.
_LAZY = {
    "gan_step": "_step.gan_step",
    "StepReport": "_step.report",
    "StepState": "_step.state",
    "oom_guard": "_oom_guard",
    "OutOfMemoryError": "_memory.report",
    "Rehearsal": "_adapt.rehearse",
    "mode_guard": "_guards.mode",
    "evaluating": "_guards.mode",
    "cat": "_guards.cat",
    "check_devices": "_guards.placement",
    "device_guard": "_guards.device",
    "check_labels": "_guards.labels",
    "range_guard": "_guards.range",
    "explain": "_explain.explain",
    "check": "_check",
}

if _TYPE_CHECKING:
    from safetrain._adapt.rehearse import Rehearsal
    from safetrain._check import check
    from safetrain._explain.explain import explain
    from safetrain._guards.cat import cat
    from safetrain._guards.device import device_guard
    from safetrain._guards.labels import check_labels
    from safetrain._guards.mode import evaluating, mode_guard
    from safetrain._guards.placement import check_devices
    from safetrain._guards.range import range_guard
    from safetrain._memory.report import OutOfMemoryError
    from safetrain._oom_guard import oom_guard
    from safetrain._step.gan_step import gan_step
    from safetrain._step.report import StepReport
    from safetrain._step.state import StepState

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _import_module("importlib.metadata").version(__name__)
        if name not in _LAZY:
            raise AttributeError(f"module 'safetrain' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"safetrain.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)


__all__ = [
    "ChainedGeneratorWarning",
    "DeadTermWarning",
    "DeviceError",
    "FreedGraphError",
    "GradientSpikeWarning",
    "LossError",
    "LostGradientError",
    "ModeError",
    "NonFiniteError",
    "NonFiniteWarning",
    "OutOfMemoryError",
    "RangeError",
    "RankError",
    "Rehearsal",
    "SafeTrainError",
    "SafeTrainWarning",
    "ShapeError",
    "SharedParameterWarning",
    "SplitWarning",
    "StaleGraphError",
    "StepReport",
    "StepState",
    "UnsupportedError",
    "UsageError",
    "ZeroGradientWarning",
    "cat",
    "check",
    "check_devices",
    "check_labels",
    "device_guard",
    "evaluating",
    "explain",
    "gan_step",
    "mode_guard",
    "oom_guard",
    "range_guard",
]
