"""Runs one batch plainly and on each rung, compares the outcomes, and puts everything back."""

from __future__ import annotations

import contextlib
import gc
import math
import pickle
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from safetrain import _trees
from safetrain._adapt import resolution, tiles
from safetrain._adapt.attempts import Call
from safetrain._adapt.backup import Backup, Noise
from safetrain._adapt.knowledge import Knowledge
from safetrain._adapt.pieces import piece_sizes
from safetrain._errors import RankError, SafeTrainError, SafeTrainWarning
from safetrain._memory.guard import Guard
from safetrain._memory.options import RUNGS, Options
from safetrain._memory.plan import Plan
from safetrain._memory.report import OutOfMemoryError
from safetrain._step.gradients import local
from safetrain._step.report import StepReport
from safetrain._text import format_size
from safetrain._threads import calling_thread
from safetrain._torch import modes
from safetrain._torch.optimizers import before_steps

NOISE = "random numbers are drawn anew for each piece. With those held equal, nothing differs"

Values = dict[str, Tensor]

_MOST_PRINTED = (
    6  # differences of one rung. The causes come first, and a class can have a hundred attributes.
)
_SPREADS = 3  # two runs are one sample of the spread, so a difference has to be well beyond it


@dataclass(frozen=True)
class RungResult:
    peak: int | None
    """The most bytes of tensors that the call held at once, beyond those that were there. None if it didn't run."""
    seconds: float | None
    exact: bool
    """Whether it ends as the reference does, within rounding or within the spread of two such runs."""
    differences: tuple[str, ...] = ()
    """The likely causes, and then what differs, by name. For a rung that didn't run, why."""


@dataclass(frozen=True)
class Rehearsal:
    """What `rehearse` found. It prints as a table."""

    rungs: Mapping[str, RungResult]
    reference: str | None = "plain"
    """The run that the others are compared with. None if none of the exact ones fitted."""

    def __str__(self) -> str:
        rows = [("rung", "peak", "seconds", "result")]
        for name, each in self.rungs.items():
            verdict = "reference" if name == self.reference else "exact" if each.exact else "differs"
            verdict = "exact but for noise" if each.differences == (NOISE,) else verdict
            if each.peak is None or each.seconds is None:
                rows.append((name, "-", "-", "didn't run"))
            else:
                rows.append((name, format_size(each.peak), f"{each.seconds:.3g}", verdict))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for name, each in self.rungs.items():
            lines += [f"{name}: {text}" for text in each.differences[:_MOST_PRINTED]]
            if (more := len(each.differences) - _MOST_PRINTED) > 0:
                lines.append(f"{name}: and {more} more, in .rungs[{name!r}].differences")
        return "\n".join(lines)

    __repr__ = __str__


@dataclass
class _Outcome:
    noise: Noise
    values: Values = field(default_factory=dict)
    peak: int = 0
    seconds: float = 0
    causes: list[str] = field(default_factory=list)
    drew_in_python: bool = False


MakeCall = Callable[[Guard, Knowledge], Call]


def rehearse(name: str, options: Options, make_call: MakeCall) -> Rehearsal:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SafeTrainWarning)
        return _Stage(name, options, make_call).rehearse()


class _Stage:
    def __init__(self, name: str, options: Options, make_call: MakeCall) -> None:
        self._name, self._options, self._make_call = name, options, make_call
        self._batch = self._call(()).given

    def _call(self, rungs: Any) -> Call:
        """Only the rungs that are on trial are allowed, so that nothing else comes to the rescue."""
        options = replace(self._options, rungs=rungs, split_was_listed=False)
        call = self._make_call(Guard(self._name, options, is_quiet=True), Knowledge(self._name, options))
        call.is_rehearsal = True
        return call

    def _plans(self) -> Iterator[tuple[str, Plan | str]]:
        """Each rung's plan, or why it has none. A guard that doesn't adapt yet is shown what a split would do."""
        options, batch = self._options, self._batch
        yield "plain", Plan()
        for rung in options.rungs if options.adapts else (*options.rungs, "split"):
            if rung in ("recompute", "offload"):
                yield rung, Plan(recompute=rung == "recompute", offload=rung == "offload")
            elif rung == "split":
                try:
                    half = math.ceil(batch.size / 2 / options.batch_multiple) * options.batch_multiple
                    can_split = len(piece_sizes(batch.size, half, options)) > 1
                    yield (
                        rung,
                        Plan(micro_batch=half)
                        if can_split
                        else "the arguments hold too few samples to split",
                    )
                except SafeTrainError as error:
                    yield rung, str(error)
            elif rung == "resolution" and options.min_resolution:
                full = batch.spatial_size()
                size = full and resolution.smaller(full, options.min_resolution, options.multiple_of)
                yield (
                    rung,
                    Plan(resolution=size) if size else "the arguments hold no image that may be smaller",
                )
            elif rung == "tile":
                side = tiles.smaller(None, tiles.image_size(batch), options)
                yield rung, Plan(tile=side) if side else "the arguments hold no image that is large enough"

    def rehearse(self) -> Rehearsal:
        plans, outcomes = dict(self._plans()), dict[str, _Outcome | str]()
        reference, exact = None, [rung for rung in ("plain", "recompute", "offload") if rung in plans]
        for rung in sorted(plans, key=lambda rung: rung not in exact):
            is_split = rung == "split" and reference is not None
            given = outcomes[reference].noise if is_split else None  # type: ignore[index,union-attr]
            outcomes[rung] = self._try(rung, plans[rung], given)
            if reference is None and rung in exact and isinstance(outcomes[rung], _Outcome):
                reference = rung
        # Some kernels never give the same bits twice, and a first run is slow.
        again = None if reference is None else self._try(reference, plans[reference], None)
        results = {}
        for rung, outcome in ((rung, outcomes[rung]) for rung in plans):
            if isinstance(outcome, str):
                results[rung] = RungResult(None, None, False, (outcome,))
                continue
            differences = ["there is no exact run to compare it with", *outcome.causes]
            if reference is not None and isinstance(again, _Outcome):
                differences = _compare(rung, outcome, outcomes[reference], again)  # type: ignore[arg-type]
                outcome.seconds = again.seconds if rung == reference else outcome.seconds
            results[rung] = RungResult(outcome.peak, outcome.seconds, not differences, tuple(differences))
        return Rehearsal(results, reference)

    def _try(self, rung: str, plan: Plan | str, given: Noise | None) -> _Outcome | str:
        if isinstance(plan, str):
            return plan
        try:
            return self._run(rung, plan, given)
        except OutOfMemoryError:
            pass
        except Exception as error:
            if rung == "plain" or isinstance(error, RankError):
                raise
            return f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        gc.collect()  # what the failed run held mustn't count against the next rung
        return "it doesn't fit in memory"

    def _run(self, rung: str, plan: Plan, given: Noise | None) -> _Outcome:
        call = self._call((rung,) if rung in RUNGS else ())
        outcome = _Outcome(Noise(given, self._batch.size if given else 0))
        call.knowledge.findings.heard = outcome.causes
        call.guard.plans.descend(plan)
        with Backup(call).restoring(outcome.noise) as backup, _noting_gradients(outcome.values, backup):
            before = _python_random_state()
            call.scope.synchronize()
            start = time.perf_counter()
            result = call.run()
            call.scope.synchronize()
            outcome.seconds, outcome.peak = time.perf_counter() - start, call.guard.need
            outcome.drew_in_python = _python_random_state() != before
            outcome.values |= dict(_named(result, "the result")) | backup.changed()
        outcome.causes += [f"`{name}` is an iterator, and can't be put back" for name in call.scope.iterators]
        return outcome


def _python_random_state() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))


def _compare(rung: str, outcome: _Outcome, reference: _Outcome, again: _Outcome) -> list[str]:
    if outcome is reference:
        return reference.causes
    spread = _apart(again.values, reference.values)
    apart = _apart(outcome.values, reference.values)
    apart = {name: size for name, size in apart.items() if size > _SPREADS * spread.get(name, 0)}
    causes = [cause for cause in dict.fromkeys(outcome.causes) if cause not in reference.causes]
    variables = [cause for cause in causes if cause.startswith("`")]  # each says how it differs
    causes = [cause for cause in causes if cause not in variables]
    apart = {
        name: size for name, size in apart.items() if not any(each.startswith(name) for each in variables)
    }
    if not apart:
        if rung != "split":
            return causes + variables
        return [NOISE, *variables] if reference.noise.drawn else variables
    if rung == "split" and (not outcome.noise.is_equal or reference.drew_in_python):
        causes.append("some random numbers couldn't be held equal, so they may account for the difference")
    elif not causes:
        causes = [
            "the likely cause is something that mixes samples"
            if rung == "split"
            else "the cause wasn't found"
        ]
    names = [
        f"a difference in {name}" + (f", {size:.2g} times its size" if math.isfinite(size) else "")
        for name, size in apart.items()
    ]
    return [*causes, *names, *variables]


@contextlib.contextmanager
def _noting_gradients(values: Values, backup: Backup) -> Iterator[None]:
    """Weights are judged by what their optimizers were given. Adam would blow rounding up to a whole step."""
    home, counts = calling_thread(), dict[str, int]()

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if calling_thread() == home:
            name = backup.before_step(optimizer)
            counts[name] = counts.get(name, 0) + 1
            name = name if counts[name] == 1 else f"{name}, step {counts[name]}"
            groups = optimizer.param_groups
            gradients = [local(p.grad) for g in groups for p in g["params"] if p.grad is not None]
            with modes.without_dispatch():  # This copy is no part of the call's peak.
                found = [gradient.detach().to_dense().cpu().flatten() for gradient in gradients]
                values[f"the gradient of {name}"] = torch.cat(found) if found else torch.zeros(0)
            values[f"the learning rate of {name}"] = torch.tensor([float(g.get("lr") or 0) for g in groups])

    with before_steps(note):
        yield


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, StepReport):
        yield from ((f"the loss of {key!r}", loss.cpu()) for key, loss in value.losses.items())
    elif isinstance(value, Tensor):
        yield name, local(value).detach().to_dense().cpu().clone()
    elif isinstance(value, int | float):
        yield name, torch.tensor(float(value))
    else:
        for key, item in (_trees.children(value) or {}).items():
            yield from _named(item, f"{name}[{key!r}]")


def _apart(found: Values, expected: Values) -> dict[str, float]:
    """By how much of its size each value differs, if that is more than rounding."""
    apart = {}
    for name in dict.fromkeys([*expected, *found]):
        one, other = found.get(name), expected.get(name)
        if one is None or other is None or one.shape != other.shape:
            apart[name] = math.inf
            continue
        rounding = (
            torch.finfo(other.dtype).eps ** 0.5 if other.is_floating_point() or other.is_complex() else 0
        )
        wide = torch.complex128 if other.is_complex() else torch.float64
        one, other = one.to(wide).nan_to_num(), other.to(wide).nan_to_num()
        if (size := float((one - other).norm() / (other.norm() + rounding or 1))) > rounding:
            apart[name] = size
    return apart
