"""Follows the threads that a script starts, since it may train on one of them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Thread

from safetrain._patch import Patch
from safetrain._warn import is_library

_POLL_SECONDS = 0.05


class Stop(BaseException):
    """Ends the script. Like KeyboardInterrupt, it passes `except Exception`, and `finally` blocks run."""


class Threads:
    """`begin` is called on each new thread. What it puts on `stack()` ends with that thread."""

    def __init__(self, begin: Callable[[], None]) -> None:
        self._begin = begin
        self._process = os.getpid()
        self._stacks: dict[Thread, ExitStack] = {}
        self._awaited: list[Thread] = []
        self._stopped: set[Thread] = set()
        self.error: Exception | None = None
        """The first that ended a thread."""

    def stack(self) -> ExitStack | None:
        return self._stacks.get(threading.current_thread())

    @contextmanager
    def followed(self) -> Iterator[None]:
        start, join = Thread.start, Thread.join

        def starting(thread: Thread) -> None:
            caller = sys._getframe(1)
            if os.getpid() == self._process and not is_library(caller):
                vars(thread)["run"] = partial(self._run, thread, thread.run)
                # A pool's workers wait for more work until Python exits.
                if not thread.daemon and not str(caller.f_globals.get("__name__")).startswith("concurrent."):
                    self._awaited.append(thread)
            start(thread)

        def joining(thread: Thread, timeout: float | None = None) -> None:
            join(thread, timeout)
            if thread in self._stopped:
                raise Stop

        with (
            Patch(Thread, "start", starting),
            Patch(Thread, "join", joining),
            ExitStack() as self._stacks[threading.current_thread()],
        ):
            yield

    def _run(self, thread: Thread, run: Callable[[], None]) -> None:
        del vars(thread)["run"]
        try:
            with ExitStack() as self._stacks[thread]:
                self._begin()
                run()
        except Stop:
            self._stopped.add(thread)
        except Exception as error:
            self.error = self.error or error
            raise
        finally:
            del self._stacks[thread]

    def wait(self) -> None:
        """Until the threads have ended, as Python would after the script's last line, or one is stopped."""
        for thread in self._awaited:
            while thread.is_alive() and not self._stopped:
                thread.join(_POLL_SECONDS)
