"""Finds the frozen parameters that hold running state, as VQGAN's EMA codebook does.

Most frozen parameters never change, and are too large to copy on every call. A write through `.data` leaves no
mark, so their values are compared now and then.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from safetrain._memory.torch_calls import is_dense

# Power-iteration vectors, as both of torch's spectral norms and the common hand-written ones name them.
SPECTRAL = re.compile(r"(^|_)(u|v|sv)\d*$")

_FIRST_CALLS, _EVERY = 3, 100
_MOST_BYTES = 64 * 2**20

Frozen = tuple[nn.Module, str, Tensor]


class Running:
    """One guard's knowledge of them."""

    def __init__(self) -> None:
        self._changing: set[tuple[int, str]] = set()
        self._calls = 0
        self._before: list[str] = []

    def to_copy(self, frozen: Sequence[Frozen]) -> list[Frozen]:
        """Those that change, and in the first calls those that are likely to. The smallest come first."""
        early = self._calls < _FIRST_CALLS
        chosen = [each for each in frozen if SPECTRAL.search(each[1])]
        if early or self._changing:
            room = _MOST_BYTES
            likely = [
                each
                for each in frozen
                if (self.changes(each) or (early and _is_custom(each[0]) and is_dense(each[2])))
                and not SPECTRAL.search(each[1])
            ]
            for each in sorted(likely, key=lambda each: (not self.changes(each), each[2].nbytes)):
                if each[2].nbytes <= room:
                    room -= each[2].nbytes
                    chosen.append(each)
        return chosen

    def changes(self, frozen: Frozen) -> bool:
        return (id(frozen[0]), frozen[1]) in self._changing

    def watch(self, frozen: Sequence[Frozen]) -> None:
        """Note a short form of each one's value, if this call is to compare them."""
        due = self._calls < _FIRST_CALLS or self._calls % _EVERY == 0
        self._before = [_print(tensor) for *_, tensor in frozen] if due else []

    def compare(self, frozen: Sequence[Frozen], stepped: set[int]) -> None:
        """An optimizer is about to step, or the call has ended. What a step's hooks change, as for an EMA, is kept."""
        for (layer, name, tensor), then in zip(frozen, self._before, strict=False):
            if id(tensor) not in stepped and _print(getattr(layer, name, tensor)) != then:
                self._changing.add((id(layer), name))
        self._before = []

    def count(self) -> None:
        self._calls += 1


def _is_custom(layer: nn.Module) -> bool:
    """torch's layers never write to their parameters, but some serve as others' tables."""
    tables = nn.Embedding, nn.ParameterList, nn.ParameterDict
    return isinstance(layer, tables) or not type(layer).__module__.startswith("torch.nn.")


def _print(tensor: Tensor) -> str:
    if not is_dense(tensor) or tensor.is_meta:
        return ""
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() > 1:
        return repr((tensor.sum().item(), torch.linalg.vector_norm(tensor).item()))
    return repr(tensor.tolist()) if tensor.numel() <= 2**16 else ""  # larger ones are quantized weights
