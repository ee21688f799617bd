"""Patches that undo themselves."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# Reentrant, because a finalizer that takes it can run in the middle of anything.
LOCK = threading.RLock()

_ABSENT = object()


class Patch:
    """Replaces or adds an attribute of a class, module or object, for as long as anyone is inside.

    `original` is what it replaced, or None. An attribute that was absent or inherited is deleted again afterwards.

    Example::

        with Patch(torch.cuda, "set_device", lambda device: None):
            run_their_script()
    """

    def __init__(self, owner: object, name: str, replacement: object) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._users = self._lifts = 0
        self._read_original()

    @classmethod
    def around(cls, owner: object, name: str, replacement: Callable[..., Any]) -> Patch:
        """A patch that makes a function or method call `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        return cls(owner, name, call)

    def __enter__(self) -> None:
        with LOCK:
            self._users += 1
            if self._users == 1:
                self._read_original()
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

    def _read_original(self) -> None:
        self._own = vars(self._owner).get(self._name, _ABSENT)
        # A module isn't asked for a name that it lacks, because NumPy and SciPy answer that with a warning.
        is_missing = self._own is _ABSENT and isinstance(self._owner, ModuleType)
        self.original: Any = None if is_missing else getattr(self._owner, self._name, None)

    def _install(self) -> None:
        value = self._replacement if self._users and not self._lifts else self._own
        if value is not _ABSENT:
            setattr(self._owner, self._name, value)
        elif self._name in vars(self._owner):
            delattr(self._owner, self._name)
