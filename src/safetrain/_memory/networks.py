"""Finds the networks that weren't named."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sized
from types import SimpleNamespace

from torch import Tensor, nn

from safetrain._internals.activations import version
from safetrain._memory import trees
from safetrain._memory.snapshot import Scope
from safetrain._memory.torch_calls import is_dense

_MOST_ITEMS = 64  # a longer container holds data
_CONTAINERS = (dict, list, tuple, SimpleNamespace)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def networks_of(owner: object) -> tuple[nn.Module, ...]:
    """The owner if it is one, and those that its attributes hold."""
    attributes = getattr(owner, "__dict__", {})
    if isinstance(owner, nn.Module):
        return owner, *_among([v for name, v in attributes.items() if name not in _OF_EVERY_MODULE], 2)
    return tuple(_among(list(attributes.values()), 2))


def _among(values: list[object], depth: int) -> Iterator[nn.Module]:
    for value in values:
        if isinstance(value, nn.Module):
            yield value
        elif (
            depth
            and isinstance(value, _CONTAINERS)
            and not (isinstance(value, Sized) and len(value) > _MOST_ITEMS)
        ):
            yield from _among(list((trees.children(value) or {}).values()), depth - 1)


class Strangers:
    """The layers that one run calls, and that the guard can't roll back."""

    def __init__(self, scope: Scope) -> None:
        held = [layer for thing in scope.state if isinstance(thing, nn.Module) for layer in thing.modules()]
        self._known = set(map(id, (*scope.layers, *held)))
        self._parameters = scope.parameters
        self._seen: list[tuple[weakref.ref[nn.Module], object]] = []

    def meet(self, layer: nn.Module) -> None:
        if id(layer) not in self._known:
            self._known.add(id(layer))
            self._seen.append((weakref.ref(layer), self._marks(layer)))

    def _marks(self, layer: nn.Module) -> object:
        own = [p for p in layer.parameters(recurse=False) if p.is_leaf and id(p) not in self._parameters]
        tensors: list[Tensor | None] = [*layer.buffers(recurse=False), *(p.grad for p in own)]
        return [
            (id(t), version(t)) for t in tensors if t is not None and is_dense(t) and not t.is_inference()
        ]

    def changed(self) -> nn.Module | None:
        """One whose buffers or gradients the run has changed."""
        for reference, then in self._seen:
            if (layer := reference()) is not None and (now := self._marks(layer)) and now != then:
                return layer
        return None
