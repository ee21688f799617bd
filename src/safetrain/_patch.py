"""Patches that undo themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

# Reentrant, because a finalizer that takes it can run in the middle of anything.
LOCK = threading.RLock()


class Patch:
    """Replaces a function of a class or module for as long as anyone is inside. `original` is what it replaced."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._users = 0
        self.original: Callable[..., Any] = getattr(owner, name)

    def __enter__(self) -> None:
        with LOCK:
            self._users += 1
            if self._users == 1:
                self.original = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._replacement)

    def __exit__(self, *error: object) -> None:
        with LOCK:
            self._users -= 1
            if self._users == 0:
                setattr(self._owner, self._name, self.original)
