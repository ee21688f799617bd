"""Survives running out of memory at the operation that failed, so that the user's code runs only once.

    for each of torch's operations, in forward, backward and the optimizer:
        if it is known not to fit, make room first
        note the random generator and the running statistics, if it changes those
        while it runs out of memory:
            put them back
            make room: drop or copy out saved activations (evict.py), or else park tensors (park.py)
            if there was nothing left to free, let the error through

While there is room, that is all. From the first shortage on, each operation is also recorded (record.py).
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from safetrain._memory.evict import Store
from safetrain._memory.ledger import ACTIVATION, EXPORTED, FROM_CUSTOM_FUNCTION, SMALL, STAYS, Block, Ledger
from safetrain._memory.limit import Host, Room, collect_garbage, room_on
from safetrain._memory.offload import Places
from safetrain._memory.operators import (
    COMPILED,
    CPU,
    OPERATORS,
    Args,
    Kwargs,
    Operator,
    Undo,
    device_of,
    is_capturing,
)
from safetrain._memory.park import Parking
from safetrain._memory.record import Call, Value
from safetrain._memory.saved import Saved
from safetrain._out_of_memory import HOST_OUT_OF_MEMORY, is_out_of_memory, may_be_a_full_card
from safetrain._patch import Patch
from safetrain._torch import modes, nodes, storages
from safetrain._torch.calls import is_dense, tensors_in
from safetrain._torch.optimizers import STEP_IN_CHUNKS
from safetrain._torch.shortcuts import version, viewed
from safetrain._warn import user_line

R = TypeVar("R")

_STRIDED, _NO_KEYWORDS = torch.strided, dict[str, Any]()
_IS_CPU = attrgetter("is_cpu")
_WATCHING: list[RetryOnOOM] = []  # on all threads


class Observer(Protocol):
    def before(self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> None: ...

    def after(
        self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], result: Any
    ) -> None: ...


@dataclass(frozen=True)
class Failure:
    """How things stood when an operation failed for good."""

    room: Room
    where: str
    activations: Counter[int]
    """As `Store.by_layer`."""
    memory: str
    """As `Room.describe`."""


@dataclass
class Tally:
    """What it took to go on, in bytes. Each is the most that was away at once."""

    dropped: int = 0
    moved: int = 0
    both: int = 0


class RetryOnOOM(modes.Mode):
    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.ledger, self.places = Ledger(), Places()
        self.store = Store(self.ledger, self.places, self.allocate, partial(modes.beneath, self))
        self.parking = Parking(self.ledger, self.places)
        self.limit, self.host = limit, Host(limit)
        self.rooms: dict[torch.device, Room] = {CPU: self.host}
        self.is_recording = False
        self.frees_everything = False
        """Whether every activation goes as soon as it can, shortage or not."""
        self.observer: Observer | None = None
        self.last_resort: Callable[[], bool] | None = None
        """Frees what the guard itself holds, and says whether there was any."""
        self.tally, self.seconds = Tally(), 0.0
        self.recoveries = self.refusals = 0
        """The operations that failed and then ran, and all the tries that failed."""
        self.where = ""
        """The user's line at the first shortage."""
        self.failure: Failure | None = None
        self._undo: ExitStack[Any] | None = None
        self._layer, self._is_moving = 0, False
        self._is_loading = limit is not None and torch.accelerator.is_available()

    def install(self, undo: ExitStack[Any]) -> None:
        """Watch this thread until `undo` is closed."""
        self._undo = undo
        undo.callback(setattr, self, "_undo", None)
        for room in self.rooms.values():
            undo.enter_context(room.capped())
            room.look()
        for patch in _PATCHES:
            undo.enter_context(patch)
        if self.is_recording:
            undo.enter_context(STEP_IN_CHUNKS)
        _WATCHING.append(self)
        undo.callback(_WATCHING.remove, self)
        modes.install(self, undo)

    @property
    def room(self) -> Room:
        """That of the device that trains."""
        return max(reversed(self.rooms.values()), key=lambda room: (room is not self.host, room.peak))

    def room_on(self, device: torch.device) -> Room:
        if (room := self.rooms.get(device)) is None:
            room = self.rooms[device] = room_on(device, self.limit)
            self.host.is_enforced &= device.type == "meta"
            if self._undo is not None:
                self._undo.enter_context(room.capped())
            room.look()
        return room

    def start_recording(self) -> None:
        if not self.is_recording:
            self.is_recording = True
            self.store.file_all()
            if self._undo is not None:
                self._undo.enter_context(STEP_IN_CHUNKS)

    def stop_recording(self) -> None:
        self.store.before_unseen_writes()
        self.is_recording = False

    @contextmanager
    def limited(self, limit: int) -> Iterator[None]:
        """A lower limit for a while, for a guard inside this one."""
        before = self.limit
        try:
            with ExitStack() as caps:
                self.limit = min(limit, before or limit)
                for room in self.rooms.values():
                    room.limit = self.limit
                    caps.enter_context(room.capped())
                    room.look()
                yield
        finally:
            self.limit = before
            for room in self.rooms.values():
                room.limit = before
                room.look()

    @modes.uncompiled
    def pack(self, tensor: Tensor) -> Saved:
        saved = Saved(tensor)
        if type(whole := viewed(tensor)) is Parameter:
            self._layer = id(whole)
        elif (
            type(tensor) is Tensor
            and tensor.layout is _STRIDED
            and not tensor.is_nested
            and whole.nbytes >= SMALL
        ):
            saved.layer, self._is_loading = self._layer, False
            if not self.is_recording:
                self.store.note(saved)
            elif is_dense(tensor):
                with self.store.lock:
                    self.store.file(saved)
                if not tensor.is_cpu and not is_capturing(tensor.device):
                    self.places.note_stream(tensor.device)
        return saved

    @modes.uncompiled
    def unpack(self, saved: Saved) -> Tensor:
        if saved.outline is None:
            return saved.unpack()
        with self._moving():
            return saved.unpack()

    @modes.uncompiled
    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        # This runs for every operation, with cold caches after a large kernel. So the usual case calls little.
        operator = OPERATORS.get(id(op)) or OPERATORS.setdefault(id(op), Operator(op))
        kwargs = kwargs or _NO_KEYWORDS
        if operator.is_view:
            return operator.call(*args, **kwargs)
        if types and any(map(modes.handles_itself, types)):
            return NotImplemented  # it comes back as operations on plain tensors
        host = self.host
        is_near = host.slack <= 2 * host.largest and host.is_enforced
        if self.is_recording or operator.is_special or is_near or self.observer is not None:
            return self._carefully(operator, args, kwargs)
        result = self._attempt(operator, args, kwargs, None, 0)
        if not operator.in_place:
            self._count(result, args)
        return result

    @modes.uncompiled
    def call_compiled(self, run: Callable[[], Any], inputs: list[Any], written: list[Tensor]) -> Any:
        if self.is_recording:
            for block in filter(None, map(self._block_of, written)):
                modes.beneath(self, self.store.before_write, block)
        if (observer := self.observer) is None or storages.backward_number() != -1:
            return run()
        tensors = tensors_in(inputs)
        observer.before(COMPILED, [written], {}, tensors)
        result = run()
        observer.after(COMPILED, [written], {}, tensors, result)
        return result

    def _attempt(self, operator: Operator, args: Args, kwargs: Kwargs, undo: Undo | None, size: int) -> Any:
        room = None
        try:
            result = operator.call(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            room = self._short_room(error, device_of(args, kwargs))
            if room is None or not operator.can_repeat(args, kwargs):
                raise
            kind = _kind_of(error)
        if room is not None:  # Out here, the exception no longer keeps anything alive.
            task = partial(operator.call, *args, **kwargs)
            result = self._retry(task, room, kind, undo, _tensors(args, kwargs), size)
        if operator.is_foreach:  # Under a mode, these hide their writes from autograd's check.
            increment_version([tensor for tensor in args[0] if not tensor.is_inference()])
        return result

    def _count(self, result: Any, args: Args, call: Call | None = None, kind: int | None = None) -> int:
        """Enter new storages in the ledger, and return their bytes."""
        total = 0
        for index, tensor in enumerate(result) if type(result) in (tuple, list) else ((0, result),):
            if type(tensor) is not Tensor or tensor.layout is not _STRIDED or tensor.is_nested:
                continue
            room = self.host if tensor.is_cpu else self.room_on(tensor.device)
            total += (size := tensor.nbytes)
            if room is self.host:
                room.slack -= size
            if size < SMALL or (room is not self.host and (tensor.is_meta or is_capturing(room.device))):
                continue
            storage = tensor.untyped_storage()
            if (
                id(storage) not in self.ledger.blocks
                and storages.holders_of(storage) == 1
                and not tensor._is_zerotensor()
            ):
                block = self.ledger.add(
                    storage, room, kind := _kind_made_from(args) if kind is None else kind
                )
                if call is not None:
                    Value(block, call, index, 0)
        return total

    def _carefully(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = _tensors(args, kwargs)
        device = CPU if "device" not in kwargs and all(map(_IS_CPU, tensors)) else device_of(args, kwargs)
        if modes.is_faking() or is_capturing(device):
            return operator.call(*args, **kwargs)
        if modes.is_tracing():
            with modes.traced():
                return operator.call(*args, **kwargs)
        room, store, observer = self.room_on(device), self.store, self.observer
        if observer is not None:
            observer.before(operator, args, kwargs, tensors)
        call = undo = None
        if operator.communicates:  # The other ranks' data arrives later, through pointers.
            for tensor in tensors:
                self.export(tensor)
        if self.is_recording:
            with store.lock:
                call = self._record(operator, args, kwargs, tensors, room)
        key, size = (
            (None, 0) if operator.in_place else self._make_room_for(operator, args, kwargs, tensors, room)
        )
        if operator.has_effects:
            undo = self.with_room(partial(operator.prepare, args, kwargs), room, tensors)

        result = self._attempt(operator, args, kwargs, undo, size)

        if not operator.in_place:
            made = self._count(result, args, call, STAYS if operator.communicates else None)
            if call is not None:
                call.made = made
            if operator.sizes.get(key) != made:
                operator.remember(key, made)
        elif call is not None and (block := self._block_of(args[0])) is not None and block.value is not None:
            block.value.call, block.value.version, call.made = call, version(args[0]) + 1, block.size
        if observer is not None:
            observer.after(operator, args, kwargs, tensors, result)
        return result

    def _block_of(self, tensor: Tensor) -> Block | None:
        try:
            return self.ledger.blocks.get(id(tensor.untyped_storage()))
        except RuntimeError:  # it has no storage
            return None

    def _record(
        self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], room: Room
    ) -> Call | None:
        store, ledger, call = self.store, self.ledger, None
        store.now += 1
        if self.frees_everything and storages.backward_number() == -1:
            self._free(math.inf, room, None)
        trains = False
        for tensor in tensors:
            trains = trains or tensor.requires_grad
            if (block := self._block_of(tensor)) is not None:
                if block.is_parked:
                    self._bring_back(block, tensors)
                elif block.key in ledger.parkable:
                    ledger.parkable.move_to_end(block.key)
        # Only what autograd itself records is computed again, since a custom Function may write through a pointer.
        is_wanted = trains and operator.is_replayable and store.may_recompute and torch.is_grad_enabled()
        if is_wanted and operator.repeats_exactly(args, kwargs, room.device):
            call = store.record(operator, args, kwargs)
        for target in operator.written(args, kwargs):
            if (block := self._block_of(target)) is not None:
                store.before_write(block)
        return call

    def _make_room_for(
        self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], room: Room
    ) -> tuple[object, int]:
        """A failed allocation is slow on CUDA, and fatal on a CPU. Returns a key for its size, and the forecast."""
        sizes = [tensor.nbytes for tensor in tensors if tensor.layout is _STRIDED and not tensor.is_nested]
        key: object = sum(sizes)
        if operator.expands:
            key = key, *[tuple(each) for each in args if type(each) is list and each and type(each[0]) is int]
        if (size := operator.sizes.get(key)) is None:
            # It would have to grow a thousandfold.
            is_tiny = operator.is_layer and sum(sizes) < self.host.room >> 10
            if operator.expands and room is self.host and room.is_enforced and not is_tiny:
                size = operator.on_meta(args, kwargs)
            else:  # A result is seldom larger than its operands. But an operand may be a whole data set.
                size = min(max(sizes, default=0), 2 * room.largest)
        # cuDNN and oneDNN work on copies in their own layouts. Refused that, cuDNN settles on a slower plan for good.
        scratch = sum(sizes) + (0 if "backward" in operator.name else size) if operator.is_convolution else 0
        if not (room is self.host and self._is_loading) and room.lacks(size + scratch) > 0:
            self._make_room(room, size, scratch, tensors)
            if room is self.host and room.over(size + scratch) and self._may_stop(operator, tensors, size):
                collect_garbage()
                if room.over(size + scratch) and not (self.last_resort and self.last_resort()):
                    self._fail(room)
                    raise torch.OutOfMemoryError(room.refusal(size + scratch))
        return key, size + scratch

    def _may_stop(self, operator: Operator, tensors: list[Tensor], size: int) -> bool:
        """The CPU's limit is ours, so it can wait. To stop an optimizer or an EMA halfway would do more harm."""
        if storages.backward_number() != -1 or (
            torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        ):
            return True
        return (operator.is_layer or self.host.is_huge(size)) and self.parking.stepping is None

    def _make_room(self, room: Room, size: int, scratch: int, operands: list[Tensor]) -> None:
        if not self.is_recording:
            room.look()  # The count is rough, and recording is slow.
            if room.lacks(size + scratch) <= 0 or not self.ledger.parkable:
                return
        if room is self.host:
            size, scratch = size + scratch, 0
        while (lack := room.lacks(size)) > 0 and self._free(lack, room, operands):
            pass
        if scratch and (lack := room.lacks(size + scratch)) > 0:
            self._free(lack, room, None)

    def _free(self, size: float, room: Room, operands: list[Tensor] | None) -> int:
        """Returns how many bytes it freed. With `operands`, which must stay, it goes as far as parking."""
        store, before = self.store, room.held
        with self._moving(), torch._C.DisableTorchFunction():
            self.start_recording()
            store.free(size, room, insist=operands is not None)
            if operands is not None and store.may_offload and (rest := size - (before - room.held)) > 0:
                self.parking.free(rest, room, {id(t.untyped_storage()) for t in operands if is_dense(t)})
        if room.held < before:
            self.where = self.where or "{}:{}".format(*user_line())
            tally, moved = self.tally, store.copied + self.ledger.parked
            tally.dropped, tally.moved = max(tally.dropped, store.dropped), max(tally.moved, moved)
            tally.both = max(tally.both, store.dropped + moved)
        return max(0, before - room.held)

    def _bring_back(self, block: Block, operands: list[Tensor]) -> None:
        """With no room for it, the operation reads the tensor where it is."""
        room: Any = block.room
        failure = self.failure
        with self._moving():
            if self.is_recording and room.lacks(block.size) > 0:
                self._make_room(room, block.size, 0, operands)
            try:
                self.parking.bring_back(block, lambda task: self.with_room(task, room, operands))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.failure = failure
        self.host.slack -= block.size * (room is self.host)

    def bring_all_back(self) -> None:
        """What is parked comes back, as far as there is room without moving anything else."""
        for block in self.parking.parked():
            if block() is not None and block.room.lacks(block.size) <= 0:  # type: ignore[union-attr]
                with suppress(torch.OutOfMemoryError):
                    self.parking.bring_back(block, lambda task: task())

    def export(self, tensor: Tensor) -> None:
        """Someone takes the tensor's address. They may write through it, and expect it to stay good."""
        if (block := self._block_of(tensor)) is not None:
            with self.store.lock:
                if self._is_moving:  # It is this guard's own doing.
                    return
                if block.is_parked:
                    modes.beneath(self, self._bring_back, block, [tensor])
                if block.value is not None:
                    modes.beneath(self, self.store.before_write, block)
                if type(tensor) is not Parameter:
                    block.kind = EXPORTED
                    self.ledger.parkable.pop(block.key, None)

    def allocate(self, room: Room, task: Callable[[], Any], size: int, is_convolution: bool) -> list[Any]:
        """Run one of the guard's own operations, and give the storages of its results."""
        scratch = 2 * size if is_convolution else 0
        if self.is_recording and room.lacks(size + scratch) > 0:
            self._make_room(room, size, scratch, [])
        result = self.with_room(task, room, [])
        self._count(result, (), None, ACTIVATION)
        results = result if type(result) in (tuple, list) else (result,)
        return [each.untyped_storage() if isinstance(each, Tensor) else None for each in results]

    def with_room(self, task: Callable[[], R], room: Room, operands: list[Tensor]) -> R:
        """Do something that changes nothing if it runs out of memory."""
        try:
            return task()
        except (RuntimeError, MemoryError) as error:
            if (short := self._short_room(error, room.device)) is None:
                raise
            kind = _kind_of(error)
        return self._retry(task, short, kind, None, operands, 0)

    def _short_room(self, error: BaseException, device: torch.device) -> Room | None:
        """The room that has run out, if that is what the error may mean."""
        if isinstance(error, MemoryError) or any(words in str(error) for words in HOST_OUT_OF_MEMORY):
            return self.host
        is_short = is_out_of_memory(error) or (may_be_a_full_card(error) and device.type != "cpu")
        return self.room_on(device) if is_short and not is_capturing(device) else None

    def _retry(
        self,
        task: Callable[[], R],
        room: Room,
        kind: str,
        undo: Undo | None,
        operands: list[Tensor],
        size: int,
    ) -> R:
        self.refusals += 1
        before, remedies = room.held, self._remedies(room, kind, operands)
        while True:
            if undo is not None:
                undo()
            has_more = next(remedies, False)
            if kind != "allocator":  # A freed tensor goes to torch's cache, where no library can get at it.
                room.empty_cache()
            refused = room.count("num_ooms") if kind == "unsure" else 0
            room.look()
            try:
                result = task()
                break
            except (RuntimeError, MemoryError) as error:
                self.refusals += 1
                if self._short_room(error, room.device) is None:
                    raise
                is_short = (
                    _kind_of(error) != "unsure" or room.count("num_ooms") > refused or room.is_nearly_full()
                )
                if not (has_more and is_short):
                    if undo is not None:
                        undo()
                    if is_short:
                        self._fail(room)
                    raise
        self.recoveries += 1
        if room.held < before and self.is_recording:
            results = tensors_in(result)
            made = sum(t.nbytes for t in results if is_dense(t) and not any(t is each for each in operands))
            room.learn(max(size, made))
        return result

    def _remedies(self, room: Room, kind: str, operands: list[Tensor]) -> Iterator[bool]:
        """Frees more before each try, the cheapest first."""
        if not self.is_recording or kind == "unsure":
            with self._moving():
                collect_garbage()
            yield True
        freed = 0
        # Half as much again each time, since there is no telling how much is missing.
        while more := self._free(freed // 2 + 1, room, operands):
            freed += more
            yield True
        collect_garbage()
        room.empty_cache()
        yield True
        if room.take_the_drivers_share():
            yield True
        if self.last_resort is not None:
            self.last_resort()

    def _fail(self, room: Room) -> None:
        self.failure = Failure(room, "{}:{}".format(*user_line()), self.store.by_layer(room), room.describe())

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """Around the guard's own work on memory, which is timed."""
        with self.store.lock:
            start, before, was_moving = time.perf_counter(), self.seconds, self._is_moving
            self._is_moving = True
            try:
                yield
            finally:
                self.seconds, self._is_moving = before + time.perf_counter() - start, was_moving


def _kind_of(error: BaseException) -> str:
    """Who was refused: torch's "allocator", a "library" that asks the driver itself, or the words are "unsure"."""
    if isinstance(error, torch.OutOfMemoryError):
        return "allocator"
    return "library" if is_out_of_memory(error) else "unsure"


def _tensors(args: Args, kwargs: Kwargs) -> list[Tensor]:
    found: list[Tensor] = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) is list and each and type(each[0]) is not int:
            found += [item for item in each if isinstance(item, Tensor)]
    return found


def _kind_made_from(args: Args) -> int:
    """Whether a result is an activation or a gradient. Weights, batches and buffers for collectives stay put."""
    if torch.is_grad_enabled():
        for each in args:
            if getattr(each[0] if type(each) is list and each else each, "requires_grad", False):
                return ACTIVATION
    if storages.in_custom_function():
        return FROM_CUSTOM_FUNCTION
    return STAYS if storages.backward_number() == -1 else ACTIVATION


def _export(tensor: Tensor) -> None:
    for mode in list(_WATCHING):
        mode.export(tensor)


@modes.uncompiled
def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    """FSDP2 gathers and frees its weights this way, which doesn't go through the dispatcher."""
    resize = partial(_RESIZE.original, storage, size)
    if not isinstance(mode := modes.current_mode(), RetryOnOOM):
        return resize()
    mode.export(storages.view_of(storage))
    return modes.beneath(mode, mode.with_room, resize, mode.room_on(storage.device), [])


_RESIZE = Patch(UntypedStorage, "resize_", _resize)
_PATCHES = [_RESIZE, nodes.SAME_SAVED_TENSORS, *storages.pointer_patches(_export)]
