"""Makes Ctrl-C, and other signals that Python code handles, wait for work that mustn't stop halfway."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, ClassVar

# What people and job schedulers send to ask a program to save or stop. Windows has only some of them.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK")
_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


class HeldSignals:
    """A block in which signal handlers don't run. They run as it ends, in the order in which the signals came.

    A handler can run between any two lines. If it raises, as Ctrl-C's does, or saves a checkpoint, it finds the work
    half done. A second Ctrl-C ends the wait at once, so a block that hangs can still be left.

    A signal with no Python handler isn't held: it ends the process before anything can save the half-done work.
    Handlers only run on the main thread, so on any other this does nothing. Nor does a block inside another.

    Example::

        with HeldSignals():
            optimizer.step()
    """

    _holder: ClassVar[HeldSignals | None] = None

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._waiting: list[tuple[int, FrameType | None]] = []
        if HeldSignals._holder is not None or threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
            HeldSignals._holder = self
        except BaseException:  # a signal came before the block began
            self._restore()
            raise

    def __exit__(self, *error: object) -> None:
        if HeldSignals._holder is not self:
            return
        try:
            HeldSignals._holder = None
            self._restore()
        finally:
            if self._waiting:
                with ExitStack() as handlers:  # It runs them all, even if one raises.
                    while self._waiting:
                        number, frame = self._waiting.pop()
                        handlers.callback(self._handlers[number], number, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if HeldSignals._holder is not self:
            self._handlers[number](number, frame)
            return
        self._waiting.append((number, frame))
        if sum(waiting == signal.SIGINT for waiting, _ in self._waiting) > 1:
            self.__exit__()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if (current := signal.signal(number, handler)) != self._receive and current is not None:
                signal.signal(number, current)  # Code in the block has set a handler of its own.
