"""Puts everything back after a rehearsal's run, and holds its random numbers equal to another run's."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._adapt.attempts import Call
from safetrain._adapt.journal import Journal
from safetrain._adapt.snapshot import HeldGradients, Snapshot, Switches, noting_schedulers
from safetrain._adapt.split import Run, current_run
from safetrain._memory.operators import Args, Kwargs, Operator
from safetrain._step import scaling
from safetrain._step.gradients import local
from safetrain._step.optimizers import RECORDS, parameters_of
from safetrain._torch import modes
from safetrain._torch.calls import is_dense


class Backup:
    def __init__(self, call: Call) -> None:
        self._call, self._scope = call, call.scope
        self._undo = ExitStack()
        self._optimizers: dict[Optimizer, str] = {}
        self._scalers: set[object] = set()

    @contextmanager
    def restoring(self, noise: Noise) -> Iterator[Backup]:
        """The callbacks run last to first, and each runs even if another fails."""
        call, scope = self._call, self._scope
        self._journal = journal = Journal(call.guard.mode, is_complete=True)
        journal.listener = noise.after
        with self._undo as undo:
            self._contents = scope.contents()
            undo.callback(torch.clear_autocast_cache)
            undo.callback(Switches(scope).restore)
            undo.callback(HeldGradients(scope.parameters.values()).restore)
            undo.callback(call.arguments.restore)
            undo.callback(Snapshot(journal, scope).restore)
            undo.callback(self._contents.restore)
            undo.callback(_put_back, scaling.POSTPONED, dict(scaling.POSTPONED))
            undo.callback(_put_back, RECORDS, dict(RECORDS))
            for record in RECORDS.values():
                for name in (each.name for each in fields(record)):
                    undo.callback(setattr, record, name, copy.copy(getattr(record, name)))
            call.knowledge.before_scaling = self._before_scaling
            with journal.observing(), noting_schedulers(journal):
                yield self

    def _before_scaling(self, scaler: Any) -> None:
        if scaler not in self._scalers:
            self._scalers.add(scaler)
            self._undo.callback(scaler.load_state_dict, scaler.state_dict())

    def before_step(self, optimizer: Optimizer) -> str:
        """Note the optimizer's tables, and return its name. The journal copies the tensors that a step writes."""
        if optimizer not in self._optimizers:
            names = (name for name, each in self._scope.optimizers if each is optimizer)
            self._optimizers[optimizer] = next(names, f"optimizer {len(self._optimizers) + 1}")
            # A fused kernel may write them unseen.
            for weight in map(local, parameters_of(optimizer).values()):
                self._journal.before_write(weight)
            tables: list[Any] = [vars(optimizer), optimizer.state, *optimizer.state.values()]
            for table in tables + optimizer.param_groups:
                self._undo.callback(_put_back, table, dict(table))
        return self._optimizers[optimizer]

    def changed(self) -> dict[str, Tensor]:
        """What the call has left, apart from weights, by name."""
        found = {}
        for name, network in self._scope.networks:
            found[f"the buffers of {name}"] = _joined(network.buffers())
            found[f"the gradient left on {name}"] = _joined(p.grad for p in network.parameters())
        for name, new in self._contents.changes():
            numbers = [value for value, _ in _trees.walk(new) if isinstance(value, Tensor | int | float)]
            found[f"`{name}`"] = _joined(map(torch.as_tensor, numbers))
        return {name: values for name, values in found.items() if len(values)}


def _put_back(table: Any, items: dict[Any, Any]) -> None:
    table.clear()
    table.update(items)


def _joined(tensors: Iterable[Tensor | None]) -> Tensor:
    parts = [local(t).detach().flatten().cpu() for t in tensors if t is not None and is_dense(local(t))]
    return torch.cat(parts) if parts else torch.zeros(0)


class Noise:
    """One run's random numbers. Given another's, each piece gets the rows of those that belong to its samples."""

    def __init__(self, given: Noise | None = None, total: int = 0) -> None:
        self.drawn: list[Tensor] = []
        self.is_equal = True
        """Whether every draw could be replaced."""
        self._given, self._total = given, total
        self._run: Run | None = None
        self._index = 0

    def after(self, operator: Operator, args: Args, kwargs: Kwargs, _: list[Tensor], result: Any) -> None:
        if not operator.is_random(args, kwargs):
            return
        # An accelerator's, which gives the result and the mask.
        is_dropout = operator.name == "native_dropout"
        drawn = result[1] if is_dropout else result
        if (run := current_run()) is not self._run:
            self._run, self._index = run, 0
        self._index += 1
        with modes.without_dispatch():
            if self._given is None:
                self.drawn.append(drawn.to("cpu", copy=True) if isinstance(drawn, Tensor) else torch.zeros(0))
            elif isinstance(drawn, Tensor) and (rows := self._rows(self._given, drawn.shape)) is not None:
                drawn.copy_(rows)
                if is_dropout:
                    result[0].copy_(args[0] * drawn * (1 / (1 - args[1]) if args[1] < 1 else 0))
            else:
                self.is_equal = False

    def _rows(self, given: Noise, shape: torch.Size) -> Tensor | None:
        if self._index > len(given.drawn):
            return None
        if (whole := given.drawn[self._index - 1]).shape == shape:
            return whole
        start, stop = (self._run and self._run.span) or (0, 0)
        for dim, size in enumerate(whole.shape):
            each = size // max(1, self._total)
            if each and (rows := whole.narrow(dim, start * each, (stop - start) * each)).shape == shape:
                return rows
        return None
