"""The error for a shortage that couldn't be survived."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

import torch

from safetrain._errors import SafeTrainError
from safetrain._memory.watch import Failure
from safetrain._where import is_library


class OutOfMemoryError(SafeTrainError, torch.OutOfMemoryError):
    """oom_guard ran out of things to try, or the shortage came where nothing can be undone."""


@dataclass(frozen=True)
class Shortage:
    """What an out-of-memory error said. The error itself would keep the failed attempt's tensors alive."""

    message: str
    line: str

    @classmethod
    def of(cls, error: BaseException, failure: Failure | None = None) -> Shortage:
        frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_library(f)]
        place = f" at {frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""
        if (
            failure is not None
        ):  # it knows the line that called backward, which a device thread's traceback lacks
            place = f" at {failure.where}"
        return cls(str(error).strip().partition("\n")[0] or type(error).__name__, place)

    def reason(self) -> str:
        """The first two sentences, which in torch's messages give the size that was asked for."""
        return ". ".join(self.message.split(". ")[:2]).rstrip(".")
