"""The error for a shortage that couldn't be survived."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace

import torch

from safetrain._errors import SafeTrainError, SafeTrainWarning
from safetrain._memory.activations.store import Store
from safetrain._memory.watch import Failure, Watch
from safetrain._shortage import is_fatal, is_out_of_memory
from safetrain._sizes import format_size
from safetrain._where import is_library

_LONGEST_CHAIN = 8  # of exceptions raised while another was being handled. A chain can be circular.


class OutOfMemoryError(SafeTrainError, torch.OutOfMemoryError):
    """oom_guard ran out of things to try, or the shortage came where nothing can be undone."""


@dataclass(frozen=True)
class OutOfMemory:
    """What an out-of-memory error said. The error itself would keep the failed attempt's tensors alive."""

    message: str
    line: str

    @classmethod
    def of(cls, error: BaseException, failure: Failure | None = None) -> OutOfMemory:
        frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_library(f)]
        place = f" at {frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""
        if (
            failure is not None
        ):  # it knows the line that called backward, which a device thread's traceback lacks
            place = f" at {failure.where}"
        return cls(str(error).strip().partition("\n")[0] or type(error).__name__, place)

    @classmethod
    def behind(
        cls, error: BaseException, handled: object, failure: Failure | None, *, refused: bool
    ) -> OutOfMemory | None:
        """Look through the chain of exceptions, since the function's own `except` may have raised another error.

        `handled` is the exception that the caller was in the middle of, which has nothing to do with this call.
        """
        link: BaseException | None = error
        for _ in range(_LONGEST_CHAIN):
            if link is None or link is handled:
                break
            if is_out_of_memory(link, refused=refused):
                found = cls.of(link, failure)
                return (
                    found
                    if link is error
                    else replace(found, message=f"{found.message} It became {error!r}.")
                )
            if isinstance(link, SafeTrainError | SafeTrainWarning) or is_fatal(link):
                break
            link = link.__cause__ or link.__context__
        return None

    def reason(self) -> str:
        """The first two sentences, which in torch's messages give the size that was asked for."""
        return ". ".join(self.message.split(". ")[:2]).rstrip(".")


def went_on(name: str, watch: Watch, seconds: float) -> str:
    """What a watch did, in a stretch of work that took so long."""
    store = watch.store
    return (
        f"{name} ran out of memory at {watch.where}, and went on after moving {format_size(store.most_away)} of its "
        f"{format_size(store.most_saved)} of saved activations to {store.destination}. The result is the same. That "
        f"took {store.seconds:.2g} s of {seconds:.2g} s."
    )


def nothing_left(store: Store) -> str:
    if not store.may_move:
        return "No activation was moved, since rungs leaves out 'offload'."
    return store.obstacle or "No saved activation was left to move."
