"""Everything that one guarded call can see and put back."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safetrain import _trees
from safetrain._memory.findings import Findings
from safetrain._memory.reach import Path, Reach, attribute, prefixes
from safetrain._step.optimizers import RECORDS, parameters_of
from safetrain._torch.calls import is_dense
from safetrain._torch.shortcuts import version


@dataclass
class Learned:
    """What a guard has learned of its function's state. A key is a variable's path, or a layer's id and a name."""

    written: set[Hashable] = field(default_factory=set)
    """The tensors, other than buffers, that it changes in place."""
    in_phase: set[Hashable] = field(default_factory=set)
    """Those of them that a hook changes during backward or the step, which a replay leaves out."""
    once: set[Hashable] = field(default_factory=set)
    """What moves once a batch under a split."""
    averages: set[Any] = field(default_factory=set)
    """Those of them that are an EMA of the weights."""
    by_piece: set[Hashable] = field(default_factory=set)
    """What goes on from piece to piece, and has been named."""


class TrackedState:
    def __init__(
        self,
        roots: Sequence[tuple[str, object]],
        modules: Sequence[nn.Module],
        state: Sequence[Any],
        batch: Sequence[Tensor],
        known: Learned,
        skip: Sequence[object] = (),
    ) -> None:
        self.known = known
        walked = [thing for thing in state if _is_better_walked(thing)]
        self.state = [thing for thing in state if not any(thing is other for other in walked)]
        self._roots, self._skip = roots, (*skip, *self.state, *batch)
        self.skipped = skip
        self._last = [(type(thing).__name__, thing) for thing in (*modules, *walked)]
        self.reach = reach = Reach(roots, self._last, self._skip)
        self.layers = reach.layers
        self.networks = [network for _, network in reach.networks]
        self.generators = [
            *reach.generators,
            *(each for each in self.state if isinstance(each, torch.Generator)),
        ]
        self.state = [thing for thing in self.state if not isinstance(thing, torch.Generator)]
        self.parameters: dict[int, Tensor] = {
            id(p): p
            for layer in self.layers
            if (own := layer._parameters)
            for p in own.values()
            if p is not None
        }
        self.parameters.update((id(t), t) for t in batch if t.requires_grad and t.is_leaf)  # a latent, say
        self.stepped: set[int] = set()
        """The ids of the tensors that an optimizer has stepped in this call."""
        places = dict.fromkeys(map(attrgetter("device"), (*self.parameters.values(), *batch)))
        self.accelerators = [device for device in places if device.type not in ("cpu", "meta")]
        self.device = self.accelerators[0] if self.accelerators else torch.device("cpu")

        self.slots: list[tuple[nn.Module, dict[str, Any], str]] = [
            (layer, layer._buffers, name)
            for layer in self.layers
            if layer._buffers
            for name, _ in layer._buffers.items()
        ]
        """The buffers, and the parameters that the function writes to. They are copied at the start of each phase."""
        self.loose: list[Tensor] = []
        """The other tensors that it writes to. They are copied at the start of the call."""
        if known.written:
            self.slots += [
                slot for slot in self._parameter_slots() if (id(slot[0]), slot[2]) in known.written
            ]
            self.loose += [tensor for path, tensor in reach.tensors if path in known.written]
        self._first: dict[int, tuple[Tensor, float, float]] = {}

    def walk(self) -> Reach:
        """The Python state as it is now."""
        return Reach(self._roots, self._last, self._skip, self.reach)

    def held(self) -> list[Tensor | None]:
        """What each slot holds now. TorchScript's tables have no `get`."""
        return [holder[name] if name in holder else None for _, holder, name in self.slots]  # noqa: SIM401

    def _parameter_slots(self) -> list[tuple[nn.Module, dict[str, Any], str]]:
        return [
            (layer, layer._parameters, name)
            for layer in self.layers
            for name, parameter in layer._parameters.items()
            if parameter is not None
        ]

    def written(self) -> list[Tensor]:
        """The parameters and plain tensors that the function is known to write to."""
        return [
            *(holder[name] for layer, holder, name in self.slots if holder is not layer._buffers),
            *self.loose,
        ]

    def uncopied(self) -> list[Tensor]:
        """The tensors that the function isn't known to write to."""
        copied = set(map(id, (*self.held(), *self.loose)))
        everything = [
            *(holder[name] for _, holder, name in self._parameter_slots()),
            *(t for _, t in self.reach.tensors),
        ]
        return [t for key, t in {id(t): t for t in everything}.items() if key not in copied and is_dense(t)]

    def start_copying(
        self, tensor: Tensor, value: Tensor, phases: tuple[float, float] = (0, math.inf)
    ) -> None:
        """The function turns out to write to this. It had `value` at the start of the phases in that range."""
        self._first[id(tensor)] = value, *phases
        self.known.written.add(self.key_of(tensor))
        if slot := self._slot_of.get(id(tensor)):
            self.slots.append(slot)
        else:
            self.loose.append(tensor)

    def first_value(self, tensor: Tensor, phase: int = 0) -> Tensor | None:
        """For a copy that was made before that was known."""
        value, first, last = self._first.get(id(tensor), (None, 0, 0))
        return value if first <= phase <= last else None

    @cached_property
    def _slot_of(self) -> dict[int, tuple[nn.Module, dict[str, Any], str]]:
        return {id(slot[1][slot[2]]): slot for slot in self._parameter_slots()}

    @cached_property
    def _paths(self) -> dict[int, Path]:
        return {id(tensor): path for path, tensor in self.reach.tensors}

    def key_of(self, tensor: Tensor) -> Hashable:
        slot = self._slot_of.get(id(tensor))
        return self._paths[id(tensor)] if slot is None else (id(slot[0]), slot[2])

    def path_of(self, tensor: Tensor) -> Path:
        slot = self._slot_of.get(id(tensor))
        return self._paths[id(tensor)] if slot is None else self.path_in(slot[0], slot[2])

    def path_in(self, layer: nn.Module, name: str) -> Path:
        return attribute(self.reach.place_of(layer), name)

    def optimizers(self) -> Iterable[Optimizer]:
        return {*self.reach.optimizers, *RECORDS}

    def trained(self) -> set[int]:
        return {key for optimizer in self.optimizers() for key in parameters_of(optimizer)}

    def trains_under(self, prefix: Path) -> bool:
        """Whether a trained weight was found under this name."""
        trained = self.trained()
        return any(
            id(holder[name]) in trained and prefix in prefixes(self.path_in(layer, name))
            for layer, holder, name in self._parameter_slots()
        )


def _is_better_walked(thing: Any) -> bool:
    """Whether loading this object's state_dict would also undo a step, or move a schedule once a piece."""
    if isinstance(thing, torch.Generator):
        return False
    if isinstance(thing, LRScheduler | Optimizer):
        return True
    if isinstance(thing, nn.Module):
        return any(parameter.requires_grad for parameter in thing.parameters())
    saved = {tensor.data_ptr() for tensor in _trees.tensors(thing.state_dict()) if is_dense(tensor)}
    weights = (p for optimizer in list(RECORDS) for p in parameters_of(optimizer).values()) if saved else ()
    return any(is_dense(weight) and weight.data_ptr() in saved for weight in weights)


class UnlistedModules:
    def __init__(self, tracked: TrackedState, findings: Findings) -> None:
        held = [
            layer
            for thing in (*tracked.state, *tracked.skipped)
            if isinstance(thing, nn.Module)
            for layer in thing.modules()
        ]
        self._known = set(map(id, (*tracked.layers, *held)))
        self._parameters, self._findings = tracked.parameters, findings
        self._seen: list[tuple[weakref.ref[nn.Module], object]] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def meeting(self) -> Iterator[UnlistedModules]:
        with register_module_forward_pre_hook(self._meet):
            try:
                yield self
            finally:
                self.check()

    def _meet(self, layer: nn.Module, _args: object) -> None:
        if id(layer) not in self._known and threading.get_ident() == self._thread:
            self._known.add(id(layer))
            self._seen.append((weakref.ref(layer), self._marks(layer)))

    def _marks(self, layer: nn.Module) -> object:
        own = [p for p in layer.parameters(recurse=False) if p.is_leaf and id(p) not in self._parameters]
        tensors: list[Tensor | None] = [*layer.buffers(recurse=False), *(p.grad for p in own)]
        return [
            (id(t), version(t)) for t in tensors if t is not None and is_dense(t) and not t.is_inference()
        ]

    def check(self) -> None:
        """Name one whose buffers or gradients the run has changed."""
        for reference, then in self._seen:
            if (layer := reference()) is not None and (now := self._marks(layer)) and now != then:
                self._findings.lost(
                    f"a {type(layer).__name__} in a network that oom_guard wasn't given",
                    "name every network that it runs, as in @oom_guard(G, D)",
                )
