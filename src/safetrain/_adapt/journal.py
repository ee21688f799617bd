"""Follows what a function's operations write, so that the writes can be undone, and what each result comes from.

A tensor is copied just before its first write after a snapshot, so nothing needs finding beforehand, and nothing is
copied that doesn't change. Under a split, where a write's value comes from decides how it is treated:

- From the samples or from random numbers, as BatchNorm's statistics: it goes on from piece to piece.
- From neither, as an EMA of the weights or spectral norm's vectors: it is undone before the next piece, and so
  happens once a batch.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from safetrain._memory.operators import COMPILED, Args, Kwargs, Operator, own_generator
from safetrain._memory.retry import Observer, RetryOnOOM
from safetrain._torch import modes, storages

_NOISE = 1  # Each further bit of an origin stands for one argument.
_KEYS, _SERIAL = weakref.WeakKeyDictionary[torch.UntypedStorage, int](), itertools.count(1)


def key_of(tensor: Tensor) -> int | None:
    """What a tensor shares with its views. An `id` wouldn't do, since a later storage may get the same one."""
    try:
        return _KEYS.get(storage := tensor.untyped_storage()) or _KEYS.setdefault(storage, next(_SERIAL))
    except RuntimeError:  # it has no storage
        return None


class Written(NamedTuple):
    target: Tensor
    old: Tensor
    indices: Any
    """For `target[indices] = ...`, which may change a few rows of a large buffer."""


class Log:
    """What things held when a snapshot was taken, for those that have changed since."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, Written] = {}
        self.others: dict[int, tuple[Any, Callable[[], object]]] = {}
        """Generators and schedulers, each with what puts it back."""


class Journal:
    def __init__(self, mode: RetryOnOOM, *, is_complete: bool = False) -> None:
        """One that `is_complete` is for a rehearsal. It also follows the steps, and keeps its copies on the host."""
        self.mode, self._is_complete = mode, is_complete
        self.outer: Observer | None = mode.observer
        self.logs: weakref.WeakSet[Log] = weakref.WeakSet()
        self.listener: Callable[[Operator, Args, Kwargs, list[Tensor], Any], None] | None = None
        self.is_paused = self.in_step = False
        self.known: set[int | None] = set()
        """In a backward pass or a step, only writes to these storages are the function's own."""
        self._made: set[int | None] = set()
        self.origins: dict[int | None, int] | None = None
        """Under a split, which arguments and whether random numbers each storage's contents come from."""
        self.arguments: set[int | None] = set()
        self.carried: dict[int | None, Tensor] = {}
        self.once: dict[int | None, Tensor] = {}
        """What this run has written that came from neither."""
        self.has_drawn = False
        self.ahead: set[int | None] | None = None
        """While a piece runs on before its phase has stepped: the weights that have yet to, and what came of them."""
        self.used_old_weights = self.read_old_weights = False
        self.on_collective: Callable[[], None] | None = None

    @contextmanager
    def observing(self) -> Iterator[None]:
        self.mode.observer = self
        try:
            yield
        finally:
            self.mode.observer = self.outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The guard's own writes aren't the function's."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def follow(self, arguments: Iterable[Iterable[Tensor]], counters: Iterable[Tensor]) -> None:
        """Track origins from now on. Each of `arguments` is one argument's tensors. `counters` count pieces."""
        self.origins = (self.origins or {}) | dict.fromkeys(map(key_of, counters), _NOISE)
        for index, tensors in enumerate(arguments):
            keys = set(map(key_of, tensors))
            self.arguments |= keys
            self.origins.update(dict.fromkeys(keys, _NOISE << index + 1))

    def origin(self, tensor: Tensor) -> int:
        return self.origins.get(key_of(tensor), 0) if self.origins else 0

    def begin_run(self) -> None:
        self._made, self.carried, self.once, self.ahead = set(), {}, {}, None
        self.in_step = self.used_old_weights = self.read_old_weights = False

    def _is_the_functions(self, key: int | None) -> bool:
        if key is None or key in self._made:
            return False
        return (
            self._is_complete or key in self.known or not (self.in_step or storages.backward_number() != -1)
        )

    def before(self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> None:
        if self.outer is not None:
            self.outer.before(operator, args, kwargs, tensors)
        if self.is_paused:
            return
        if operator.communicates and self.ahead is not None and self.on_collective is not None:
            self.on_collective()
        if operator.draws and (generator := own_generator(args, kwargs)) is not None:
            self.before_change(generator)
        for target in operator.written(args, kwargs):
            if self._is_the_functions(key_of(target)):
                self.before_write(target, args[1] if "index_put" in operator.name else None)

    def before_write(self, target: Tensor, indices: Any = None, *, but: Log | None = None) -> None:
        if target.layout is not torch.strided or target.is_nested or not target.numel():
            return
        view = key_of(target), target.dtype, target.storage_offset(), target.shape, target.stride()
        if waiting := [log for log in self.logs if view not in log.tensors and log is not but]:
            written = modes.beneath(self.mode, self._copy, target, indices)
            for log in waiting:
                log.tensors[view if indices is None else object()] = written

    def _copy(self, target: Tensor, indices: Any) -> Written:
        mode = self.mode
        target = storages.view_of(
            target.untyped_storage(), target.dtype, target.storage_offset(), target.shape, target.stride()
        )
        if indices is not None:
            indices = [None if index is None else index.clone() for index in indices]
            return Written(target, torch.ops.aten.index(target, indices), indices)
        if self._is_complete:
            with modes.without_dispatch():
                return Written(target, target.to("cpu", copy=True), None)
        copies: list[Tensor] = []

        def copy() -> Tensor:
            copies.append(target.clone())
            return copies[0]

        mode.allocate(mode.room_on(target.device), copy, target.nbytes, False)
        return Written(target, copies[0], None)

    def before_change(self, thing: torch.Generator | LRScheduler) -> None:
        # An operation's generator is a new Python object each time.
        key = thing._cdata if isinstance(thing, torch.Generator) else id(thing)  # type: ignore[attr-defined]
        if waiting := [log for log in self.logs if key not in log.others]:
            restore = _restorer(thing)
            for log in waiting:
                log.others[key] = thing, restore

    def undo(self, log: Log, wanted: Callable[[int | None], bool]) -> None:
        """Put back the tensors of the `wanted` storages, the latest write first."""
        with self.paused(), torch.no_grad():
            for key, (target, old, indices) in reversed(list(log.tensors.items())):
                if wanted(key_of(target)):
                    self.before_write(target, indices, but=log)
                    with torch.inference_mode(target.is_inference()):
                        target.copy_(old) if indices is None else torch.ops.aten.index_put_(
                            target, indices, old
                        )
                    del log.tensors[key]

    def after(
        self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], result: Any
    ) -> None:
        if self.outer is not None:
            self.outer.after(operator, args, kwargs, tensors, result)
        if self.is_paused:
            return
        results = () if operator.in_place else result if type(result) in (tuple, list) else (result,)
        made = [key_of(each) for each in results if isinstance(each, Tensor)]
        self._made.update(made)
        if self.origins is not None:
            self._trace(self.origins, operator, args, kwargs, tensors, made)
        if self.listener is not None:
            self.listener(operator, args, kwargs, tensors, result)

    def _trace(
        self,
        origins: dict[int | None, int],
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        made: list[int | None],
    ) -> None:
        keys, origin = list(map(key_of, tensors)), 0
        if operator.draws and operator.is_random(args, kwargs):
            origin, self.has_drawn = _NOISE, True
        for key in keys:
            origin |= origins.get(key, 0)
        is_ahead = self.ahead is not None and not self.ahead.isdisjoint(keys)
        self.read_old_weights |= is_ahead and operator.name == "_local_scalar_dense"
        for target in operator.written(args, kwargs):
            if (key := key_of(target)) in self._made:
                made.append(key)
            elif self._is_the_functions(key) and not (self.in_step and storages.backward_number() == -1):
                made.append(key)
                if key not in self.known and operator is not COMPILED and storages.in_custom_function():
                    continue  # It is scratch space, such as the static input of a CUDA graph.
                if origin:
                    self.carried[key] = target
                    self.used_old_weights |= is_ahead
                elif not is_ahead:
                    self.once[key] = target
                else:
                    self.once.pop(key, None)
        origins.update(dict.fromkeys(made, origin))
        if self.ahead is not None:
            self.ahead.update(made) if is_ahead else self.ahead.difference_update(made)

    def is_carried(self, key: int | None) -> bool:
        return bool(self.origins and self.origins.get(key))


def _restorer(thing: Any) -> Callable[[], object]:
    if isinstance(thing, torch.Generator):
        return partial(thing.set_state, thing.get_state())
    tables = [vars(thing), *thing.optimizer.param_groups]
    saved = [{k: list(v) if type(v) is list and k != "params" else v for k, v in t.items()} for t in tables]
    return lambda: [table.update(items) for table, items in zip(tables, saved, strict=True)]
