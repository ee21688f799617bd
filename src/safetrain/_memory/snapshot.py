"""What running a step changes besides its weights: buffers, random generators and `state=` objects."""

from __future__ import annotations

import copy
import itertools
import random
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safetrain._internals import foreach
from safetrain._memory import trees
from safetrain._memory.running import SPECTRAL, Frozen, Running
from safetrain._memory.torch_calls import is_dense
from safetrain._step.gradients import gather

_PLAIN = (Tensor, nn.Parameter)


class Scope:
    """Everything that a guarded call can see and put back."""

    def __init__(
        self, modules: Sequence[nn.Module], state: Sequence[Any], batch: Sequence[Tensor], running: Running
    ) -> None:
        self.layers = _layers(modules)
        self.parameters: dict[int, Tensor] = {
            id(p): p for layer in self.layers for p in layer._parameters.values() if p is not None
        }
        self.parameters.update((id(t), t) for t in batch if t.requires_grad and t.is_leaf)  # a latent, say
        self.stepped: set[int] = set()
        """The ids of the tensors that an optimizer has stepped in this call. They are never put back."""
        self.state = state
        places = dict.fromkeys(tensor.device for tensor in (*self.parameters.values(), *batch))
        self.accelerators = [device for device in places if device.type not in ("cpu", "meta")]
        self.device = self.accelerators[0] if self.accelerators else torch.device("cpu")
        self.slots: list[tuple[dict[str, Any], str]] = [
            (layer._buffers, name) for layer in self.layers for name, _ in layer._buffers.items()
        ]
        self.frozen: list[Frozen] = [
            (layer, name, parameter)
            for layer in self.layers
            for name, parameter in layer._parameters.items()
            if parameter is not None and not parameter.requires_grad
        ]
        self.slots += [(layer._parameters, name) for layer, name, _ in running.to_copy(self.frozen)]

    def buffers(self) -> list[Tensor | None]:
        """What each slot holds now. TorchScript's tables have no `get`."""
        return [holder[name] if name in holder else None for holder, name in self.slots]  # noqa: SIM401


def _layers(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """As `Module.modules()`, which is several times slower since it builds each name."""
    found = list(dict.fromkeys(modules))
    seen = set(map(id, found))
    for layer in found:
        for child in layer._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


class _Copies:
    """Tensors' values. This is made on every step, so plain ones are copied with one call for each dtype."""

    __slots__ = ("_groups", "_others", "_values", "tensors")

    def __init__(self, tensors: list[Tensor | None]) -> None:
        self.tensors = tensors
        self._others: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] | None = None
        alike: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            if (
                tensor is not None
                and type(tensor) in _PLAIN
                and tensor.layout is torch.strided
                and not tensor.requires_grad
            ):
                alike.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            elif tensor is not None and not is_lazy(tensor):
                self._others[id(tensor)] = tensor.detach().clone()
        self._groups = [
            (
                foreach.flatten(group) if len(group) > 1 else group[0].flatten().clone(),
                group,
                [t.shape for t in group],
            )
            for group in alike.values()
        ]

    def value_of(self, tensor: Tensor | None) -> Tensor | None:
        if self._values is None:
            self._values = dict(self._others)
            for flat, group, shapes in self._groups:
                parts = flat.split([shape.numel() for shape in shapes])
                self._values.update((id(t), p.view(s)) for t, p, s in zip(group, parts, shapes, strict=True))
        return self._values.get(id(tensor))


class Snapshot:
    __slots__ = ("_buffers", "_random", "_scope", "_state")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._buffers = _Copies(scope.buffers())
        self._state = [None if isinstance(s, torch.Generator) else _copy(s.state_dict()) for s in scope.state]
        self._random = _Random(scope)

    def restore(self, *, spectral_from: Snapshot | None = None, random: bool = True) -> None:
        """Graphs that are waiting for their backward pass stay valid: no tensor's version changes."""
        for index, (_, name) in enumerate(self._scope.slots):
            (spectral_from if spectral_from is not None and SPECTRAL.search(name) else self)._put_back(index)
        for thing, state in zip(self._scope.state, self._state, strict=True):
            if not isinstance(thing, torch.Generator):
                thing.load_state_dict(_copy(state))
        if random:
            self._random.restore()

    def _put_back(self, index: int) -> None:
        (holder, name), tensor = self._scope.slots[index], self._buffers.tensors[index]
        if id(tensor) in self._scope.stepped:
            return
        holder[name] = tensor
        if tensor is None or (value := self._buffers.value_of(tensor)) is None:
            return
        if (tensor.shape, tensor.dtype, tensor.device) == (value.shape, value.dtype, value.device):
            with torch.inference_mode(tensor.is_inference()):
                _overwrite(tensor.data, value)
        else:
            tensor.data = value.clone()

    def heal(self) -> None:
        """Put back only what was finite then and no longer is. A norm layer's statistics go back together."""
        slots = self._scope.slots
        kept = [index for index, then in enumerate(self._buffers.tensors) if then is not None]
        now, then = self._scope.buffers(), self._buffers
        things = [
            (thing, state)
            for thing, state in zip(self._scope.state, self._state, strict=True)
            if not isinstance(thing, torch.Generator)
        ]
        pairs = [(then.value_of(then.tensors[index]), now[index]) for index in kept]
        verdicts = _turned_nonfinite(pairs + [(state, thing.state_dict()) for thing, state in things])
        spoilt = set(itertools.compress(kept, verdicts))
        norms = {id(slots[index][0]) for index in spoilt if "num_batches_tracked" in slots[index][0]}
        for index, (holder, _) in enumerate(slots):
            if index in spoilt or id(holder) in norms:
                self._put_back(index)
        for thing, state in itertools.compress(things, verdicts[len(kept) :]):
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

    def __init__(self, scope: Scope) -> None:
        generators = [torch.default_generator, *(s for s in scope.state if isinstance(s, torch.Generator))]
        self._states: list[tuple[Any, ...]] = [(each.set_state, each.get_state()) for each in generators]
        self._states.append((random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            self._states.append((numpy.set_state, numpy.get_state(legacy=False)))
        for device in scope.accelerators:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                self._states.append((backend.set_rng_state, backend.get_rng_state(device), device))

    def restore(self) -> None:
        for setter, *arguments in self._states:
            setter(*arguments)


class Switches:
    """The flags that a step may flip and flip back, and would leave flipped if it failed in between."""

    __slots__ = ("_scope", "_trainable", "_training")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._training = [getattr(layer, "training", None) for layer in scope.layers]
        self._trainable = [parameter.requires_grad for parameter in scope.parameters.values()]

    def restore(self) -> None:
        for layer, training in zip(self._scope.layers, self._training, strict=True):
            if training is not None:  # a frozen script module has no flag
                layer.training = training
        for parameter, trainable in zip(self._scope.parameters.values(), self._trainable, strict=True):
            if parameter.requires_grad != trainable:
                parameter.requires_grad = trainable


class HeldGradients:
    """The `.grad` of a function that calls backward itself. With gan_step there is none to copy."""

    __slots__ = ("_parameters", "_values", "_versions")

    def __init__(self, scope: Scope) -> None:
        self._parameters = scope.parameters
        held = {key: p.grad for key, p in scope.parameters.items() if p.is_leaf and p.grad is not None}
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
