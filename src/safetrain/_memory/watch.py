"""Survives running out of memory at the operation that failed, so that the user's code runs only once.

    for each of torch's operations, in forward, backward and the optimizer:
        note the random generator and the running statistics, if it changes those
        while it runs out of memory:
            put them back
            collect garbage, or else move the oldest saved activations away
            if there was nothing left to free, try one last time and let the error through

A dispatch mode sees the operations, and saved-tensor hooks hand the activations to a `Store`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import increment_version

from safetrain._memory.limit import Limit, Resident, free_memory, refusals
from safetrain._memory.operations import Journal, Operator, Undo, device_of
from safetrain._memory.store import Store
from safetrain._out_of_memory import HOST_OUT_OF_MEMORY, is_out_of_memory
from safetrain._threads import calling_thread
from safetrain._torch import modes
from safetrain._torch.calls import eager, is_dense
from safetrain._torch.guard_hooks import backward_id, saved_tensors_are_hooked
from safetrain._torch.optimizers import after_steps, before_steps
from safetrain._warn import user_line

R = TypeVar("R")

CPU = torch.device("cpu")

_SEQUENCES, _STRIDED = (tuple, list), torch.strided

_OPERATORS: dict[int, Operator] = {}  # by id, since an operator's own hash is slow


@dataclass(frozen=True)
class Failure:
    """How things stood when an operation failed for good."""

    device: torch.device
    where: str
    in_forward: bool
    activations: Mapping[int, int]
    """As `Store.by_layer`."""
    room: int
    """About how many bytes of new tensors there was room for, if the watch was measuring."""


class Watch(modes.Mode):
    def __init__(self, store: Store, limit: Limit, *, meter: Meter | None = None) -> None:
        super().__init__()
        self.store, self._limit = store, limit
        self.oom_count = 0
        """How many operations found no room at their first try."""
        self.where = ""
        """The user's line at the first of them."""
        self.failure: Failure | None = None
        self.saw_compiled = False
        self.meter = meter
        self.journal: Journal | None = None
        self.last_resort: Callable[[], bool] = lambda: False
        """Frees what the guard itself holds, and says whether there was any."""
        self.on_oom: Callable[[], None] = lambda: None
        self.on_compiled: Callable[[], None] = lambda: None
        self.on_step: Callable[[], None] = lambda: None
        self._resident: Resident | None = None
        self._devices: set[torch.device] | None = (
            None  # those capped so far, if they are capped as they turn up
        )
        self._collected = False
        self._stepping = False
        self._home = threading.get_ident(), os.getpid()

    @contextmanager
    def watching(self, device: torch.device | None) -> Iterator[None]:
        """`device` is the one that trains. If that isn't known yet, the limit applies to whichever turns out to."""
        if modes.in_compiled_code():
            self.missed_compiled_code()
            with self._limit.enforced(device or CPU):
                yield
            return
        with ExitStack() as self._stack:
            stack = self._stack
            self._resident = stack.enter_context(self._limit.enforced(device or CPU))
            self._devices = {CPU, torch.device("meta")} if device is None else None
            if isinstance(outer := modes.current_mode(), Watch):
                self.store.outer = outer.store
            stack.enter_context(before_steps(partial(self._around_step, True)))
            stack.enter_context(after_steps(partial(self._around_step, False)))
            if not saved_tensors_are_hooked():  # only the innermost hooks run, and the user's must
                stack.enter_context(self.store.hooked())
            stack.enter_context(modes.seeing(self))
            yield

    def missed_compiled_code(self) -> None:
        self.saw_compiled = True
        self.on_compiled()

    @eager
    def _around_step(self, begins: bool, *_: object) -> None:
        if (calling_thread(), os.getpid()) == self._home:
            self._stepping, self.store.saving = begins, False
            if not begins:
                if self._resident is not None:  # once a step, it looks whatever the forecasts say
                    self._resident.lacks(0)
                self.on_step()

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # This runs for every operation, with cold caches after a large kernel. So the usual case calls nothing of ours.
        operator = _OPERATORS.get(id(op)) or _OPERATORS.setdefault(id(op), Operator(op))
        kwargs = kwargs or {}
        if (journal := self.journal) is not None and journal.ahead is not None:
            return self._run_ahead(journal, operator, types, args, kwargs)
        if operator.is_view:
            return operator.call(*args, **kwargs)
        if types and any(map(modes.handles_itself, types)):
            return NotImplemented  # it comes back as operations on plain tensors
        resident, undo = self._resident, None
        if resident is not None and (operator.expands or resident.slack < 2 * resident.largest):
            self._stay_resident(resident, operator, args, kwargs)
        if journal is not None:
            if operator.targets:
                note = partial(journal.before_write, operator.written(args, kwargs))
                self.with_room(note, partial(device_of, args, kwargs))
            elif operator.name == "stack":
                journal.before_stack(args[0])
        if operator.has_effects and not modes.is_faking():
            undo = self.with_room(partial(operator.prepare, args, kwargs), partial(device_of, args, kwargs))

        failed = None
        try:
            result = operator.call(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error, refused=True) and operator.can_repeat(args, kwargs)):
                raise
            failed, doubtful = (
                _device_that_failed(error, device_of(args, kwargs)),
                not is_out_of_memory(error),
            )
        if failed is not None:  # out here, the exception no longer keeps anything alive
            result = self._retry(partial(operator.call, *args, **kwargs), failed, undo, doubtful=doubtful)

        if operator.writes:
            if (
                type(args[0]) is list
            ):  # under a mode, foreach operations hide their writes from autograd's check
                increment_version([tensor for tensor in args[0] if not tensor.is_inference()])
        elif resident is not None or self._devices or self.meter is not None:
            for tensor in result if type(result) in _SEQUENCES else (result,):
                if type(tensor) is not Tensor or tensor.layout is not _STRIDED:
                    continue
                if not tensor.is_cpu:
                    if self._devices and tensor.device not in self._devices:
                        self._train_on(tensor.device)
                elif resident is not None:
                    resident.slack -= (size := tensor.nbytes)
                    if size > resident.largest:
                        resident.largest = size
                if self.meter is not None:
                    self.meter.add(tensor)
        return result

    def _run_ahead(
        self,
        journal: Journal,
        operator: Operator,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        ahead, journal.ahead = journal.ahead, None
        assert ahead is not None
        try:
            reads = ahead.before(operator.op, args, kwargs)
            result = self.__torch_dispatch__(operator.op, types, args, kwargs)
            if reads:
                ahead.mark((result, operator.written(args, kwargs)))
            return result
        finally:
            journal.ahead = ahead

    def _train_on(self, device: torch.device) -> None:
        """An accelerator has turned up, so the limit is its and not the host's."""
        assert self._devices is not None
        self._devices.add(device)
        self._resident = None
        if self._limit.limit is None:
            self._devices = None
        self._stack.enter_context(self._limit.enforced(device))

    def resize(self, resize: Callable[[], UntypedStorage], device: torch.device) -> UntypedStorage:
        return self.with_room(resize, lambda: device)

    def with_room(self, task: Callable[[], R], device: Callable[[], torch.device]) -> R:
        """Do something that changes nothing if it runs out of memory."""
        try:
            return task()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            place = _device_that_failed(error, device())
        return self._retry(task, place, None)

    def _retry(
        self, task: Callable[[], R], device: torch.device, undo: Undo | None, *, doubtful: bool = False
    ) -> R:
        """`doubtful` is for cuDNN's error that may mean out of memory. One more try shows whether it does."""
        freed, is_last, counted = 0, False, False
        while True:
            if undo is not None:
                undo()
            if not doubtful:
                if not counted:
                    self._note_oom()
                # Half as much again each time, since there is no telling how much is missing.
                more = self._free(freed // 2 + 1, device)
                freed, is_last, counted = freed + (more or 0), more == 0, True
            before = refusals([device])
            try:
                return task()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error, refused=refusals([device]) > before):
                    raise
                if is_last:
                    if undo is not None:
                        undo()
                    self._fail(device)
                    raise
            doubtful = False

    def _free(self, size: int, device: torch.device) -> int | None:
        """How many bytes it freed, or None if it can't tell."""
        if self._collected and (freed := self.store.make_room(size, device)):
            return freed
        was_first, self._collected = not self._collected or self.last_resort(), True
        with self.store.timed():
            free_memory(device)
        return None if was_first else 0

    def _note_oom(self) -> None:
        self.where = self.where or "{}:{}".format(*user_line())
        self.oom_count += 1
        self.on_oom()

    def _fail(self, device: torch.device) -> None:
        in_forward = backward_id() is None and self.store.saving
        room = (
            0
            if self.meter is None
            else max(self.meter.peak, self.meter.live + self._spare(device, self.meter.scale))
        )
        self.failure = Failure(device, "{}:{}".format(*user_line()), in_forward, self.store.by_layer(), room)

    def _spare(self, device: torch.device, most: int) -> int:
        """How much is still free, found by asking for it. The request that failed may have been far larger."""
        if self._resident is not None:
            most = min(most, max(0, self._resident.slack))
        spare = 0
        for halvings in range(1, 6):
            with suppress(RuntimeError, MemoryError):
                torch.empty(spare + (most >> halvings), dtype=torch.uint8, device=device)
                spare += most >> halvings
        return spare

    def _stay_resident(
        self, resident: Resident, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        needed = operator.forecast(args, kwargs, resident.largest, resident.room)
        is_due = needed > resident.slack or resident.slack < 2 * resident.largest < resident.room // 2
        if not is_due or modes.is_faking() or not (lacking := resident.lacks(needed)):
            return
        if self._devices and self.store.device is None and torch.accelerator.is_available():
            return  # it may only be loading data, for a GPU that the limit is meant for
        # This limit is ours, so it can wait. Stopping an optimizer or an EMA halfway would do more harm than good.
        may_stop = (
            backward_id() is not None or self.store.saving or (operator.is_layer and not self._stepping)
        )
        if not may_stop and not self.store.by_layer():
            return
        self._note_oom()
        while lacking and self._free(lacking, CPU) != 0:
            lacking = resident.lacks(needed)
        if lacking and may_stop and resident.lacks(needed):
            self._fail(CPU)
            raise torch.OutOfMemoryError(resident.refusal(needed))


def _device_that_failed(error: BaseException, device: torch.device) -> torch.device:
    return (
        CPU
        if isinstance(error, MemoryError) or any(words in str(error) for words in HOST_OUT_OF_MEMORY)
        else device
    )


class Meter:
    """The bytes of the tensors that operations have made and that are still alive, on any device."""

    def __init__(self, batch_bytes: int = 0) -> None:
        self.live = self.peak = 0
        self._batch_bytes = batch_bytes
        self._storages: dict[int, weakref.ref[UntypedStorage]] = {}

    @property
    def scale(self) -> int:
        """The order of size of this work's tensors."""
        return max(self.peak, self._batch_bytes)

    def add(self, tensor: Tensor) -> None:
        if is_dense(tensor) and (key := id(storage := tensor.untyped_storage())) not in self._storages:
            size = storage.nbytes()
            self._storages[key] = weakref.ref(storage, partial(self._freed, key, size))
            self.live += size
            self.peak = max(self.peak, self.live)

    def _freed(self, key: int, size: int, _: object) -> None:
        del self._storages[key]
        self.live -= size
