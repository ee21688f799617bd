"""`device_guard`'s rules: judges whether a torch call's operands may be on the devices that they are on."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from safetrain._errors import DeviceError
from safetrain._guards.base import at_user_line, call_name
from safetrain._guards.cat import Operand, goes_anywhere, home_device, listing, tensors_in
from safetrain._threads import frames
from safetrain._torch.calls import constant

# Calls that are meant to take tensors from several devices.
_CROSSING = re.compile(
    r"to|copy_?|type_as|tensor|as_tensor|asarray|module_load|set_|__set__|__deepcopy__|new|new_\w+|\w+_like"
    r"|(view|expand|reshape|resize)_as_?|is_same_size|is_set_to|result_type|sparse_\w+_tensor"  # metadata only
    r"|backward|grad|broadcast_tensors|atleast_\dd"  # each tensor is taken alone
    r"|pad_sequence|(slice|select|diagonal|as_strided)_scatter|__setstate__"  # these copy across
    r"|ctc_loss|tensor_split|tensordot"  # lengths and positions may stay on the CPU
    r"|_(?!_)\w+"  # torch's own private calls, such as _foreach_add_ and _pack_padded_sequence
)
_JOINING = frozenset(
    {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "row_stack", "column_stack"}
)
_INDEXING = frozenset({"__getitem__", "__setitem__", "index", "index_put", "index_put_"})
_RECURRENT = frozenset({"gru", "lstm", "rnn_tanh", "rnn_relu"})
_ARITHMETIC = re.compile(r"(__[ri]?)?(add|sub|mul|div|truediv|floordiv|pow|eq|ne|lt|le|gt|ge)_{0,2}")
_SIZED = frozenset(
    {"view", "reshape", "expand", "repeat", "narrow", "select", "split", "topk", "roll", "pad"}
)
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__")


@constant
def never_mixes(func: Callable[..., Any]) -> bool:
    """Whether this call needs all its tensors, bar the 0-dim ones, on one device."""
    return not _may_cross(func) and call_name(func) not in _INDEXING | _RECURRENT | _SIZED


def _may_cross(func: Callable[..., Any]) -> bool:
    return _CROSSING.fullmatch(call_name(func)) is not None or not _is_torchs(func)


def call_operands(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Operand]:
    """A call's tensors, by the names of its arguments where Python knows them."""
    names = list(func.__code__.co_varnames[: func.__code__.co_argcount]) if inspect.isfunction(func) else []
    if call_name(func) in _JOINING:
        names = ["tensors"]
    names += [f"argument {position + 1}" for position in range(len(names), len(args))]
    named = [*zip(names, args, strict=False), *kwargs.items()]
    return [operand for name, value in named for operand in tensors_in(value, name)]


def device_fault(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DeviceError | None:
    """The finding for a call that mixes devices and may not. Where only torch can tell, there is none."""
    name = call_name(func)
    if _may_cross(func):
        return None
    operands = call_operands(func, args, kwargs)
    bound = _bound_together(name, [tensor for _, tensor in operands], args, kwargs)
    if len({tensor.device for tensor in bound}) < 2:
        return None
    layer, own = _running_layer()
    # Inputs follow a layer's weights, unless those are what was left on the CPU.
    moved = [tensor for tensor in bound if tensor.device.type != "cpu"]
    weights = [tensor for tensor in bound if id(tensor) in own]
    home = home_device(
        [tensor for tensor in weights if tensor.device.type != "cpu"] or (moved if weights else bound)
    )
    operands = [(own.get(id(tensor), label), tensor) for label, tensor in operands]
    strays = {id(tensor) for tensor in bound if tensor.device != home}
    odd = [row for row, (_, tensor) in enumerate(operands) if id(tensor) in strays]
    label, tensor = operands[odd[0]]
    advice = f'Create {label} with device="{home}", or move it with .to("{home}").'
    if id(tensor) in own:
        advice = (
            f'Move the layer with .to("{home}"). safetrain.check_devices(model) lists all that stayed behind.'
        )
    return DeviceError._with_fix(
        f"{'indexing' if name in _INDEXING else name}{layer and ' in ' + layer} got tensors on different devices, "
        f"{at_user_line()}:\n"
        f"{listing(operands, odd, f'not on {home}')}",
        advice,
        layer or None,
    )


def _is_torchs(func: Callable[..., Any]) -> bool:
    """Extensions and collectives have their own rules about devices."""
    module = getattr(func, "__module__", None) or "torch"
    if module.startswith(("torch._ops", "torch.ops")):
        return str(func).startswith("aten.")
    return module.partition(".")[0] == "torch" and not module.startswith("torch.distributed")


def _bound_together(
    name: str, tensors: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """Those of a call's tensors that certainly have to share a device."""
    if name in _JOINING or not tensors:
        return tensors
    if name in _INDEXING:
        # Indices may be on the CPU, and an assigned value is often copied across.
        indices = tensors_in(args[1] if len(args) > 1 else kwargs.get("indices"))
        return [tensors[0], *(index for _, index in indices if index.device.type != "cpu" and index.dim())]
    if name in _RECURRENT:  # A packed sequence's batch sizes belong on the CPU.
        return [tensor for tensor in tensors if tensor.is_floating_point()]
    written = [tensor for _, tensor in tensors_in(kwargs.get("out"))]
    if _IN_PLACE.fullmatch(name):
        if name == "fill_":
            return []
        written.append(tensors[0])
    # On any device, one integer may stand for a size or a position, and one float for a scalar argument.
    return [
        tensor
        for tensor in tensors
        if any(tensor is target for target in written)
        or not (goes_anywhere(tensor) or _may_be_number(name, tensor, tensor is tensors[0]))
    ]


def _may_be_number(name: str, tensor: Tensor, leads: bool) -> bool:
    """Whether torch might read this tensor as a Python number, as in `x.view(n)` or `x.masked_fill(m, v)`."""
    if leads or _ARITHMETIC.fullmatch(name):
        return False
    return tensor.dim() == 0 or (name in _SIZED and tensor.numel() == 1)


def _running_layer() -> tuple[str, dict[int, str]]:
    """Names the innermost running module, and its parameters and buffers by their ids."""
    running = [
        frame.f_locals["self"]
        for frame in frames()
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module)
    ]
    if not running:
        return "", {}
    layer, kind = running[0], type(running[0]).__name__
    path = next((name for name, module in running[-1].named_modules() if module is layer), "")
    label = f"{type(running[-1]).__name__}.{path} ({kind})" if path else kind
    own = {id(tensor): name for name, tensor in (*layer.named_parameters(), *layer.named_buffers())}
    return label, own
