"""What the watch must know about each of torch's operators: how to undo a failed try, and what it will allocate."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._memory.torch_calls import is_dense, leaves, substitute, tensors_in
from safetrain._torch import modes, schemas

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
        self.call, self.name, self.is_view, self.writes, self.targets, self.side, self.draws = (
            schemas.describe(op)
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
