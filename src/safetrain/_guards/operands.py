"""Finds tensors in nested arguments, and lists them in messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from safetrain._memory.trees import named_leaves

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
