"""The optimizer wrappers of Lightning, Fabric and Accelerate. None of the three is imported here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def _module(wrapper: object, base: str, name: str) -> Any:
    """The module `name` of the package that defines `base`. Lightning ships each class in two packages."""
    home = next(kind.__module__ for kind in type(wrapper).__mro__ if kind.__name__ == base)
    package = ".".join(home.split(".")[: 2 if home.startswith("lightning.") else 1])
    return sys.modules[f"{package}.{name}"]


def strategy_of(wrapper: Any) -> Any:
    return wrapper._strategy


def call_trainer_hook(wrapper: Any, hook: str, *args: object) -> None:
    """Run a hook of the callbacks and then of the LightningModule."""
    call = _module(wrapper, "LightningOptimizer", "trainer.call")
    trainer = wrapper._strategy.lightning_module.trainer
    call._call_callback_hooks(trainer, hook, *args)
    call._call_lightning_module_hook(trainer, hook, *args)


@contextlib.contextmanager
def counted_by_trainer(wrapper: Any) -> Iterator[None]:
    """Count a step towards `global_step`."""
    wrapper._on_before_step()
    yield
    wrapper._on_after_step()


@contextlib.contextmanager
def fabric_backward(wrapper: Any) -> Iterator[None]:
    """Fabric's modules refuse a backward pass that doesn't say that it has scaled the loss."""
    wrappers = _module(wrapper, "_FabricOptimizer", "wrappers")
    before, wrappers._in_fabric_backward = wrappers._in_fabric_backward, True
    try:
        yield
    finally:
        wrappers._in_fabric_backward = before


def fabric_callbacks(wrapper: Any) -> list[Any]:
    return wrapper._callbacks


def tell_accelerate(wrapper: Any, *, skipped: bool) -> None:
    """Accelerate's schedulers stand still after a skipped step."""
    wrapper._is_overflow = skipped
