"""Puts a network's buffers back after a skipped step.

A batch with a NaN has written it into BatchNorm's running statistics before gan_step is even called. Training doesn't
read those, so it goes on looking well, while every later checkpoint gives NaN in eval mode. So each good phase copies
the buffers of its optimizers' networks, and a skipped phase goes back to that copy. None of this waits for the device.
"""

from __future__ import annotations

import gc
import itertools
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from safetrain._torch import guard_hooks as internals

# A buffer is copied if it has no more values than this, or than the optimizer's weights. A larger one is nearly always
# data or a constant, and copying it would cost more than the step.
_ALWAYS_COPIED = 1_000_000
_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64})

Place: TypeAlias = tuple[int, str, torch.Size]  # which of the layers, and the buffer's name and shape
Group: TypeAlias = tuple[torch.device, torch.dtype]


@dataclass(frozen=True, slots=True)
class BufferCopy:
    """The layers with buffers in one optimizer's networks, and the last sound values of those buffers."""

    parameter_count: int = 0
    """How many parameters the optimizer had when the layers were looked for."""
    most_values: int = 0
    """The size of the largest buffer that is copied."""
    layers: tuple[weakref.ref[nn.Module], ...] = ()
    """They are held weakly, because a model may own its optimizer, and both must still be freed."""
    values: Mapping[Group, tuple[list[Place], Tensor]] = field(default_factory=dict)
    """Buffers of one device and dtype are joined into one vector, so a copy takes three kernels in all."""

    def following(self, parameters: Mapping[int, Tensor]) -> BufferCopy:
        """This copy, or one with the right layers if the optimizer is new or has gained parameters."""
        if len(parameters) == self.parameter_count:
            return self
        weights = sum(parameter.numel() for parameter in parameters.values() if not is_lazy(parameter))
        layers = tuple(map(weakref.ref, _layers_with_buffers(parameters)))
        new = BufferCopy(len(parameters), max(_ALWAYS_COPIED, weights), layers)
        # A batch that was skipped before this network's first turn may have run through it.
        new.restore(all_statistics=False)
        return new

    def updated(self) -> BufferCopy:
        """A copy of the buffers as they are now. Where one isn't sound, the earlier value stays."""
        if not self.layers:
            return self
        values = {}
        with torch.no_grad():
            for group, buffers in self._buffers().items():
                places, earlier = self.values.get(group, ([], None))
                if earlier is None or places != list(buffers):
                    earlier = torch.cat([each.flatten() for each in self._earlier(group, buffers).values()])
                now = torch.cat(list(map(torch.flatten, buffers.values())))
                values[group] = list(buffers), torch.where(_is_sound(now), now, earlier)
        return replace(self, values=values)

    @torch.no_grad()
    def restore(self, *, all_statistics: bool) -> None:
        """Put back the buffers of each layer in which one isn't sound.

        With `all_statistics`, running statistics go back even if they are finite, since a spike leaves them far off.
        Other finite buffers always stay, because the user may have set them since the copy.
        """
        layers: dict[tuple[int, torch.device], list[tuple[Tensor, Tensor]]] = {}
        for group, buffers in self._buffers().items():
            for place, earlier in self._earlier(group, buffers).items():
                layers.setdefault((place[0], earlier.device), []).append((buffers[place], earlier))
        for (index, _), pairs in layers.items():
            stays = torch.stack([_is_sound(buffer).all() for buffer, _ in pairs]).all()
            if all_statistics and _keeps_statistics(self.layers[index]()):
                stays = torch.zeros_like(stays)
            for buffer, earlier in pairs:
                # A later phase's graph may have saved the buffer, and would refuse a change that torch can see.
                buffer.data.copy_(torch.where(stays, buffer, earlier))

    def _buffers(self) -> dict[Group, dict[Place, Tensor]]:
        """The buffers are looked up each time, since `.to()` and assignments replace them."""
        groups: dict[Group, dict[Place, Tensor]] = {}
        for index, reference in enumerate(self.layers):
            if (layer := reference()) is not None:
                for name, buffer in internals.own_buffers(layer):
                    if _can_be_copied(buffer) and buffer.numel() <= self.most_values:
                        place = index, name, buffer.shape
                        groups.setdefault((buffer.device, buffer.dtype), {})[place] = buffer
        return groups

    def _earlier(self, group: Group, buffers: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
        """The copied value of each of these buffers, or the best that there is for one that has no copy yet."""
        copied: dict[Place, Tensor] = {}
        if group in self.values:
            places, vector = self.values[group]
            parts = vector.split([shape.numel() for _, _, shape in places])
            copied = {place: part.view(place[2]) for place, part in zip(places, parts, strict=True)}
        return {
            place: copied[place] if place in copied else _reset(self.layers[place[0]](), place[1], buffer)
            for place, buffer in buffers.items()
        }


def _can_be_copied(buffer: Tensor) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout is torch.strided and not buffer.is_nested
    return is_plain and buffer.dtype in _DTYPES and buffer.is_contiguous()


def _is_sound(values: Tensor) -> Tensor:
    """NaN and infinity aren't sound. Minus infinity is, because masks hold it on purpose."""
    return values < math.inf


def _keeps_statistics(layer: nn.Module | None) -> bool:
    """Whether each forward pass moves this layer's buffers, as in BatchNorm and both styles of spectral norm."""
    return layer is not None and layer.training and _is_norm(layer)


def _is_norm(layer: nn.Module) -> bool:
    return (
        isinstance(layer, internals.NormBase)
        or internals.is_spectral_norm(layer)
        or internals.spectral_norm_of(layer) is layer
    )


def _reset(layer: nn.Module | None, name: str, buffer: Tensor) -> Tensor:
    """Statistics that were ruined before there was a copy start again, as in a new layer."""
    if layer is None or not _is_norm(layer) or not buffer.is_floating_point():
        return buffer
    unit_vector = max(buffer.numel(), 1) ** -0.5  # for spectral norm
    return torch.where(
        buffer.isfinite(), buffer, {"running_mean": 0.0, "running_var": 1.0}.get(name, unit_vector)
    )


_MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _layers_with_buffers(parameters: Mapping[int, Tensor]) -> list[nn.Module]:
    """The modules around these parameters, and the parts of those that train nothing, if they have buffers.

    A parameter doesn't know its module, so the garbage collector is asked for all modules. That takes about a tenth
    of a second, and is done only when some parameter belongs to none of the modules that are known already.
    """
    wanted = {key for key, parameter in parameters.items() if isinstance(parameter, nn.Parameter)}
    if not wanted.issubset(map(id, internals.every_parameter(list(_MODULES.values())))):
        _MODULES.update({id(module): module for module in _all_modules(wanted)})
    found: list[nn.Module] = []
    for module in list(_MODULES.values()):
        if not wanted.isdisjoint(map(id, internals.every_parameter([module]))):
            untrained = [
                child
                for _, child in internals.children(module)
                if not any(parameter.requires_grad for parameter in internals.every_parameter([child]))
            ]
            found += [module, *internals.every_module(untrained)]
    return list({id(layer): layer for layer in found if internals.own_buffers(layer)}.values())


def _all_modules(parameters: set[int]) -> list[nn.Module]:
    objects = gc.get_objects()
    if gc.get_freeze_count() and parameters.isdisjoint(map(id, objects)):
        # `gc.freeze()` has hidden the networks.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    modules = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    return list(filter(internals.is_initialised, modules))
