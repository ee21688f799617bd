"""`torch.cat` that names the operand that doesn't fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._errors import DeviceError, SafeTrainError, ShapeError, UsageError
from safetrain._guards.operands import Operand, home_device, listing, most_common
from safetrain._guards.scope import kind_of

_PLAIN = (list, tuple, dict)
_USAGE = 'Call it as cat([image, labels], dim=1) or cat({"image": image, "labels": labels}, dim=1).'


def cat(
    tensors: Iterable[Tensor | None] | Mapping[Any, Tensor | None],
    dim: int = 0,
    *,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Concatenate a sequence of tensors, or a dict's values, skipping `None`.

    A mismatch raises `DeviceError` or `ShapeError` with a list of the operands, which a dict's keys name.
    With `device`, the operands are first moved there, differentiably.
    """
    if not isinstance(tensors, _PLAIN):
        if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
            raise UsageError(
                f"cat takes several tensors in one argument, but got {kind_of(tensors)}. {_USAGE}"
            )
        tensors = dict(tensors) if isinstance(tensors, Mapping) else list(tensors)
    parts, first = [], None
    for part in tensors.values() if isinstance(tensors, dict) else tensors:
        if isinstance(part, Tensor):
            if device is not None:
                part = part.to(device)
            elif first is None:
                first = part.device
            elif part.device != first:
                raise _device_fault(_operands(tensors))
            parts.append(part)
        elif part is not None:
            raise _not_a_tensor(tensors, part)
    if not parts:
        raise UsageError(f"cat got no tensors{', only None' if tensors else ''}. {_USAGE}")
    try:
        return torch.cat(parts, dim)
    except (RuntimeError, IndexError):
        # torch checks shapes before it touches the data, so they cost nothing until they are wrong.
        fault = _shape_fault(_operands(tensors), dim)
        if fault is None:
            raise
    raise fault


def _named(tensors: Iterable[object]) -> list[tuple[str, object]]:
    if isinstance(tensors, dict):
        return [(repr(key), value) for key, value in tensors.items()]
    return [(f"tensors[{position}]", value) for position, value in enumerate(tensors)]


def _operands(tensors: Iterable[object]) -> list[Operand]:
    return [(name, value) for name, value in _named(tensors) if isinstance(value, Tensor)]


def _not_a_tensor(tensors: Iterable[object], part: object) -> UsageError:
    name = next(name for name, value in _named(tensors) if value is part)
    return UsageError(f"cat takes tensors and None, but {name} is {kind_of(part)}. {_USAGE}")


def _device_fault(operands: Sequence[Operand]) -> DeviceError:
    home = home_device(tensor for _, tensor in operands)
    odd = [row for row, (_, tensor) in enumerate(operands) if tensor.device != home]
    return DeviceError(
        f"cat got operands on different devices:\n{listing(operands, odd, f'not on {home}')}\n"
        f'Create {operands[odd[0]][0]} on {home}, or pass device="{home}" to move the operands there.'
    )


def _shape_fault(operands: Sequence[Operand], dim: int) -> SafeTrainError | None:
    # torch lets an empty vector join anything.
    shapes = {
        row: tuple(t.shape) for row, (_, t) in enumerate(operands) if not t.is_nested and t.shape != (0,)
    }
    if not shapes or not isinstance(dim, int):
        return None

    def fault(odd: list[int], mark: str, advice: str) -> ShapeError:
        return ShapeError(f"cat can't join these along dim {dim}:\n{listing(operands, odd, mark)}\n{advice}")

    if odd := [row for row, shape in shapes.items() if not shape]:
        return fault(
            odd, "no dimensions", "Use torch.stack for scalars, or give each a dimension with [None]."
        )
    rank = most_common(map(len, shapes.values()))
    if odd := [row for row, shape in shapes.items() if len(shape) != rank]:
        return fault(
            odd, f"not {rank}-dimensional", "Add the missing dimensions with unsqueeze, then expand."
        )
    if not -rank <= dim < rank:
        return fault([], "", f"Pass a dim from {-rank} to {rank - 1}, or add one with torch.stack.")
    rest = {row: (*shape[: dim % rank], "*", *shape[dim % rank + 1 :]) for row, shape in shapes.items()}
    usual = most_common(rest.values())
    if odd := [row for row, shape in rest.items() if shape != usual]:
        wanted = ", ".join(map(str, usual))
        return fault(
            odd, f"not [{wanted}]", f"Only dim {dim} may differ. Resize, crop or expand the odd one."
        )
    return None
