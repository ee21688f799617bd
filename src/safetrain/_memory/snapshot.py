"""What running a step changes besides its weights: buffers, random generators and `state=` objects."""

from __future__ import annotations

import copy
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safetrain._memory import trees
from safetrain._memory.scope import TrackedState
from safetrain._memory.torch_calls import is_dense
from safetrain._step.gradients import gather
from safetrain._torch import foreach

Fallback = Callable[[Tensor], Tensor | None]

_PLAIN = (Tensor, nn.Parameter)


class Copies:
    """Tensors' values. This is made on every step, so plain ones are copied with one call for each dtype."""

    __slots__ = ("_groups", "_others", "_values", "on_host", "tensors")

    def __init__(self, tensors: Sequence[Any], *, to_host: bool = False) -> None:
        self.tensors, self.on_host = list(tensors), to_host
        self._others: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] | None = None
        self._groups: list[tuple[Tensor, list[Tensor], list[torch.Size]]] = []
        alike: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            if type(tensor) in _PLAIN and tensor.layout is torch.strided and not to_host:
                alike.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            elif tensor is not None and not is_lazy(tensor):
                self._others[id(tensor)] = tensor.detach().to("cpu" if to_host else tensor.device, copy=True)
        for group in alike.values():
            with torch.no_grad():
                flat = foreach.flatten(group) if len(group) > 1 else group[0].flatten().clone()
            self._groups.append((flat, group, [tensor.shape for tensor in group]))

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

    __slots__ = ("_phase", "_scope", "_slots", "_state", "random")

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
        [t.isfinite().all() for t in trees.tensors(side) if is_dense(t) and not t.is_meta]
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
    return copy.deepcopy(state, {id(tensor): tensor.detach().clone() for tensor in trees.tensors(state)})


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

    __slots__ = ("_scope", "_trainable", "_training")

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
