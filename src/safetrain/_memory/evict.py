"""Frees the memory of saved tensors, and gets them back for the backward pass.

Memory belongs to a storage, which several nodes and views may have saved. So a whole storage goes at once, in the
cheaper of two ways: it is dropped, to be computed again from the record, or it is copied out.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from safetrain._errors import StaleGraphError
from safetrain._memory.choose import Candidates, level_of
from safetrain._memory.ledger import EXPORTED, SMALL, Block, Ledger
from safetrain._memory.limit import Room
from safetrain._memory.offload import Copy, Full, Places
from safetrain._memory.operators import Args, Kwargs, Operator
from safetrain._memory.record import CPU, GPU, Call, Operand, Recipe, Speeds, Value, replay
from safetrain._memory.saved import Saved, let_go
from safetrain._out_of_memory import is_out_of_memory
from safetrain._torch.shortcuts import version
from safetrain._torch.storages import view_of

_COPY_LATENCY = 2e-6  # seconds, which makes a large copy a better bargain than many small ones
_MOST_NEIGHBOURS = 48  # that are counted in a value's cost
_LONGEST_EAGER_RUN = 4  # dropped values in a row, when all are dropped that can be

Allocate = Callable[[Room, Callable[[], Any], int, bool], list[Any]]


class Hold:
    """Keeps a value obtainable. It lives as long as autograd needs the value, or a dropped value is made from it."""

    __slots__ = (
        *("__weakref__", "copy", "dependents", "is_queued", "keeps", "layer", "level", "pins", "room"),
        *("saved", "seconds", "sources", "step", "steps", "storage", "store", "used", "value"),
    )

    def __init__(self, store: Store, value: Value) -> None:
        block: Any = value.block
        self.store, self.value, self.room, self.step = store, value, block.room, block.step
        self.storage: UntypedStorage | None = block()
        self.copy: Copy | None = None
        self.steps: list[tuple[Value, Call]] = []
        """While it is dropped, how to compute it from `sources`, which takes `seconds`."""
        self.sources: list[Hold] = []
        self.seconds = 0.0
        self.saved: list[weakref.ref[Saved]] = []
        self.dependents: list[weakref.ref[Hold]] = []
        self.keeps: list[Hold] = []
        self.used, self.pins, self.layer, self.level, self.is_queued = store.now, 0, 0, 0, False
        value.hold = weakref.ref(self)

    def dropped_dependents(self) -> list[Hold]:
        found = [hold for each in self.dependents if (hold := each()) is not None and self in hold.sources]
        if len(found) < len(self.dependents):
            self.dependents = list(map(weakref.ref, found))
        return found

    def __del__(self) -> None:
        if self.steps:
            self.store.dropped -= self.value.size
        elif self.storage is None and self.copy is not None:
            self.store.copied -= self.value.size
        if self.saved:  # Its graph has gone. A state that is carried on mustn't keep the record growing.
            self.value.call = None


def _hold_of(value: Value) -> Hold | None:
    return None if value.hold is None else value.hold()


class Store:
    """All that one guard's hooks have saved. Sizes are in bytes."""

    def __init__(
        self, ledger: Ledger, places: Places, allocate: Allocate, beneath: Callable[..., Any]
    ) -> None:
        """`allocate` makes room for a task and runs it. `beneath` calls a function where the guard doesn't see it."""
        self._ledger, self._places, self._allocate, self._beneath = ledger, places, allocate, beneath
        self.may_recompute = self.may_offload = True
        self.copy_penalty = 1.0
        """Above 1, it recomputes even where a copy would be that many times faster."""
        self.lock = threading.RLock()  # each device has its own backward thread
        self.now = 0
        """How many operations have been recorded."""
        self.dropped = self.copied = 0
        self.obstacle: str | None = None
        """Why the last thing that could have been copied out wasn't."""
        self.holds: weakref.WeakSet[Hold] = weakref.WeakSet()
        """Those that have been dropped or copied out at some time."""
        self._unfiled: list[weakref.ref[Saved]] = []
        self._tidy_at = 256
        self._candidates: dict[Room, Candidates] = defaultdict(Candidates)

    @property
    def is_in_use(self) -> bool:
        """Whether anything is away."""
        return bool(self.dropped or self.copied or self._ledger.parked)

    def note(self, saved: Saved) -> None:
        """Most runs never lack memory, so until one does, saved tensors are only listed."""
        self._unfiled.append(weakref.ref(saved))
        if len(self._unfiled) > self._tidy_at:
            self._unfiled = [each for each in self._unfiled if each() is not None]
            self._tidy_at = 2 * len(self._unfiled) + 256

    def record(self, operator: Operator, args: Args, kwargs: Kwargs) -> Call | None:
        """The call that is about to be made, or None if one of its operands could change unseen."""
        operands: list[Operand] = []
        if operator.is_batch_norm and operator.argument("training", args, kwargs):
            # It writes its running statistics, and its result doesn't depend on them.
            names = operator.schema.arguments
            args = [
                None if name in operator.targets else each for name, each in zip(names, args, strict=False)
            ]
        try:
            noted = [self._noted(each, operands) for each in args]
            return Call(
                operator,
                noted,
                {name: self._noted(each, operands) for name, each in kwargs.items()},
                operands,
            )
        except RuntimeError:  # also for a tensor without a storage, such as a sparse one
            return None

    def _noted(self, argument: Any, operands: list[Operand]) -> Any:
        if isinstance(argument, Tensor):
            storage = argument.untyped_storage()
            block = self._ledger.blocks.get(id(storage)) or self._ledger.add(storage)
            if (
                block.kind == EXPORTED
                or not storage.resizable()
                or argument.is_complex()
                or argument.is_neg()
            ):
                raise NotImplementedError
            operands.append(operand := Operand(argument, self.value_in(block, argument), storage))
            return operand
        is_tensors = type(argument) is list and argument and type(argument[0]) is not int
        return [self._noted(each, operands) for each in argument] if is_tensors else argument

    def file_all(self) -> None:
        unfiled, self._unfiled = self._unfiled, []
        for index, each in enumerate(unfiled):
            if (saved := each()) is not None:
                self.file(saved, age=len(unfiled) - index)

    def file(self, saved: Saved, age: int = 0) -> None:
        """Put it with the others of its storage, unless it is of a kind that can't be rebuilt from one."""
        if (tensor := saved.tensor) is None or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            return
        block = self._ledger.blocks.get(id(tensor.untyped_storage()))
        if block is None or block.room is None:
            return
        value = self.value_in(block, tensor)
        saved.hold = hold = _hold_of(value) or Hold(self, value)
        hold.saved.append(weakref.ref(saved))
        hold.used, hold.layer = self.now - age, hold.layer or saved.layer
        if not hold.is_queued:
            self._queue(hold)
            self._keep_small_operands(hold)

    def _keep_small_operands(self, hold: Hold) -> None:
        """A `cat` or an upsampling is cheap to repeat only while its operands are there, and nothing may save them."""
        if (call := hold.value.call) is not None and not call.operator.is_convolution:
            for value in (operand.value for operand in call.operands):
                is_worth_it = SMALL <= value.size <= hold.value.size // 2 and _hold_of(value) is None
                if is_worth_it and value.storage() is not None and value.block.room is not None:  # type: ignore[union-attr]
                    hold.keeps.append(kept := Hold(self, value))
                    self._queue(kept)

    def value_in(self, block: Block, tensor: Tensor) -> Value:
        """What the block holds now. A custom Function that writes through a pointer shows only in the version."""
        if (value := block.value) is None:
            value = Value(block)
        if tensor.requires_grad and (seen := version(tensor)) != value.version:
            if value.version is not None and seen > value.version:
                value = self._replace(block, value, None)
            value.version = seen
        return value

    def before_write(self, block: Block) -> None:
        """Dropped values that are made from this one need it as it is now, so they get a copy."""
        if (value := block.value) is not None:
            hold, kept = _hold_of(value), None
            if hold is not None and hold.dropped_dependents():
                storage: Any = block()
                room = block.room or hold.dropped_dependents()[0].room
                hold.pins += 1
                try:
                    kept = self._allocate(room, view_of(storage).clone, block.size, False)[0]
                finally:
                    hold.pins -= 1
            self._replace(block, value, kept)

    def _replace(self, block: Block, old: Value, kept: UntypedStorage | None) -> Value:
        """Autograd's tensors follow the storage, as they would without the guard. `kept` has the old contents."""
        new, old.block = Value(block), None
        if (hold := _hold_of(old)) is None:
            return new
        if saved := [each for reference in hold.saved if (each := reference()) is not None and each.hold]:
            moved = Hold(self, new)
            moved.saved, moved.layer = hold.saved, hold.layer
            for each in saved:
                each.hold = moved
            self._queue(moved)
        hold.saved, hold.storage, hold.copy = [], None, None
        if kept is not None:
            self._settle(hold, kept)
        else:
            old.hold = None
        return new

    def _settle(self, hold: Hold, storage: UntypedStorage) -> None:
        value, block = hold.value, self._ledger.blocks.get(id(storage)) or self._ledger.add(storage)
        value.block, block.value, value.version = block, value, None
        hold.storage, hold.room, hold.used = storage, block.room, self.now
        self._queue(hold)

    def _queue(self, hold: Hold) -> None:
        """It goes in at the least that it can cost."""
        if hold.room is not None and not hold.is_queued:
            seconds, call = self._copying(hold), hold.value.call
            if call is not None and self.may_recompute:
                seconds = min(seconds, call.seconds(_speeds(hold.room)))
            self._candidates[hold.room].add(hold, level_of(min(seconds, 1e3) / hold.value.size))

    def _copying(self, hold: Hold) -> float:
        if hold.copy is None and not self.may_offload:
            return math.inf
        crossings = 1 if hold.copy is not None else 2 * self.copy_penalty
        return crossings * (_COPY_LATENCY + hold.value.size / _speeds(hold.room).link)

    def free(self, size: float, room: Room, *, insist: bool) -> None:
        """Free about this much, if there is as much. To `insist` is to look again at what the script held lately."""
        candidates, target = self._candidates[room], room.held - size
        candidates.recall(self.now)
        while room.held > target:
            if (hold := candidates.pop(self.now)) is not None:
                self._consider(hold, candidates, is_eager=size == math.inf)
            elif insist and candidates.recall(self.now, early=True, everything=not self.may_offload):
                insist = False
            else:
                break

    def _consider(self, hold: Hold, candidates: Candidates, *, is_eager: bool) -> None:
        value, storage = hold.value, hold.storage
        if storage is None or value.block is None:
            return
        seconds, recipe = self._copying(hold), None
        if self.may_recompute and (found := Recipe()).add(value, _speeds(hold.room), seconds):
            recipe = found
            neighbours = self._neighbours(hold, recipe)
            again = recipe.seconds + sum([each.seconds for each in neighbours])
            if again >= seconds or (is_eager and len(neighbours) >= _LONGEST_EAGER_RUN):
                recipe = None
            seconds = again if recipe else seconds
        if seconds < math.inf and (level := level_of(seconds / value.size)) > hold.level:
            candidates.add(hold, level)
            return
        saved = [each for reference in hold.saved if (each := reference()) is not None]
        if seconds == math.inf or hold.pins or value.block.is_parked or not let_go(saved, storage):
            candidates.postpone(hold, self.now)
        elif self._drop(hold, recipe) if recipe else self._copy_out(hold, storage):
            value.block.value = value.block = hold.storage = None
            self.holds.add(hold)
        else:
            candidates.postpone(hold, self.now)

    def _neighbours(self, hold: Hold, recipe: Recipe) -> list[Hold]:
        """The dropped values that this one would join. To get one of them back may then take all of them."""
        found: dict[Hold, None] = {}
        todo = [*map(_hold_of, recipe.sources), *hold.dropped_dependents()]
        while todo and len(found) < _MOST_NEIGHBOURS:
            if (other := todo.pop()) is not None and other.steps and other not in found:
                found[other] = None
                todo += other.sources
                todo += other.dropped_dependents()
        return list(found)

    def _drop(self, hold: Hold, recipe: Recipe) -> bool:
        hold.sources = [_hold_of(value) or Hold(self, value) for value in recipe.sources]
        for source in hold.sources:
            source.dependents.append(weakref.ref(hold))
            if source.storage is not None:
                self._queue(source)
        hold.steps, hold.seconds, hold.copy = recipe.steps, recipe.seconds, None
        self.dropped += hold.value.size
        return True

    def _copy_out(self, hold: Hold, storage: UntypedStorage) -> bool:
        try:
            hold.copy = hold.copy or self._places.take(storage)
        except Full as full:
            self.obstacle = str(full)
            return False
        self.obstacle = None
        self.copied += hold.value.size
        return True

    def obtain(self, hold: Hold) -> UntypedStorage:
        with self.lock:
            if hold.storage is None:
                self._beneath(self._bring_back, hold)
            hold.used = self.now
            return hold.storage  # type: ignore[return-value]

    def _bring_back(self, wanted: Hold) -> None:
        """A dropped value's sources may be away too, and theirs, so this keeps a stack of its own."""
        stack: list[tuple[Hold, list[Hold]]] = [(wanted, [])]  # each with the sources that are pinned for it
        try:
            while stack:
                hold, pinned = stack[-1]
                missing = next((source for source in hold.sources if source.storage is None), None)
                if missing is not None:
                    stack.append((missing, []))
                    continue
                _pin(hold.sources, pinned)
                self._restore(hold)
                _unpin(stack.pop()[1])
                if stack:
                    _pin([hold], stack[-1][1])
        finally:
            for _, pinned in stack:
                _unpin(pinned)

    def _restore(self, hold: Hold) -> None:
        room, size = hold.room, hold.value.size
        if hold.steps:
            sources: Any = {source.value: source.storage for source in hold.sources}
            with self._places.ordered(room.device):
                storage: Any = replay(hold.steps, sources, partial(self._allocate, room))
            for source in hold.sources:
                source.used = self.now
            hold.steps, hold.sources = [], []
            self.dropped -= size
        elif hold.copy is not None:
            blank = partial(torch.empty, hold.copy.size, dtype=torch.uint8, device=room.device)
            self._places.bring(hold.copy, storage := self._allocate(room, blank, size, False)[0])
            self.copied -= size
        else:
            raise StaleGraphError(
                "oom_guard meant to compute an activation again, but has lost a tensor that it is made from. Either a "
                "custom Function overwrote that, or there was no room to keep it when the guard ended. Give such a "
                "Function a copy, `x.clone()`, run backward inside the guard, or leave 'recompute' out of rungs."
            )
        self._settle(hold, storage)

    def before_unseen_writes(self) -> None:
        """The guard stops watching, and a graph may live on. What its dropped values are made from must not change."""
        sources = {source for hold in self.holds for source in hold.sources if source.storage is not None}
        for source in sources:
            saved = [each for reference in source.saved if (each := reference()) is not None]
            if (storage := source.storage) is None or (source.room is not None and let_go(saved, storage)):
                continue
            block: Any = source.value.block
            try:
                self.before_write(block)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._replace(block, source.value, None)  # A backward pass that needs it will raise.
        for block in list(self._ledger.blocks.values()):
            if (value := block.value) is not None:
                value.call = None
                if _hold_of(value) is None:
                    value.block = block.value = None

    def by_layer(self, room: Room) -> Counter[int]:
        """The bytes of saved tensors that are on this device, by the id of the last weight used before each."""
        self.file_all()
        sizes: Counter[int] = Counter()
        for block in list(self._ledger.blocks.values()):
            if block.room is room and block.value and not block.is_parked and (hold := _hold_of(block.value)):
                sizes[hold.layer] += block.size
        return sizes


def _speeds(room: Room) -> Speeds:
    return CPU if room.device.type == "cpu" else GPU


def _pin(holds: list[Hold], pinned: list[Hold]) -> None:
    for hold in holds:
        hold.pins += 1
        pinned.append(hold)


def _unpin(pinned: list[Hold]) -> None:
    for hold in pinned:
        hold.pins -= 1
