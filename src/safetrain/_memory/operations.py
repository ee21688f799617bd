"""What the watch must know about each of torch's operators: how to undo a failed try, and what it will allocate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._torch import modes
from safetrain._torch.calls import is_dense, leaves, substitute, tensors_in

Undo = Callable[[], None]

# Their results can dwarf their operands, so their sizes are worked out beforehand.
_LAYERS = (
    "conv",
    "_conv",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "matmul",
    "linear",
    "einsum",
    "upsample",
    "_upsample",
)
_EXPANDING = (
    *_LAYERS,
    "embedding",
    "repeat",
    "tile",
    "one_hot",
    "_cdist",
    "cat",
    "stack",
    "empty",
    "new_",
    "zeros",
    "ones",
    "full",
    "rand",
)

_SHAPING = (int, float, torch.dtype, torch.device)
_LARGEST_BACKUP = 2**20  # bytes. What an operator writes to beside its result is statistics, and small.


class Operator:
    __slots__ = (
        "call",
        "draws",
        "expands",
        "has_effects",
        "is_layer",
        "is_view",
        "name",
        "op",
        "repeatable",
        "side",
        "targets",
        "writes",
    )

    def __init__(self, op: Any) -> None:
        self.op = op
        self.call, self.name, self.is_view, self.writes, self.targets, self.side, self.draws = modes.describe(
            op
        )
        self.is_layer = self.name.startswith(_LAYERS)
        self.has_effects = self.side or self.draws
        self.expands = self.name.startswith(_EXPANDING)
        # A collective that is started twice no longer pairs with the other ranks'.
        self.repeatable = getattr(op, "namespace", "") != "c10d"

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        written: list[Tensor] = []
        for index, name in self.targets:
            value = args[index] if index < len(args) else kwargs.get(name)
            written += [value] if isinstance(value, Tensor) else value or ()
        return written

    def _at_risk(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        return self.written(args, kwargs) if self.side else []

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Undo:
        """Note what a failed try could leave changed: a random generator, or running statistics."""
        copies = [(tensor, tensor.clone()) for tensor in self._at_risk(args, kwargs) if _is_small(tensor)]
        generator = _generator(args, kwargs) if self.draws else None
        state = None if generator is None else generator[0]()

        def undo() -> None:
            for tensor, copy in copies:
                tensor.copy_(copy)
            # Only if it moved, since setting it makes cuDNN's RNNs seed their dropout afresh.
            if generator is not None and not torch.equal(state, generator[0]()):  # type: ignore[arg-type]
                generator[1](state)

        return undo

    def can_repeat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a failed try has changed nothing that `prepare` can't put back."""
        if not all(map(_is_small, self._at_risk(args, kwargs))):
            return False
        if self.writes and self.name.startswith("_foreach"):
            # A CPU goes through the list one by one, and allocates on the way if it has to convert.
            lists = [
                [t for t in each if isinstance(t, Tensor) and t.is_cpu]
                for each in args
                if isinstance(each, list)
            ]
            return all(len({t.dtype for t in row}) == 1 for row in zip(*lists, strict=False))
        return self.repeatable

    def forecast(self, args: Sequence[Any], kwargs: Mapping[str, Any], largest: int, room: int) -> int:
        """About how many bytes of the host's memory it needs. `largest` is the largest result so far."""
        if self.writes:
            return 0
        if not self.expands:
            # A result is seldom larger than its operands. But an operand may be a whole data set.
            most = 0
            for each in args:
                if isinstance(each, Tensor) and each.is_cpu and each.layout is torch.strided:
                    most = max(most, each.nbytes)
            return min(most, 2 * largest)
        if self.is_layer and sum([each.numel() for each in args if isinstance(each, Tensor)]) < room >> 12:
            return 0  # its operands would have to grow a thousandfold to matter
        key = self.name, _outline(args), _outline(kwargs.values())
        if key not in _FORECASTS:
            if len(_FORECASTS) > 4096:
                _FORECASTS.clear()
            _FORECASTS[key] = self._on_meta(args, kwargs)
        return _FORECASTS[key]

    def _on_meta(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """Found by making the call on the meta device, where tensors have shapes and no data."""
        given = tensors_in(args, kwargs)
        if device_of(args, kwargs).type != "cpu" or not all(map(is_dense, given)):
            return 0
        kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
        kwargs |= {"device": "meta"} if "device" in kwargs or not given else {}
        try:
            with modes.without_dispatch():
                hollow = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in given}
                args, kwargs = substitute((args, kwargs), hollow)
                size = sum(math.prod(t.shape) * t.itemsize for t in tensors_in(self.op(*args, **kwargs)))
        except Exception:  # the real call reports its own mistakes
            return 0
        # oneDNN works on copies in its own layout.
        return 2 * size + sum(t.nbytes for t in given) if "conv" in self.name else size


def _is_small(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes <= _LARGEST_BACKUP


_FORECASTS: dict[object, int] = {}


def _outline(values: Any) -> tuple[object, ...]:
    outline: list[object] = []
    for value in values:
        if isinstance(value, Tensor):
            outline += None if value.is_nested else value.shape, value.dtype, value.is_cpu
        elif type(value) is list:
            outline.append(tuple(value) if value and type(value[0]) is int else _outline(value))
        elif isinstance(value, _SHAPING):
            outline.append(value)
    return tuple(outline)


def device_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    """Where an operation allocates."""
    if (named := kwargs.get("device")) is None:
        places = (tensor.device for tensor in tensors_in(args, kwargs))
        return next((place for place in places if place.type != "cpu"), torch.device("cpu"))
    device = torch.device(named)
    if device.index is None and device.type not in ("cpu", "meta"):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _generator(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[[], Tensor], Callable[..., Any]] | None:
    """How to get and set the state of the generator that an operation draws from."""
    own = next((each for each in leaves((args, kwargs)) if isinstance(each, torch.Generator)), None)
    if own is not None:
        return own.get_state, own.set_state
    device = device_of(args, kwargs)
    if device.type == "cpu":
        return torch.default_generator.get_state, torch.default_generator.set_state
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "get_rng_state") or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    ):
        return None
    return lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device)  # type: ignore[union-attr]


# ---- What the watch tells the guard about the user's operations: which tensors they write to, and which they read.
#
# Copying every tensor that a function can reach would cost too much, and a write through `.data` leaves no mark. So a
# tensor is copied just before the watch sees its first write. Later calls, watched or not, copy it as they start.


def _storage(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if is_dense(tensor) else None


class Journal:
    def __init__(self, tensors: Iterable[Tensor], on_write: Callable[[Tensor, Tensor], bool]) -> None:
        """`on_write(tensor, target)` comes before `target`, which shares its memory, is written to. It returns
        whether it is done with that tensor."""
        self._on_write = on_write
        self._by_storage: dict[int | None, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(_storage(tensor), []).append(tensor)
        self._by_storage.pop(None, None)
        self.paused = False
        self.stacked: set[int] = set()
        """The lengths of the vectors that the function builds from single numbers."""
        self.ahead: Ahead | None = None

    def before_stack(self, parts: Sequence[Tensor]) -> None:
        if not parts[0].dim():
            self.stacked.add(len(parts))

    def before_write(self, targets: Sequence[Tensor]) -> None:
        for target in () if self.paused else targets:
            if sharing := self._by_storage.get(_storage(target)):
                for tensor in [each for each in sharing if _overlap(each, target)]:
                    if self._on_write(tensor, target):
                        sharing[:] = [each for each in sharing if each is not tensor]


def _overlap(one: Tensor, other: Tensor) -> bool:
    """An RNN's weights, and those of a flat buffer, share one storage."""
    if not (one.is_contiguous() and other.is_contiguous()):
        return True
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


class Ahead:
    """Follows what an early piece computes from weights that have yet to step, after its own gan_step has returned."""

    def __init__(self, pending: Iterable[Tensor], on_collective: Callable[[], None]) -> None:
        self._marked = {_storage(tensor) for tensor in pending} - {None}
        self._on_collective = on_collective
        self.has_read = False

    def before(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the operation reads any of it."""
        if "c10d" in getattr(op, "namespace", ""):
            self._on_collective()
        return any(map(self.is_marked, tensors_in(args, kwargs)))

    def mark(self, results: Any) -> None:
        self.has_read = True
        self._marked.update(key for tensor in tensors_in(results) if (key := _storage(tensor)) is not None)

    def is_marked(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._marked
