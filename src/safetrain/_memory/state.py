"""Copies of the networks' buffers and of `state=` objects, which are put back after an error or a skipped update."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safetrain import _trees
from safetrain._errors import UsageError
from safetrain._memory.contents import Contents, Variable
from safetrain._out_of_memory import is_out_of_memory
from safetrain._step.gradients import gather
from safetrain._torch import shortcuts
from safetrain._torch.calls import is_dense

_DEEPEST = 8  # containers and objects inside each other, in a variable that `state=` names

Slot = tuple[dict[str, Any], str]
"""A module's table of buffers or parameters, and a name in it."""


def variables_of(function: Any) -> dict[str, Variable]:
    """The function's closure, and the globals that its code names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function):
        return {}
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    named = (name for code in codes for name in code.co_names if name in function.__globals__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: Variable(name, function.__globals__, name) for name in named} | {
        name: Variable(name, cell, name) for name, cell in cells
    }


def owner_of(function: Any) -> object:
    """What `self` is in this function, if anything."""
    return getattr(function, "__self__", None if inspect.isroutine(function) else function)


def resolve(state: Iterable[object], function: Any) -> list[Any]:
    """`state=`, with each name looked up on `self`, or else among the function's variables."""
    return [_named(each, function) if isinstance(each, str) else each for each in state]


def _named(name: str, function: Any) -> Any:
    first, *rest = name.removeprefix("self.").split(".")
    variable = Variable(f"self.{first}", owner_of(function), first)
    if not variable.exists:
        variable = variables_of(function).get(first, variable)
    for key in rest:
        variable = Variable(f"{variable.name}.{key}", variable.get(), key)
    if not variable.exists:
        raise UsageError(
            f"oom_guard's state= names {name!r}, which is neither an attribute of self nor a variable that the "
            "function uses. It must exist before the first call."
        )
    thing = variable.get()
    return thing if isinstance(thing, torch.Generator) or hasattr(thing, "load_state_dict") else variable


class Objects:
    """The `state=` objects, as they are now."""

    def __init__(self, things: Sequence[Any]) -> None:
        self._saved = [(thing, self._save(thing)) for thing in things]

    @staticmethod
    def _save(thing: Any) -> Any:
        if isinstance(thing, Variable):
            return Contents([thing], _DEEPEST, with_tensors=True)
        return thing.get_state() if isinstance(thing, torch.Generator) else _copy(thing.state_dict())

    def restore(self, *, only_nonfinite: bool = False) -> None:
        for thing, saved in self._saved:
            if isinstance(thing, Variable | torch.Generator):
                if not only_nonfinite:
                    saved.restore() if isinstance(thing, Variable) else thing.set_state(saved)
            elif not only_nonfinite or _turned_nonfinite([(saved, thing.state_dict())])[0]:
                thing.load_state_dict(_copy(saved))


def _copy(state: Any) -> Any:
    """`deepcopy`, which by itself refuses a tensor that has a graph."""
    return copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in _trees.tensors(state)})


def buffer_slots(networks: Iterable[nn.Module]) -> list[Slot]:
    layers = {id(layer): layer for network in networks for layer in network.modules()}
    return [(layer._buffers, name) for layer in layers.values() for name in layer._buffers.keys()]  # noqa: SIM118


class Buffers:
    """Their values now. This is made on every step, so plain ones are copied with one call for each kind."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._tensors = [table[name] if name in table else None for table, name in slots]  # noqa: SIM401
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            if type(tensor) is Tensor and tensor.layout is torch.strided and not is_lazy(tensor):
                alike[tensor.dtype, tensor.device].append(tensor)
        with torch.no_grad():
            self._groups = [(_flat_copy(group), group, [t.shape for t in group]) for group in alike.values()]

    @functools.cached_property
    def _values(self) -> dict[int, Tensor]:
        return {
            id(tensor): part.view(shape)
            for flat, group, shapes in self._groups
            for tensor, shape, part in zip(
                group, shapes, flat.split([s.numel() for s in shapes]), strict=True
            )
        }

    def restore(self, *, only_nonfinite: bool = False) -> None:
        slots = list(zip(self._slots, self._tensors, strict=True))
        if only_nonfinite:  # A layer's statistics go back together.
            pairs = [
                (self._values.get(id(tensor)), table[name])
                for (table, name), tensor in slots
                if name in table
            ]
            spoilt = {id(slot[0]) for slot, _ in itertools.compress(slots, _turned_nonfinite(pairs))}
            slots = [each for each in slots if id(each[0][0]) in spoilt]
        for (table, name), tensor in slots:
            if name in table:
                table[name] = tensor
            if (value := self._values.get(id(tensor))) is not None:
                assign(tensor, value)  # type: ignore[arg-type]


def _flat_copy(group: list[Tensor]) -> Tensor:
    try:
        return shortcuts.flatten(group) if len(group) > 1 else group[0].flatten().clone()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # A step that fits mustn't fail for our copy.
    return torch.cat([tensor.cpu().flatten() for tensor in group])


def assign(tensor: Tensor, value: Tensor) -> None:
    """Graphs that are waiting for their backward pass stay valid: the tensor's version doesn't change."""
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        tensor.data = value.to(tensor.device, copy=True)
    elif 0 not in tensor.stride() or tensor.is_contiguous():  # An expanded tensor can't have been written to.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(value)


def _turned_nonfinite(pairs: Sequence[tuple[Any, Any]]) -> list[bool]:
    """For each (then, now), whether only the first is finite throughout. It waits for the device once."""
    sides = [
        [t.isfinite().all() for t in _trees.tensors(side) if is_dense(t) and not t.is_meta]
        for pair in pairs
        for side in pair
    ]
    flags = list(itertools.chain(*sides))
    read = iter(gather(flags).tolist() if flags else ())
    finite = [sum(itertools.islice(read, len(side))) == len(side) for side in sides]
    return [before and not after for before, after in zip(finite[::2], finite[1::2], strict=True)]


class Checkpoints:
    """The buffers and `state=` objects at the start of a call, and after its latest update."""

    def __init__(self, slots: Sequence[Slot], things: Sequence[Any]) -> None:
        self._slots, self._things = slots, things
        self._first = self._latest = Buffers(slots), Objects(things)

    def renew(self) -> None:
        self._latest = Buffers(self._slots), Objects(self._things)

    def restore(self) -> None:
        for part in self._latest:
            part.restore()

    def after_skip(self) -> None:
        """The forward pass that spoilt this update may have run before an update that was applied."""
        self.restore()
        if self._first is not self._latest:
            for part in self._first:
                part.restore(only_nonfinite=True)
