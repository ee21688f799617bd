"""Runs one batch plainly and on each rung, compares the outcomes, and puts everything back."""

from __future__ import annotations

import contextlib
import copy
import gc
import math
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._errors import RankError, SafeTrainError, SafeTrainWarning
from safetrain._memory import python_state, tiles
from safetrain._memory.batch import smaller
from safetrain._memory.failure import OutOfMemoryError
from safetrain._memory.findings import NOISE
from safetrain._memory.guard_state import GuardState
from safetrain._memory.options import Options
from safetrain._memory.plan import Plan, piece_sizes
from safetrain._memory.reach import name_of
from safetrain._memory.retry import RetryLoop
from safetrain._memory.snapshot import Copies, HeldGradients, Snapshot, Switches
from safetrain._memory.tracked import Learned
from safetrain._step import scaling
from safetrain._step.gradients import local
from safetrain._step.optimizers import RECORDS, parameters_of
from safetrain._step.report import StepReport
from safetrain._text import format_size
from safetrain._threads import calling_thread
from safetrain._torch.calls import is_dense
from safetrain._torch.optimizers import before_steps


class Backup:
    def __init__(self, call: RetryLoop) -> None:
        self._call, self._tracked = call, call.tracked
        self._undo = ExitStack()
        self._optimizers: dict[Optimizer, str] = {}
        self._scalers: set[object] = set()

    @contextmanager
    def restoring(self) -> Iterator[Backup]:
        """The callbacks run last to first, and each runs even if another fails."""
        call, tracked = self._call, self._tracked
        with self._undo as undo:
            self._snapshot, loose = Snapshot(tracked, 0), Copies(tracked.loose)
            call.arguments.back_up()
            undo.callback(torch.clear_autocast_cache)
            undo.callback(Switches(tracked).restore)
            undo.callback(HeldGradients(tracked).restore)
            undo.callback(call.arguments.restore, ())
            undo.callback(loose.restore, tracked.loose, tracked.first_value)
            undo.callback(self._snapshot.restore)
            undo.callback(python_state.restore, tracked.reach, queues_too=True)
            undo.callback(_put_back, scaling.POSTPONED, dict(scaling.POSTPONED))
            undo.callback(_put_back, RECORDS, dict(RECORDS))
            for record in RECORDS.values():
                for name in (each.name for each in fields(record)):
                    undo.callback(setattr, record, name, copy.copy(getattr(record, name)))
            undo.callback(setattr, call.guard, "on_scaler", id)  # or a cycle would keep this run's copies
            call.guard.on_scaler = self._before_scaling
            yield self

    def _before_scaling(self, scaler: Any) -> None:
        if scaler not in self._scalers:
            self._scalers.add(scaler)
            self._undo.callback(scaler.load_state_dict, scaler.state_dict())

    def before_step(self, optimizer: Optimizer) -> str:
        """Copy what this step is about to change to the host, and return the optimizer's name."""
        if optimizer not in self._optimizers:
            reach = self._tracked.reach
            self._optimizers[optimizer] = (
                name_of(reach.place_of(optimizer))
                if optimizer in reach.optimizers
                else f"optimizer {len(self._optimizers) + 1}"
            )
            groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
            tensors = [
                *parameters_of(optimizer).values(),
                *_trees.tensors([[*optimizer.state.values()], groups]),
            ]
            for tensor in map(local, tensors):
                self._undo.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
            tables: list[Any] = [vars(optimizer), optimizer.state, *optimizer.state.values()]
            for table in tables + optimizer.param_groups:
                self._undo.callback(_put_back, table, dict(table))
        return self._optimizers[optimizer]

    def reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        for device in self._tracked.accelerators:
            getattr(torch, device.type).manual_seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed)

    def has_drawn(self) -> bool:
        return self._snapshot.random.has_moved()

    def changed(self) -> dict[str, Tensor]:
        """What the call has left, apart from weights, by name."""
        tracked, found = self._tracked, {}
        for path, network in tracked.reach.networks:
            found[f"the buffers of {name_of(path)}"] = _joined(network.buffers())
            found[f"the gradient left on {name_of(path)}"] = _joined(p.grad for p in network.parameters())
        for change in python_state.changes(tracked.reach.boxes):
            numbers = [
                value for value, _ in _trees.walk(change.new) if isinstance(value, Tensor | int | float)
            ]
            found[f"`{name_of(change.path)}`"] = _joined(map(torch.as_tensor, numbers))
        found |= {f"`{name_of(tracked.path_of(tensor))}`": _joined([tensor]) for tensor in tracked.loose}
        return {name: values for name, values in found.items() if len(values)}

    def averages(self) -> set[str]:
        """The names of the state that follows the weights, and would only repeat their rounding."""
        return {
            f"`{name_of(key)}`" for key in self._tracked.known.averages if isinstance(key[0], tuple | str)
        }


def _put_back(table: Any, items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)


def _joined(tensors: Iterable[Tensor | None]) -> Tensor:
    parts = [local(t).detach().flatten().cpu() for t in tensors if t is not None and is_dense(local(t))]
    return torch.cat(parts) if parts else torch.zeros(0)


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
    values: Values = field(default_factory=dict)
    peak: int = 0
    seconds: float = 0
    causes: list[str] = field(default_factory=list)
    drew: bool = False
    is_split: bool = False


def rehearse(name: str, options: Options, make_call: Callable[[GuardState], RetryLoop]) -> Rehearsal:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SafeTrainWarning)
        return _Stage(name, options, make_call).rehearse()


class _Stage:
    def __init__(self, name: str, options: Options, make_call: Callable[[GuardState], RetryLoop]) -> None:
        self._name, self._options, self._make_call = name, options, make_call
        self._known = Learned()
        self._ignored: set[str] = set()

    def _plans(self) -> Iterator[tuple[str, Plan | str]]:
        """Each rung's plan, or why it has none."""
        options, batch = self._options, self._make_call(GuardState(self._name, self._options)).given
        yield "plain", Plan()
        for rung in options.rungs:
            if rung == "recompute":
                yield rung, Plan(recompute=True)
            elif rung == "offload":
                yield rung, Plan(offload=True)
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
                size = full and smaller(full, options.min_resolution, options.multiple_of)
                yield (
                    rung,
                    Plan(resolution=size) if size else "the arguments hold no image that may be smaller",
                )
            elif rung == "tile":
                side = tiles.smaller(None, tiles.image_size(batch), options)
                yield rung, Plan(tile=side) if side else "the arguments hold no image that is large enough"

    def rehearse(self) -> Rehearsal:
        plans, outcomes = dict(self._plans()), dict[str, _Outcome | str]()
        for rung, plan in plans.items():
            outcomes[rung] = plan if isinstance(plan, str) else self._try(plan, is_plain=rung == "plain")
        exact = (
            rung for rung in ("plain", "recompute", "offload") if isinstance(outcomes.get(rung), _Outcome)
        )
        reference = next(exact, None)
        results = {}
        for rung, outcome in outcomes.items():
            if isinstance(outcome, str):
                results[rung] = RungResult(None, None, False, (outcome,))
            else:
                differences = ["there is no exact run to compare it with", *outcome.causes]
                if reference is not None:
                    differences = self._compare(outcome, outcomes[reference], plans[reference])  # type: ignore[arg-type]
                results[rung] = RungResult(outcome.peak, outcome.seconds, not differences, tuple(differences))
        return Rehearsal(results, reference)

    def _compare(self, outcome: _Outcome, reference: _Outcome, plan: Plan) -> list[str]:
        if outcome is reference:
            return reference.causes
        apart = {
            n: size for n, size in _apart(outcome.values, reference.values).items() if n not in self._ignored
        }
        if apart:  # some kernels never give the same bits twice
            spread = _apart(self._run(plan, measured=False).values, reference.values)
            apart = {name: size for name, size in apart.items() if size > _SPREADS * spread.get(name, 0)}
        causes = [cause for cause in outcome.causes if cause not in reference.causes]
        variables = [cause for cause in causes if cause.startswith("`")]  # each says how it differs
        causes = [cause for cause in causes if cause not in variables]
        apart = {n: size for n, size in apart.items() if not any(v.startswith(n) for v in variables)}
        if apart and outcome.is_split and reference.drew and not causes:
            # If another seed moves a value as far, the split may only have drawn other numbers.
            others = [
                _apart(self._run(plan, measured=False, seed=seed).values, reference.values)
                for seed in range(3)
            ]
            apart = {
                n: size for n, size in apart.items() if size > _SPREADS * max(o.get(n, 0) for o in others)
            }
            if not apart:
                return [NOISE, *variables]
        if not apart:
            return variables if outcome.is_split else causes + variables
        if not causes:
            causes = [
                "the likely cause is something that mixes samples"
                if outcome.is_split
                else "the cause wasn't found"
            ]
        names = [
            f"a difference in {name}" + f", {size:.2g} times its size" * math.isfinite(size)
            for name, size in apart.items()
        ]
        return [*causes, *names, *variables]

    def _try(self, plan: Plan, *, is_plain: bool) -> _Outcome | str:
        try:
            outcome = self._run(plan, measured=True)
            outcome.seconds = self._run(plan, measured=False).seconds
        except OutOfMemoryError:
            pass
        except Exception as error:
            if is_plain or isinstance(error, RankError):
                raise
            return f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        else:
            return outcome
        gc.collect()  # what the failed run held mustn't count against the next rung
        return "it doesn't fit in memory"

    def _run(self, plan: Plan, *, measured: bool, seed: int | None = None) -> _Outcome:
        """Measuring slows a call down, so each plan runs a second time for its seconds."""
        # Only the plan's own rung is allowed, so that nothing else comes to the rescue.
        options = replace(self._options, rungs=("offload",) if plan.offload else (), split_was_listed=False)
        guard, outcome = GuardState(self._name, options), _Outcome(is_split=plan.micro_batch is not None)
        guard.rehearse(plan, self._known, outcome.causes, measured=measured)
        call = self._make_call(guard)
        with Backup(call).restoring() as backup, _noting_gradients(outcome.values, backup):
            if seed is not None:
                backup.reseed(seed)
            start = _now(call.tracked.accelerators)
            result = call.run()
            outcome.seconds = _now(call.tracked.accelerators) - start
            outcome.peak, outcome.drew = call.peak, backup.has_drawn()
            outcome.values |= dict(_named(result, "the result")) | backup.changed()
            self._ignored |= backup.averages()
            outcome.causes += [f"{name} was used up, and can't be put back" for name in guard.used_up]
        if guard.dropped:
            raise OutOfMemoryError
        return outcome


@contextlib.contextmanager
def _noting_gradients(values: Values, backup: Backup) -> Iterator[None]:
    """Weights are judged by what their optimizers were given. Adam would blow rounding up to a whole step."""
    home, counts = calling_thread(), dict[str, int]()

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if calling_thread() == home:
            name = backup.before_step(optimizer)
            counts[name] = counts.get(name, 0) + 1
            name += f", step {counts[name]}" * (counts[name] > 1)
            groups = optimizer.param_groups
            found = [
                local(p.grad).detach().to_dense().cpu().flatten()
                for g in groups
                for p in g["params"]
                if p.grad is not None
            ]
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


def _now(accelerators: Sequence[torch.device]) -> float:
    for device in accelerators:
        torch.accelerator.synchronize(device)
    return time.perf_counter()
