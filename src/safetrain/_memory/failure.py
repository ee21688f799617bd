"""The error for a shortage that couldn't be survived."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from safetrain._errors import SafeTrainError
from safetrain._memory import trees
from safetrain._memory.limits.cap import describe_memory
from safetrain._memory.limits.host import format_size
from safetrain._memory.snapshot import Scope
from safetrain._step.ledger import LEDGERS
from safetrain._where import is_library


class OutOfMemoryError(SafeTrainError, torch.OutOfMemoryError):
    """oom_guard ran out of things to try, or the shortage came where nothing can be undone."""


@dataclass(frozen=True)
class Shortage:
    """What an out-of-memory error said. The error itself would keep the failed attempt's tensors alive."""

    message: str
    line: str

    @classmethod
    def of(cls, error: BaseException) -> Shortage:
        frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_library(f)]
        place = f" at {frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""
        return cls(str(error).strip().partition("\n")[0] or type(error).__name__, place)

    def reason(self) -> str:
        """The first two sentences, which in torch's messages give the size that was asked for."""
        return ". ".join(self.message.split(". ")[:2]).rstrip(".")


def _size(tensors: Iterable[Tensor | None]) -> str:
    return format_size(sum(t.numel() * t.element_size() for t in tensors if t is not None and _is_sized(t)))


def _is_sized(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor)


def holders(scope: Scope, batch: Iterable[Tensor]) -> str:
    """Who holds the memory between attempts."""
    parameters = scope.parameters
    states = [state for opt in list(LEDGERS) for p, state in opt.state.items() if id(p) in parameters]
    windows = [
        grad for ledger in LEDGERS.values() for key, grad in ledger.window.items() if key in parameters
    ]
    return (
        f"Parameters take {_size(parameters.values())} (their gradients need as much again), optimizer state "
        f"{_size(trees.tensors(states))}, accumulated gradients {_size(windows)} and the batch {_size(batch)}. "
        + describe_memory(scope.device)
    )
