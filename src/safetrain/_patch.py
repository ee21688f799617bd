"""Patches that undo themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Reentrant, because a finalizer that takes it can run in the middle of anything.
LOCK = threading.RLock()


class Patch:
    """Replaces a function of a class or module for as long as anyone is inside. `original` is what it replaced."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._users = self._lifts = 0
        self.original: Callable[..., Any] = getattr(owner, name)

    def __enter__(self) -> None:
        with LOCK:
            self._users += 1
            if self._users == 1:
                self.original = getattr(self._owner, self._name)
                self._install()

    def __exit__(self, *error: object) -> None:
        with LOCK:
            self._users -= 1
            if self._users == 0:
                self._install()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Step out for a while, if anyone is inside."""
        if not self._users:
            yield
            return
        with LOCK:
            self._lifts += 1
            self._install()
        try:
            yield
        finally:
            with LOCK:
                self._lifts -= 1
                self._install()

    def _install(self) -> None:
        setattr(
            self._owner, self._name, self._replacement if self._users and not self._lifts else self.original
        )
