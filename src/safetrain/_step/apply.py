"""Judges a phase's gradients, and then steps, holds or drops them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adagrad, SparseAdam

from safetrain._errors import NonFiniteError, NonFiniteWarning, UnsupportedError
from safetrain._shortage import is_out_of_memory
from safetrain._step import gradients, scaling
from safetrain._step.gradients import Gradients, Tally
from safetrain._step.optimizers import Engine
from safetrain._step.piece import Piece, current
from safetrain._step.ranks import Meeting
from safetrain._step.report import StepReport
from safetrain._step.scaling import Scaling
from safetrain._step.updates import Options, Update
from safetrain._torch import optimizers
from safetrain._where import warn

SKIPS_IN_A_ROW = 25


class Phase:
    """The updates of a phase that have a loss, with each optimizer's gradient."""

    def __init__(self, updates: Sequence[Update], tally: Tally, options: Options) -> None:
        self.options = options
        self.updates: list[Update] = []
        self.gradients: dict[Engine, Gradients] = {}
        self.report = StepReport({}, {})
        for update in updates:
            if update.name in tally.losses:
                self.updates.append(update)
                self.report.losses[update.name] = tally.losses[update.name]
                for engine in update.engines:
                    self.gradients[engine] = tally.gradients[engine.ledger]
        self.norms: dict[Engine, Tensor] = {}
        self.moved: list[Tensor] = []
        self.nonfinite = False
        self.stepping = False
        """Whether the optimizers have begun to step, and not finished."""

    def measure(self) -> None:
        """Take the norm of each optimizer's mean gradient."""
        self._check_layouts()
        self._take_norms({engine: gradients.norm(found) for engine, found in self.gradients.items()})

    def _check_layouts(self) -> None:
        for engine, found in self.gradients.items():
            if gradients.coalesce(found) or isinstance(engine.optimizer, SparseAdam):
                _check_layouts(engine, found)

    def _take_norms(self, of_sums: Mapping[Engine, Tensor]) -> None:
        self.norms = {
            e: norm / (e.ledger.count + 1) if e.ledger.count else norm for e, norm in of_sums.items()
        }
        for update in self.updates:
            self.report.grad_norms[update.name] = gradients.joint_norm(
                [self.norms[e] for e in update.engines]
            )

    def conclude(self, scaler: Scaling | None, meeting: Meeting | None, piece: Piece | None) -> None:
        for engine, found in self.gradients.items():
            if engine.ledger.count:
                held = {key: value for key, value in engine.ledger.window.items() if key in engine.parameters}
                gradients.add(found, held, borrowed=True)
        more = [*self.report.losses.values()]
        if scaler is not None and more:
            more.append(scaler.scale(more[0].device))
        checked = self.options.nonfinite != "ignore" or scaler is not None

        values: Sequence[float] = ()
        if meeting is not None:
            self._check_layouts()
            norms, values = meeting.average(
                self.updates, self.gradients, more, None if piece is None else piece.commit
            )
            self._take_norms(norms)
        elif self.updates:
            self.measure()
            if checked:
                values = gradients.gather([*self.norms.values(), *more]).tolist()
        fault, overflowed = self._judge(values, scaler, meeting) if checked else ("", [])
        if self.updates and not fault:
            self._apply(overflowed, scaler, meeting, piece)
            return
        if meeting is not None:
            meeting.end()
        if fault:
            self._skip(fault)

    def _judge(
        self, values: Sequence[float], scaler: Scaling | None, meeting: Meeting | None
    ) -> tuple[str, list[Engine]]:
        """What is non-finite, if anything is, and the optimizers that merely overflowed.

        `values` are each optimizer's norm, each loss and the scale.
        """
        if math.isfinite(sum(values)):
            return "", []
        norms = dict(zip(self.norms, values, strict=False))
        where = " on some rank" if meeting else ""
        for name, value in zip(self.report.losses, values[len(norms) :], strict=False):
            if not math.isfinite(value):
                return f"The loss of {name!r} is {value}{where}", []
        if scaler is None and not any(map(math.isnan, norms.values())):
            norms = dict(zip(self.norms, self._look_again(meeting), strict=True))
        bad = [engine for engine, value in norms.items() if not math.isfinite(value)]
        if bad and (scaler is None or values[-1] <= scaling.FLOOR):
            name = next(update.name for update in self.updates if bad[0] in update.engines)
            return f"The gradient of {name!r} holds NaN or infinity{where}, though its loss is finite", []
        return "", bad

    def _look_again(self, meeting: Meeting | None) -> list[float]:
        """A norm is infinite, but perhaps only the squares of finite values overflowed."""
        if meeting is not None:
            norms, values = meeting.wide_norms(self.gradients)
            self._take_norms(norms)
            return values
        self._take_norms({engine: gradients.wide_norm(found) for engine, found in self.gradients.items()})
        return gradients.gather(list(self.norms.values())).tolist()

    def _skip(self, fault: str) -> None:
        self.nonfinite = True
        self.report.skipped = tuple(update.name for update in self.updates)
        for engine in self.gradients:
            engine.ledger.drop_window()
            engine.ledger.skips += 1
            engine.skip()
        skips = max(engine.ledger.skips for engine in self.gradients)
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
        if any(engine.ledger.skips == 1 for engine in self.gradients):
            warn(
                NonFiniteWarning,
                f"{fault}, so {names} didn't step; {SKIPS_IN_A_ROW} in a row will raise. {cure}",
            )

    def _apply(
        self, overflowed: list[Engine], scaler: Scaling | None, meeting: Meeting | None, piece: Piece | None
    ) -> None:
        sound = [engine for engine in self.gradients if engine not in overflowed]
        # An overflow stays in its window to the end, so that the players' windows stay in step.
        held = [engine for engine in self.gradients if engine.ledger.count + 1 < self.options.accumulate]
        overflowed = [engine for engine in overflowed if engine not in held]
        due = [engine for engine in sound if engine not in held]
        for engine in due:
            if engine.ledger.count:
                gradients.scale(self.gradients[engine], 1 / (engine.ledger.count + 1))
            if engine.has_hooks:
                with meeting.team.in_user_code() if meeting else contextlib.nullcontext():
                    self._show(engine)
        for engine, factor in self._clipping(due, sound).items() if self.options.limits else ():
            gradients.scale(self.gradients[engine], factor)

        if piece is not None:
            piece.before_step(self._names(due), [e.parameters[key] for e in due for key in self.gradients[e]])

        # Nothing has changed up to here.
        if meeting is not None:
            meeting.agree_to_step()
        if piece is not None:
            piece.commit()
        if scaler is not None and (due or overflowed):
            scaler.record(overflowed=bool(overflowed))
        for engine in overflowed:
            engine.ledger.drop_window()
            engine.skip()
        for engine in held:
            engine.ledger.window = self.gradients[engine]
            engine.ledger.count += 1
        if overflowed:
            self.report.skipped = self._names(overflowed)
        done: list[Engine] = []
        self.stepping = True
        try:
            for engine in due:
                self.moved += map(engine.parameters.__getitem__, self.gradients[engine])
                step(engine, self.gradients[engine])
                done.append(engine)
            self.stepping = False
        finally:
            self.report.stepped = self._names(done)

    def _names(self, engines: list[Engine]) -> tuple[str, ...]:
        chosen = set(engines)
        return tuple([update.name for update in self.updates if not chosen.isdisjoint(update.engines)])

    def _clipping(self, due: list[Engine], sound: list[Engine]) -> dict[Engine, Tensor]:
        """Each optimizer's factor. One that several updates name gets the smallest of theirs."""
        factors: dict[Engine, Tensor] = {}
        for update in self.updates:
            clipped = [engine for engine in update.engines if engine in due]
            if clipped and (limit := self.options.limits.get(update.name)) is not None:
                norm = gradients.joint_norm(
                    [self.norms[engine] for engine in update.engines if engine in sound]
                )
                factor = (limit / (norm + 1e-6)).clamp(max=1.0)
                for engine in clipped:
                    factors[engine] = (
                        gradients.gather([factor, factors[engine]]).min() if engine in factors else factor
                    )
        return factors

    def _show(self, engine: Engine) -> None:
        """Let a framework's hooks read or change the gradients."""
        found = self.gradients[engine]
        for key, gradient in found.items():
            engine.parameters[key].grad = gradient
        engine.before_step()
        found.clear()
        for key, parameter in engine.parameters.items():
            if parameter.grad is not None:
                found[key], parameter.grad = parameter.grad, None


def step(engine: Engine, found: Gradients) -> None:
    """Step on these gradients, which it takes."""
    ledger = engine.ledger
    parameters = list(map(engine.parameters.__getitem__, found))
    for parameter, gradient in zip(parameters, found.values(), strict=False):
        parameter.grad = gradient
    ledger.stamp(parameters)
    found.clear()
    try:
        if ledger.has_state:
            engine.step()
        else:
            _first_step(engine, parameters)
    except BaseException as error:
        error.add_note(
            f"This happened inside the step of {ledger.name!r}'s optimizer, which may have changed some of its "
            "weights and state. Resume from a checkpoint."
        )
        raise
    finally:
        # Fused optimizers, and those that write to `.data`, hide their step from torch's own check.
        increment_version(parameters)
        torch.clear_autocast_cache()  # or an enclosing autocast region keeps serving the old weights
        for parameter in parameters:
            parameter.grad = None


def _first_step(engine: Engine, parameters: list[Tensor]) -> None:
    """Adam and its like allocate their state in their first step, before they change anything.

    If that fails, torch leaves the state half built, and every later step raises KeyError. So it is taken away.
    """
    state = engine.optimizer.state
    fresh, versions = {id(p) for p in parameters if p not in state}, [p._version for p in parameters]
    for is_last in (current.get() is None, True):
        try:
            engine.step()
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
            engine.ledger.has_state = True
            return


def _check_layouts(engine: Engine, found: Gradients) -> None:
    """torch's optimizers only find these out in `step`, when the phase's other optimizers may have stepped."""
    optimizer = engine.optimizer
    if isinstance(optimizer, SparseAdam):
        wrong = not all(gradient.is_sparse for gradient in found.values())
    else:
        torchs_own = type(optimizer).__module__.startswith("torch.optim.")
        wrong = torchs_own and not isinstance(optimizer, SGD | Adagrad)
    if wrong:
        raise UnsupportedError(
            f"{engine.ledger.name!r}: {type(optimizer).__name__} can't take these gradients. Give sparse embeddings "
            "to SparseAdam and the other layers to Adam, and list both: (loss, [opt_sparse, opt_dense])."
        )
