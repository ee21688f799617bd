"""Looks for NaN in a phase's gradients, and then skips the phase, holds them for `accumulate`, or clips and steps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adagrad, SparseAdam

from safetrain._errors import NonFiniteError, NonFiniteWarning, UnsupportedError
from safetrain._out_of_memory import is_out_of_memory
from safetrain._step import gradients, scaling
from safetrain._step.gradients import Gradients, GradientSum
from safetrain._step.optimizers import OptimizerAdapter
from safetrain._step.piece import Piece, current
from safetrain._step.ranks import PhaseSync
from safetrain._step.report import StepReport
from safetrain._step.scaling import Scaling
from safetrain._step.updates import StepOptions, Update
from safetrain._torch import optimizers
from safetrain._warn import warn

# A few bad batches can come together. This many mean that the weights or the code are at fault.
SKIPS_IN_A_ROW = 25


class Phase:
    """The updates of a phase that have a loss, with each optimizer's gradient."""

    def __init__(self, updates: Sequence[Update], sums: GradientSum, options: StepOptions) -> None:
        self.options = options
        self.updates: list[Update] = []
        self.gradients: dict[OptimizerAdapter, Gradients] = {}
        self.report = StepReport({}, {})
        for update in updates:
            if update.name in sums.losses:
                self.updates.append(update)
                self.report.losses[update.name] = sums.losses[update.name]
                for adapter in update.adapters:
                    self.gradients[adapter] = sums.gradients[adapter.record]
        self.norms: dict[OptimizerAdapter, Tensor] = {}
        self.moved: list[Tensor] = []
        self.nonfinite = False
        self.stepping = False
        """Whether the optimizers have begun to step, and not finished."""

    def measure(self) -> None:
        """Take the norm of each optimizer's mean gradient."""
        self._check_layouts()
        self._take_norms({adapter: gradients.norm(found) for adapter, found in self.gradients.items()})

    def _check_layouts(self) -> None:
        for adapter, found in self.gradients.items():
            if gradients.coalesce(found) or isinstance(adapter.optimizer, SparseAdam):
                _check_layouts(adapter, found)

    def _take_norms(self, of_sums: Mapping[OptimizerAdapter, Tensor]) -> None:
        self.norms = {
            e: norm / (e.record.count + 1) if e.record.count else norm for e, norm in of_sums.items()
        }
        for update in self.updates:
            self.report.grad_norms[update.name] = gradients.joint_norm(
                [self.norms[e] for e in update.adapters]
            )

    def finish(self, scaler: Scaling | None, sync: PhaseSync | None, piece: Piece | None) -> None:
        for adapter, found in self.gradients.items():
            if adapter.record.count:
                held = {
                    key: value for key, value in adapter.record.window.items() if key in adapter.parameters
                }
                gradients.add(found, held, borrowed=True)
        more = [*self.report.losses.values()]
        if scaler is not None and more:
            more.append(scaler.scale(more[0].device))
        checked = self.options.nonfinite != "ignore" or scaler is not None

        values: Sequence[float] = ()
        if sync is not None:
            self._check_layouts()
            norms, values = sync.average(
                self.updates, self.gradients, more, None if piece is None else piece.commit
            )
            self._take_norms(norms)
        elif self.updates:
            self.measure()
            if checked:
                values = gradients.gather([*self.norms.values(), *more]).tolist()
        fault, overflowed = self._find_nonfinite(values, scaler, sync) if checked else ("", [])
        if self.updates and not fault:
            self._apply(overflowed, scaler, sync, piece)
            return
        if sync is not None:
            sync.end()
        if fault:
            self._skip(fault)

    def _find_nonfinite(
        self, values: Sequence[float], scaler: Scaling | None, sync: PhaseSync | None
    ) -> tuple[str, list[OptimizerAdapter]]:
        """What is non-finite, if anything is, and the optimizers that merely overflowed.

        `values` are each optimizer's norm, each loss and the scale.
        """
        if math.isfinite(sum(values)):
            return "", []
        norms = dict(zip(self.norms, values, strict=False))
        where = " on some rank" if sync else ""
        for name, value in zip(self.report.losses, values[len(norms) :], strict=False):
            if not math.isfinite(value):
                return f"The loss of {name!r} is {value}{where}", []
        if scaler is None and not any(map(math.isnan, norms.values())):
            norms = dict(zip(self.norms, self._wide_norms(sync), strict=True))
        bad = [adapter for adapter, value in norms.items() if not math.isfinite(value)]
        if bad and (scaler is None or values[-1] <= scaling.FLOOR):
            name = next(update.name for update in self.updates if bad[0] in update.adapters)
            return f"The gradient of {name!r} holds NaN or infinity{where}, though its loss is finite", []
        return "", bad

    def _wide_norms(self, sync: PhaseSync | None) -> list[float]:
        """A norm is infinite, but perhaps only the squares of finite values overflowed."""
        if sync is not None:
            norms, values = sync.wide_norms(self.gradients)
            self._take_norms(norms)
            return values
        self._take_norms({adapter: gradients.wide_norm(found) for adapter, found in self.gradients.items()})
        return gradients.gather(list(self.norms.values())).tolist()

    def _skip(self, fault: str) -> None:
        self.nonfinite = True
        self.report.skipped = tuple(update.name for update in self.updates)
        for adapter in self.gradients:
            adapter.record.drop_window()
            adapter.record.skips += 1
            adapter.skip()
        skips = max(adapter.record.skips for adapter in self.gradients)
        names = " and ".join(map(repr, self.report.skipped))
        cure = (
            "Check the batch, then any log, sqrt or division; torch.autograd.detect_anomaly() finds the line."
        )
        if self.options.nonfinite == "raise":
            raise NonFiniteError(f"{fault}, so {names} didn't step. {cure}")
        if self.options.nonfinite == "ignore":
            return
        if skips >= SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"{fault}, so {names} didn't step. That is {skips} times in a row, so training has stalled. {cure}"
            )
        if any(adapter.record.skips == 1 for adapter in self.gradients):
            warn(
                NonFiniteWarning,
                f"{fault}, so {names} didn't step; {SKIPS_IN_A_ROW} in a row will raise. {cure}",
            )

    def _apply(
        self,
        overflowed: list[OptimizerAdapter],
        scaler: Scaling | None,
        sync: PhaseSync | None,
        piece: Piece | None,
    ) -> None:
        finite = [adapter for adapter in self.gradients if adapter not in overflowed]
        # An overflow stays in its window to the end, so that the players' windows stay in step.
        held = [adapter for adapter in self.gradients if adapter.record.count + 1 < self.options.accumulate]
        overflowed = [adapter for adapter in overflowed if adapter not in held]
        due = [adapter for adapter in finite if adapter not in held]
        for adapter in due:
            if adapter.record.count:
                gradients.scale(self.gradients[adapter], 1 / (adapter.record.count + 1))
            if adapter.has_hooks:
                with sync.group.in_user_code() if sync else contextlib.nullcontext():
                    self._run_hooks(adapter)
        for adapter, factor in self._clipping(due, finite).items() if self.options.limits else ():
            gradients.scale(self.gradients[adapter], factor)

        if piece is not None:
            piece.before_step(self._names(due), [e.parameters[key] for e in due for key in self.gradients[e]])

        # Nothing has changed up to here.
        if sync is not None:
            sync.agree_to_step()
        if piece is not None:
            piece.commit()
        if scaler is not None and (due or overflowed):
            scaler.record(overflowed=bool(overflowed))
        for adapter in overflowed:
            adapter.record.drop_window()
            adapter.skip()
        for adapter in held:
            adapter.record.window = self.gradients[adapter]
            adapter.record.count += 1
        if overflowed:
            self.report.skipped = self._names(overflowed)
        done: list[OptimizerAdapter] = []
        self.stepping = True
        try:
            for adapter in due:
                self.moved += map(adapter.parameters.__getitem__, self.gradients[adapter])
                step(adapter, self.gradients[adapter])
                done.append(adapter)
            self.stepping = False
        finally:
            self.report.stepped = self._names(done)

    def _names(self, adapters: list[OptimizerAdapter]) -> tuple[str, ...]:
        chosen = set(adapters)
        return tuple([update.name for update in self.updates if not chosen.isdisjoint(update.adapters)])

    def _clipping(
        self, due: list[OptimizerAdapter], finite: list[OptimizerAdapter]
    ) -> dict[OptimizerAdapter, Tensor]:
        """Each optimizer's factor. One that several updates name gets the smallest of theirs."""
        factors: dict[OptimizerAdapter, Tensor] = {}
        for update in self.updates:
            clipped = [adapter for adapter in update.adapters if adapter in due]
            if clipped and (limit := self.options.limits.get(update.name)) is not None:
                norm = gradients.joint_norm(
                    [self.norms[adapter] for adapter in update.adapters if adapter in finite]
                )
                factor = (limit / (norm + 1e-6)).clamp(max=1.0)
                for adapter in clipped:
                    factors[adapter] = (
                        gradients.gather([factor, factors[adapter]]).min() if adapter in factors else factor
                    )
        return factors

    def _run_hooks(self, adapter: OptimizerAdapter) -> None:
        """Let a framework's hooks read or change the gradients."""
        found = self.gradients[adapter]
        for key, gradient in found.items():
            adapter.parameters[key].grad = gradient
        adapter.before_step()
        found.clear()
        for key, parameter in adapter.parameters.items():
            if parameter.grad is not None:
                found[key], parameter.grad = parameter.grad, None


def step(adapter: OptimizerAdapter, found: Gradients) -> None:
    """Put these gradients in `.grad`, step, and clear `.grad`. `found` is emptied, so that they are freed."""
    record = adapter.record
    parameters = list(map(adapter.parameters.__getitem__, found))
    for parameter, gradient in zip(parameters, found.values(), strict=False):
        parameter.grad = gradient
    record.mark_stepped(parameters)
    found.clear()
    try:
        if record.has_state:
            adapter.step()
        else:
            _first_step(adapter, parameters)
    except BaseException as error:
        error.add_note(
            f"This happened inside the step of {record.name!r}'s optimizer, which may have changed some of its "
            "weights and state. Resume from a checkpoint."
        )
        raise
    finally:
        # Fused optimizers, and those that write to `.data`, hide their step from torch's own check.
        increment_version(parameters)
        torch.clear_autocast_cache()  # or an enclosing autocast region keeps serving the old weights
        for parameter in parameters:
            parameter.grad = None


def _first_step(adapter: OptimizerAdapter, parameters: list[Tensor]) -> None:
    """Adam and its like allocate their state in their first step, before they change anything.

    If that fails, torch leaves the state half built, and every later step raises KeyError. So it is taken away.
    """
    state = adapter.optimizer.state
    fresh, versions = {id(p) for p in parameters if p not in state}, [p._version for p in parameters]
    for is_last in (current.get() is None, True):
        try:
            adapter.step()
        except (RuntimeError, MemoryError) as error:
            if not optimizers.was_building_state(error):
                raise
            untouched = [p for p, then in zip(parameters, versions, strict=True) if p._version == then]
            for parameter in untouched:
                if id(parameter) in fresh:
                    state.pop(parameter, None)
            if is_last or len(untouched) < len(parameters) or not is_out_of_memory(error):
                raise
        else:
            adapter.record.has_state = True
            return


def _check_layouts(adapter: OptimizerAdapter, found: Gradients) -> None:
    """torch's optimizers only find these out in `step`, when the phase's other optimizers may have stepped."""
    optimizer = adapter.optimizer
    if isinstance(optimizer, SparseAdam):
        wrong = not all(gradient.is_sparse for gradient in found.values())
    else:
        torchs_own = type(optimizer).__module__.startswith("torch.optim.")
        wrong = torchs_own and not isinstance(optimizer, SGD | Adagrad)
    if wrong:
        raise UnsupportedError(
            f"{adapter.record.name!r}: {type(optimizer).__name__} can't take these gradients. Give sparse embeddings "
            "to SparseAdam and the other layers to Adam, and list both: (loss, [opt_sparse, opt_dense])."
        )
