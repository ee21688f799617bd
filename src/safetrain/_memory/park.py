"""The last resort: moves a storage that something else still holds, such as a list of feature maps.

The storage is pointed at its copy, in pinned host memory or in a mapped file. A device can read and write that
directly, so a parked tensor stays valid for every reader, only slow. The next operation on it brings it back.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from safetrain._memory.ledger import ACTIVATION, EXPORTED, FROM_CUSTOM_FUNCTION, SMALL, Block, Ledger
from safetrain._memory.limit import Room
from safetrain._memory.offload import Copy, Full, Places, shares_host_memory, wait_for
from safetrain._torch import modes, storages
from safetrain._torch.calls import is_dense

# The copy behind each parked storage, by the storage's id. It must outlive any guard.
_PARKED: dict[int, tuple[weakref.ref[UntypedStorage], Copy]] = {}


def _park(storage: UntypedStorage, places: Places) -> None:
    key, device = id(storage), storage.device
    wait_for(device)  # Whoever holds it may be using it on any stream.
    copy = places.take(storage)
    address = copy.address()
    wait_for(device)

    def release(_: object) -> None:
        wait_for(device)  # A kernel may still be reading the copy.
        del _PARKED[key]

    _PARKED[key] = weakref.ref(storage, release), copy
    storages.swap(storage, storages.over(address, storage.nbytes(), device))


@functools.cache
def _works_on(device: torch.device) -> bool:
    """Whether this device computes with a parked tensor. It is tried once, on a small one."""
    if not storages.CAN_SWAP or device.type == "cpu" or shares_host_memory(device) or device.type != "cuda":
        return storages.CAN_SWAP and device.type == "cpu"
    try:
        with modes.without_dispatch():
            sample = torch.empty(0, dtype=torch.uint8, device=device)
            host = torch.ones(8, dtype=torch.uint8, device="cpu", pin_memory=True)
            sample.set_(storages.over(host.untyped_storage().data_ptr(), 8, device)).add_(1)
            wait_for(device)
            return host.tolist() == [2] * 8
    except RuntimeError:
        return False


class Parking:
    def __init__(self, ledger: Ledger, places: Places) -> None:
        self._ledger, self._places = ledger, places
        self._home = threading.get_ident()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.stepping: Optimizer | None = None

    def free(self, size: float, room: Room, operands: Container[int]) -> None:
        """Park about this much, if there is as much. `operands` are the ids of the storages that must stay."""
        if not _works_on(room.device):
            return
        target, given = room.held - size, storages.given_to_custom_function()
        in_use = storages.used_by_other_threads(self._home) | (given or set())
        kinds = (ACTIVATION,) if given is not None else (ACTIVATION, FROM_CUSTOM_FUNCTION)
        for block, is_state in self._candidates(room):
            storage = block()
            if storage is None or block.room is not room or block.is_parked or block.kind == EXPORTED:
                continue
            if block.key in operands or block.key in in_use or not (is_state or block.kind in kinds):
                continue
            if storage.resizable() and storage.nbytes() == block.size:  # NumPy's and shared memory aren't
                try:
                    _park(storage, self._places)
                except Full:
                    return
                self._count(block, is_parked=True)
                if room.held <= target:
                    return

    def _candidates(self, room: Room) -> Iterator[tuple[Block, bool]]:
        """Idle optimizers first, since their state isn't needed until their next step."""
        for optimizer in [each for each in self.optimizers if each is not self.stepping]:
            yield from self._state_of(optimizer, room)
        yield from ((block, False) for block in list(self._ledger.parkable.values()))
        if self.stepping is not None:
            yield from self._state_of(self.stepping, room)

    def _state_of(self, optimizer: Optimizer, room: Room) -> Iterator[tuple[Block, bool]]:
        # A CUDA graph may have their addresses.
        if any(group.get("capturable") for group in optimizer.param_groups):
            return
        for tensor in [each for state in optimizer.state.values() for each in _values(state)]:
            if (
                type(tensor) is Tensor
                and is_dense(tensor)
                and tensor.nbytes >= SMALL
                and tensor.device == room.device
            ):
                storage = tensor.untyped_storage()
                block = self._ledger.blocks.get(id(storage)) or self._ledger.add(storage)
                if block.room is None and block.key not in _PARKED:  # It was made before the guard.
                    room.adopt(block.size)
                    block.room = room
                yield block, True

    def _count(self, block: Block, *, is_parked: bool) -> None:
        change = block.size if is_parked else -block.size
        block.is_parked = is_parked
        block.room.held -= change  # type: ignore[union-attr]
        self._ledger.parked += change
        if is_parked:
            self._ledger.parkable.pop(block.key, None)
        elif block.kind in (ACTIVATION, FROM_CUSTOM_FUNCTION):
            self._ledger.parkable[block.key] = block

    def bring_back(self, block: Block, with_room: Callable[[Callable[[], Tensor]], Tensor]) -> None:
        """Raises if there is no room, and the storage then stays parked."""
        storage: Any = block()
        fresh = with_room(
            lambda: torch.empty(block.size, dtype=torch.uint8, device=storage.device)
        ).untyped_storage()
        wait_for(storage.device)
        self._places.bring(_PARKED[block.key][1], fresh)
        wait_for(storage.device)
        storages.swap(storage, fresh)
        self._count(block, is_parked=False)
        # Another thread may be reading the copy at this moment, so then it stays until the storage goes.
        if block.key in storages.used_by_other_threads(self._home):
            weakref.finalize(storage, lambda _: None, _PARKED[block.key][1]).atexit = False
        del _PARKED[block.key]

    def parked(self) -> list[Block]:
        return (
            [block for block in list(self._ledger.blocks.values()) if block.is_parked]
            if self._ledger.parked
            else []
        )


def _values(state: object) -> list[Any]:
    return list(state.values()) if isinstance(state, dict) else []
