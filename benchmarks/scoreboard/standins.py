"""What stands in for a GPU. Each raises the error that CUDA would, in CUDA's words."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.allocations import Allocations


class SmallMemory(Allocations):
    """Lightning and accelerate know an out-of-memory error by its wording."""

    def _admit(self, result: object, given: object) -> str | None:
        return super()._admit(result, given) and "CUDA out of memory. Tried to allocate more than is free."


class Elsewhere(Tensor):
    """A tensor on a second device, which can be moved here and can't be mixed with tensors that are here."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    content: Tensor

    def __new__(cls, content: Tensor) -> Any:
        self = cls._make_wrapper_subclass(
            cls, content.shape, dtype=content.dtype, device=torch.device("meta")
        )
        self.content = content
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].content)
        if func is torch.ops.aten._to_copy.default:
            return func(args[0].content, **kwargs)
        raise RuntimeError("Expected all tensors to be on the same device, but found at least two devices")


class Cudnn(TorchFunctionMode):
    """Refuses the backward pass of a GRU kernel that was called with train=False."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.gru and not args[6] and result[0].requires_grad:
            result[0].register_hook(lambda _: fail("cudnn RNN backward can only be called in training mode"))
        return result


def fail(message: str) -> NoReturn:
    raise RuntimeError(message)


def write_extension(path: Path, architecture: int) -> Path:
    """A fat binary whose one entry is PTX for that architecture."""
    entry = struct.pack("<HHIQ12xI32x", 1, 0x101, 64, 8, architecture) + b".version"
    path.write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry)
    return path
