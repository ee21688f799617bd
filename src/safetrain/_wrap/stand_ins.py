"""Modules that stand in for packages which are missing, or which have changed since 2019."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from safetrain._patch import Patch
from safetrain._wrap.shared.terminal import InputError


@contextmanager
def module(name: str, **members: object) -> Iterator[None]:
    """Make `import name` give a module of `members`. Its parent package must be importable."""
    made = ModuleType(name)
    vars(made).update(members, __path__=[])
    parent, _, child = name.rpartition(".")
    with ExitStack() as undo:
        if parent:
            undo.enter_context(Patch(importlib.import_module(parent), child, made))
        if name in sys.modules:
            undo.callback(sys.modules.update, {name: sys.modules[name]})
        else:
            undo.callback(sys.modules.pop, name, None)
        sys.modules[name] = made
        yield


@contextmanager
def placeholder(name: str, package: str) -> Iterator[bool]:
    """If `name` doesn't import, let it import and fail only when it is used. The result says whether it was missing."""

    def missing(attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        raise InputError(f"The checkout uses {name}.{attribute}. Type: pip install {package}")

    with ExitStack() as undo:
        if is_missing := not importable(name):
            if parent := name.rpartition(".")[0]:
                undo.enter_context(placeholder(parent, package))
            undo.enter_context(module(name, __getattr__=missing, __all__=[]))
        yield is_missing


def importable(name: str) -> bool:
    """Whether `name` imports. A torchvision built for another torch fails with errors of many kinds."""
    try:
        importlib.import_module(name)
    except Exception:
        return False
    return True
