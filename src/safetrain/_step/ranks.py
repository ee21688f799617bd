"""Keeps ranks together: they agree on each phase, average its gradients, and fail as one.

DDP's reducer goes wrong when several losses run through one wrapper, so it is disarmed and the averaging is done
here. Every exchange starts with the same small header, which a rank that has failed can send from anywhere.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safetrain._errors import LostGradientError, RankError, SafeTrainError, SafeTrainWarning, UnsupportedError
from safetrain._internals import foreach, parallel
from safetrain._step.gradients import Gradients

# Raised between collectives, where a rank can still reach the others, even under FSDP.
OURS = (SafeTrainError, SafeTrainWarning)

BUCKET_BYTES = 32 * 2**20

_ABSENT, _DENSE, _SPARSE = range(3)


class Team:
    """The ranks that train some parameters together."""

    def __init__(self, wrappers: list[Any], shards: list[parallel.Shard], sample: Tensor) -> None:
        self.wrappers = wrappers
        self.shards = shards
        self._replicated = {id(p) for wrapper in wrappers for p in parallel.parameters_of(wrapper)}
        self._device = sample.device
        groups = [wrapper.process_group for wrapper in wrappers]
        groups += [_group_of(mesh) for mesh in dict.fromkeys(shard.mesh for shard in shards)]
        self._group = groups[0]
        if len({tuple(dist.get_process_group_ranks(group)) for group in set(groups)}) > 1:
            raise UnsupportedError(
                "These networks are spread over different sets of ranks, so they can't step or fail together. "
                "Wrap them with one process group, or give each set its own gan_step call."
            )
        self._size = dist.get_world_size(self._group)

    def disarm(self) -> None:
        for wrapper in self.wrappers:
            parallel.disarm(wrapper)

    def check_reduces(self) -> None:
        if not all(shard.reduces for shard in self.shards):
            raise LostGradientError(
                "FSDP keeps these gradients to itself, because of set_requires_gradient_sync(False) or "
                "set_requires_all_reduce(False). Remove that call, and use gan_step(..., accumulate=k)."
            )

    def _header(self, failed: bool, subject: str) -> list[int]:
        code = zlib.crc32(subject.encode(errors="replace"))
        header = torch.tensor([dist.get_rank() if failed else -1, code, -code], device=self._device)
        dist.all_reduce(header, dist.ReduceOp.MAX, self._group)
        return header.tolist()

    def agree(self, subject: str) -> None:
        """Wait for the other ranks, and raise unless all of them are well and about to do the same."""
        failed, highest, lowest = self._header(False, subject)
        if failed >= 0:
            raise RankError(f"Rank {failed} failed, so every rank stops here. Its own error gives the cause.")
        if highest != -lowest:
            raise RankError(
                f"The ranks disagree about this step. Rank {dist.get_rank()} is at: {subject}. Every rank must "
                "make the same gan_step calls, with a loss of None on all of them or on none."
            )

    def give_up(self, error: BaseException) -> None:
        """Make the other ranks' next `agree` raise."""
        if isinstance(error, Exception) and not isinstance(error, RankError):
            with contextlib.suppress(RuntimeError):  # they have gone already; `error` is the one to see
                self._header(True, "")

    def prepare(self, sets: Sequence[tuple[dict[int, Tensor], Gradients]]) -> Average:
        """Allocate all that averaging needs, while a shortage is still this rank's own affair."""
        slots = [
            (gradients, key, parameter)
            for parameters, gradients in sets
            for key, parameter in parameters.items()
            if key in self._replicated
        ]
        return Average(slots, self._group, self._size, self._device)

    def mean(self, values: Tensor) -> Tensor:
        shared = values.to(self._device) / self._size
        dist.all_reduce(shared, group=self._group)
        return shared


class Average:
    """One phase's gradients on their way to being averaged. A rank that lacks one that others have adds zero."""

    def __init__(
        self, slots: list[tuple[Gradients, int, Tensor]], group: Any, size: int, device: torch.device
    ):
        self._slots, self._group, self._size = slots, group, size
        kinds = [_kind(gradients.get(key)) for gradients, key, _ in slots]
        self._kinds = torch.tensor(kinds, dtype=torch.int32, device=device)
        self._zeros = {
            index: torch.zeros_like(parameter)
            for index, (kind, (_, _, parameter)) in enumerate(zip(kinds, slots, strict=True))
            if kind == _ABSENT and parameter.requires_grad
        }
        sizes: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for _, _, parameter in slots:
            sizes.setdefault((parameter.device, parameter.dtype), []).append(parameter.numel())
        self._buckets = {
            (place, dtype): torch.empty(
                max(*counts, min(sum(counts), BUCKET_BYTES // dtype.itemsize)), dtype=dtype, device=place
            )
            for (place, dtype), counts in sizes.items()
        }

    def run(self) -> None:
        if not self._slots:
            return
        dist.all_reduce(self._kinds, dist.ReduceOp.MAX, self._group)
        dense: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for index, kind in enumerate(self._kinds.tolist()):
            if kind == _ABSENT:
                continue
            gradients, key, parameter = self._slots[index]
            if key not in gradients:
                gradients[key] = self._zeros[index] if index in self._zeros else torch.zeros_like(parameter)
            if kind == _SPARSE:
                own = gradients[key]
                gradients[key] = (own if own.is_sparse else own.to_sparse(1)) / self._size
                dist.all_reduce(gradients[key], group=self._group)
            else:
                dense.setdefault((parameter.device, parameter.dtype), []).append(gradients[key])
        for place, tensors in dense.items():
            bucket = self._buckets[place]
            for batch in _batches(tensors, len(bucket)):
                counts = [tensor.numel() for tensor in batch]
                flat = bucket[: sum(counts)]
                views = [part.view(like.shape) for part, like in zip(flat.split(counts), batch, strict=True)]
                foreach.copy_(views, batch)
                dist.all_reduce(flat.div_(self._size), group=self._group)
                foreach.copy_(batch, views)


def _kind(gradient: Tensor | None) -> int:
    return _ABSENT if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _batches(tensors: list[Tensor], room: int) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    used = 0
    for tensor in tensors:
        if used + tensor.numel() > room:
            yield batch
            batch, used = [], 0
        batch.append(tensor)
        used += tensor.numel()
    yield batch


def _group_of(mesh: Any) -> Any:
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    if mesh.ndim == 1:
        return mesh.get_group()
    raise UnsupportedError("gan_step serves FSDP2 on a 1-D mesh, or on one that spans all the ranks.")


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def team_for(parameters: dict[int, Tensor]) -> Team | None:
    """The team of these parameters, if DDP or FSDP2 wraps any of them."""
    wrappers = _wrapping(parameters)
    for wrapper in wrappers:
        if obstacle := parallel.obstacle(wrapper):
            raise UnsupportedError(f"gan_step averages gradients itself, and can't serve {obstacle}.")
    # The collector lists wrappers in no fixed order, and every rank must use theirs in the same one.
    place = {key: index for index, key in enumerate(parameters)}
    wrappers.sort(key=lambda w: min(place.get(id(p), len(place)) for p in parallel.parameters_of(w)))
    shards = [s for s in parallel.shards() if id(s.sharded) in parameters or id(s.whole) in parameters]
    if wrappers:
        return Team(wrappers, shards, next(iter(parallel.parameters_of(wrappers[0]))))
    return Team(wrappers, shards, shards[0].sharded) if shards else None


def _wrapping(parameters: Collection[int]) -> list[Any]:
    return [w for w in parallel.wrappers() if any(id(p) in parameters for p in parallel.parameters_of(w))]


def sharded_aliases() -> dict[int, int]:
    """For `Graph`: FSDP2 puts a gathered copy of each parameter in the graph."""
    return {id(shard.whole): id(shard.sharded) for shard in parallel.shards() if shard.whole is not None}
