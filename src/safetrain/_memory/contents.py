"""What some Python objects hold at one moment, to compare with later, or to put back in place."""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from safetrain._warn import is_library_module

_ATOMS = (int, float, complex, str, bytes, type(None))
_NEVER_ENTERED = (ModuleType, type, FunctionType, MethodType, Tensor, *_ATOMS)
_MOST_ITEMS = 100  # A longer container is data. It is compared and put back, and its items aren't entered.
_ABSENT = object()


class Variable:
    """An attribute, a global, or a variable of a closure."""

    def __init__(self, name: str, holder: object, key: str) -> None:
        self.name, self._holder, self._key = name, holder, key

    def get(self) -> Any:
        if isinstance(self._holder, CellType):
            try:
                return self._holder.cell_contents
            except ValueError:
                return _ABSENT
        if isinstance(self._holder, dict):
            return self._holder.get(self._key, _ABSENT)
        return getattr(self._holder, self._key, _ABSENT)

    def set(self, value: object) -> None:
        if isinstance(self._holder, CellType):
            self._holder.cell_contents = value
        elif isinstance(self._holder, dict):
            self._holder[self._key] = value
        else:
            setattr(self._holder, self._key, value)

    @property
    def exists(self) -> bool:
        return self.get() is not _ABSENT


def _is_array(thing: object) -> bool:
    return "numpy" in sys.modules and type(thing) is sys.modules["numpy"].ndarray


def _is_users(kind: type) -> bool:
    """The insides of loggers, progress bars, optimizers and Trainers are nobody's training state."""
    top = str(kind.__module__).partition(".")[0]
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    return not (is_library_module(top) or top in sys.stdlib_module_names or top in ("tqdm", "torchmetrics"))


def _attributes(thing: Any) -> dict[str, Any] | None:
    kind = type(thing)  # a proxy's `__class__` may run anything
    if issubclass(kind, _NEVER_ENTERED) or not kind.__dictoffset__ or not _is_users(kind):
        return None
    return object.__getattribute__(thing, "__dict__")


def walk(roots: Iterable[tuple[str, object]], deepest: int) -> Iterator[tuple[str, Any]]:
    """The roots, and what their containers and the user's own objects hold, each once and with its name."""
    todo, seen = deque((name, thing, 0) for name, thing in roots), set[int]()
    while todo:
        name, thing, depth = todo.popleft()
        if (kind := type(thing)) in _ATOMS or id(thing) in seen:
            continue
        seen.add(id(thing))
        yield name, thing
        if depth == deepest:
            continue
        if issubclass(kind, dict | list | tuple | deque):
            items = dict.items(thing) if isinstance(thing, dict) else enumerate(thing)  # type: ignore[arg-type]
            if len(thing) <= _MOST_ITEMS:  # type: ignore[arg-type]
                todo += [(f"{name}[{key!r}]", item, depth + 1) for key, item in items]
        elif (attributes := _attributes(thing)) is not None:
            todo += [(f"{name}.{key}", item, depth + 1) for key, item in _own(thing, attributes).items()]


def _own(thing: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's hooks, parameters and mode are torch's."""
    if not isinstance(thing, nn.Module):
        return dict(attributes)
    return {key: item for key, item in attributes.items() if key[0] != "_" and key != "training"}


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _ATOMS) and one == other)


class Contents:
    def __init__(self, variables: Iterable[Variable], deepest: int, *, with_tensors: bool = False) -> None:
        """Without `with_tensors`, what is written into a tensor is somebody else's to follow."""
        self._variables = [(variable, variable.get()) for variable in variables]
        self._held: list[tuple[str, Any, Any]] = []
        for name, thing in walk(((variable.name, value) for variable, value in self._variables), deepest):
            if issubclass(type(thing), dict):
                self._held.append((name, thing, dict(thing)))
            elif issubclass(type(thing), list | deque | set):
                self._held.append((name, thing, list(thing)))
            elif _is_array(thing) and thing.flags.writeable and not thing.dtype.hasobject:
                self._held.append((name, thing, copy.copy(thing)))
            elif type(thing) is Tensor and with_tensors:
                self._held.append((name, thing, thing.detach().clone()))
            elif (attributes := _attributes(thing)) is not None:
                self._held.append((name, thing, _own(thing, attributes)))

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The name and the new value of each thing that differs."""
        yield from (
            (each.name, each.get()) for each, then in self._variables if not _is_same(each.get(), then)
        )
        for name, thing, then in self._held:
            if _is_array(thing):
                if thing.tobytes() != then.tobytes():
                    yield name, thing
            elif isinstance(then, list):
                if len(thing) != len(then) or not all(map(_is_same, thing, then)):
                    yield name, thing
            elif isinstance(thing, dict):
                if thing.keys() != then.keys() or not all(_is_same(thing[key], then[key]) for key in then):
                    yield name, thing
            elif isinstance(then, dict):
                now = _own(thing, vars(thing))
                keys = (
                    key for key in then | now if not _is_same(now.get(key, _ABSENT), then.get(key, _ABSENT))
                )
                yield from ((f"{name}.{key}", now.get(key)) for key in keys)

    def restore(self) -> None:
        for variable, then in self._variables:
            if then is not _ABSENT and variable.get() is not then:
                variable.set(then)
        for _, thing, then in self._held:
            if _is_array(thing):
                thing[...] = then
            elif isinstance(thing, Tensor):
                with torch.inference_mode(thing.is_inference()):
                    thing.data.copy_(then)
            elif isinstance(thing, dict | list | deque | set):
                thing.clear()
                (thing.extend if isinstance(thing, list | deque) else thing.update)(then)
            else:
                for key in _own(thing, vars(thing)).keys() - then.keys():
                    del vars(thing)[key]
                vars(thing).update(then)
