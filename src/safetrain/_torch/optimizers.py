"""Hooks on every optimizer's step, and what a failed step has left in an optimizer or a GradScaler."""

from __future__ import annotations

import importlib
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.amp.grad_scaler import OptState

from safetrain._patch import LOCK, Patch

Hook = Callable[..., Any]

_module = importlib.import_module("torch.optim.optimizer")


class _Table:
    """Adds to one of torch's tables of global hooks, without changing it.

    Another thread's optimizer may be going through that table at any moment, and would raise if it changed. So its
    `values` method is shadowed by one that returns a list, with ours at the end.
    """

    def __init__(self, table: OrderedDict[int, Hook]) -> None:
        self._table = table
        self._ours: list[Hook] = []

    def _values(self) -> list[Hook]:
        return [*OrderedDict.values(self._table), *self._ours]

    @contextmanager
    def with_hook(self, hook: Hook) -> Iterator[None]:
        with LOCK:
            self._ours.append(hook)
            vars(self._table)["values"] = self._values
        try:
            yield
        finally:
            with LOCK:
                self._ours.remove(hook)
                if not self._ours:
                    del vars(self._table)["values"]


before_steps = _Table(_module._global_optimizer_pre_hooks).with_hook
"""As `register_optimizer_step_pre_hook`, for the length of a `with` block."""
after_steps = _Table(_module._global_optimizer_post_hooks).with_hook


def was_building_state(error: BaseException) -> bool:
    """Whether one of torch's optimizers failed while it made the state for a group, which it then hadn't touched."""
    return any(
        frame.f_code.co_name == "_init_group"
        and str(frame.f_globals.get("__name__")).startswith("torch.optim.")
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


class _Chunks(list[Any]):
    """Stands for torch's dict of groups, in which a key could only come once."""

    def items(self) -> list[Any]:
        return self

    def values(self) -> list[Any]:
        return [group for _, group in self]


_CHUNKS = 8


def _in_chunks(*args: Any, **kwargs: Any) -> _Chunks:
    chunks = _Chunks()
    for key, (lists, indices) in STEP_IN_CHUNKS.original(*args, **kwargs).items():
        sizes = [0 if tensor is None else tensor.numel() for tensor in lists[0]]
        start, size, most = 0, 0, sum(sizes) / _CHUNKS
        for stop, each in enumerate(sizes, 1):
            size += each
            if stop == len(sizes) or size + sizes[stop] > most:
                chunks.append((key, ([tensors[start:stop] for tensors in lists], indices[start:stop])))
                start, size = stop, 0
    return chunks


STEP_IN_CHUNKS = Patch(_module, "_group_tensors_by_device_and_dtype", _in_chunks)
"""Makes foreach optimizers step a few tensors at a time. Their temporaries are otherwise as large as the weights."""


def count_as_called(optimizer: Any) -> None:
    """Keep a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


GATE = "_check_scale_growth_tracker"
"""`unscale_`, `step` and `update` each call this method with their own name, before they change anything."""


class Stages:
    """How far a scaler has got with each optimizer."""

    def __init__(self, scaler: Any) -> None:
        self._scaler, self._table = scaler, scaler._per_optimizer_states
        self._stages = {key: state["stage"] for key, state in self._table.items()}

    def rewind(self) -> None:
        """Let the optimizers that have moved on since start again. Their steps' overflows still count."""
        table = self._scaler._per_optimizer_states
        before = self._stages if table is self._table else {}  # `update` makes a new one
        for key, state in list(table.items()):
            if key != id(state) and state["stage"] is not before.get(key, OptState.READY):
                del table[key]
                if state["stage"] is OptState.STEPPED:
                    table[id(state)] = state  # `update` reads them all, whatever their keys
