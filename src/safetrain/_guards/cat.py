"""`safetrain.cat`, and the table of operands that it and the device checks print."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from safetrain._errors import DeviceError, SafeTrainError, ShapeError, UsageError
from safetrain._guards.base import kind_of
from safetrain._trees import named_leaves

T = TypeVar("T", bound=Hashable)
Operand = tuple[str, Tensor]

MAX_ROWS = 12


def tensors_in(value: object, name: str = "") -> list[Operand]:
    return [(path, leaf) for path, leaf in named_leaves(value, name) if isinstance(leaf, Tensor)]


def goes_anywhere(tensor: Tensor) -> bool:
    """torch takes a 0-dim CPU tensor as a plain number, beside tensors on any device."""
    return tensor.device.type == "cpu" and not torch.nn.parameter.is_lazy(tensor) and tensor.dim() == 0


def most_common(values: Iterable[T]) -> T:
    """The first of the most common values."""
    return Counter(values).most_common(1)[0][0]


def home_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where these were probably meant to be: where most are, and in a tie not the CPU."""
    return most_common(sorted((tensor.device for tensor in tensors), key=lambda device: device.type == "cpu"))


def summary(tensor: Tensor) -> str:
    """A tensor's dtype and shape."""
    shapeless = torch.nn.parameter.is_lazy(tensor) or tensor.is_nested
    return f"{str(tensor.dtype).removeprefix('torch.')} {'[?]' if shapeless else list(tensor.shape)}"


def listing(operands: Sequence[Operand], odd: Collection[int] = (), mark: str = "") -> str:
    """One aligned row for each operand, with `mark` after the odd ones. A long list keeps those first."""
    shown = sorted(sorted(range(len(operands)), key=lambda row: row not in odd)[:MAX_ROWS])
    if len(odd) >= MAX_ROWS and len(odd) < len(operands):  # Keep one ordinary row to compare with.
        shown = sorted([*shown[:-1], next(row for row in range(len(operands)) if row not in odd)])
    cells = [(operands[row][0], str(operands[row][1].device), summary(operands[row][1])) for row in shown]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row, line in zip(shown, cells, strict=True):
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        lines.append(f"  {text}  <- {mark}" if row in odd else f"  {text}".rstrip())
    if len(shown) < len(operands):
        lines.append(f"  and {len(operands) - len(shown)} more")
    return "\n".join(lines)


_PLAIN = (list, tuple, dict)
_USAGE = 'Call it as cat([image, labels], dim=1) or cat({"image": image, "labels": labels}, dim=1).'


def cat(
    tensors: Iterable[Tensor | None] | Mapping[Any, Tensor | None],
    dim: int = 0,
    *,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Concatenate a sequence of tensors, or a dict's values, skipping `None`.

    A mismatch raises `DeviceError` or `ShapeError` with a list of the operands.

    Example:
        The input of a conditional discriminator::

            image, labels = torch.zeros(2, 3, 8, 8), torch.zeros(2, 1, 8, 8)
            cat({"image": image, "labels": labels, "edges": None}, dim=1).shape  # (2, 4, 8, 8)

    Args:
        tensors: The operands. A dict's keys name them in errors.
        dim: As in `torch.cat`.
        device: Move the operands there first, differentiably.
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
