"""What the callbacks share: each is a layer around the module's steps, nested in a fixed order.

No hook can catch an error or run a step again, so the steps are wrapped. The wrapper sits on the strategy, and is
on the module only from the strategy's call until the step begins. So the module copies and pickles at any time.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from safetrain._errors import UsageError
from safetrain._torch.lightning import replaced
from safetrain.lightning import _windows

Step: TypeAlias = Callable[..., Any]

TRAINING = "training_step"
STEPS = (TRAINING, "validation_step", "test_step", "predict_step")
FORMAT = 1


def _callback_classes() -> list[type]:
    """A Trainer takes a bare callback only if it derives from its own package's class."""
    # Both packages print through one logger, which each replaces with its own as it is imported.
    printing = importlib.import_module("lightning_utilities.core.rank_zero")
    in_use = not sys.modules.keys().isdisjoint(("pytorch_lightning", "lightning.pytorch"))
    with replaced(printing, "log", printing.log) if in_use else nullcontext():
        classes = [importlib.import_module("pytorch_lightning").Callback]
        with suppress(ImportError):
            classes.append(importlib.import_module("lightning.pytorch").Callback)
    return list(dict.fromkeys(classes))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as UnifiedCallback
    from pytorch_lightning import Callback as StandaloneCallback

    class Callback(StandaloneCallback, UnifiedCallback): ...  # type: ignore[misc]

else:

    class Callback(*_callback_classes()): ...


class Layer(Callback):
    _depth: ClassVar[int]
    """A layer runs inside those of smaller depth."""
    _steps: ClassVar[tuple[str, ...]] = STEPS

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._leads = False  # one of a Trainer's layers does what is needed once
        self._windows: dict[str, Any] | None = None

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        """`step`, which is the module's method `name` or a layer around it, with this layer added."""
        raise NotImplementedError

    def _outside(self, trainer: Any, name: str, step: Step) -> Step:
        """The same for what must happen once a batch, outside every layer."""
        return step

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        layers = [callback for callback in trainer.callbacks if isinstance(callback, Layer)]
        self._leads = layers[0] is self
        if not self._leads:
            return
        for name in STEPS:
            if wanted := sorted((each for each in layers if name in each._steps), key=lambda e: -e._depth):
                wrapper = functools.partial(_run, trainer, name, wanted, getattr(trainer.strategy, name))
                self._undo.enter_context(replaced(trainer.strategy, name, wrapper))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()  # Lightning skips `teardown` after an error

    def _close(self) -> None:
        self._windows = None
        self._undo.close()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._leads and (held := self._windows or _windows.save(trainer)):
            checkpoint["safetrain"] = {"format": FORMAT, **held}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._leads and "safetrain" in checkpoint:
            self._windows = current(checkpoint["safetrain"])  # the optimizers don't exist yet

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._windows is not None:
            _windows.load(trainer, self._windows)
            self._windows = None

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._leads:
            _windows.mention(trainer)


def _run(
    trainer: Any, name: str, layers: list[Layer], through_strategy: Step, *args: Any, **kwargs: Any
) -> Any:
    """The layers go inside the strategy's autocast and DDP's forward, which thus run once a batch."""
    module = trainer.lightning_module
    step = getattr(module, name)
    for layer in layers:
        step = layer._around(trainer, name, step)
    for layer in layers:
        step = layer._outside(trainer, name, step)
    with ExitStack() as detour:

        def enter(*args: Any, **kwargs: Any) -> Any:
            detour.close()
            return step(*args, **kwargs)

        detour.enter_context(replaced(module, name, enter))
        return through_strategy(*args, **kwargs)


def current(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("format") != FORMAT:
        raise UsageError(
            f"This checkpoint's safetrain state has format {state.get('format')!r}, and this safetrain reads "
            f"{FORMAT}. Upgrade safetrain."
        )
    return state


def listed(things: Any) -> tuple[Any, ...]:
    return tuple(things) if isinstance(things, list | tuple) else (things,)


def resolve(module: Any, things: Iterable[Any], option: str) -> list[Any]:
    """The objects, with each string looked up as a dotted attribute of the module."""
    found = []
    for thing in things:
        try:
            found.append(
                functools.reduce(getattr, thing.split("."), module) if isinstance(thing, str) else thing
            )
        except AttributeError:
            children = ", ".join(name for name, _ in module.named_children()) or "none"
            raise UsageError(
                f"{option} names {thing!r}, which isn't an attribute of {type(module).__name__}. Its submodules "
                f"are {children}."
            ) from None
    return found
