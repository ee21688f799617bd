"""What the guard says: lines for the log, and the error that ends a run."""

from __future__ import annotations

import logging
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

from safetrain._errors import SafeTrainError, SafeTrainWarning
from safetrain._memory.census import Census
from safetrain._memory.retry import RetryOnOOM, Tally
from safetrain._out_of_memory import is_fatal, is_out_of_memory
from safetrain._text import format_size
from safetrain._warn import is_library, user_frames

log = logging.getLogger("safetrain")

IN_A_STEP = (
    "That was inside an optimizer's step, so some of its weights may have changed: resume from a checkpoint."
)

_LONGEST_CHAIN = 8  # of exceptions raised while another was being handled. A chain can be circular.
_SEVERALFOLD = 4
_SETTLED = 3  # steps, by which each optimizer has made its state


class OutOfMemoryError(SafeTrainError, torch.OutOfMemoryError):
    """oom_guard has nothing left to try. The message says what holds the memory, and what to change."""

    diagnosis: str = ""
    """The message without its advice, for a program that has its own to give."""


@dataclass(frozen=True)
class Shortage:
    """What an out-of-memory error said. The error itself would keep the failed attempt's tensors alive."""

    message: str
    place: str
    leak: str = ""
    holders: str = ""
    networks: Sequence[tuple[str, nn.Module]] = ()

    def reason(self) -> str:
        """The first two sentences, which in torch's messages give the size that was asked for."""
        return ". ".join(self.message.split(". ")[:2]).rstrip(".")


def shortage_behind(error: BaseException, handled: object, *, refused: bool) -> BaseException | None:
    """Look through the chain of exceptions, since the user's own `except` may have raised another error.

    `handled` is the exception that the caller was in the middle of, which has nothing to do with this call.
    """
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if (
            link is None
            or link is handled
            or isinstance(link, SafeTrainError | SafeTrainWarning)
            or is_fatal(link)
        ):
            break
        if is_out_of_memory(link, refused=refused):
            return link
        link = link.__cause__ or link.__context__
    return None


class Reporter:
    def __init__(self, name: str, mode: RetryOnOOM, known: Sequence[object], *, is_quiet: bool) -> None:
        self._name, self._mode, self.known = name, mode, known
        self.most, self._rank = Tally(), ""
        self._said = sys.maxsize if is_quiet else 0  # the bytes that the log last spoke of
        self._has_named_leak = self._has_named_cudnn = False
        self._since = time.perf_counter(), 0.0
        # The bytes that were alive after each of the latest steps, on the device or away.
        self._totals: deque[int] = deque(maxlen=32)

    @property
    def rank(self) -> str:
        """It is remembered, since a script may leave its process group before the guard's last line."""
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            self._rank = f" (rank {distributed.get_rank()})"
        return self._rank

    @property
    def name(self) -> str:
        return self._name + self.rank

    def _growth(self) -> int:
        """How far the least of the latest totals lies above the greatest of the earliest."""
        totals, few = list(self._totals), max(1, min(4, len(self._totals) // 3))
        return max(0, min(totals[-few:]) - max(totals[:few])) if len(totals) > 2 else 0

    def _census(self, device: torch.device, frames: Sequence[FrameType] = ()) -> Census:
        mode, running = self._mode, [*user_frames()][::-1]
        mode.store.file_all()
        return Census(device, mode.ledger, [*running, *frames], [*self.known, *mode.parking.optimizers])

    def after_step(self) -> None:
        mode, store = self._mode, self._mode.store
        self._rank = self._rank or self.rank
        if mode.ledger.step >= _SETTLED:
            held = sum(room.held for room in mode.rooms.values())
            self._totals.append(held + store.dropped + store.copied + mode.ledger.parked)
        self.speak()
        if mode.tally.both and not self._has_named_leak and self._growth() > mode.room.peak / 2:
            if leak := self._census(mode.room.device).leak(self._growth()):
                log.warning(
                    "%s: %s It is being moved away, until the host or the disk is full.", self.name, leak
                )
            self._has_named_leak = bool(leak)
            if not leak:
                self._totals.clear()
        self._since = time.perf_counter(), mode.seconds

    def speak(self) -> None:
        """Say what the guard does, the first time and whenever that has grown severalfold."""
        mode, tally, most = self._mode, self._mode.tally, self.most
        most.dropped, most.moved = max(most.dropped, tally.dropped), max(most.moved, tally.moved)
        if tally.both > _SEVERALFOLD * self._said and mode.failure is None:
            log.warning(
                "%s %s by %s. The result is the same. That took %.2f s of %.2f s.",
                self.name,
                "now makes room" if self._said else f"ran out of memory at {mode.where}, and went on",
                self._ways(tally),
                mode.seconds - self._since[1],
                time.perf_counter() - self._since[0],
            )
            self._said = tally.both

    def swallowed_refusal(self) -> None:
        if not self._has_named_cudnn:
            self._has_named_cudnn = True
            log.warning(
                "%s: a library was refused memory and went on without it. If that was cuDNN, it has settled on "
                "another algorithm, which may be slower and round differently. The guard now leaves more room.",
                self.name,
            )

    def _ways(self, tally: Tally) -> str:
        ways = {
            f"recomputing {format_size(tally.dropped)} of activations": tally.dropped,
            f"moving {format_size(tally.moved)} to {self._mode.places.names}": tally.moved,
        }
        return " and ".join(text for text, size in ways.items() if size)

    def summary(self) -> str:
        mode = self._mode
        if not (mode.recoveries or mode.where):
            return "memory never ran out."
        count = f"{mode.recoveries} {'recovery' if mode.recoveries == 1 else 'recoveries'} from a failed allocation"
        count = count if mode.recoveries else "no recovery was needed, since it made room in time"
        ways = f" At most, it was {self._ways(self.most)}." if mode.where else ""
        return f"{count}.{ways} Making room took {mode.seconds:,.2f} s."

    def shortage(self, error: BaseException, cause: BaseException, *, in_full: bool = True) -> Shortage:
        """`cause` is the error that ran out of memory. The traceback still has the variables of that moment."""
        mode, failure = self._mode, self._mode.failure
        lines = [
            (frame, line) for frame, line in traceback.walk_tb(cause.__traceback__) if not is_library(frame)
        ]
        # The failure knows the line that called backward, which a device thread's traceback lacks.
        place = (
            failure.where if failure else f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else ""
        )
        message = str(cause).strip().partition("\n")[0] or type(cause).__name__
        message += "" if cause is error else f" It became {error!r}."
        if not in_full:
            return Shortage(message, place)
        room = failure.room if failure else mode.room
        census = self._census(room.device, [frame for frame, _ in lines])
        holders = census.listing(failure.activations if failure else mode.store.by_layer(room))
        holders += failure.memory if failure else room.describe()
        return Shortage(message, place, census.leak(self._growth()), holders, census.networks)

    def head(self, shortage: Shortage) -> str:
        return f"{self.name} ran out of memory" + (f" at {shortage.place}" if shortage.place else "")

    def nothing_left(self) -> str:
        store = self._mode.store
        if self._mode.failure is None:
            return "That wasn't in an operation that the guard saw and could try again."
        if not store.may_offload:
            return "Nothing was moved to the host or the disk, since rungs leaves out 'offload'."
        return store.obstacle or "Nothing was left to move."

    def error(self, shortage: Shortage, what: str, ways: Sequence[str] = ()) -> OutOfMemoryError:
        """`what` is the sentences that say what happened, and `ways` are the things that the user can do."""
        start = f"{shortage.leak}\n{what}".lstrip()
        end = f"\n{shortage.holders}\nIt ended with: {shortage.message}"
        advice = "".join(f"\n  {way}" for way in ways) if not shortage.leak else ""
        error = OutOfMemoryError(start + (advice and f" To go on, do one of these:{advice}") + end)
        error.diagnosis = start + end
        return error
