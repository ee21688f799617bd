"""The parts of Lightning, Fabric and Accelerate that no hook reaches. None of them is imported here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor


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


_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute on one object, and leave its `__dict__` as it was."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


def optimizing(module: Any, *, automatic: bool) -> contextlib.AbstractContextManager[None]:
    if type(module).automatic_optimization.__class__ is property:
        return replaced(module, "_automatic_optimization", automatic)
    return replaced(module, "automatic_optimization", automatic)  # a class attribute hides the property


def around_optimization(
    trainer: Any, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> contextlib.AbstractContextManager[None]:
    """Run each batch, from `training_step` to the optimizer's step, inside `context()`."""
    loops = trainer.fit_loop.epoch_loop
    loop = (
        loops.automatic_optimization
        if trainer.lightning_module.automatic_optimization
        else loops.manual_optimization
    )
    run = loop.run

    def inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    return replaced(loop, "run", inside)


def wrapped_optimizers(trainer: Any) -> list[Any]:
    return trainer.strategy._lightning_optimizers


@contextlib.contextmanager
def around_steps(wrapper: Any, before: Callable[[], None]) -> Iterator[None]:
    """Call `before` ahead of all that a wrapped optimizer's step does: counting, unscaling and hooks."""
    count = wrapper._on_before_step

    def both() -> None:
        before()
        count()

    with replaced(wrapper, "_on_before_step", both):
        yield


@contextlib.contextmanager
def counting_once(trainer: Any) -> Iterator[set[int]]:
    """Add one to `global_step` at the end if any optimizer stepped. Gives the indices of those that have."""
    stepped: set[int] = set()
    try:
        with contextlib.ExitStack() as stack:
            for index, wrapper in enumerate(wrapped_optimizers(trainer)):
                stack.enter_context(replaced(wrapper, "_on_before_step", lambda: None))
                stack.enter_context(replaced(wrapper, "_on_after_step", lambda i=index: stepped.add(i)))
            yield stepped
    finally:
        loop = trainer.fit_loop.epoch_loop
        manual = loop.manual_optimization.optim_step_progress
        if stepped:
            manual.increment_ready()
            manual.increment_completed()
        # `global_step` reads this one whenever the module has its own kind of optimization back.
        automatic = loop.automatic_optimization.optim_progress.optimizer.step.total
        automatic.ready = automatic.completed = manual.total.completed


def logger_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@contextlib.contextmanager
def logging_by_step(trainer: Any, stepped: Callable[[], bool]) -> Iterator[None]:
    """Have loggers count, and write, only the batches that step, as they do under automatic accumulation."""
    connector = trainer._logger_connector
    write = connector.update_train_step_metrics
    with (
        replaced(trainer.fit_loop.epoch_loop, "_should_accumulate", lambda: not stepped()),
        replaced(connector, "update_train_step_metrics", lambda: write() if stepped() else None),
    ):
        yield


@contextlib.contextmanager
def checkpointing_by_step(trainer: Any) -> Iterator[None]:
    """Under manual optimization, ModelCheckpoint ignores `train_time_interval` and warns of `every_n_train_steps`."""

    def as_automatic(hook: Callable[..., None]) -> Callable[..., None]:
        def on_train_batch_end(*args: Any, **kwargs: Any) -> None:
            with optimizing(trainer.lightning_module, automatic=True):
                hook(*args, **kwargs)

        return on_train_batch_end

    with contextlib.ExitStack() as stack:
        for saver in trainer.checkpoint_callbacks:
            stack.enter_context(replaced(saver, "on_train_batch_end", as_automatic(saver.on_train_batch_end)))
        yield


@contextlib.contextmanager
def scheduling(trainer: Any, steps_after: Callable[[Any], int | None]) -> Iterator[None]:
    """Have Lightning read and step schedulers under manual optimization as it does under automatic.

    `steps_after(optimizer)` is how often it has stepped, or None if it didn't in this batch.
    """
    module, strategy, loop = trainer.lightning_module, trainer.strategy, trainer.fit_loop.epoch_loop
    rules = sys.modules[type(loop).__module__.rpartition(".loops.")[0] + ".core.optimizer"]
    set_up, configure, update = (
        strategy.setup_optimizers,
        module.configure_optimizers,
        loop._update_learning_rates,
    )

    def setup_optimizers(trainer: Any) -> None:
        configs: list[Any] = []

        def configure_optimizers() -> Any:
            if (given := configure()) is None:
                return None
            optimizers, schedulers, monitor = rules._configure_optimizers(given)
            configs.extend(rules._configure_schedulers_automatic_opt(schedulers, monitor))
            return optimizers, [config.scheduler for config in configs]

        with replaced(module, "configure_optimizers", configure_optimizers):
            set_up(trainer)
        strategy.lr_scheduler_configs = configs
        with optimizing(module, automatic=True):
            rules._validate_scheduler_api(configs, module)

    def update_learning_rates(interval: str, update_plateau_schedulers: bool) -> None:
        due = strategy.lr_scheduler_configs
        if due and interval == "step":
            counts = [(config, steps_after(config.scheduler.optimizer)) for config in due]
            due = [replace(c, frequency=1) for c, count in counts if count and count % c.frequency == 0]
        if due:
            with optimizing(module, automatic=True), replaced(strategy, "lr_scheduler_configs", due):
                update(interval, update_plateau_schedulers)

    with (
        replaced(strategy, "setup_optimizers", setup_optimizers),
        replaced(loop, "_update_learning_rates", update_learning_rates),
    ):
        yield


def log_sink(trainer: Any) -> Any:
    """What `self.log` hands its checked arguments to, as `sink.log(hook, name, value, **options)`."""
    return trainer._results


def log_for_step(trainer: Any, name: str, value: Tensor, *, prog_bar: bool = False) -> None:
    """In an epoch's first batch, `self.log` would wipe what `training_step` had logged before a hook logged."""
    log_sink(trainer).log(
        "safetrain", name, value, prog_bar=prog_bar, on_step=True, on_epoch=False, batch_size=1
    )


def running_hook(module: Any) -> contextlib.AbstractContextManager[None]:
    """Lightning forgets which hook is running when one that it calls inside raises, and then refuses `self.log`."""
    return replaced(module, "_current_fx_name", module._current_fx_name)


def metric_attributes(metric: Any) -> list[str]:
    """What updating a torchmetrics metric changes."""
    return [*metric._defaults, "_update_count", "_computed", "_forward_cache"]


@contextlib.contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Hold back the parameters' own hooks, for a gradient that will reach them again."""
    tables = (table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
    held = [(table, dict(table)) for table in tables if table]
    for table, _ in held:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in held:
            table.update(hooks)
