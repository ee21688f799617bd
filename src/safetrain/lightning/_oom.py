"""OOMGuard: `oom_guard` around each of the module's steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

from safetrain._adapt.split import StepsItself, current_run
from safetrain._memory.options import Options, Rung, Shrink, check_function, read_options
from safetrain._memory.plan import Plan
from safetrain._oom_guard import Runner
from safetrain._step.optimizers import runs_backward_itself
from safetrain._torch import lightning as internals
from safetrain.lightning._automatic import Backward
from safetrain.lightning._base import FORMAT, STEPS, TRAINING, Layer, Step, current, listed
from safetrain.lightning._logged import Logs, Metrics


class OOMGuard(Layer):
    """Make the training, validation, test and predict steps survive running out of memory.

    The module needs no change, and by default each step runs once. With `min_batch` or `min_resolution` a step may
    run several times for one batch. `self.log`, torchmetrics and schedulers then still count it once.

    Example:
        ``Trainer(callbacks=[OOMGuard(memory_limit="11GiB", min_batch=1)])``

    The arguments are those of `oom_guard`. The names in `state` are those of the module's attributes.
    """

    _depth = 3

    def __init__(
        self,
        *,
        rungs: Sequence[Rung] | None = None,
        memory_limit: str | int | None = None,
        state: Sequence[object] = (),
        batch_dim: int | Mapping[str, int | None] = 0,
        min_batch: int | None = None,
        batch_multiple: int = 1,
        reduction: Literal["mean", "sum"] = "mean",
        min_resolution: int | tuple[int, int] | None = None,
        multiple_of: int = 1,
        shrink: Shrink = "crop",
    ) -> None:
        super().__init__()
        self._options = read_options(
            (),
            rungs=rungs,
            memory_limit=memory_limit,
            state=listed(state),
            batch_dim=batch_dim,
            min_batch=min_batch,
            batch_multiple=batch_multiple,
            reduction=reduction,
            min_resolution=min_resolution,
            multiple_of=multiple_of,
            shrink=shrink,
        )
        self._runners = {name: Runner(name, self._options) for name in STEPS}
        self._guarded: dict[str, _GuardedStep] = {}

    @property
    def plans(self) -> dict[str, Plan]:
        """How each kind of step is being run, by its method's name."""
        return {name: runner.guard.plans.plan for name, runner in self._runners.items()}

    @property
    def plan(self) -> Plan:
        """How `training_step` is being run."""
        return self.plans[TRAINING]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._undo.enter_context(
            internals.around_optimization(trainer, functools.partial(self._watched, pl_module))
        )

    def _watched(self, module: Any) -> AbstractContextManager[None]:
        """Automatic optimization's backward pass and step come after `training_step` has returned."""
        guard = self._runners[TRAINING].guard
        is_tight = guard.mode.is_recording or guard.is_new(0)  # Then even a logged value may not fit.
        is_watched = module.automatic_optimization or self._options.adapts or is_tight
        return guard.around_a_batch() if is_watched else nullcontext()

    def _close(self) -> None:
        super()._close()
        # Only the plans outlive a run. The rest refers to its module and its ranks.
        state = self.state_dict()
        self._runners, self._guarded = {name: Runner(name, self._options) for name in STEPS}, {}
        self.load_state_dict(state)

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        if name not in self._guarded:
            signature = check_function(getattr(trainer.lightning_module, name), self._options)
            # An iterator can't give its batch again, and such a strategy keeps state that a failed run would corrupt.
            if "dataloader_iter" in signature.parameters or runs_backward_itself(trainer.strategy):
                self._runners[name] = Runner(name, _in_place(self._options))
            self._guarded[name] = _GuardedStep(trainer, self._runners[name], signature)
        return functools.partial(self._guarded[name].run, step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            **{name: each.guard.plans.state_dict() for name, each in self._runners.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for runners in (
            {name: Runner(name, self._options) for name in STEPS},
            self._runners,
        ):  # First, a dry run.
            for name, runner in runners.items():
                runner.guard.plans.load_state_dict(current(state_dict).get(name, {}))


def _in_place(options: Options) -> Options:
    return replace(options, rungs=tuple(rung for rung in options.rungs if rung in ("recompute", "offload")))


def _before_own_step() -> None:
    """The guard itself would stop a piece only after Lightning had counted the step and unscaled."""
    if (run := current_run()) is not None and not run.is_alone and not run.progress.committed:
        raise StepsItself


class _GuardedStep:
    """One kind of step, for one run of a Trainer."""

    def __init__(self, trainer: Any, runner: Runner, signature: Any) -> None:
        self._trainer, self._module, self._runner, self._signature = (
            trainer,
            trainer.lightning_module,
            runner,
            signature,
        )
        self._guard = runner.guard
        self._trains = self._guard.name == TRAINING
        self._shown: dict[str, float] | None = None if self._trains else self._figures()

    def run(self, step: Step, *args: Any) -> Any:
        code = getattr(self._module, self._guard.name)
        is_automatic = self._trains and self._module.automatic_optimization
        if self._guard.options.adapts and not (is_automatic and self._runner.knowledge.ranks.obstacle):
            result = self._adapting(step, args, code)
        elif self._guard.options.adapts:
            result = step(*args)  # `OOMGuard._watched` retries its operations
        else:
            result = self._runner.run(step, self._signature, args, {}, code=code)
        self._show()
        return result

    def _adapting(self, step: Step, args: tuple[Any, ...], code: Step) -> Any:
        trainer, module, runner = self._trainer, self._module, self._runner
        logs, metrics, backward = Logs(internals.log_sink(trainer)), Metrics(module), None
        with ExitStack() as stack:
            stack.enter_context(logs.deferred())
            stack.enter_context(metrics.watched())
            if self._trains and module.automatic_optimization:
                backward = Backward(trainer, lambda: runner.guard.plans.plan, runner.knowledge.ranks)
                stack.enter_context(backward.gradients_aside())
                step = functools.partial(backward.piece, step)
            elif self._trains:
                for wrapper in internals.wrapped_optimizers(trainer):
                    stack.enter_context(internals.around_steps(wrapper, _before_own_step))

            def attempt(*args: Any) -> Any:
                with internals.running_hook(module):
                    return step(*args)

            result = runner.run(attempt, self._signature, args, {}, code=code, state=(logs, metrics))
        logs.write()
        return result if backward is None else backward.deliver(result)

    def _figures(self) -> dict[str, float]:
        plan = self._guard.plans.plan
        height, width = plan.resolution or (0, 0)
        values = {"micro_batch": plan.micro_batch or 0, "recompute": plan.recompute, "offload": plan.offload}
        values |= {"height": height, "width": width} if self._guard.options.min_resolution else {}
        prefix = f"oom_guard/{self._guard.name.removesuffix('_step')}"
        return {f"{prefix}/{key}": float(value) for key, value in values.items()}

    def _show(self) -> None:
        """Write the plan to the loggers when it changes. `self.log` would lose it between logging steps."""
        if (figures := self._figures()) != self._shown:
            self._shown = figures
            for logger in self._trainer.loggers:
                logger.log_metrics(figures, step=internals.logger_step(self._trainer))
