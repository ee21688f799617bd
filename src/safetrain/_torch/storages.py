"""What the memory guard needs to know of tensors' storages, and of who may hold a pointer into one."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter
from torch.utils import dlpack

from safetrain._patch import Patch
from safetrain._torch import modes
from safetrain._torch.calls import is_dense

_native: Any = torch._C
_use_count, _newest_node = _native._storage_Use_Count, _native._autograd._get_sequence_nr
_VIEWS = _native.DispatchKey.ADInplaceOrView

backward_number: Callable[[], int] = _native._current_graph_task_id
"""That of the backward pass that is running on this thread, or -1."""


def holders_of(storage: UntypedStorage) -> int:
    """How many tensors share this storage."""
    return _use_count(storage._cdata) - 1  # `storage` itself is one more


def alias(tensor: Tensor) -> Tensor:
    """`detach`, unseen by any mode. It shares the tensor's version, also when a mode's handler asks for it."""
    with modes.without_dispatch(), _native._SetExcludeDispatchKeyGuard(_VIEWS, False):
        return tensor.detach()


def view_of(storage: UntypedStorage, dtype: torch.dtype = torch.uint8, *layout: Any) -> Tensor:
    """A tensor over the storage. `layout` is an offset, a shape and strides, or nothing for all its bytes."""
    with modes.without_dispatch(), _native.DisableTorchFunction():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def may_be_own_output(tensor: Tensor) -> bool:
    """Whether the node that is saving this tensor may be the one that made it."""
    node: Any = tensor.grad_fn
    return node is not None and (
        node._sequence_nr() == _newest_node() - 1 or isinstance(node, BackwardCFunction)
    )


CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")


def swap(storage: UntypedStorage, other: UntypedStorage) -> None:
    """Exchange their memory. Every tensor over either storage follows."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def over(address: int, size: int, device: torch.device) -> UntypedStorage:
    """A storage of this device over bytes that it doesn't own."""
    return _native._construct_storage_from_data_pointer(address, device, size)


def in_custom_function() -> bool:
    """Whether this is the forward or the backward of a `torch.autograd.Function`, a compiled one included."""
    if backward_number() != -1 and isinstance(_native._current_autograd_node(), BackwardCFunction):
        return True
    return not _native._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _upwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = dict(given := frame.f_locals)
    # Before Python 3.13 a function's frame keeps the dict that it gave out, and with it every value in it. That dict is
    # also what `locals()` returns, so it is emptied only if nobody holds it but the frame, `given` and the count.
    if (
        frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and sys.version_info < (3, 13)
        and sys.getrefcount(given) <= 3
    ):
        given.clear()
    return variables


def _storages_in(frames: list[FrameType]) -> set[int]:
    """Only variables and short lists are looked at. Anything deeper may be a whole data set, or contain itself."""
    values = [value for frame in frames for value in variables_of(frame).values()]
    values += [item for each in values if type(each) in (tuple, list) and len(each) <= 1000 for item in each]
    return {
        id(each.untyped_storage()) for each in values if issubclass(type(each), Tensor) and is_dense(each)
    }


def given_to_custom_function() -> set[int] | None:
    """The ids of the storages that a hand-written Function is working on, or None if none is running."""
    if not in_custom_function():
        return None
    frames = list(_upwards(sys._getframe(1)))
    for depth, frame in enumerate(frames):
        if frame.f_globals.get("__name__") == "torch.autograd.function" and "apply" in frame.f_code.co_name:
            variables = variables_of(frame)
            kind = variables["cls"] if "cls" in variables else variables["self"]._forward_cls
            if not kind.__module__.startswith("torch._functorch"):  # A compiled graph keeps no pointers.
                inside = frames[: depth + 1]
                return _storages_in(
                    [f for f in inside if not f.f_globals["__name__"].startswith("safetrain.")]
                )
    return None


def used_by_other_threads(home: int) -> set[int]:
    """The ids of the storages in the variables of the function that each other thread is in."""
    ours = home, threading.get_ident()
    return _storages_in([frame for thread, frame in sys._current_frames().items() if thread not in ours])


def pointer_patches(before: Callable[[Tensor], None]) -> list[Patch]:
    """Patches that call `before` when Python code takes a tensor's address, which no dispatch mode sees."""

    def patched(owner: object, name: str) -> Patch:
        @functools.wraps(getattr(owner, name))
        @modes.uncompiled
        def export(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not modes.THREAD.in_inductor_graph and type(tensor) in (Tensor, Parameter):
                before(tensor)
            return patch.original(tensor, *args, **kwargs)

        patch = Patch(owner, name, export)
        return patch

    return [
        *(patched(Tensor, name) for name in ("data_ptr", "numpy", "__dlpack__")),
        patched(dlpack, "to_dlpack"),
    ]
