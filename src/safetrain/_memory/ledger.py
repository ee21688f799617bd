"""Keeps count of the storages that operations make, for as long as each lives."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from torch import UntypedStorage

if TYPE_CHECKING:
    from safetrain._memory.limit import Room

SMALL = 1024  # bytes; below this a tensor isn't worth moving

# Whether a storage may be parked.
STAYS, ACTIVATION, FROM_CUSTOM_FUNCTION, EXPORTED = range(4)


class Block(weakref.ref[UntypedStorage]):
    """One storage. Calling this gives it, or None once it is freed."""

    __slots__ = ("is_parked", "key", "kind", "room", "size", "step", "value")

    key: int
    size: int
    room: Room | None
    """Where it is counted. None for a storage that wasn't made under the guard, or is small."""
    kind: int
    step: int
    """How many optimizer steps had been taken when it was made."""
    value: Any
    """What it holds now, if the record knows."""
    is_parked: bool


class Ledger:
    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        """By the storage's id. torch keeps one Python object for a storage as long as that lives."""
        self.parkable: OrderedDict[int, Block] = OrderedDict()
        """Activations and their gradients, with the one that was used longest ago first."""
        self.step = 0
        self.parked = 0
        """The bytes that are parked."""
        self._on_free = self._freed  # bound once, since there is a block for every result

    def add(self, storage: UntypedStorage, room: Room | None = None, kind: int = STAYS) -> Block:
        block = Block(storage, self._on_free)
        block.key, block.size = key, size = id(storage), storage.nbytes()
        block.room, block.kind, block.step, block.value, block.is_parked = room, kind, self.step, None, False
        self.blocks[key] = block
        if room is not None:
            room.held += size
            if room.held > room.peak:
                room.peak = room.held
            if size > room.largest:
                room.largest = size
            if kind:
                self.parkable[key] = block
        return block

    def _freed(self, block: Block) -> None:
        self.blocks.pop(block.key, None)
        self.parkable.pop(block.key, None)
        block.value = None
        if block.is_parked:
            self.parked -= block.size
        elif block.room is not None:
            block.room.held -= block.size
