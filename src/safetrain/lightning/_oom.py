"""OOMGuard: `oom_guard` around each of the module's steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

from safetrain._errors import RecoveryWarning
from safetrain._memory.activations.store import Store
from safetrain._memory.batch import Batch
from safetrain._memory.block import GuardedBlock
from safetrain._memory.call import RetryLoop
from safetrain._memory.history import GuardState
from safetrain._memory.ladder import Plan
from safetrain._memory.options import Rung, Shrink, check_function, read_options
from safetrain._memory.watch import Watch
from safetrain._step.optimizers import runs_backward_itself
from safetrain._torch import trainer as internals
from safetrain.lightning._automatic import Backward
from safetrain.lightning._base import FORMAT, STEPS, TRAINING, Layer, Step, current, listed, resolve
from safetrain.lightning._logs import Logs
from safetrain.lightning._once import Metrics, Schedulers, StepStatus, metrics_in


class OOMGuard(Layer):
    """Make the training, validation, test and predict steps survive running out of memory.

    It takes the options of `oom_guard`, and each kind of step has its own plan. A step may run several times for
    one batch. `self.log`, torchmetrics and schedulers still count it once; other side effects belong in
    `on_train_batch_end` and its like, or in `state`, which also takes names of the module's attributes.
    """

    _depth = 3

    def __init__(
        self,
        *,
        rungs: Sequence[Rung] | None = None,
        memory_limit: str | int | None = None,
        state: Sequence[object] = (),
        batch_dim: int | Mapping[str, int | None] = 0,
        min_batch: int = 1,
        batch_multiple: int = 1,
        reduction: Literal["mean", "sum"] = "mean",
        min_resolution: int | tuple[int, int] | None = None,
        multiple_of: int = 1,
        shrink: Shrink = "crop",
    ) -> None:
        super().__init__()
        self._state = listed(state)
        self._read = functools.partial(
            read_options,
            (),
            rungs=rungs,
            memory_limit=memory_limit,
            batch_dim=batch_dim,
            min_batch=min_batch,
            batch_multiple=batch_multiple,
            reduction=reduction,
            min_resolution=min_resolution,
            multiple_of=multiple_of,
            shrink=shrink,
        )
        self._options = self._read(state=[thing for thing in self._state if not isinstance(thing, str)])
        self._guards = {name: GuardState(name, self._options) for name in STEPS}
        self._guarded: dict[str, _GuardedStep] = {}
        self._block: GuardedBlock | None = None

    @property
    def plans(self) -> dict[str, Plan]:
        """How each kind of step is being run, by its method's name."""
        return {name: guard.plan for name, guard in self._guards.items()}

    @property
    def plan(self) -> Plan:
        """How `training_step` is being run."""
        return self._guards[TRAINING].plan

    @property
    def dropped(self) -> int:
        """The samples that weren't finished, because they failed after the module's own `optimizer.step()`."""
        return self._guards[TRAINING].dropped

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._undo.enter_context(
            internals.around_optimization(trainer, functools.partial(self._watched, trainer))
        )

    def _watched(self, trainer: Any) -> AbstractContextManager[None]:
        """Around what follows `training_step`'s own guard: logging, and automatic optimization's clipping and step."""
        guard, device = self._guards[TRAINING], trainer.strategy.root_device
        if not guard.should_watch(device, 0):
            return nullcontext()
        if guard.rank_sync.obstacle is not None:  # nothing else guards the step
            self._block = self._block or GuardedBlock(self._options, TRAINING)
            return self._block.guarding()
        return Watch(Store(may_move="offload" in self._options.rungs), guard.limit).watching(device)

    def _close(self) -> None:
        super()._close()
        # Only the plans outlive a run. The rest refers to its module and its ranks.
        state = self.state_dict()
        self._guards = {name: GuardState(name, self._options) for name in STEPS}
        self._guarded, self._block = {}, None
        self.load_state_dict(state)

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        if name not in self._guarded:
            state = resolve(trainer.lightning_module, self._state, "OOMGuard's state=")
            self._guarded[name] = _GuardedStep(trainer, self._guards[name], self._read(state=state).state)
        return functools.partial(self._guarded[name].run, step)

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **{name: guard.state_dict() for name, guard in self._guards.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, guard in self._guards.items():
            guard.load_state_dict(current(state_dict)[name])


class _GuardedStep:
    """One kind of step, for one run of a Trainer."""

    def __init__(self, trainer: Any, guard: GuardState, state: tuple[Any, ...]) -> None:
        self._trainer, self._module, self._guard = trainer, trainer.lightning_module, guard
        self._trains = guard.name == TRAINING
        self._signature = check_function(getattr(self._module, guard.name), guard.options)
        self._state = state
        self._skip = metrics_in(self._module)  # `Metrics` looks after them
        self._shown: Plan | None = None if self._trains else Plan()
        self._obstacle = None
        if "dataloader_iter" in self._signature.parameters:
            self._obstacle = "it takes batches from dataloader_iter, which can't give them again"
        elif runs_backward_itself(trainer.strategy):
            self._obstacle = (
                f"{type(trainer.strategy).__name__} keeps state that a failed attempt would corrupt"
            )

    def run(self, step: Step, *args: Any) -> Any:
        trainer, module, guard = self._trainer, self._module, self._guard
        if self._obstacle is not None:
            guard.warn_once(
                RecoveryWarning, "unguarded", f"OOMGuard won't guard {guard.name}: {self._obstacle}."
            )
            return step(*args)

        automatic = self._trains and module.automatic_optimization
        if automatic and guard.rank_sync.obstacle is not None:  # the first call has warned of it
            return step(*args)

        status = StepStatus()
        logs, metrics = Logs(internals.log_sink(trainer), status), Metrics(self._skip)
        state = [*self._state, logs, metrics]
        backward = None
        with ExitStack() as stack:
            stack.enter_context(logs.deferred())
            stack.enter_context(metrics.watched())
            if automatic:
                backward = Backward(trainer, guard, status)
                stack.enter_context(backward.gradients_aside())
                step = functools.partial(backward.piece, step)
            elif self._trains:
                for wrapper in internals.wrapped_optimizers(trainer):
                    stack.enter_context(internals.around_steps(wrapper, status.before_step))
                if trainer.lr_scheduler_configs:
                    state.append(schedulers := Schedulers(trainer, status))
                    stack.enter_context(schedulers.once())

            def attempt(*args: Any) -> Any:
                with internals.running_hook(module):
                    return step(*args)

            guard.options = options = replace(guard.options, state=tuple(state))
            stack.callback(self._forget, status)
            batch = Batch(self._signature, args, {}, options)
            status.call = RetryLoop(
                guard, attempt, (module,), batch, code=getattr(module, guard.name), skip=self._skip
            )
            result = status.call.run()
        logs.write()
        self._show()
        return result if backward is None else backward.deliver(result)

    def _forget(self, status: StepStatus) -> None:
        """Break the cycles through the call, which would keep its batch until the garbage collector ran."""
        vars(status).pop("call", None)
        self._guard.options = replace(self._guard.options, state=())

    def _show(self) -> None:
        """Write the plan to the loggers when it changes. `self.log` would lose it between logging steps."""
        plan, name = self._guard.plan, self._guard.name
        if plan == self._shown:
            return
        self._shown = plan
        height, width = plan.resolution or (0, 0)
        values = {"micro_batch": plan.micro_batch or 0, "recompute": plan.recompute, "offload": plan.offload}
        values |= {"height": height, "width": width} if self._guard.options.min_resolution else {}
        prefix = f"oom_guard/{name.removesuffix('_step')}"
        for logger in self._trainer.loggers:
            metrics = {f"{prefix}/{key}": float(value) for key, value in values.items()}
            logger.log_metrics(metrics, step=internals.logger_step(self._trainer))
