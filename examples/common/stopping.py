"""Signals that ask a run to stop, and workers that leave the stopping to the run."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from torch.utils.data import DataLoader, Dataset

Batch = TypeVar("Batch")

_HANGUP = getattr(signal, "SIGHUP", None)  # Windows has none.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([_HANGUP] if _HANGUP else []))


@contextmanager
def catching_signals() -> Iterator[threading.Event]:
    """Note Ctrl-C, SIGTERM or SIGHUP instead of dying in the middle of a step. A second Ctrl-C acts as usual."""
    signalled = threading.Event()
    before = {number: signal.getsignal(number) for number in _SIGNALS}

    def note(number: int, _frame: object) -> None:
        signalled.set()
        # The others often come twice: from `timeout`, or from a shell and its terminal.
        if number == signal.SIGINT:
            signal.signal(number, before[signal.SIGINT])

    try:
        for number, handler in before.items():
            if (number, handler) != (_HANGUP, signal.SIG_IGN):  # As under nohup.
                signal.signal(number, note)
        yield signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def batches(make: Callable[[int], Batch], steps: range, workers: int) -> Generator[Batch, None, None]:
    """Each step's batch. The workers end when this is closed or its process dies, and not on a signal.

    A signal often goes to the whole process group, and torch ends a run at once if a worker dies.
    """
    source = _Source(make, multiprocessing.RawValue(ctypes.c_bool, True))
    try:
        yield from DataLoader(source, None, sampler=steps, num_workers=workers, worker_init_fn=source.start)
    finally:
        source.needed.value = False


@dataclass
class _Source(Dataset[Batch]):
    make: Callable[[int], Batch]
    needed: ctypes.c_bool

    def __getitem__(self, index: int) -> Batch:
        return self.make(index)

    def start(self, _worker: int) -> None:
        # Not SIG_IGN: Python ends what is left of its workers with SIGTERM, and waits for them.
        for number in _SIGNALS:
            signal.signal(number, lambda *_: self.needed.value or os._exit(0))
        threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
