"""Copies that let a step run again: of buffers, random state, stepped weights and the arguments."""

from __future__ import annotations

import copy
import itertools
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from safetrain import _trees
from safetrain._errors import UsageError
from safetrain._memory.tracked import TrackedState
from safetrain._step.gradients import gather
from safetrain._step.optimizers import note_step
from safetrain._torch import shortcuts
from safetrain._torch.calls import is_dense

Fallback = Callable[[Tensor], Tensor | None]

_PLAIN = (Tensor, nn.Parameter)
_KIND, _SHAPE = attrgetter("layout", "dtype", "device", "ndim"), attrgetter("shape")


class Copies:
    """Tensors' values. This is made on every step, so plain ones are copied with one call for each kind."""

    __slots__ = ("_groups", "_others", "_values", "on_host", "tensors")

    def __init__(self, tensors: Sequence[Any], *, to_host: bool = False) -> None:
        self.tensors, self.on_host = list(tensors), to_host
        self._others: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] | None = None
        self._groups: list[tuple[Tensor, list[Tensor], list[torch.Size]]] = []
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if type(tensor) in _PLAIN and not to_host and (kind := _KIND(tensor))[0] is torch.strided:
                alike[kind].append(tensor)
            elif tensor is not None and not is_lazy(tensor):
                self._others[id(tensor)] = tensor.detach().to("cpu" if to_host else tensor.device, copy=True)
        with torch.no_grad():
            for (*_, dims), group in alike.items():
                # Most buffers are vectors, which need no reshaping.
                flat = (
                    torch.cat(group)
                    if dims == 1
                    else shortcuts.flatten(group)
                    if len(group) > 1
                    else group[0].flatten().clone()
                )
                self._groups.append((flat, group, list(map(_SHAPE, group))))

    def move_to_host(self) -> None:
        self._groups = [(flat.cpu(), *rest) for flat, *rest in self._groups]  # type: ignore[misc]
        self._values, self.on_host = None, True

    def value_of(self, tensor: Tensor | None, otherwise: Fallback | None = None) -> Tensor | None:
        if self._values is None:
            self._values = dict(self._others)
            for flat, group, shapes in self._groups:
                parts = flat.split([shape.numel() for shape in shapes])
                self._values.update((id(t), p.view(s)) for t, p, s in zip(group, parts, shapes, strict=True))
        value = self._values.get(id(tensor))
        return otherwise(tensor) if value is None and otherwise is not None and tensor is not None else value

    def restore(self, tensors: Sequence[Tensor], otherwise: Fallback | None = None) -> None:
        for tensor in tensors:
            _assign(tensor, self.value_of(tensor, otherwise))


def _assign(tensor: Tensor, value: Tensor | None) -> None:
    """Graphs that are waiting for their backward pass stay valid: the tensor's version doesn't change."""
    if value is None:
        return
    if (tensor.shape, tensor.dtype, tensor.device) == (value.shape, value.dtype, value.device):
        with torch.inference_mode(tensor.is_inference()):
            _overwrite(tensor.data, value)
    else:
        tensor.data = value.clone()


class Snapshot:
    """The scope's slots, `state=` objects and random generators, as they were at the start of a phase."""

    __slots__ = ("_phase", "_slots", "_state", "_tracked", "random")

    def __init__(self, tracked: TrackedState, phase: int) -> None:
        self._tracked, self._phase = tracked, phase
        self._slots = Copies(tracked.held())
        self._state = [_copy(thing.state_dict()) for thing in tracked.state]
        self.random = _Random(tracked)

    def _tensor(self, index: int) -> Tensor | None:
        _, holder, name = self._tracked.slots[index]
        return self._slots.tensors[index] if index < len(self._slots.tensors) else holder[name]

    def value_of(self, index: int) -> Tensor | None:
        return self._slots.value_of(
            self._tensor(index), partial(self._tracked.first_value, phase=self._phase)
        )

    def restore(
        self, *, once_from: Snapshot | None = None, random: bool = True, weights: bool = True
    ) -> None:
        """What moves once a batch comes from `once_from`. Without `weights`, trained parameters stay as they are."""
        once = self._tracked.known.once if once_from is not None else ()
        stay = () if weights else self._tracked.trained()
        for index, (layer, holder, name) in enumerate(self._tracked.slots):
            if holder is layer._buffers or id(holder[name]) not in stay:
                (once_from if once_from is not None and (id(layer), name) in once else self)._put_back(index)
        for thing, state in zip(self._tracked.state, self._state, strict=True):
            thing.load_state_dict(_copy(state))
        if random:
            self.random.restore()

    def _put_back(self, index: int) -> None:
        (_, holder, name), tensor = self._tracked.slots[index], self._tensor(index)
        holder[name] = tensor
        if tensor is not None:
            _assign(tensor, self.value_of(index))

    def restore_nonfinite(self) -> None:
        """Restore only what has become NaN or infinite since. A norm layer's statistics go back together."""
        slots, things = self._tracked.slots, list(zip(self._tracked.state, self._state, strict=True))
        pairs = [(self.value_of(index), now) for index, now in enumerate(self._tracked.held())]
        verdicts = _turned_nonfinite(pairs + [(state, thing.state_dict()) for thing, state in things])
        spoilt = {index for index, (then, _) in enumerate(pairs) if verdicts[index] and then is not None}
        norms = {id(slots[index][1]) for index in spoilt if "num_batches_tracked" in slots[index][1]}
        for index, (_, holder, _) in enumerate(slots):
            if index in spoilt or id(holder) in norms:
                self._put_back(index)
        for thing, state in itertools.compress(things, verdicts[len(pairs) :]):
            thing.load_state_dict(_copy(state))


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


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    # An expanded buffer, such as position ids, can't be written to, so it can't have changed either.
    if tensor.layout is not torch.strided or 0 not in tensor.stride() or tensor.is_contiguous():
        tensor.copy_(value)


def _copy(state: Any) -> Any:
    """`deepcopy`, which by itself refuses a tensor that has a graph."""
    return copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in _trees.tensors(state)})


class _Random:
    __slots__ = ("_states",)

    def __init__(self, tracked: TrackedState) -> None:
        generators: list[tuple[Any, Any]] = [
            _access(each) for each in (torch.default_generator, random, *tracked.generators)
        ]
        if numpy := sys.modules.get("numpy.random"):
            generators.append(_access(numpy))
        for device in tracked.accelerators:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                generators.append(
                    (partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device))
                )
        self._states = [(get, put, get()) for get, put in generators]

    def restore(self) -> None:
        for _, put, state in self._states:
            put(state)

    def has_moved(self) -> bool:
        return any(
            pickle.dumps(_plain(get())) != pickle.dumps(_plain(state)) for get, _, state in self._states
        )


def _access(generator: Any) -> tuple[Any, Any]:
    """How to get and to set a generator's state."""
    if hasattr(generator, "getstate"):  # Python's
        return generator.getstate, generator.setstate
    if not hasattr(generator, "set_state"):  # NumPy's newer kind
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    get = (
        generator.get_state
        if isinstance(generator, torch.Generator)
        else partial(generator.get_state, legacy=False)
    )
    return get, generator.set_state


def _plain(state: Any) -> Any:
    return state.tolist() if isinstance(state, Tensor) else state


class Switches:
    """The flags that a step may flip and flip back, and would leave flipped if it failed in between."""

    __slots__ = ("_tracked", "_trainable", "_training")

    def __init__(self, tracked: TrackedState) -> None:
        self._tracked = tracked
        self._training = [getattr(layer, "training", None) for layer in tracked.layers]
        self._trainable = [parameter.requires_grad for parameter in tracked.parameters.values()]

    def restore(self) -> None:
        for layer, training in zip(self._tracked.layers, self._training, strict=True):
            if training is not None:  # a frozen script module has no flag
                layer.training = training
        for parameter, trainable in zip(self._tracked.parameters.values(), self._trainable, strict=True):
            if parameter.requires_grad != trainable:
                parameter.requires_grad = trainable


class HeldGradients:
    """The `.grad` of a function that calls backward itself. With gan_step there is none to copy."""

    __slots__ = ("_parameters", "_values", "_versions")

    def __init__(self, tracked: TrackedState) -> None:
        self._parameters = tracked.parameters
        held = {key: p.grad for key, p in tracked.parameters.items() if p.is_leaf and p.grad is not None}
        # Sampling between two training steps mustn't pay for a copy.
        self._values = {key: grad.clone() for key, grad in held.items()} if torch.is_grad_enabled() else held
        self._versions = {key: (id(grad), grad._version) for key, grad in held.items()}

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """gan_step has discarded these parameters' gradients for good."""
        for parameter in parameters if self._values else ():
            self._values.pop(id(parameter), None)

    def changed(self) -> bool:
        """Whether a backward pass has left gradients since this was made or last restored."""
        return any(
            p.is_leaf and p.grad is not None and self._versions.get(key) != (id(p.grad), p.grad._version)
            for key, p in self._parameters.items()
        )

    def restore(self, *, empty: Collection[int] = ()) -> None:
        self._versions = {}
        for key, parameter in self._parameters.items():
            value = None if key in empty else self._values.get(key)
            if parameter.is_leaf and parameter.grad is not value:
                parameter.grad = None  # before the copy, to keep the peak down
                parameter.grad = None if value is None else value.clone()
            if value is not None and parameter.grad is not None:
                self._versions[key] = id(parameter.grad), parameter.grad._version


class OldWeights:
    def __init__(self, name: str, parameters: Sequence[Tensor]) -> None:
        self.name, self.parameters = (
            name,
            list({id(parameter): parameter for parameter in parameters}.values()),
        )
        self._copies: Copies | None = None
        self._scratch: dict[object, Tensor] = {}
        self._showing = False
        self._done = (
            0  # how many of a swap's copies are made, so that one cut short by Ctrl-C can be finished
        )

    @property
    def is_missing(self) -> bool:
        return self._copies is None and bool(self.parameters)

    def copy(self, *, to_host: bool = False) -> None:
        self._copies = Copies(self.parameters, to_host=to_host)

    def shed(self, *, to_host: bool) -> bool:
        """Give up the device's memory that the copy takes. Returns whether there was any."""
        if self._copies is None or self._copies.on_host or self._showing or self._done:
            return False
        self._scratch = {}
        if to_host:
            self._copies.move_to_host()
        else:
            self._copies = None
        return True

    def prepare(self) -> None:
        """Allocate what `show` needs, which then can't run out of memory halfway."""
        if self._copies is not None and not self._scratch:
            largest = {(p.dtype, p.device): p for p in sorted(self.parameters, key=Tensor.numel)}
            self._scratch = {key: p.data.new_empty(p.numel()) for key, p in largest.items()}

    def show(self, old: bool) -> None:
        """Swap the old weights in or out. It is done in place, so that views of a weight follow."""
        if self._copies is None:
            return
        while self._done or old != self._showing:
            for index in range(self._done, 3 * len(self.parameters)):
                parameter = self.parameters[index // 3]
                spare = self._scratch[parameter.dtype, parameter.device][: parameter.numel()].view(
                    parameter.shape
                )
                ring = spare, parameter.data, self._copies.value_of(parameter), spare
                ring[index % 3].copy_(ring[index % 3 + 1])  # type: ignore[union-attr,arg-type]
                self._done = index + 1
            self._showing, self._done = not self._showing, 0
            increment_version(self.parameters)
            note_step(self.name.strip("'"), self.parameters)
            torch.clear_autocast_cache()


class Arguments:
    def __init__(self, values: Any, *, backed_up: bool) -> None:
        """Copying the batch costs memory, so it is `backed_up` only for a function seen to write to it."""
        everything = list(_trees.walk(values))
        self.tensors = [value for value, _ in everything if isinstance(value, Tensor)]
        self.modules = [value for value, _ in everything if isinstance(value, nn.Module)]
        self._containers = [(value, items) for value, items in everything if items is not None]
        self._watched = [t for t in self.tensors if not isinstance(t, nn.Parameter) and not t.is_inference()]
        self._marks = [(tensor._version, tensor.requires_grad) for tensor in self._watched]
        self._backups: list[Tensor] | None = None
        if backed_up:
            self.back_up()

    def back_up(self, stepped: Container[int] = ()) -> None:
        if self._backups is None and not self.written(stepped):
            self._backups = [tensor.detach().clone() for tensor in self._watched]

    def unsaved(self) -> list[Tensor]:
        return self._watched if self._backups is None else []

    def holds(self, thing: object) -> bool:
        return any(
            thing is each for each in (*self.tensors, *(container for container, _ in self._containers))
        )

    def written(self, stepped: Container[int]) -> bool:
        """Whether any has changed, other than those that an optimizer has `stepped`."""
        return any(
            tensor._version != version and id(tensor) not in stepped
            for tensor, (version, _) in zip(self._watched, self._marks, strict=True)
        )

    def restore(self, stepped: Container[int]) -> None:
        for container, items in self._containers:
            if not _trees.holds(container, items):
                _trees.refill(container, items)
        if self.written(stepped) or self._backups is not None:
            if self._backups is None:
                raise UsageError(
                    "oom_guard needs to run this function again, but it has changed one of its tensor arguments in "
                    "place. Write x = x * 2 for x *= 2 or x.mul_(2), or clone() the argument first."
                )
            for tensor, backup in zip(self._watched, self._backups, strict=True):
                if id(tensor) not in stepped:
                    tensor.data.copy_(backup)
        for tensor, (_, needed_grad) in zip(self._watched, self._marks, strict=True):
            if tensor.is_leaf and tensor.requires_grad and not needed_grad:  # a gradient penalty's doing
                tensor.requires_grad, tensor.grad = False, None
