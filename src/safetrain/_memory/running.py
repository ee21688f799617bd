"""Finds the frozen parameters that hold running state, as VQGAN's EMA codebook does.

Most frozen parameters never change, and are too large to copy on every call. A write through `.data` leaves no
mark, so their values are compared now and then. That happens on their device, and nothing waits for the answer.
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
_MOST_VALUES = 2**16  # of an integer parameter. Larger ones are quantized weights.

Frozen = tuple[nn.Module, str, Tensor]
Key = tuple[int, str]  # a layer's id, and the parameter's name


class Running:
    """One guard's knowledge of them."""

    def __init__(self) -> None:
        self._changing: set[Key] = set()
        self._calls = 0
        self._before: dict[torch.device, tuple[list[Frozen], Tensor]] = {}
        self._answers: list[tuple[list[Key | None], Tensor, torch.Event | None]] = []
        """Comparisons on their way to the host: which parameters, whether each is unchanged, and the copy's event."""

    def to_copy(self, frozen: Sequence[Frozen]) -> list[Frozen]:
        """Those that change, and in the first calls those that are likely to. The smallest come first."""
        self.collect(wait=False)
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
        by_device: dict[torch.device, list[Frozen]] = {}
        for each in frozen if due else ():
            if is_dense(each[2]) and not each[2].is_meta:
                by_device.setdefault(each[2].device, []).append(each)
        self._before = {device: (group, _checksums(group, device)) for device, group in by_device.items()}

    def compare(self, stepped: set[int]) -> None:
        """An optimizer is about to step, or the call has ended. What a step's hooks change, as for an EMA, is kept."""
        for device, (group, then) in self._before.items():
            same = torch.isclose(_checksums(group, device), then, rtol=0, atol=0, equal_nan=True).all(1)
            keys = [(id(layer), name) if id(tensor) not in stepped else None for layer, name, tensor in group]
            same, arrival = same.to("cpu", non_blocking=True), None
            if device.type != "cpu":
                arrival = torch.Event(device)
                arrival.record(torch.accelerator.current_stream(device))
            self._answers.append((keys, same, arrival))
        self._before = {}

    def collect(self, *, wait: bool) -> None:
        """Read the comparisons that have arrived, or all of them."""
        while self._answers:
            keys, same, arrival = self._answers[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._changing.update(
                key for key, kept in zip(keys, same.tolist(), strict=True) if key and not kept
            )
            del self._answers[0]

    def count(self) -> None:
        self._calls += 1


def _is_custom(layer: nn.Module) -> bool:
    """torch's layers never write to their parameters, but some serve as others' tables."""
    tables = nn.Embedding, nn.ParameterList, nn.ParameterDict
    return isinstance(layer, tables) or not type(layer).__module__.startswith("torch.nn.")


def _checksums(group: Sequence[Frozen], device: torch.device) -> Tensor:
    """Two numbers for each parameter, which nearly any change to it changes."""
    wide = torch.float32 if device.type == "mps" else torch.float64
    sums = []
    for layer, name, tensor in group:
        now = getattr(layer, name, None)
        now = (now if isinstance(now, Tensor) and now.device == device else tensor).detach()
        if now.is_floating_point() and now.element_size() > 1:
            sums += [now.sum(), torch.linalg.vector_norm(now)]
        else:
            values = now.flatten()[:_MOST_VALUES]
            values = (values.abs() if values.is_complex() else values).to(wide)
            sums += [values.sum(), values.cumsum(0).sum()]
    return torch.stack([each.to(wide) for each in sums]).view(-1, 2)
