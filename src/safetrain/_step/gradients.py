"""Arithmetic on sets of gradients: dense or sparse, real or complex, sharded or on several devices."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from safetrain._step.optimizers import OptimizerRecord
from safetrain._step.report import StepReport
from safetrain._step.updates import Turn, Update
from safetrain._torch import shortcuts

Gradients: TypeAlias = dict[int, Tensor]  # by parameter id

_IS_CPU, _IS_SPARSE, _BYTES = map(operator.attrgetter, ("is_cpu", "is_sparse", "nbytes"))
_PLAIN = frozenset({Tensor})
_NARROW = (torch.float16, torch.bfloat16)
_SMALL = 2**16  # values. Copying this many takes a CPU about as long as launching ten kernels.


def add(total: Gradients, more: Mapping[int, Tensor], *, borrowed: bool = False) -> None:
    """Add `more` to `total` in place. `borrowed` tensors are left as they are, and not kept."""
    for key, gradient in more.items():
        held = total.get(key)
        if held is None:
            total[key] = gradient.clone() if borrowed else gradient
        elif held.is_sparse:
            total[key] = gradient + held
        else:
            held.add_(gradient)


def _are_plain(gradients: list[Tensor]) -> bool:
    """Whether none is sparse or sharded. This and its callers run for every parameter, so they loop in C."""
    return _PLAIN.issuperset(map(type, gradients)) and not any(map(_IS_SPARSE, gradients))


def separate(gradients: Gradients) -> None:
    """Make the gradients safe to change in place. torch can give two parameters one, as in `a[None] + b[None]`."""
    values = list(gradients.values())
    if _are_plain(values):
        starts = list(map(Tensor.data_ptr, values))
        ends = sorted(map(operator.add, starts, map(_BYTES, values)))
        if all(map(operator.le, ends, sorted(starts)[1:])):
            return
    spans = []
    for key, gradient in gradients.items():
        if gradient.is_sparse:
            gradients[key] = gradient.clone()
        elif type(gradient) is Tensor:
            spans.append((gradient.data_ptr(), gradient.nbytes, key))
    taken = 0
    for start, size, key in sorted(spans):
        if start < taken:
            gradients[key] = gradients[key].clone()
        else:
            taken = start + size


def copy(gradients: Gradients) -> None:
    """Replace each gradient by a copy, one at a time so that the peak hardly rises."""
    for key, gradient in gradients.items():
        gradients[key] = gradient.clone()


def _grouped(gradients: Iterable[Tensor]) -> list[list[Tensor]]:
    """Dense tensors with the gradients' values, in lists that one kernel can take."""
    groups: dict[object, list[Tensor]] = {}
    for gradient in gradients:
        dense = gradient.values() if gradient.is_sparse else gradient
        mesh = None if type(dense) is Tensor else getattr(dense, "device_mesh", None)
        groups.setdefault((dense.device, dense.dtype, mesh), []).append(dense)
    return list(groups.values())


def coalesce(gradients: Gradients) -> bool:
    """Sum the repeated rows of sparse gradients, as `norm` and `scale` need. Says whether there are any."""
    if not any(map(_IS_SPARSE, gradients.values())):
        return False
    for key, gradient in gradients.items():
        if gradient.is_sparse:
            gradients[key] = gradient.coalesce()
    return True


def scale(gradients: Gradients, factor: Tensor | float) -> None:
    for group in _grouped(gradients.values()):
        parts = [local(gradient) for gradient in group]
        shortcuts.multiply_(
            parts, _to_device(factor, parts[0].device) if isinstance(factor, Tensor) else factor
        )


def _to_device(scalar: Tensor, device: torch.device) -> Tensor:
    """A copy to an accelerator needn't be waited for. One to the host must, or it is read before it is there."""
    return scalar.to(device, non_blocking=device.type != "cpu")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. It may be offloaded too, and NCCL takes nothing from the host."""
    return (
        tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "device_mesh") else tensor
    )


def _is_small(gradients: list[Tensor]) -> bool:
    """A CPU takes the norms of a list one by one, so for few values it is quicker to join them first."""
    return (
        all(map(_IS_CPU, gradients))
        and _are_plain(gradients)
        and 0 < sum(map(Tensor.numel, gradients)) <= _SMALL
    )


def norm(gradients: Gradients) -> Tensor:
    """The 2-norm of all the values, in at least single precision."""
    values = list(gradients.values())
    if _is_small(values):
        flat = torch.cat(list(map(torch.flatten, values)))
        return torch.linalg.vector_norm(flat.float() if flat.dtype in _NARROW else flat)
    parts = []
    for group in _grouped(values):
        first = group[0]
        wide = torch.float32 if first.dtype in _NARROW else None
        part = torch.linalg.vector_norm(torch.stack(shortcuts.norms(group, dtype=wide)))
        parts.append(whole(part))
    return joint_norm(parts) if parts else torch.zeros(())


def largest(gradients: Gradients) -> Tensor:
    """The largest magnitude among this rank's values."""
    parts = (local(gradient) for group in _grouped(gradients.values()) for gradient in group)
    return gather([part.abs().amax().float() for part in parts if part.numel()] or [torch.zeros(())]).amax()


def wide_norm(gradients: Gradients) -> Tensor:
    """`norm` for finite values whose squares overflow."""
    shrink = 2.0**-80  # The largest float32, 2**128, then has a square of 2**96, and billions can be summed.
    return norm({key: (gradient * shrink) for key, gradient in gradients.items()}) / shrink


def joint_norm(norms: Sequence[Tensor]) -> Tensor:
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(gather(norms))


def fetch(scalars: Sequence[Tensor]) -> list[float]:
    """Their values, in one wait for the device."""
    if all(map(_IS_CPU, scalars)):
        return list(map(Tensor.item, scalars))
    return gather(scalars).tolist()


def gather(scalars: Sequence[Tensor]) -> Tensor:
    """One vector, on an accelerator if any of them is."""
    if len(set(map(Tensor.get_device, scalars))) > 1:
        device = next(scalar.device for scalar in scalars if scalar.device.type != "cpu")
        scalars = [_to_device(scalar, device) for scalar in scalars]
    return torch.stack(list(scalars))


class GradientSum:
    """A phase's losses and gradients, added up over its updates and over the pieces of a batch."""

    __slots__ = ("gradients", "report", "turns")

    def __init__(self) -> None:
        self.report = StepReport({}, {})
        """The losses and their terms."""
        self.turns: dict[str, Turn] = {}
        self.gradients: dict[OptimizerRecord, Gradients] = {}
        """Unscaled, for each optimizer that some loss named."""

    def add(self, update: Update, found: Gradients) -> None:
        if len(update.adapters) == 1:
            self._add(update.adapters[0].record, found)
            return
        for adapter in update.adapters:
            self._add(adapter.record, {key: found[key] for key in adapter.parameters if key in found})

    def take(self, update: Update) -> Gradients:
        """Hand over this update's sum so far, and forget it."""
        sums = [self.gradients.get(adapter.record, {}) for adapter in update.adapters]
        taken = {key: gradient for found in sums for key, gradient in found.items()}
        for found in sums:
            found.clear()
        return taken

    def _add(self, record: OptimizerRecord, found: Gradients) -> None:
        if record in self.gradients:
            add(self.gradients[record], found)
        else:
            self.gradients[record] = found
