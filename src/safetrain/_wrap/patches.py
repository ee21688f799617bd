"""Changes to other people's modules and objects, which are undone afterwards."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

from safetrain._wrap.shared.terminal import InputError


class Patches(contextlib.ExitStack):
    """A `with` block whose changes to other people's objects are undone at its end, last first."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace or add an attribute."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def add(self, owner: object, name: str, value: object) -> None:
        """Add an attribute, unless `owner` has its own."""
        # Not hasattr: NumPy and SciPy answer a question about a removed name with a warning.
        if name not in vars(owner):
            setattr(owner, name, value)
            self.callback(delattr, owner, name)

    def wrap(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Make a function or method call `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        self.set(owner, name, wrapped)

    def module(self, name: str, **members: object) -> ModuleType:
        """Make `import name` give a module of `members`. Its parent package must be importable."""
        made = ModuleType(name)
        vars(made).update(members, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            self._set_item(vars(importlib.import_module(parent)), child, made)
        self._set_item(sys.modules, name, made)
        return made

    def placeholder(self, name: str, package: str) -> bool:
        """If `name` doesn't import, let it import and fail only when used. Returns whether it did so."""
        if importable(name):
            return False
        parent = name.rpartition(".")[0]
        if parent:
            self.placeholder(parent, package)

        def missing(attribute: str) -> object:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            raise InputError(f"The checkout uses {name}.{attribute}. Type: pip install {package}")

        self.module(name, __getattr__=missing, __all__=[])
        return True

    def _set_item(self, table: dict[str, Any], key: str, value: object) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value


def importable(name: str) -> bool:
    """Whether `name` imports. A torchvision built for another torch fails with errors of many kinds."""
    try:
        importlib.import_module(name)
    except Exception:
        return False
    return True
