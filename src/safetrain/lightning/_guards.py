"""ModeGuard, DeviceGuard and RangeGuard, and `guards()`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import nn

from safetrain._guards.base import CallGuard
from safetrain._guards.device import device_guard
from safetrain._guards.mode import mode_guard
from safetrain._guards.mode_rules import ModeWatch, Place
from safetrain._guards.placement import Device, check_devices
from safetrain._guards.range import range_guard
from safetrain._step.optimizers import parameters_of
from safetrain.lightning._base import STEPS, TRAINING, Layer, Step, listed, resolve
from safetrain.lightning._oom import OOMGuard

Parts = nn.Module | str | Sequence[nn.Module | str]


class _Watch(ModeWatch):
    """A LightningModule also holds networks that no optimizer trains, such as a VGG left with requires_grad on."""

    def __init__(self) -> None:
        super().__init__(at_step=True)
        self.trainer: Any = None

    def suspect(self, layer: Place, effect: str) -> None:
        self._at_step = not self.trainer.lightning_module.automatic_optimization
        if not self._at_step:
            # The backward pass runs inside the one optimizer's step, which uses whatever reaches its parameters.
            part = layer.trained_part()
            if part is None or parameters_of(self.trainer.optimizers[0]).keys().isdisjoint(map(id, part[1])):
                return
            self._thread.passes_through = False
        super().suspect(layer, effect)


class ModeGuard(Layer):
    """`mode_guard` over the module in each training step.

    Args:
        frozen: Parts to hold in eval mode: modules, or their names, such as "G.backbone".

    Example:
        ``Trainer(callbacks=[ModeGuard(frozen="G.backbone")])``
    """

    _depth = 2
    _steps = (TRAINING,)

    def __init__(self, *, frozen: Parts = ()) -> None:
        super().__init__()
        self._frozen = listed(frozen)

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        module, watch = trainer.lightning_module, _Watch()
        watch.trainer = trainer
        guard = mode_guard(module, frozen=resolve(module, self._frozen, "ModeGuard's frozen="))
        guard._watch = watch  # type: ignore[misc]
        return _inside(guard, step)


def _inside(guard: Any, step: Step) -> Step:
    def guarded(*args: Any) -> Any:
        with guard:
            return step(*args)

    return guarded


class _CallLayer(Layer):
    _guard: ClassVar[type[CallGuard]]

    def __init__(self, *, first: int | None = None, every: int | None = None) -> None:
        super().__init__()
        self._guards = {name: self._guard(first=first, every=every) for name in STEPS}

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        return _inside(self._guards[name], step)


class RangeGuard(_CallLayer):
    """`range_guard` over the training, validation, test and predict steps, each kind counted on its own.

    Args:
        first: Check only this many steps.
        every: After those, check every so many.

    Example:
        ``Trainer(callbacks=[RangeGuard(first=10, every=100)])``
    """

    _depth = 1
    _guard = range_guard


class DeviceGuard(_CallLayer):
    """`check_devices` on the module and its optimizers as training starts, and `device_guard` over every kind of step.

    Args:
        first: Check only this many steps of each kind.
        every: After those, check every so many.
        devices: Where a module that is split on purpose may be.
        hidden: Networks that are kept in a plain list or dict on purpose: modules, or the attributes' names.

    Example:
        ``Trainer(callbacks=[DeviceGuard(first=10, hidden=["vgg"])])``
    """

    _depth = 0
    _guard = device_guard

    def __init__(
        self,
        *,
        first: int | None = None,
        every: int | None = None,
        devices: Device | Iterable[Device] | None = None,
        hidden: Parts = (),
    ) -> None:
        super().__init__(first=first, every=every)
        self._devices, self._hidden = devices, listed(hidden)
        self._checked = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._checked = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._checked:  # not sooner, since the module's own start hooks may still move things
            return
        self._checked = True
        hidden = resolve(pl_module, self._hidden, "DeviceGuard's hidden=")
        # With `configure_optimizers` returning None, Lightning makes up one that holds a lone tensor.
        optimizers = [each for each in trainer.optimizers if type(each).__name__ != "_MockOptimizer"]
        try:
            check_devices(pl_module, *hidden, *optimizers, devices=self._devices)
        except RuntimeError as error:
            error.add_note(
                "DeviceGuard called check_devices. To pass it more, write DeviceGuard(hidden=['attribute']) or "
                "DeviceGuard(devices=[...])."
            )
            raise


def guards() -> list[Any]:
    """`OOMGuard`, `ModeGuard`, `DeviceGuard` and `RangeGuard`, set to cost next to nothing.

    The last two look at every torch call, so they check the first 10 steps of each kind and then every 100th.

    Example:
        ``Trainer(callbacks=[GANStep(G=0, D=1), *guards()])``
    """
    return [OOMGuard(), ModeGuard(), DeviceGuard(first=10, every=100), RangeGuard(first=10, every=100)]
