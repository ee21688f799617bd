"""The activations that autograd has saved, and the moving of them out of the way and back.

Memory belongs to a storage, which several nodes and views may have saved. So a whole storage moves at once, as a
`SavedStorage`, and only when nothing else holds it: moving one that the user's variable still holds would free nothing.
That also means that nobody can change it while it is away.

Backward needs the oldest activations last, so they move first.
"""

from __future__ import annotations

import operator
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from safetrain._errors import FreedGraphError, StaleGraphError
from safetrain._memory.offload import Copy, File, Full, Host, shares_host_memory
from safetrain._threads import Inherited
from safetrain._torch import modes, nodes
from safetrain._torch.calls import is_dense
from safetrain._torch.modes import without_dispatch
from safetrain._torch.nodes import Packed
from safetrain._torch.shortcuts import version
from safetrain._torch.watching import unobserved

# ---- Holds a tensor for a later backward pass.
#
# Saved-tensor hooks turn off autograd's own check for changes in place, so every holder here makes that check.


class Kept(Packed):
    """A tensor that stays where it is."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._version = tensor._version
        # A node that held its own output, and through it itself, would never be freed.
        self._tensor: Tensor | None = tensor if tensor.is_leaf else alias(tensor)

    def unpack(self) -> Tensor:
        if self._tensor is None:
            raise freed()
        if self._tensor._version != self._version:
            raise changed(self._tensor.dtype, self._tensor.shape)
        return self._tensor

    def peek(self) -> Tensor | None:
        return self._tensor if self._tensor is not None and version(self._tensor) == self._version else None

    def isolate(self) -> None:
        """Take a copy, since the original is about to change. An earlier change stays an error."""
        if self._tensor is not None and version(self._tensor) == self._version:
            self._tensor = self._tensor.detach().clone()
            self._version = version(self._tensor)

    def release(self) -> None:
        self._tensor = None


def alias(tensor: Tensor) -> Tensor:
    """`detach`, without the trip through the watch."""
    if type(tensor) is not Tensor:
        return tensor.detach()
    with without_dispatch():
        return tensor.detach()


Keep = Callable[[Tensor], Kept]

# How tensors are being kept. Only the innermost hooks run, so recomputing finds offloading's here.
KEEP: Inherited[Keep] = Inherited(Kept)


def freed() -> FreedGraphError:
    return FreedGraphError(
        "Trying to backward through the graph a second time: gan_step has freed this part of it. "
        "Give both losses to one gan_step call, or run the forward pass again."
    )


def changed(dtype: torch.dtype, shape: Sequence[int]) -> StaleGraphError:
    return StaleGraphError(
        f"A {dtype} tensor of shape {list(shape)} that this backward pass needs has been modified "
        "by an inplace operation since the forward pass. If it is a weight, step its optimizer after the "
        "backward pass; otherwise change a copy: `x = x.clone()`."
    )


_SMALLEST = 1024  # bytes; below this a transfer isn't worth its wait
_KEPT_LOADED = 2  # an activation is often asked for twice in a row, by the layers before and after it


class _Movable(Kept):
    """A saved tensor whose storage may be away."""

    __slots__ = ("__weakref__", "_outline", "_store", "block", "layer")

    def __init__(self, tensor: Tensor, layer: int, store: Store) -> None:
        self._tensor, self._version = (
            alias(tensor),
            tensor._version,
        )  # its own, so that holders can be counted
        self.layer, self._store = layer, store
        self.block: SavedStorage | None = None
        self._outline: tuple[Any, ...] | None = None

    def unpack(self) -> Tensor:
        self._store.saving = False
        if (block := self.block) is None:
            return super().unpack()
        with block.store.lock:
            if self._outline is None:
                return super().unpack()
            dtype, offset, shape, strides, is_stale = self._outline
            if is_stale:
                raise changed(dtype, shape)
            storage = block.load()
        with unobserved(), modes.without_dispatch():
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)

    @property
    def tensor(self) -> Tensor | None:
        return self._tensor

    def storage(self) -> UntypedStorage | None:
        return None if self._tensor is None or self.block is None else self._tensor.untyped_storage()

    def let_go(self) -> None:
        if (t := self._tensor) is not None and self.block is not None:
            self._outline = t.dtype, t.storage_offset(), t.shape, t.stride(), version(t) != self._version
            self._tensor = None

    def isolate(self) -> None:
        if self._outline is None:
            super().isolate()
            self.block = None

    def release(self) -> None:
        self._tensor = self.block = self._outline = None


class SavedStorage:
    """One storage, and the saved tensors that share it. It lives as long as any of them."""

    __slots__ = (
        "__weakref__",
        "copy",
        "device",
        "is_large",
        "key",
        "layer",
        "loaded",
        "saved",
        "size",
        "store",
    )

    def __init__(self, store: Store, storage: UntypedStorage, layer: int, *, is_large: bool) -> None:
        self.store, self.key, self.size, self.device = (
            store,
            modes.address_of(storage),
            storage.nbytes(),
            storage.device,
        )
        self.layer, self.is_large = layer, is_large
        self.saved: list[weakref.ref[_Movable]] = []
        self.copy: Copy | None = None
        self.loaded: UntypedStorage | None = None

    def move(self) -> bool:
        """Whether it went."""
        saved = [
            each
            for reference in self.saved
            if (each := reference()) is not None and each.storage() is not None
        ]
        if not saved or modes.holders_of(storage := saved[0].storage()) > len(saved):  # type: ignore[arg-type]
            return False
        with unobserved(), modes.without_dispatch():
            flat = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)  # type: ignore[arg-type]
            self.copy = self.store.place_for(self.device).take(flat)
            for each in saved:
                each.let_go()
        return True

    def load(self) -> UntypedStorage:
        if (storage := self.loaded) is None:
            assert self.copy is not None
            self.store.unload(keep=_KEPT_LOADED - 1)
            with unobserved(), self.store.timed():
                flat = torch.empty(self.size, dtype=torch.uint8, device=self.device)  # the watch sees this
                with modes.without_dispatch():
                    self.copy.read_into(flat)
            self.loaded = storage = flat.untyped_storage()
            self.store.loaded.append(weakref.ref(self))
        return storage

    def __del__(self) -> None:
        self.store.forget(self)


class Store:
    """All that one guard's hooks have saved. Sizes are in bytes."""

    def __init__(self, *, may_move: bool = True, wanted: float = 0) -> None:
        self.may_move = may_move
        self.wanted = wanted
        """How much is to be away before any more is kept: the dial that a plan sets."""
        self.outer: Store | None = None
        self.lock = threading.RLock()  # each device has its own backward thread
        self.saving = True
        """Whether a forward pass is under way: the last thing done was to save a tensor, and not to use one."""
        self.here = self.away = self.most_away = self.most_saved = 0
        self.seconds = 0.0
        self.was_pressed = False
        """Whether anything had to go after an allocation had failed, and not beforehand."""
        self.obstacle: str | None = None
        """Why the last thing that could have been moved wasn't."""
        self.device: torch.device | None = None
        """Where the activations are, once there have been any."""
        self.loaded: list[weakref.ref[SavedStorage]] = []
        self._blocks: dict[int, weakref.ref[SavedStorage]] = {}  # those that are here, oldest first
        self._waiting: list[weakref.ref[_Movable]] | None = None if wanted else []
        self._most_waiting, self._has_seen_forward = 64, False
        self._layers: Counter[int] = Counter()
        self._layer = 0
        self._places: dict[bool, Host | File] = {}
        # What a failed allocation has taught: how much fits, while activations of that size are about.
        self._fits: int | None = None
        self._large, self._large_count, self._most_here = 0, 0, 0

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with KEEP.holding(self.keep), modes.packing(self.keep, _unpack):
            yield

    def keep(self, tensor: Tensor) -> Kept:
        """The pack hook. It runs for every saved tensor, so small ones and weights leave early."""
        self.saving = True
        whole = tensor._base
        if type(whole := tensor if whole is None else whole) is not Tensor:
            self._layer = id(whole) if isinstance(whole, nn.Parameter) else self._layer
            return Kept(tensor)
        if whole.layout is not torch.strided or whole.nbytes < _SMALLEST or type(tensor) is not Tensor:
            return Kept(tensor)
        if self.device is None or (self.device.type == "cpu" and not tensor.is_cpu):
            self.device = tensor.device
        if (waiting := self._waiting) is not None:
            waiting.append(weakref.ref(kept := _Movable(tensor, self._layer, self)))
            if len(waiting) > self._most_waiting:
                waiting[:] = [reference for reference in waiting if reference() is not None]
                self._most_waiting = 2 * len(waiting) + 64
            return kept
        self._layer = nodes.weight_behind(whole) or self._layer
        with self.lock:
            self._has_seen_forward = True
            if (block := self._file(kept := _Movable(tensor, self._layer, self))) is not None:
                over = self.here - self._fits if self._fits is not None and self._large_count else 0
                if (excess := max(self.wanted - self.away, over)) > 0:
                    self._move(excess, block.device)
        return kept

    def _start_counting(self) -> None:
        """Most runs never lack memory, so until one does, saved tensors are only listed."""
        waiting, self._waiting = self._waiting or [], None
        for reference in waiting:
            if (kept := reference()) is not None:
                self._file(kept)

    def _file(self, kept: _Movable) -> SavedStorage | None:
        """Put it with the others of its storage, unless it is of a kind that can't be rebuilt from one."""
        tensor = kept.tensor
        if tensor is None or not is_dense(tensor) or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            return None
        if not (storage := tensor.untyped_storage()).resizable():  # NumPy's, or a CUDA graph's
            return None
        reference = self._blocks.get(modes.address_of(storage))
        if (block := None if reference is None else reference()) is None:
            block = SavedStorage(self, storage, kept.layer, is_large=0 < self._large <= storage.nbytes())
            self._blocks[block.key] = weakref.ref(block)
            self.here += block.size
            self._layers[block.layer] += block.size
            self._large_count += block.is_large
            self._most_here = max(self._most_here, self.here)
            self.most_saved = max(self.most_saved, self.here + self.away)
        block.saved.append(weakref.ref(kept))
        kept.block = block
        return block

    def forget(self, block: SavedStorage) -> None:
        if block.copy is None:
            self.here -= block.size
            reference = self._blocks.get(block.key)
            if reference is not None and reference() in (None, block):  # its address may have a new owner
                self._blocks.pop(block.key, None)
        else:
            self.away -= block.size
        self._layers[block.layer] -= block.size
        self._large_count -= block.is_large

    def make_room(self, size: int, device: torch.device) -> int:
        """An allocation has failed. Free about this much on that device, and return how much it was."""
        with self.lock:
            self._start_counting()
            before = self._here()
            if not (freed := self.unload(keep=0)) and (freed := self._move(size, device)):
                self._learn(before, freed)
            self.was_pressed |= freed > 0
        return freed or (self.outer.make_room(size, device) if self.outer is not None else 0)

    def _learn(self, blocks: list[SavedStorage], freed: int) -> None:
        """From here on, move activations as new ones come, since a failing allocation is slow on CUDA.

        That holds only while activations as large as today's are about, so one large image doesn't slow the rest.
        """
        if not self._has_seen_forward:  # so the most that is saved at once isn't known yet
            return
        if self._fits is None or not self._large_count:
            self._fits = self._most_here
            largest = max(blocks, key=lambda block: block.size if block.copy is not None else 0)
            self._large = largest.size
            self._large_count += not largest.is_large
            largest.is_large = True
        self._fits -= freed

    def relax(self) -> None:
        """Find out again how much fits."""
        self._fits, self._large, self._most_here = None, 0, self.here

    def _here(self) -> list[SavedStorage]:
        return [block for reference in list(self._blocks.values()) if (block := reference()) is not None]

    def _move(self, size: float, device: torch.device) -> int:
        freed = 0
        with self.timed():
            for block in self._here() if self.may_move else ():
                try:
                    if block.device != device or not block.move():
                        continue
                except Full as full:
                    self.obstacle = str(full)
                    break
                self._blocks.pop(block.key, None)
                self.here, self.away, self.obstacle = self.here - block.size, self.away + block.size, None
                if (freed := freed + block.size) >= size:
                    break
        self.most_away = max(self.most_away, self.away)
        return freed

    def unload(self, *, keep: int) -> int:
        """Drop what was brought back, but for the latest. Its copy is still there, for a graph that is retained."""
        freed, staying = 0, self.loaded[len(self.loaded) - keep :] if keep else []
        for reference in self.loaded[: len(self.loaded) - len(staying)]:
            if (block := reference()) is not None and block.loaded is not None:
                freed += 0 if modes.holders_of(block.loaded) else block.size
                block.loaded = None
        self.loaded = staying
        return freed

    def place_for(self, device: torch.device) -> Host | File:
        if (on_disk := shares_host_memory(device)) not in self._places:
            self._places[on_disk] = File() if on_disk else Host()
        return self._places[on_disk]

    @property
    def destination(self) -> str:
        return " and ".join(place.name for place in self._places.values())

    def by_layer(self) -> dict[int, int]:
        """The bytes saved now, by the id of the last weight that was used before each."""
        with self.lock:
            self._start_counting()
        return +self._layers

    @contextmanager
    def timed(self) -> Iterator[None]:
        start, before = time.perf_counter(), self.seconds
        try:
            yield
        finally:
            self.seconds = before + time.perf_counter() - start


_unpack: Callable[[Kept], Tensor] = operator.methodcaller("unpack")
