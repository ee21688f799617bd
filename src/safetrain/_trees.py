"""Walks nestings of tuples, lists, mappings and dataclasses, as batches and results are."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Size, Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by index, key or field name. None for anything else."""
    if isinstance(value, (Tensor, Size, nn.Module, type)):
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same type as `like` that holds `items`."""
    if isinstance(like, tuple):
        return like._make(items.values()) if hasattr(like, "_make") else type(like)(tuple(items.values()))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(items)  # type: ignore[call-arg]
    twin = copy.copy(like)
    refill(twin, items)
    return twin


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Make a mutable container hold `items`."""
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, SimpleNamespace):
        refill(vars(container), items)
    elif dataclasses.is_dataclass(container):
        for name, item in items.items():
            object.__setattr__(container, name, item)  # it may be frozen


def holds(container: Any, items: dict[Any, Any]) -> bool:
    """Whether `container` holds these very objects."""
    now = children(container) or {}
    return now.keys() == items.keys() and all(now[key] is item for key, item in items.items())


def walk(value: Any, seen: set[int] | None = None) -> Iterator[tuple[Any, dict[Any, Any] | None]]:
    """Everything in a nesting, once, with its children."""
    seen = set() if seen is None else seen
    if id(value) not in seen:
        seen.add(id(value))
        items = children(value)
        yield value, items
        for item in (items or {}).values():
            yield from walk(item, seen)


def named_leaves(value: Any, name: str = "", _inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Whatever isn't a container, with the path to each, for messages. It also looks into sets."""
    has_fields = isinstance(value, PackedSequence | SimpleNamespace) or dataclasses.is_dataclass(value)
    if isinstance(value, PackedSequence):  # its batch sizes belong on the CPU, and are no operand
        items: dict[Any, Any] | None = {"data": value.data}
    else:
        items = children(list(value) if isinstance(value, set | frozenset) else value)
    if items is None:
        yield name, value
    elif id(value) not in _inside:
        for key, item in items.items():
            step = f".{key}" if has_fields else f"[{key!r}]"
            yield from named_leaves(item, name + step, (*_inside, id(value)))


def tensors(value: Any) -> list[Tensor]:
    return [item for item, _ in walk(value) if isinstance(item, Tensor)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each tensor changed. Containers in which nothing changes are the same objects."""
    if isinstance(value, Tensor):
        return change(value)
    return map_children(lambda item: map_tensors(change, item), value)


def map_children(change: Callable[[Any], Any], value: Any) -> Any:
    """A container with each of its own items changed. Anything else is returned as it is."""
    items = children(value)
    return replace(value, {key: change(item) for key, item in items.items()}) if items else value


def replace(container: Any, items: dict[Any, Any]) -> Any:
    """`rebuild`, unless the container holds these items already."""
    return container if holds(container, items) else rebuild(container, items)
