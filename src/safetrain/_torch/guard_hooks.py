"""The private torch APIs under the mode, device and range guards."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.dropout import _DropoutNd as DropoutBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils import _pytree as pytree
from torch.utils._contextlib import context_decorator

__all__ = ["DropoutBase", "NormBase", "OptimizedModule", "context_decorator"]

F = TypeVar("F", bound=Callable[..., Any])

# torch numbers its hooks upwards from 0. A fixed key spares compiled code a recompile at every entry.
_KEY = -0x5AFE


def _tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_always_called,
    )


def _reduce_without_ours(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in table.items() if item[0] != _KEY])


def add_hooks(module: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Hook both ends of a module's call, errors included. Pickles and deep copies don't get the hooks.

    They are called as `before(module, args, kwargs)` and `after(module, args, output)`.
    """
    for table, value in zip(_tables(module), (before, True, after, True), strict=True):
        table[_KEY] = value
        vars(table)["__reduce_ex__"] = partial(_reduce_without_ours, table)
    # Old-style spectral norm reads the mode in a pre-hook of its own.
    module._forward_pre_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]


def remove_hooks(module: nn.Module) -> None:
    for table in _tables(module):
        table.pop(_KEY, None)
        vars(table).pop("__reduce_ex__", None)


def never_compile_alone(function: F) -> F:
    """torch.compile may trace through this function, but won't compile it as a frame of its own.

    After a graph break it would. For a `__torch_function__`, it then reuses one call's code for another call.
    """
    skip_code(function.__code__)
    return function


def tensors_among(arguments: object) -> list[Tensor]:
    """The tensors in a torch call's nested arguments. torch.compile can trace this."""
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def with_tensor_replaced(arguments: Any, old: Tensor, new: Tensor) -> Any:
    """A copy of a torch call's nested arguments. torch.compile can trace this."""
    return pytree.tree_map(lambda leaf: new if isinstance(leaf, Tensor) and leaf is old else leaf, arguments)


def current_function_mode() -> object:
    """The `TorchFunctionMode` on top of this thread's stack, or None."""
    return torch.overrides._get_current_function_mode()


def identity(module: nn.Module) -> int:
    """A key that a module shares with its DataParallel replicas, and with nothing else."""
    return id(module._forward_hooks)


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children`, several times faster. A child that is registered twice comes twice."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def spectral_norm_of(module: nn.Module) -> nn.Module | None:
    """The module whose flag decides whether this layer's spectral norm, of either style, iterates."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            return module
    # A TorchScript module's table has no `get`.
    if (
        "parametrizations" in module._modules
        and (by_tensor := module._modules["parametrizations"]) is not None
    ):
        for chain in by_tensor._modules.values():
            for part in chain._modules.values() if chain is not None else ():
                if isinstance(part, _SpectralNorm):
                    return part
    return None


def is_spectral_norm(module: nn.Module) -> bool:
    return isinstance(module, _SpectralNorm)


def every_module(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """As `modules()` for each, several times faster."""
    found: list[Any] = list(roots)
    seen = set()
    for module in found:
        if module is not None and (inner := module._modules) and id(module) not in seen:
            seen.add(id(module))
            found += inner.values()
    return [module for module in found if module is not None]


def every_parameter(roots: Sequence[nn.Module]) -> list[Tensor]:
    """As `parameters()` for each, but it runs no method that a user's class may have replaced."""
    return [p for module in every_module(roots) for _, p in module._parameters.items() if p is not None]


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """As `named_buffers(recurse=False)`, several times faster."""
    return [(name, buffer) for name, buffer in module._buffers.items() if buffer is not None]


def is_initialised(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run. The garbage collector also lists modules that are still being built."""
    return "_modules" in vars(module)


def backward_id() -> int | None:
    """The number of the backward pass that is running on this thread, if one is."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(action: Callable[[], None]) -> None:
    """Call `action` when the backward pass that is running on this thread has ended well."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def saved_tensors_are_hooked() -> bool:
    """Whether a checkpoint, or something like one, is taking what this forward pass saves."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("Only a question."):
            return False
    except RuntimeError:
        return True


def backward_names_inputs() -> bool:
    """Whether the running backward pass was told which tensors it is for."""
    return not torch.autograd._is_checkpoint_valid()


def will_accumulate(parameter: Tensor) -> bool:
    """Whether the running backward pass adds to this parameter's `.grad`."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch.autograd.grad refuses the question, and accumulates nothing.
        return False


def lasting_node(tensor: Tensor) -> Node | None:
    """A node that a gradient for `tensor` runs, even if the tensor is a view that is later changed in place."""
    base = tensor._base
    return tensor.grad_fn if base is None or base.grad_fn is None else base.grad_fn


def readable(tensor: Tensor) -> Tensor | None:
    """The tensor's values, outside autograd and `torch.func`, or None if they can't be read now."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if tensor.is_meta or tensor.is_nested or isinstance(tensor, FakeTensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return tensor.detach()


def outside_transforms() -> Any:
    """A context in which `vmap` and `grad` don't wrap the results of calls again."""
    return torch._C._DisableFuncTorch()
