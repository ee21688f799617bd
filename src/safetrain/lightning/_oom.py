"""OOMGuard: `oom_guard` around each of the module's steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from safetrain._errors import RecoveryWarning, UnsupportedError
from safetrain._memory.batch import Batch
from safetrain._memory.block import GuardedBlock
from safetrain._memory.guard_state import GuardState
from safetrain._memory.options import Rung, Shrink, check_function, read_options
from safetrain._memory.plan import Plan
from safetrain._memory.retry import RetryLoop
from safetrain._memory.store import Store
from safetrain._memory.watch import Watch
from safetrain._step import gradients, piece, ranks
from safetrain._step.gradients import Gradients
from safetrain._step.optimizers import OptimizerRecord, parameters_of, runs_backward_itself
from safetrain._torch import lightning as internals
from safetrain._torch.lightning import without_gradient_hooks
from safetrain.lightning._base import FORMAT, STEPS, TRAINING, Layer, Step, current, listed, resolve
from safetrain.lightning._side_effects import Logs, Metrics, Schedulers, StepStatus, metrics_in
from safetrain.lightning._windows import scaler_of

# ---- Brings automatic optimization's backward pass inside the guard.
#
# Lightning runs backward after `training_step` has returned, too late to try again. So each piece is differentiated
# as it ends, and Lightning gets a stand-in for the loss whose backward pass delivers their sum. Its accumulation,
# scaler, clipping, hooks and DDP's all-reduce then work as they always do.


_SUM = OptimizerRecord("loss")  # the key of the pieces' sum in the guard's tally


class Backward:
    """The backward passes of one batch."""

    def __init__(self, trainer: Any, guard: GuardState, status: StepStatus) -> None:
        self._trainer, self._guard, self._status = trainer, guard, status
        module = trainer.lightning_module
        self._optimized = parameters_of(trainer.optimizers[0])
        self._parameters: dict[int, Tensor] = {id(p): p for p in module.parameters()} | self._optimized
        self._aside: Gradients = {}
        self._sum: Gradients = {}
        self._factor: Tensor | float = 1.0
        self._untouched: list[Any] = []

    def _take(self) -> Gradients:
        found = {key: p.grad for key, p in self._parameters.items() if p.grad is not None}
        for key in found:
            self._parameters[key].grad = None
        return found

    @contextlib.contextmanager
    def gradients_aside(self) -> Iterator[None]:
        """Keep what Lightning has accumulated out of the attempts' way."""
        self._aside = self._take()
        try:
            yield
        finally:
            for key, gradient in self._aside.items():
                self._parameters[key].grad = gradient
            self._aside = {}

    def _free_spent(self) -> None:
        """Lightning clears the last step's gradients after the forward pass. Short of memory, that is too late."""
        trainer = self._trainer
        clears = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        usual = type(trainer.lightning_module).optimizer_zero_grad.__qualname__.startswith("LightningModule.")
        if clears and usual:
            self._aside = {key: held for key, held in self._aside.items() if key not in self._optimized}

    def piece(self, step: Step, *args: Any) -> Any:
        # Nothing will be retried, so Lightning may as well do it.
        if self._guard.rank_sync.obstacle is not None:
            self._untouched.append(step(*args))
            return None
        part = piece.current.get()
        assert part is not None
        if ranks.in_a_group():
            # So the ranks meet as the guarded call ends, before any of them enters DDP's all-reduce.
            progress = self._status.call.progress
            progress.team = progress.team or ranks.group_for(self._parameters)
        self._sum = part.tally.gradients.setdefault(_SUM, {})
        if self._guard.plan != Plan():
            self._free_spent()
        try:
            result = step(*args)
            loss = _loss_of(result)
            if loss is None or not loss.requires_grad:
                return result
            # At the size that Lightning would use, so that float16 overflows and underflows as it would have.
            self._factor = 1 / self._trainer.accumulate_grad_batches
            if (scaler := scaler_of(self._trainer)) is not None:
                self._factor = scaler.scale(torch.full((), self._factor, device=loss.device))
            with (
                torch.autocast(loss.device.type, enabled=False),
                without_gradient_hooks(self._parameters.values()),
            ):
                was_empty = not self._sum
                while self._sum:  # backward adds to it in place, so a split holds one set of gradients
                    key, held = self._sum.popitem()
                    self._parameters[key].grad = held
                (loss * (self._factor * part.share)).backward()
            self._sum.update(self._take())
            if was_empty and not part.last:  # a CUDA graph would overwrite them for the next piece
                gradients.copy(self._sum)
        except BaseException:
            self._sum = {}
            raise
        finally:
            self._take()
        return _with_loss(result, loss.reshape(()))

    def deliver(self, result: Any) -> Any:
        if self._untouched:
            return self._untouched.pop()
        loss = _loss_of(result)
        if loss is None or not self._sum:
            return result
        parameters = [self._parameters[key] for key in self._sum]
        return _with_loss(result, _StandIn.apply(loss, self._sum, self._factor, *parameters))


def _loss_of(result: Any) -> Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss if isinstance(loss, Tensor) else None


def _with_loss(result: Any, loss: Tensor) -> Any:
    return {**result, "loss": loss} if isinstance(result, Mapping) else loss


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, found: Gradients, factor: Tensor | float, *_: Tensor) -> Tensor:
        context.found, context.factor = found, factor
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        found = context.found
        if torch.is_grad_enabled() or not found:
            raise UnsupportedError(
                "Under OOMGuard, automatic optimization's loss can be differentiated once, and without "
                "create_graph=True. Remove the module's backward() override, or OOMGuard."
            )
        gradients.coalesce(found)
        gradients.scale(found, seed / context.factor)
        delivered = tuple(found.values())
        found.clear()  # so that `.grad` takes them over, and doesn't copy them
        return None, None, None, *delivered


class OOMGuard(Layer):
    """Make the training, validation, test and predict steps survive running out of memory.

    The module needs no change, and each kind of step has its own plan. If a step has to run again for one batch,
    `self.log`, torchmetrics, schedulers and the module's attributes still count it once, or a warning names them.

    Example:
        ``Trainer(callbacks=[OOMGuard(memory_limit="11GiB")])``

    The arguments are those of `oom_guard`. `state` also takes names of the module's attributes.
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
