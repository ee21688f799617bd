"""A shallow look at what a function can reach: `self`, its closure, the globals that it names, and its arguments."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._adapt.journal import key_of
from safetrain._memory.contents import Contents, Variable, walk
from safetrain._memory.state import owner_of, variables_of
from safetrain._step.optimizers import parameters_of
from safetrain._warn import is_library_module

_DEEPEST = 3  # as far as `self.pool.images`, and the items of that


class Scope:
    def __init__(
        self,
        function: Any,
        modules: Sequence[nn.Module],
        arguments: Iterable[tuple[str, Any]],
        state: Sequence[Any],
    ) -> None:
        self.state = state
        self._variables = variables_of(function)
        for variable in list(self._variables.values()):  # the user's helpers, such as a loss
            if inspect.isfunction(helper := variable.get()) and not is_library_module(helper.__module__):
                self._variables = variables_of(helper) | self._variables
        if (owner := owner_of(function)) is not None:
            self._variables["self"] = Variable("self", {"self": owner}, "self")
        roots = [(name, variable.get()) for name, variable in self._variables.items()]
        own = list(walk(roots, _DEEPEST))
        self._found = [
            *own,
            *walk([*arguments, *((type(each).__name__, each) for each in modules)], _DEEPEST),
        ]
        self.iterators = [name for name, thing in own if _is_iterator(thing)]
        self.networks: list[tuple[str, nn.Module]] = self._of_kind(nn.Module)
        self.optimizers: list[tuple[str, Optimizer]] = self._of_kind(Optimizer)
        layers = {id(layer): layer for _, network in self.networks for layer in network.modules()}
        self.layers = list(layers.values())
        self.slots = [
            (table, name)
            for layer in self.layers
            for table in (layer._parameters, layer._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self.parameters = {
            id(p): p for layer in self.layers for p in layer._parameters.values() if p is not None
        }
        for _, optimizer in self.optimizers:
            self.parameters |= parameters_of(optimizer)
        self.tensors: list[Tensor] = [
            *(table[name] for table, name in self.slots),
            *(t for _, t in self._of_kind(Tensor)),
        ]
        self.accelerators = [
            each for each in {t.device for t in self.tensors} if each.type not in ("cpu", "meta")
        ]
        kinds: tuple[type, ...] = (random.Random,)
        if numpy := sys.modules.get("numpy.random"):
            kinds += numpy.Generator, numpy.RandomState
        self.generators = [
            thing for _, thing in self._of_kind(kinds) if not isinstance(thing, random.SystemRandom)
        ]
        """Python's and NumPy's. torch's show themselves in the operations that use them."""

    def _of_kind(self, kind: Any) -> list[tuple[str, Any]]:
        found = {
            id(thing): (name, thing) for name, thing in reversed(self._found) if issubclass(type(thing), kind)
        }
        return list(reversed(found.values()))

    def contents(self) -> Contents:
        """The user's Python state as it is now."""
        return Contents(self._variables.values(), _DEEPEST)

    def unlisted(self, changes: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Those changes that `state=` doesn't cover."""
        listed = [each.name for each in self.state if isinstance(each, Variable)]
        listed += [name for name, thing in self._found if any(thing is each for each in self.state)]
        for name, value in changes:
            if not any(name == each or name.startswith((f"{each}.", f"{each}[")) for each in listed):
                yield name, value

    def listed_tensors(self) -> list[Tensor]:
        """Those that the `state=` objects hold now."""
        return _trees.tensors(list(map(_values_of, self.state)))

    @cached_property
    def _names(self) -> dict[int | None, str]:
        names = {key_of(tensor): name for name, tensor in reversed(self._of_kind(Tensor))}
        for name, network in reversed(self.networks):
            for path, tensor in (*network.named_parameters(), *network.named_buffers()):
                names[key_of(tensor)] = f"{name}.{path}"
        return names

    def name_of(self, tensor: Tensor) -> str:
        name = self._names.get(key_of(tensor))
        return f"a tensor of shape {list(tensor.shape)}" if name is None else f"`{name}`"

    def network_of(self, layer: nn.Module) -> str:
        name, network = next(
            each for each in self.networks if any(part is layer for part in each[1].modules())
        )
        if name == "self":
            name += next(
                (f".{key}" for key, child in network.named_children() if layer in child.modules()), ""
            )
        return name

    def synchronize(self) -> None:
        for device in self.accelerators:
            torch.accelerator.synchronize(device)


def _values_of(thing: Any) -> Any:
    if isinstance(thing, Variable):
        return [thing.get(), getattr(thing.get(), "__dict__", None)]
    return None if isinstance(thing, torch.Generator) else getattr(thing, "_held_values", thing.state_dict)()


def _is_iterator(thing: object) -> bool:
    """Whether it has a position that can't be seen or put back. A file that is written to is a log."""
    kind = type(thing)
    return hasattr(kind, "__next__") and not hasattr(kind, "writable")
