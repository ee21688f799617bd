"""Finds the modules that a checkpoint keeps in order to run them again."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn


def parameters_in(code: Iterable[object]) -> list[set[int]]:
    """The parameters' ids for each module that these callables are, are bound to, or enclose."""
    found, todo = [], list(code)
    seen = set(map(id, todo))
    for thing in todo:
        if isinstance(thing, nn.Module):
            found.append(set(map(id, thing.parameters())))
        for part in _parts(thing):
            if id(part) not in seen:
                seen.add(id(part))
                todo.append(part)
    return found


def _parts(thing: Any) -> list[object]:
    if inspect.ismethod(thing):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    parts = []
    for cell in (thing.__closure__ or ()) if inspect.isfunction(thing) else ():
        with contextlib.suppress(ValueError):  # an empty cell
            parts.append(cell.cell_contents)
    return parts
