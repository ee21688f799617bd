"""An optimizer as the step uses it: plain, or as Lightning, Fabric or Accelerate wrapped it.

Their wrappers' own `step` updates the scale after each optimizer, which corrupts the next one's gradient. So
the step drives the inner optimizer, and each adapter calls its framework's hooks and moves its counters.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.optim import Optimizer

from safetrain._errors import SafeTrainWarning, UnsupportedError, UsageError
from safetrain._step.buffers import BufferCopy
from safetrain._torch import lightning, nodes
from safetrain._warn import warn_once

# These reduce or shard gradients inside their own backward or step.
_UNSUPPORTED_PACKAGES = ("deepspeed", "horovod", "fairscale", "torch_xla", "colossalai")
_UNSUPPORTED_STRATEGIES = ("DeepSpeed", "XLA")

# An optimizer that gan_step hasn't seen may be the one that counts, and WGAN's generator steps on every fifth batch.
_BATCHES_UNCOUNTED = 10


class OptimizerAdapter:
    """One optimizer, for the length of one call."""

    __slots__ = ("optimizer", "parameters", "record", "wrapper")

    has_hooks = False

    def __init__(self, name: str, wrapper: Any, optimizer: Optimizer) -> None:
        self.wrapper = wrapper
        self.optimizer = optimizer
        self.parameters = parameters_of(optimizer)
        self.record = record_for(name, optimizer)

    @staticmethod
    def scaler_of(wrapper: Any) -> Any:
        return None

    def backward(self, loss: Tensor, run: Callable[[], None]) -> None:
        run()

    def before_step(self) -> None:
        """Runs only if `has_hooks`, with the unscaled, unclipped gradients in `.grad`."""

    def step(self) -> None:
        self.optimizer.step()

    def skip(self) -> None:
        """The optimizer was due, and didn't step."""


def _check_optimizer(name: str, optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if any(base.__module__.partition(".")[0] in _UNSUPPORTED_PACKAGES for base in kind.__mro__):
        raise UnsupportedError(
            f"{name!r}: {kind.__module__}.{kind.__name__} handles gradients across ranks itself, which gan_step "
            "can't route. Use a torch.optim optimizer, with DDP or FSDP2."
        )
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UnsupportedError(
            f"{name!r}: {kind.__name__} needs a closure to evaluate the loss several times a step, and gan_step "
            "has one gradient to give. Call optimizer.step(closure) yourself, or use Adam or SGD."
        )


def runs_backward_itself(strategy: Any) -> bool:
    return any(word in strategy.__class__.__name__ for word in _UNSUPPORTED_STRATEGIES)


def _check_strategy(name: str, strategy: Any) -> None:
    if runs_backward_itself(strategy):
        raise UnsupportedError(
            f"{name!r}: {strategy.__class__.__name__} runs backward itself, so gan_step can't route its "
            "gradients. Use strategy='ddp', or FSDP2 through ModelParallelStrategy."
        )


class _Lightning(OptimizerAdapter):
    __slots__ = ()

    has_hooks = True

    def __init__(self, name: str, wrapper: Any, optimizer: Optimizer) -> None:
        _check_strategy(name, lightning.strategy_of(wrapper))
        super().__init__(name, wrapper, optimizer)

    @staticmethod
    def scaler_of(wrapper: Any) -> Any:
        return getattr(lightning.strategy_of(wrapper).precision_plugin, "scaler", None)

    def backward(self, loss: Tensor, run: Callable[[], None]) -> None:
        lightning.call_trainer_hook(self.wrapper, "on_before_backward", loss)
        run()
        lightning.call_trainer_hook(self.wrapper, "on_after_backward")

    def before_step(self) -> None:
        lightning.call_trainer_hook(self.wrapper, "on_before_optimizer_step", self.optimizer)

    def step(self) -> None:
        with lightning.counted_by_trainer(self.wrapper):
            self.optimizer.step()
        lightning.call_trainer_hook(self.wrapper, "on_before_zero_grad", self.optimizer)


class _RawLightning(_Lightning):
    """One of `trainer.optimizers`, given without the wrapper that `self.optimizers()` returns.

    The wrapper is what moves `global_step`, and if nothing does, no checkpoint is ever written. But people also leave
    it off one optimizer on purpose, so that a batch counts once. So a raw one counts only where nothing else would.
    """

    __slots__ = ()

    def step(self) -> None:
        trainer = lightning.strategy_of(self.wrapper).lightning_module.trainer
        given = {record and record.given for record in map(RECORDS.get, trainer.optimizers)}
        is_stuck = trainer.global_step == 0 and trainer.fit_loop.total_batch_idx >= _BATCHES_UNCOUNTED
        if "wrapped" not in given and (given == {"raw"} or is_stuck):
            self.record.counts_raw = True
        with lightning.counted_by_trainer(self.wrapper) if self.record.counts_raw else nullcontext():
            self.optimizer.step()
        lightning.call_trainer_hook(self.wrapper, "on_before_zero_grad", self.optimizer)


class _Fabric(OptimizerAdapter):
    __slots__ = ()

    def __init__(self, name: str, wrapper: Any, optimizer: Optimizer) -> None:
        _check_strategy(name, lightning.strategy_of(wrapper))
        super().__init__(name, wrapper, optimizer)

    @staticmethod
    def scaler_of(wrapper: Any) -> Any:
        return getattr(lightning.strategy_of(wrapper).precision, "scaler", None)

    def backward(self, loss: Tensor, run: Callable[[], None]) -> None:
        with lightning.fabric_backward(self.wrapper):
            run()

    def step(self) -> None:
        self.optimizer.step()
        for callback in lightning.fabric_callbacks(self.wrapper):
            if hook := getattr(callback, "on_after_optimizer_step", None):
                hook(strategy=lightning.strategy_of(self.wrapper), optimizer=self.optimizer)


class _Accelerate(OptimizerAdapter):
    __slots__ = ()

    def __init__(self, name: str, wrapper: Any, optimizer: Optimizer) -> None:
        if (steps := wrapper.gradient_state.num_steps) != 1:
            raise UnsupportedError(
                f"{name!r}: gan_step doesn't follow Accelerator(gradient_accumulation_steps={steps}). Leave "
                f"that at 1, and call gan_step(..., accumulate={steps})."
            )
        super().__init__(name, wrapper, optimizer)

    @staticmethod
    def scaler_of(wrapper: Any) -> Any:
        return wrapper.scaler

    def step(self) -> None:
        self.optimizer.step()
        lightning.tell_accelerate(self.wrapper, skipped=False)

    def skip(self) -> None:
        lightning.tell_accelerate(self.wrapper, skipped=True)


_WRAPPERS = {
    "LightningOptimizer": _Lightning,
    "_FabricOptimizer": _Fabric,
    "AcceleratedOptimizer": _Accelerate,
}


@functools.lru_cache(maxsize=64)
def _adapter_class(kind: type) -> type[OptimizerAdapter] | None:
    wrapped = next((_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None)
    return wrapped or (OptimizerAdapter if issubclass(kind, Optimizer) else None)


def adapter_for(name: str, given: Any, known: dict[int, OptimizerAdapter]) -> OptimizerAdapter | None:
    """The call's one adapter for this optimizer, or None if it isn't an optimizer."""
    kind = _adapter_class(given.__class__)
    if kind is None:
        return None
    optimizer = given if kind is OptimizerAdapter else given.optimizer
    adapter = known.get(id(optimizer))
    if adapter is None:
        if kind is OptimizerAdapter and (trainer := lightning.running_trainer()) is not None:
            for wrapper in lightning.wrapped_optimizers(trainer):
                if wrapper.optimizer is optimizer:
                    kind, given, record_for(name, optimizer).given = _RawLightning, wrapper, "raw"
        elif kind is _Lightning:
            record_for(name, optimizer).given = "wrapped"
        adapter = known[id(optimizer)] = kind(name, given, optimizer)
    return adapter


def unwrap(optimizers: Sequence[Any], scaler: Any) -> tuple[list[Optimizer], Any]:
    """The optimizers inside these wrappers, and `scaler` or else their framework's."""
    found = []
    for given in optimizers or [None]:
        if (kind := _adapter_class(given.__class__)) is None:
            raise UsageError(
                f"StepState takes optimizers, not {type(given).__name__}. Write StepState(opt_g, opt_d)."
            )
        found.append(given if kind is OptimizerAdapter else given.optimizer)
        scaler = kind.scaler_of(given) if scaler is None else scaler
    return found, scaler


# Sets of parameters, for the check of stale graphs. A loop has one for each optimizer, or a few if it skips layers.
_STEPS_REMEMBERED = 64
# A loop has a few names and shapes of graph. One whose graph follows the data has endless ones, and mustn't leak.
_KEYS_REMEMBERED = 256

K = TypeVar("K")
V = TypeVar("V")

Source: TypeAlias = tuple[str, tuple[str, ...], int]  # an update's name, its terms, and its kind of graph
Kind: TypeAlias = tuple[str, int]  # an update's name, and the kinds of graph that its gradient came from


@dataclass(slots=True, weakref_slot=True, eq=False)
class OptimizerRecord:
    """What gan_step remembers about an optimizer from call to call. It goes when the optimizer does."""

    name: str
    """The update that last listed the optimizer."""

    window: dict[int, Tensor] = field(default_factory=dict)
    """The unscaled sum of `count` accumulated gradients, by parameter id."""
    count: int = 0

    turns: tuple[Source, ...] = ()
    """Whose losses are in that sum."""

    # An update's health is kept by its first optimizer. The values are replaced and never changed in place, since
    # oom_guard's rehearsal restores shallow copies of these tables.
    skips: dict[tuple[str, str | None], int] = field(default_factory=dict)
    """For an update (with None) and each of its terms, the non-finite turns since one was last applied."""
    skipped: dict[str, int] = field(default_factory=dict)
    """A bit for each of an update's recent turns, set if it was non-finite."""
    zeros: dict[str, int] = field(default_factory=dict)
    """How many turns in a row have given an update no gradient."""
    peaks: dict[Kind, tuple[int, float, float]] = field(default_factory=dict)
    """The number of steps, the recent peak of the norm, and its earlier level."""
    norms: dict[Kind, Tensor] = field(default_factory=dict)
    """The recent norms, for clip_norm="auto"."""
    spikes: dict[Kind, int] = field(default_factory=dict)
    """How many steps in a row have been skipped as spikes."""

    buffers: BufferCopy = field(default_factory=BufferCopy)
    """The buffers of the optimizer's networks, as its last good phase left them."""

    given: str | None = None
    """Under a Lightning Trainer: "wrapped" or "raw"."""
    counts_raw: bool = False

    owns_gradients: bool = False
    """Whether gan_step has cleared the optimizer's `.grad` before. From then on, nobody else should fill it."""
    has_state: bool = False
    """Whether a step has run to its end."""

    examined: bool = False
    """Whether the warnings have seen a loss of this optimizer."""
    passed_through: bool = False
    """Whether another optimizer's loss reaches its parameters through this one's, as through a discriminator."""
    shapes: dict[int, Any] = field(default_factory=dict)
    """What checks.py has found out about each shape of graph."""
    warned: set[Hashable] = field(default_factory=set)

    def mark_stepped(self, parameters: Sequence[Tensor]) -> None:
        """The optimizer now steps these parameters, on all that it had accumulated."""
        self.drop_window()
        note_step(self.name, parameters)

    def drop_window(self) -> None:
        self.window, self.count, self.turns = {}, 0, ()

    def warn_once(self, category: type[SafeTrainWarning], cause: Hashable, message: str) -> None:
        warn_once(self.warned, (category, cause), category, message)


RECORDS: WeakKeyDictionary[Optimizer, OptimizerRecord] = WeakKeyDictionary()


def record_for(name: str, optimizer: Optimizer) -> OptimizerRecord:
    record = RECORDS.get(optimizer)
    if record is None:
        _check_optimizer(name, optimizer)
        record = RECORDS[optimizer] = OptimizerRecord(name)
    record.name = name
    return record


def remember(table: dict[K, V], key: K, value: V) -> None:
    """Put this last in one of a record's tables. A full table forgets its first."""
    if table.pop(key, None) is None and len(table) >= _KEYS_REMEMBERED:
        del table[next(iter(table))]
    table[key] = value


class _Thread(threading.local):
    """Nodes' ages only compare within a thread."""

    def __init__(self) -> None:
        self.steps: dict[frozenset[int], tuple[int, str, list[ref[Tensor]], list[object]]] = {}
        """For each set of parameters that this thread has stepped, in order: the next node's age, the name, the
        parameters, and those of them that are gone, whose ids may now be another network's."""


_THREAD = _Thread()


def note_step(name: str, parameters: Sequence[Tensor]) -> None:
    if not parameters:
        return
    order, moved = _THREAD.steps, frozenset(map(id, parameters))
    before = order.pop(moved, None)
    if before is None and len(order) >= _STEPS_REMEMBERED:
        del order[next(iter(order))]
    if before is None or before[3]:
        gone: list[object] = []
        order[moved] = nodes.now(), name, [ref(parameter, gone.append) for parameter in parameters], gone
    else:
        order[moved] = nodes.now(), name, before[2], before[3]


def steps_since(age: int) -> list[tuple[str, frozenset[int], int]]:
    """This thread's steps after it made the node of this age: whose, of which parameters, and at what age."""
    found = []
    for moved, (moved_at, name, parameters, gone) in reversed(_THREAD.steps.items()):
        if moved_at <= age:
            break
        if gone:
            moved = frozenset(id(parameter) for each in parameters if (parameter := each()) is not None)
        if moved:
            found.append((name, moved, moved_at))
    return found


def parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    """An optimizer's parameters by id. Tensors hash slowly."""
    return {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
