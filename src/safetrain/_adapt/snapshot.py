"""What torch owns, and `state=`, at one moment: all that is put back before a function runs again."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from safetrain import _trees
from safetrain._adapt.journal import Journal, Log, key_of
from safetrain._adapt.scope import Scope
from safetrain._memory.contents import Variable
from safetrain._memory.operators import CPU, Access, default_generator
from safetrain._memory.state import Objects
from safetrain._patch import Patch
from safetrain._signals import HeldSignals
from safetrain._torch import modes
from safetrain._torch.calls import is_dense


class Snapshot:
    def __init__(self, journal: Journal, scope: Scope) -> None:
        self._journal, self.log = journal, Log()
        journal.logs.add(self.log)
        with journal.paused():
            self._objects = Objects(scope.state)
            self._random = [(put, get()) for get, put in _generators(scope)]
        named = (each for each in scope.state if isinstance(each, Variable))
        self.counts: dict[str, int] = {each.name: each.get() for each in named if type(each.get()) is int}
        # `p.data = ...` and `self.buffer = ...` are no operations, so the journal doesn't see them.
        with modes.without_dispatch():
            held = ((table, name, table[name]) for table, name in scope.slots if name in table)
            self._bindings: list[tuple[Any, str, Tensor, Tensor]] = [
                (table, name, t, t.data) for table, name, t in held if t is not None and is_dense(t)
            ]

    def restore(self, *, once_from: Snapshot | None = None, random: bool = True) -> None:
        """What moves once a batch comes from `once_from`, and the rest from this one."""
        journal = self._journal
        with HeldSignals(), journal.paused():
            self._objects.restore()
            if once_from is None or once_from is self:
                self._put_back(lambda _: True, (torch.Generator, LRScheduler) if random else LRScheduler)
            else:
                self._put_back(journal.is_carried, torch.Generator)
                self.log.tensors.clear()  # It has served, and may hold a copy of the weights.
                once_from._put_back(lambda key: not journal.is_carried(key), LRScheduler)
            if random:
                for put, state in self._random:
                    put(state)

    def _put_back(self, wanted: Callable[[int | None], bool], kinds: Any) -> None:
        for table, name, tensor, data in self._bindings:
            now = table[name] if name in table else None  # noqa: SIM401 (a scripted module's has no `get`)
            if (now is not tensor or key_of(tensor) != key_of(data)) and wanted(
                None if now is None else key_of(now)
            ):
                table[name], tensor.data = tensor, data
        self._journal.undo(self.log, wanted)
        for thing, restore in list(self.log.others.values()):
            if isinstance(thing, kinds):
                self._journal.before_change(thing)
                restore()

    def rebound(self) -> Iterator[Tensor]:
        """The parameters and buffers that have been given other memory since."""
        for table, name, _, data in self._bindings:
            if name in table and (now := table[name]) is not None and key_of(now) != key_of(data):
                yield now


@contextmanager
def noting_schedulers(journal: Journal) -> Iterator[None]:
    """Have torch's schedulers tell the journal before they step, wherever the function keeps them."""

    def patched(kind: type) -> Patch:
        def step(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
            if modes.current_mode() is journal.mode:
                journal.before_change(scheduler)
            return patch.original(scheduler, *args, **kwargs)

        patch = Patch(kind, "step", step)
        return patch

    kinds: list[type] = [LRScheduler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    with ExitStack() as patches:
        for kind in dict.fromkeys(kinds):
            if "step" in vars(kind):
                patches.enter_context(patched(kind))
        yield


def _generators(scope: Scope) -> list[Access]:
    found = [default_generator(device) for device in (CPU, *scope.accelerators)]
    others = [random, *scope.generators, *filter(None, [sys.modules.get("numpy.random")])]
    return [*filter(None, found), *map(_access, others)]


def _access(generator: Any) -> Access:
    if hasattr(generator, "getstate"):  # Python's
        return generator.getstate, generator.setstate
    if hasattr(generator, "set_state"):
        return partial(generator.get_state, legacy=False), generator.set_state
    bits = generator.bit_generator  # NumPy's newer kind
    return partial(getattr, bits, "state"), partial(setattr, bits, "state")


class Switches:
    """The flags that a step may flip and flip back, and would leave flipped if it failed in between."""

    def __init__(self, scope: Scope) -> None:
        self._training = [(layer, layer.training) for layer in scope.layers if hasattr(layer, "training")]
        self._trainable = [(parameter, parameter.requires_grad) for parameter in scope.parameters.values()]

    def restore(self) -> None:
        for layer, training in self._training:
            if layer.training != training:
                layer.training = training
        for parameter, trainable in self._trainable:
            if parameter.requires_grad != trainable:
                parameter.requires_grad = trainable


class HeldGradients:
    """The `.grad` of a function that calls backward itself. With gan_step there is none to copy."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] = {}
        self._versions: dict[int, tuple[int, int]] = {}
        self.add(parameters)

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if (key := id(parameter)) not in self.parameters and parameter.is_leaf:
                self.parameters[key] = parameter
                if (grad := parameter.grad) is not None:
                    # Sampling between two training steps mustn't pay for a copy.
                    self._values[key] = grad.clone() if torch.is_grad_enabled() else grad
                    self._versions[key] = id(grad), grad._version

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """gan_step has discarded these parameters' gradients for good."""
        for parameter in parameters:
            self._values.pop(id(parameter), None)

    def changed(self) -> bool:
        """Whether a backward pass has left gradients since this was made or last restored."""
        return any(
            p.grad is not None and self._versions.get(key) != (id(p.grad), p.grad._version)
            for key, p in self.parameters.items()
        )

    def restore(self, *, empty: bool = False) -> None:
        self._versions = {}
        for key, parameter in self.parameters.items():
            value = None if empty else self._values.get(key)
            if parameter.grad is not value:
                parameter.grad = None  # before the copy, to keep the peak down
                parameter.grad = None if value is None else value.clone()
            if parameter.grad is not None:
                self._versions[key] = id(parameter.grad), parameter.grad._version


class Arguments:
    """The containers of a batch, which the function may take things out of. The journal follows its tensors."""

    def __init__(self, values: Any) -> None:
        everything = list(_trees.walk(values))
        self.tensors = [value for value, _ in everything if isinstance(value, Tensor)]
        self._containers = [(value, items) for value, items in everything if items is not None]
        self._plain = [t for t in self.tensors if not t.requires_grad and not isinstance(t, nn.Parameter)]

    def restore(self) -> None:
        for container, items in self._containers:
            if not _trees.holds(container, items):
                _trees.refill(container, items)
        for tensor in self._plain:
            if tensor.is_leaf and tensor.requires_grad:  # a gradient penalty's doing
                tensor.requires_grad, tensor.grad = False, None
