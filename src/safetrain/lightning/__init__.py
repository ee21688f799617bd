"""Callbacks for `pytorch_lightning` and `lightning.pytorch`. Their order doesn't matter.

Trainer(callbacks=[GANStep(G=0, D=1), *guards()])
"""

from safetrain.lightning._gan import GANStep
from safetrain.lightning._guards import DeviceGuard, ModeGuard, RangeGuard, guards
from safetrain.lightning._oom import OOMGuard

__all__ = ["DeviceGuard", "GANStep", "ModeGuard", "OOMGuard", "RangeGuard", "guards"]
