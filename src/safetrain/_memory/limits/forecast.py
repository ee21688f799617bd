"""How much memory a call will take, for the calls whose result can dwarf their operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from safetrain._memory.torch_calls import Function, name_of, substitute, tensors_in

_CONVOLUTIONS = frozenset(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_FACTORIES = frozenset({"zeros", "ones", "full", "rand", "randn", "randint"})
EXPANDING = _CONVOLUTIONS | _FACTORIES | {"linear", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"}
EXPANDING |= {"interpolate", "embedding", "repeat", "tile", "one_hot", "cdist"}

_NEGLIGIBLE = 2**14  # bytes of operands, which would have to grow a thousandfold to matter
_known: dict[str, int] = {}


def bytes_needed(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], given: int) -> int:
    """The size of the result and of the kernel's scratch space. `given` is the size of the operands."""
    tensors = tensors_in(args, kwargs)
    if tensors and (given < _NEGLIGIBLE or not all(tensor.is_cpu for tensor in tensors)):
        return given
    outlines = {id(tensor): (tensor.shape, tensor.dtype) for tensor in tensors}
    key = repr((name_of(func), substitute((args, kwargs), outlines)))
    if key not in _known:
        if len(_known) > 4096:
            _known.clear()
        _known[key] = _result_bytes(func, args, kwargs)
    # oneDNN works on copies in its own layout.
    return 2 * _known[key] + given if name_of(func) in _CONVOLUTIONS else _known[key]


def _result_bytes(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Found by making the call on the meta device, where tensors have shapes and no data."""
    if name_of(func) in _FACTORIES:
        if torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return 0
        kwargs = {**kwargs, "device": "meta", "pin_memory": False}
        kwargs.pop("generator", None)
    try:
        with torch.no_grad():
            hollow = {
                id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors_in(args, kwargs)
            }
            args, kwargs = substitute((args, kwargs), hollow)
            return sum(math.prod(t.shape) * t.itemsize for t in tensors_in(func(*args, **kwargs)))
    except Exception:  # the real call reports its own mistakes
        return 0
