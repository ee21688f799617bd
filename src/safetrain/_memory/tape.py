"""A record of torch calls, from which dropped activations are rebuilt.

Only torch's own functions are ever run again, on detached inputs. No module, hook or other code of the user's
runs twice, so the only state that a replay borrows is the random generator and torch's kernel switches.

References point one way, from a graph node to its `Dropped`, its `Value`, the `RecordedCall` that made that, and the
call's inputs. So a stretch of tape is freed, without the garbage collector, as backward passes over it.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.backends import cuda, cudnn, mkldnn
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from safetrain._errors import StaleGraphError
from safetrain._memory.store import KEEP, Kept, freed
from safetrain._torch.calls import Function, name_of, substitute, tensors_in
from safetrain._torch.nodes import Packed
from safetrain._torch.shortcuts import version

# People turn these for a few calls, as a gradient penalty needs for attention.
# Each kernel saves different tensors.
_SWITCHES: tuple[tuple[Callable[[], object], Callable[..., None]], ...] = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (partial(getattr, cudnn, "enabled"), partial(setattr, cudnn, "enabled")),
    (partial(getattr, mkldnn, "enabled"), partial(setattr, mkldnn, "enabled")),
)


@dataclass(slots=True)
class Settings:
    switches: tuple[object, ...]
    autocast: Mapping[str, torch.dtype | None]
    random: Mapping[torch.device, Tensor]

    @classmethod
    def now(cls, devices: Collection[torch.device]) -> Settings:
        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in {device.type for device in devices}
            if torch.amp.is_autocast_available(kind)
        }
        random = {device: _random_state(_source(device)) for device in devices}
        return cls(tuple(read() for read, _ in _SWITCHES), autocast, random)

    def forget_unused(self) -> None:
        """After the call: let go of the generators that it didn't draw from."""
        self.random = {
            device: state
            for device, state in self.random.items()
            if not torch.equal(state, _random_state(_source(device)))
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as restore:
            for (read, write), then in zip(_SWITCHES, self.switches, strict=True):
                if read() != then:
                    restore.callback(write, read())
                    write(then)
            for kind, dtype in self.autocast.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    restore.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            for device, state in self.random.items():
                source = _source(device)
                restore.callback(_set_random_state, source, _random_state(source))
                _set_random_state(source, state)
            yield


def _source(device: torch.device) -> torch.device | None:
    """The device if it has a generator of its own, or None for the CPU's."""
    return device if hasattr(getattr(torch, device.type, None), "get_rng_state") else None


def _random_state(source: torch.device | None) -> Tensor:
    return torch.get_rng_state() if source is None else getattr(torch, source.type).get_rng_state(source)


def _set_random_state(source: torch.device | None, state: Tensor) -> None:
    if source is None:
        torch.set_rng_state(state)
    else:
        getattr(torch, source.type).set_rng_state(state, source)


class Value:
    """A tensor as it was at one moment: either `kept`, or what `call` gives when it is run again."""

    __slots__ = (
        "__weakref__",
        "call",
        "first_use",
        "kept",
        "nbytes",
        "original",
        "rebuilt",
        "savers",
        "saves_in",
        "version",
    )

    def __init__(self, tensor: Tensor, call: RecordedCall | None) -> None:
        self.call = call
        self.kept: Kept | None = None
        self.rebuilt: Kept | None = None
        self.original: TensorWeakRef | None = TensorWeakRef(tensor)
        self.version = version(tensor)
        self.nbytes = tensor.nbytes
        self.saves_in: Tape | None = None  # the tape that counts it as dropped
        self.savers = 0  # graph nodes that will ask for it
        self.first_use = math.inf  # the number of the first call that read or saved it

    def __del__(self) -> None:
        if self.saves_in is not None:
            self.saves_in.dropped -= self.nbytes

    def alive(self) -> Tensor | None:
        """The very tensor that was recorded, if the user still holds it unchanged."""
        tensor = None if self.original is None else self.original()
        return tensor if tensor is not None and version(tensor) == self.version else None

    def at_hand(self) -> bool:
        return self.kept is not None or self.rebuilt is not None or self.alive() is not None

    def fetch(self) -> Tensor:
        if (tensor := self.alive()) is not None:
            return tensor
        holder = self.kept or self.rebuilt
        assert holder is not None
        return holder.unpack()


@dataclass(frozen=True, slots=True)
class Input:
    """Stands for a tensor among a call's arguments."""

    value: Value
    requires_grad: bool  # decides what the call saves, and sometimes which kernel it uses
    written: bool


@dataclass(eq=False, slots=True)
class RecordedCall:
    number: int
    func: Function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[Input]
    settings: Settings
    saves: int  # 0 also if other hooks, such as those of the user's own checkpointing, took its tensors
    # The tensors that it returned, then those that it saved, with their shapes. Most are soon forgotten.
    products: list[tuple[int, torch.Size, weakref.ref[Value]]]

    def run(self, earlier: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """Make the call again, and return the products that are still of interest."""
        saved: list[Tensor] = []
        with torch.enable_grad(), saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _unused):
            try:
                operands = {id(stand_in): _operand(stand_in, earlier) for stand_in in self.inputs}
                args, kwargs = substitute((self.args, self.kwargs), operands)
                with self.settings.applied():
                    made = [tensor.detach() for tensor in tensors_in(self.func(*args, **kwargs))] + saved
                alike = self.saves in (0, len(saved))
            finally:
                saved.clear()
        found = {}
        for position, shape, reference in self.products:
            if (value := reference()) is not None:
                if not alike or made[position].shape != shape:
                    raise StaleGraphError(
                        f"{name_of(self.func)}() did not repeat itself when oom_guard recomputed it. "
                        'Leave "recompute" out of the guard\'s rungs.'
                    )
                found[value] = made[position]
        return found

    def values(self) -> list[Value]:
        return [value for _, _, reference in self.products if (value := reference()) is not None]


def _unused(_: object) -> Tensor:
    raise AssertionError("a replay's own graph is never differentiated")


def _operand(stand_in: Input, earlier: Mapping[Value, Tensor]) -> Tensor:
    tensor = earlier[stand_in.value] if stand_in.value in earlier else stand_in.value.fetch()
    operand = tensor.detach().requires_grad_(stand_in.requires_grad)
    if stand_in.written:
        return operand.new_empty_strided(operand.shape, operand.stride()).copy_(operand)
    return operand.clone() if may_be_statistics(operand) else operand


def may_be_statistics(tensor: Tensor) -> bool:
    """Normalisation layers write to their running statistics without notice, so the tape works on copies."""
    return tensor.dim() <= 1 and not tensor.requires_grad


class Tape:
    """What the calls recorded in one `recomputing` block share."""

    def __init__(self) -> None:
        self.known = WeakIdKeyDictionary()  # the Value of each tensor that later calls may build on
        self.checkpoints: weakref.WeakSet[Value] = weakref.WeakSet()
        self.dropped = 0
        """The bytes of the saved tensors that aren't being held."""
        self._rebuilt: weakref.WeakSet[Value] = weakref.WeakSet()
        self._lock = threading.RLock()  # each device has its own backward thread

    def checkpoint_bytes(self) -> int:
        return sum(value.nbytes for value in self.checkpoints)

    def unpack(self, wanted: Value, asker: int) -> Tensor:
        """The tensor that call number `asker` saved."""
        with self._lock, torch.no_grad():
            # Backward goes from later calls to earlier ones. A retained graph would hold what it has passed.
            for value in [value for value in self._rebuilt if value.first_use > asker]:
                value.rebuilt = None
                self._rebuilt.discard(value)
            if not wanted.at_hand():
                self._rebuild(wanted)
            return wanted.fetch().detach()

    def _rebuild(self, wanted: Value) -> None:
        calls, tensors = _calls_behind(wanted)
        to_hold = self._worth_holding(wanted, calls)
        last_use = {stand_in.value: call for call in calls for stand_in in call.inputs}
        for call in calls:
            tensors |= call.run(tensors)
            for value in to_hold.intersection(call.values()):
                value.rebuilt = KEEP.get()(tensors[value])  # it may be a view of a weight
                self._rebuilt.add(value)
            for value in [value for value in tensors if last_use.get(value, call) is call]:
                del tensors[value]

    def _worth_holding(self, wanted: Value, calls: Sequence[RecordedCall]) -> set[Value]:
        """The saved tensors that backward will ask for next, as many as will hardly raise the peak.

        The rest are rebuilt once more when their turn comes. At least a third is held, which bounds that work.
        """
        saved = [value for call in reversed(calls) for value in call.values() if value.savers]
        saved = [value for value in saved if not value.at_hand()]
        sizes = [value.nbytes for value in saved]
        room = max(2 * max(sizes), 2 * self.checkpoint_bytes(), sum(sizes) / 3)
        held = {wanted}
        for value in saved:
            room -= value.nbytes
            if room < 0:
                break
            held.add(value)
        return held


def _calls_behind(wanted: Value) -> tuple[list[RecordedCall], dict[Value, Tensor]]:
    """The calls that lead to a value from what is at hand, and the user's tensors that they start from."""
    calls: set[RecordedCall] = set()
    borrowed: dict[Value, Tensor] = {}
    pending = [wanted]
    while pending:
        value = pending.pop()
        if (tensor := value.alive()) is not None:
            borrowed[value] = tensor  # or the garbage collector might take it halfway through
        elif not value.at_hand() and value.call is not None and value.call not in calls:
            calls.add(value.call)
            pending += [stand_in.value for stand_in in value.call.inputs]
    return sorted(calls, key=lambda call: call.number), borrowed


class Saved(Packed):
    """Stands in a graph node for a tensor: dropped if the call that saved it is on tape, or else kept."""

    __slots__ = ("_asker", "_content", "_tape")

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._content: Kept | Value | None = None
        self._asker = 0

    def keep(self, kept: Kept) -> None:
        self._content = kept

    def drop(self, value: Value, asker: int) -> None:
        self._content, self._asker = value, asker
        if value.saves_in is None:
            value.saves_in = self._tape
            self._tape.dropped += value.nbytes
        value.savers += 1
        value.first_use = min(value.first_use, asker)

    def unpack(self) -> Tensor:
        if self._content is None:
            raise freed()
        self._tape.known.clear()  # a backward pass is running, so later calls start afresh
        if isinstance(self._content, Kept):
            return self._content.unpack()
        return self._tape.unpack(self._content, self._asker)

    def peek(self) -> Tensor | None:
        return self._content.peek() if isinstance(self._content, Kept) else None

    def release(self) -> None:
        self._content = None
        self._tape.known.clear()  # or a loss that the caller holds would keep the calls behind it
