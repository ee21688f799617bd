"""Finds what the script calls its networks, parameters and optimizers, so that a report can use those names."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

# The search for names is bounded, since a variable may hold a whole data set.
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 64
_DEEPEST = 4  # Not counting steps from a module to its children.
_OPAQUE = (str, bytes, int, float, type, ModuleType, FunctionType, MethodType, Tensor, Optimizer)
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "accelerate.")


def variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, object]]:
    """Whatever these frames reach, by path: frame by frame, and in each the shortest path first."""
    seen: dict[int, object] = {}
    frames = list(frames)
    # On another thread than the main one, no frame has the script's globals as its own.
    script = [frame.f_globals for frame in frames if frame.f_globals.get("__name__") == "__main__"]
    for scope in (
        *(script or [frame.f_globals for frame in frames])[:1],
        *(frame.f_locals for frame in frames),
    ):
        queue = deque((name, value, 0) for name, value in list(scope.items()) if name[:2] != "__")
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield path, value
            if issubclass(type(value), nn.Module):
                queue.extend((path + step, part, depth) for step, part in _parts(value))
            if depth < _DEEPEST:
                queue.extend((path + step, part, depth + 1) for step, part in _contents(value))


def _parts(module: nn.Module) -> Iterator[tuple[str, object]]:
    for name, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        yield (f"[{name}]" if name.isdigit() else f".{name}"), part


def _contents(value: Any) -> list[tuple[str, object]]:
    # Only types are asked, and only plain containers read: a proxy or a lazy mapping would run the user's code.
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return []
    if issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        return [(f"[{place}]", item) for place, item in zip(range(_MOST_ITEMS), items, strict=False)]
    if issubclass(kind, dict):
        pairs = itertools.islice(dict.items(value), _MOST_ITEMS)
        return [(f"[{key!r}]", item) for key, item in pairs if type(key) in (str, int)]
    if str(kind.__module__).startswith(_FRAMEWORKS) and not issubclass(kind, nn.Module):
        return []
    try:
        attributes: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{name}", item) for name, item in list(attributes.items()) if not str(name).startswith("_")]


class Names:
    """The first name found for a thing stays. Outer frames come first: inner ones say `self` and `model`."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[object], str]] = {}

    def learn(self, outermost_first: Iterable[FrameType]) -> None:
        for path, value in variables(outermost_first):
            if issubclass(type(value), Optimizer):  # Lightning and Accelerate hand out wrappers.
                value = vars(value).get("_optimizer") or vars(value).get("optimizer") or value
            if issubclass(type(value), nn.Module | nn.Parameter | Optimizer) and self.get(value) is None:
                self._known[id(value)] = weakref.ref(value), path.replace("._orig_mod", "")

    def get(self, thing: object) -> str | None:
        reference, name = self._known.get(id(thing), (None, None))
        return name if reference is not None and reference() is thing else None

    def things(self) -> list[tuple[str, Any]]:
        """The networks, parameters and optimizers that have a name and still exist."""
        known = ((name, reference()) for reference, name in self._known.values())
        return [(name, thing) for name, thing in known if thing is not None]

    def of(self, thing: object) -> str:
        """Its name, or else its class's."""
        return self.get(thing) or type(thing).__name__


def listed(names: Iterable[str], most: int = 3) -> str:
    """'a', 'a and b', 'a, b, c and 4 more'. Many parts of one network are 'net.{a, b, c and 4 more}'."""
    shown = list(dict.fromkeys(names))
    alike = itertools.takewhile(
        lambda parts: len(set(parts)) == 1, zip(*(n.split(".")[:-1] for n in shown), strict=False)
    )
    if len(shown) > 2 and (home := "".join(f"{parts[0]}." for parts in alike)):
        return f"{home}{{{listed((name.removeprefix(home) for name in shown), most)}}}"
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
