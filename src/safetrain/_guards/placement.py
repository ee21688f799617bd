"""Checks, before training, that modules, optimizers and batches are where they belong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain._errors import DeviceError, UsageError
from safetrain._guards.cat import (
    MAX_ROWS,
    Operand,
    goes_anywhere,
    home_device,
    listing,
    tensors_in,
)
from safetrain._trees import named_leaves

Device = torch.device | str | int

# What every module has, and the RNNs' cache of their own weights.
_TORCHS_OWN = frozenset({"_modules", "_parameters", "_buffers", "_flat_weights"})


def check_devices(*things: object, devices: Device | Iterable[Device] | None = None) -> None:
    """Raise `DeviceError` unless these modules, optimizers and batches are ready to train together.

    It finds stray parameters, buffers, batch tensors and optimizer state, layers kept in a plain list or dict,
    and optimizers that hold parameters that the modules don't. It reads no values, so it never waits for a device.

    Example:
        After building or resuming::

            check_devices(G, D, opt_g, opt_d, next(iter(loader)))  # DeviceError: 2 of 40 tensors are not on cuda:0

    Args:
        things: Modules, optimizers and batches, in any nesting.
        devices: Where a model that is split on purpose may be.
    """
    if faults := placement_faults(things, devices):
        raise DeviceError("\n\n".join(map(str, faults)))


@dataclass
class _Things:
    modules: list[tuple[str, nn.Module]] = field(default_factory=list)
    optimizers: list[tuple[str, Optimizer]] = field(default_factory=list)
    weights: list[Operand] = field(default_factory=list)
    batch: list[Operand] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)  # of the weights and batch tensors, by id


def placement_faults(
    things: Sequence[object], devices: Device | Iterable[Device] | None = None
) -> list[DeviceError]:
    """One finding for each kind of fault in each thing."""
    allowed, found = _declared(devices), _sort(things)
    messages = [*_strays(found, allowed), *_hidden_layers(found)]
    for name, optimizer in found.optimizers:
        messages += _optimizer_faults(name, optimizer, found)
    return [DeviceError._with_fix(*message) for message in messages]


def _declared(devices: Device | Iterable[Device] | None) -> list[torch.device]:
    if devices is None:
        return []
    try:
        listed = [devices] if isinstance(devices, torch.device | str | int) else list(devices)
        if listed:
            return [torch.device(device) for device in listed]
    except (TypeError, RuntimeError):
        pass
    raise UsageError(
        f'check_devices takes devices such as devices=["cuda:0", "cuda:1"], but got {devices!r}.'
    )


def _sort(things: Sequence[object]) -> _Things:
    found = _Things()
    for position, thing in enumerate(things, 1):
        for path, leaf in named_leaves(
            list(thing) if isinstance(thing, Iterator) else thing, f"argument {position}"
        ):
            if isinstance(leaf, nn.Module):
                found.modules.append((path, leaf))
            elif isinstance(leaf, Optimizer):
                found.optimizers.append((f"{type(leaf).__name__} ({path})", leaf))
            elif isinstance(leaf, Tensor):
                found.batch.append((path, leaf))
    if not (found.modules or found.optimizers or found.batch):
        raise UsageError(
            "check_devices got no module, optimizer or tensor. Call it as check_devices(G, D, opt_g, opt_d, batch)."
        )
    kinds = [type(module).__name__ for _, module in found.modules]
    found.modules = [
        (kind if kinds.count(kind) == 1 else f"{kind} ({path})", module)
        for kind, (path, module) in zip(kinds, found.modules, strict=True)
    ]
    for name, module in found.modules:
        found.weights += [*module.named_parameters(name), *module.named_buffers(name)]
    found.names = {id(tensor): name for name, tensor in (*found.batch, *found.weights)}
    return found


def _parameters(name: str, optimizer: Optimizer, found: _Things) -> list[Operand]:
    return [
        (found.names.get(id(parameter), f"{name} group {number} parameter {position}"), parameter)
        for number, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
    ]


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    """A device without an index stands for any of its type."""
    return tensor.device.type == device.type and (
        device.type == "cpu" or device.index in (None, tensor.device.index)
    )


def _strays(found: _Things, allowed: list[torch.device]) -> Iterator[tuple[str, str]]:
    weights = found.weights or [item for entry in found.optimizers for item in _parameters(*entry, found)]
    operands = [(name, tensor) for name, tensor in (*weights, *found.batch) if not goes_anywhere(tensor)]
    if not operands:
        return
    advice = "Move each model with .to(device) after its last layer is added, and each batch tensor as well."
    if not allowed:
        advice += " If the model is split on purpose, list its devices: check_devices(..., devices=[...])."
    homes = allowed or [home_device(tensor for _, tensor in weights or operands)]
    where = " or ".join(map(str, homes))
    odd = {row for row, (_, tensor) in enumerate(operands) if not any(_is_on(tensor, home) for home in homes)}
    if odd:
        shown = [operands[row] for row in sorted(odd)]
        yield (
            f"{len(odd)} of {len(operands)} tensors {_is(len(odd))} not on {where}:\n{listing(shown)}",
            advice,
        )
        return
    # However a model is split, one layer can't be.
    for root, module in found.modules:
        for name, layer in module.named_modules(prefix=root):
            own = [*layer.named_parameters(name, recurse=False), *layer.named_buffers(name, recurse=False)]
            spread = {tensor.device for _, tensor in own if not goes_anywhere(tensor)}
            if len(spread) > 1 and next(layer.children(), None) is None:
                yield (
                    f"The layer {name} is on several devices:\n{listing(own)}",
                    "Move it whole, with .to(device).",
                )


def _is(count: int) -> str:
    return "is" if count == 1 else "are"


def _hidden_layers(found: _Things) -> Iterator[tuple[str, str]]:
    hidden = []
    for root, module in found.modules:
        for name, owner in module.named_modules(prefix=root):
            for attribute, value in vars(owner).items():
                if attribute not in _TORCHS_OWN and isinstance(value, list | tuple | dict | set):
                    hidden += [
                        f"  {path} ({type(leaf).__name__})"
                        for path, leaf in named_leaves(value, f"{name}.{attribute}")
                        if _is_unregistered(leaf, owner, found)
                    ]
    if hidden:
        if len(hidden) > MAX_ROWS:
            hidden[MAX_ROWS:] = [f"  and {len(hidden) - MAX_ROWS} more"]
        yield (
            "These sit in a plain list or dict, where .to(), .parameters() and .state_dict() don't find them, so "
            "they never move, train or get saved:\n" + "\n".join(hidden),
            "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList. If one is hidden on purpose, pass it to "
            "check_devices as well.",
        )


def _is_unregistered(leaf: object, owner: nn.Module, found: _Things) -> bool:
    if isinstance(leaf, nn.Parameter):
        return id(leaf) not in found.names
    # A list is the usual way to point back at a parent without making it a child.
    if not isinstance(leaf, nn.Module) or any(module is owner for module in leaf.modules()):
        return False
    return any(id(tensor) not in found.names for tensor in (*leaf.parameters(), *leaf.buffers()))


def _optimizer_faults(name: str, optimizer: Optimizer, found: _Things) -> Iterator[tuple[str, str]]:
    parameters = _parameters(name, optimizer, found)
    orphans = [(label, parameter) for label, parameter in parameters if id(parameter) not in found.names]
    if orphans and found.modules:
        yield (
            f"{len(orphans)} of the {len(parameters)} parameters of {name} {_is(len(orphans))} in none of these "
            f"modules, so its steps don't train them:\n{listing(orphans)}",
            "Build the optimizer after replacing layers or loading with assign=True. If these belong to "
            "something else, pass that to check_devices as well.",
        )
    # Step counters stay on the CPU by design.
    state = [
        (path, tensor, parameter.device)
        for label, parameter in parameters
        for path, tensor in tensors_in(optimizer.state.get(parameter), f"{label}, state")
        if tensor.device != parameter.device and not (goes_anywhere(tensor) and _is_counter(path, parameter))
    ]
    if state:
        yield (
            f"{name} has state that isn't with its parameters, on {state[0][2]}:\n"
            f"{listing([(path, tensor) for path, tensor, _ in state])}",
            "After moving the model, call optimizer.load_state_dict(optimizer.state_dict()), which moves the state.",
        )


def _is_counter(path: str, parameter: Tensor) -> bool:
    """Beside a 0-dim parameter, the moments are 0-dim too, and only the name tells them from a counter."""
    return parameter.dim() > 0 or path.endswith(("['step']", "['mu_product']"))
