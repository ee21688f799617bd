"""Undoes a whole call, its steps included, for a rehearsal."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safetrain._memory import python_state, trees
from safetrain._memory.call import RetryLoop
from safetrain._memory.reach import name_of
from safetrain._memory.snapshot import Copies, HeldGradients, Snapshot, Switches
from safetrain._memory.torch_calls import is_dense
from safetrain._step import scaling
from safetrain._step.gradients import local
from safetrain._step.optimizers import RECORDS, parameters_of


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
                for name in (field.name for field in fields(record)):
                    undo.callback(setattr, record, name, copy.copy(getattr(record, name)))
            call.guard.on_scaler = self._before_scaling
            yield self

    def _before_scaling(self, scaler: Any) -> None:
        if scaler not in self._scalers:
            self._scalers.add(scaler)
            self._undo.callback(scaler.load_state_dict, scaler.state_dict())

    def before_step(self, optimizer: Optimizer) -> str:
        """Copy what this step is about to change to the host, and return the optimizer's name."""
        if optimizer not in self._optimizers:
            named = self._tracked.reach.places.get(id(optimizer))
            self._optimizers[optimizer] = (
                name_of(named) if named else f"optimizer {len(self._optimizers) + 1}"
            )
            groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
            tensors = [
                *parameters_of(optimizer).values(),
                *trees.tensors([[*optimizer.state.values()], groups]),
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
                value for value, _ in trees.walk(change.new) if isinstance(value, Tensor | int | float)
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
