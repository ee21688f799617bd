"""Keeps ranks together: they agree on each phase, average its gradients, and fail as one.

DDP's reducer goes wrong when several losses run through one wrapper, so it is disarmed. A phase then goes:

    backward                 on this rank alone
    header, and wait         is everyone well, at the same phase, and finite? Who has which gradients?
    average, then clip       nothing waits
    header, and wait         is everyone still well?
    optimizer.step

A header is a small all_reduce, and all have the same size. So a rank that has failed can send one from anywhere, and
it pairs with whichever header the others send next. It must never pair with another kind of collective, which would
hang or mix up data.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import math
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safetrain._errors import LostGradientError, RankError, UnsupportedError
from safetrain._explain.explain import headline
from safetrain._step import gradients
from safetrain._step.gradients import Gradients, local
from safetrain._step.optimizers import OptimizerAdapter
from safetrain._step.updates import Update
from safetrain._torch import parallel, shortcuts

log = logging.getLogger("safetrain")

# A header is summed over the ranks. It starts with these, and has room for a number about each parameter.
_FAILED, _WHO, _UNREPORTED, _WELL, _SUBJECT, _PAYLOAD = range(6)
HEADER_LENGTH = 4096  # 32 KiB, which is as quick to send as less, and enough for nearly any pair of networks

# Wrappers whose forward or backward was seen to call a collective.
_communicating: weakref.WeakSet[Any] = weakref.WeakSet()
_unreported: set[Any] = set()  # groups that don't know yet that an optimizer's step failed on this rank


class Next(enum.Enum):
    """What the other ranks do before their next header, which decides whether a failed rank can tell them."""

    NOTHING = enum.auto()
    USER_CODE = enum.auto()
    """Forward, backward or hooks. Those communicate under FSDP and SyncBatchNorm, and usually don't otherwise."""
    COLLECTIVES = enum.auto()
    LEAVE = enum.auto()
    """They return from gan_step, and may do anything."""


class RankGroup:
    """The ranks that train some parameters together."""

    def __init__(self, wrappers: list[Any], shards: list[parallel.Shard]) -> None:
        self.wrappers = wrappers
        self.shards = shards
        self.next = Next.USER_CODE
        self._replicated = {id(p): w.process_group for w in wrappers for p in parallel.parameters_of(w)}
        groups = [wrapper.process_group for wrapper in wrappers]
        groups += [_group_of(mesh) for mesh in dict.fromkeys(shard.mesh for shard in shards)]
        self._process_group = groups[0]
        # NCCL refuses CPU tensors, and that is where FSDP's offloading keeps the parameters.
        self._device = (
            next(iter(parallel.parameters_of(wrappers[0]))).device if wrappers else shards[0].device
        )
        if len({tuple(dist.get_process_group_ranks(process_group)) for process_group in set(groups)}) > 1:
            raise UnsupportedError(
                "These networks are spread over different sets of ranks, so they can't step or fail together. "
                "Wrap them with one process group, or give each set its own gan_step call."
            )
        self.size = dist.get_world_size(self._process_group)

    def before_backward(self, names: Sequence[str]) -> None:
        for wrapper in self.wrappers:
            parallel.disarm(wrapper)
        if not all(shard.reduces for shard in self.shards):
            raise LostGradientError(
                "FSDP keeps these gradients to itself, because of set_requires_gradient_sync(False) or "
                "set_requires_all_reduce(False). Remove that call, and use gan_step(..., accumulate=k)."
            )
        if self.shards:  # FSDP's backward pass communicates, so a rank that won't join it must say so now
            self.agree(f"backward of {', '.join(map(repr, names))}")

    @contextlib.contextmanager
    def in_user_code(self) -> Iterator[None]:
        """Around a callable loss, a backward pass or hooks. It notes whether they communicate."""
        before, self.next = parallel.collectives(), Next.USER_CODE
        yield
        self.next = Next.NOTHING
        if parallel.collectives() != before:
            _communicating.update(self.wrappers)

    def agree(self, subject: str, values: Tensor | None = None, numbers: Sequence[float] = ()) -> list[float]:
        """Wait for the other ranks, and raise unless all are well and about to do the same.

        Returns the sums over the ranks of `values`, which may be on the device, and then of `numbers`.
        """
        count = 0 if values is None else len(values)
        code = zlib.crc32(f"{subject} {count} {len(numbers)}".encode(errors="replace"))
        message = [0, 0, self._process_group in _unreported, 1, code, *[0] * count, *numbers]
        headers = self._headers(message)
        if values is not None:
            headers[_PAYLOAD : _PAYLOAD + count].copy_(values, non_blocking=True)
        first, *others = headers.split(HEADER_LENGTH)
        self.next = Next.COLLECTIVES
        _unreported.discard(self._process_group)
        with self._naming_lost_ranks():
            dist.all_reduce(first, group=self._process_group)
            sums = first[: len(message)].tolist()
            self._check(sums, subject, code)
            for header in others:
                dist.all_reduce(header, group=self._process_group)
            if others:
                sums += headers[HEADER_LENGTH : len(message)].tolist()
        return sums[_PAYLOAD:]

    def _headers(self, message: Sequence[float]) -> Tensor:
        length = math.ceil(len(message) / HEADER_LENGTH) * HEADER_LENGTH
        headers = torch.zeros(length, dtype=torch.float64, device="cpu")
        headers[: len(message)] = torch.tensor(message, dtype=torch.float64, device="cpu")
        return headers.to(self._device, non_blocking=True)

    def _check(self, sums: Sequence[float], subject: str, code: int) -> None:
        if sums[_FAILED]:
            who = f"Rank {sums[_WHO]:.0f}" if sums[_FAILED] == 1 else f"{sums[_FAILED]:.0f} ranks"
            raise RankError(f"{who} failed, so every rank stops here. The error there gives the cause.")
        if 0 < sums[_UNREPORTED] < self.size:
            raise RankError(
                f"An earlier optimizer.step failed on {sums[_UNREPORTED]:.0f} of the {self.size} ranks, so their "
                "weights differ from the others'. Resume every rank from a checkpoint."
            )
        if sums[_SUBJECT] != code * sums[_WELL]:
            raise RankError(
                f"The ranks disagree about this step. Rank {dist.get_rank()} is at: {subject}. Every rank must "
                "make the same gan_step calls, with a loss of None on all of them or on none."
            )

    @contextlib.contextmanager
    def _naming_lost_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise RankError(
                f"Rank {dist.get_rank()} has lost contact with another rank, which has ended or is stuck. Look for "
                "the first error in the other ranks' logs."
            ) from error

    def failed_in_step(self) -> None:
        """This rank failed inside a phase. Unless the networks call collectives, the others send a header next."""
        if self.next is Next.USER_CODE and not self._communicates():
            self.next = Next.NOTHING

    def give_up(self, error: BaseException, *, stepping: bool, silent: bool = False) -> None:
        """Make the other ranks' next header raise, if it can be reached. This waits for nobody.

        `stepping` says that an optimizer's step failed, and `silent` that none of the user's code communicates.
        """
        if not isinstance(error, Exception) or isinstance(error, RankError):
            return
        # Said now, since a `finally: destroy_process_group()` above may wait for the others before Python prints it.
        log.error("Rank %d failed: %s", dist.get_rank(), headline(error).partition("\n")[0])
        if self.next is Next.NOTHING or (self.next is Next.USER_CODE and silent):
            with contextlib.suppress(RuntimeError):  # they have gone already, and `error` is the one to see
                dist.all_reduce(self._headers([1, dist.get_rank()]), group=self._process_group, async_op=True)
        elif stepping:
            _unreported.add(self._process_group)

    def _communicates(self) -> bool:
        layers = (layer for wrapper in parallel.wrappers() for layer in wrapper.modules())
        return (
            bool(parallel.shards())
            or any(wrapper in _communicating for wrapper in self.wrappers)
            or any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in layers)
        )

    def prepare(self, sets: Sequence[tuple[dict[int, Tensor], Gradients]]) -> GradientBuckets:
        """Allocate all that averaging needs, while running out of memory is still this rank's own affair."""
        slots = [
            (gradients, parameter, self._replicated[key])
            for parameters, gradients in sets
            for key, parameter in parameters.items()
            if key in self._replicated
        ]
        return GradientBuckets(slots, self.size)

    def average(self, average: GradientBuckets, kinds: Sequence[float], buffers_of: Sequence[Any]) -> None:
        with self._naming_lost_ranks():
            average.run(kinds)
            for wrapper in buffers_of:
                parallel.broadcast_buffers(wrapper)
        self.next = Next.NOTHING

    def divide(self, gradients: Gradients) -> tuple[Gradients, dict[int, Gradients]]:
        """The gradients that will be averaged, and this rank's part of the others, by how many ranks have that part.

        The second kind are FSDP's shards, and the gradients of parameters outside any wrapper. Those differ from
        rank to rank, and count by their mean square, so that the ranks clip and skip together.
        """
        copies = {id(shard.sharded): shard.copies for shard in self.shards}
        averaged: Gradients = {}
        own: dict[int, Gradients] = {}
        for key, gradient in gradients.items():
            if key in self._replicated:
                averaged[key] = gradient
            elif key in copies:
                own.setdefault(copies[key], {})[key] = local(gradient)
            else:
                own.setdefault(self.size, {})[key] = gradient
        return averaged, own

    def done_with(self, now: Collection[int], later: Collection[int]) -> list[Any]:
        """The wrappers that hold some of the parameters updated `now`, and none that are updated `later`."""
        held = ((wrapper, set(map(id, parallel.parameters_of(wrapper)))) for wrapper in self.wrappers)
        return [wrapper for wrapper, keys in held if not keys.isdisjoint(now) and keys.isdisjoint(later)]


def _group_of(mesh: Any) -> Any:
    if mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    if mesh.ndim == 1:
        return mesh.get_group()
    raise UnsupportedError("gan_step serves FSDP2 on a 1-D mesh, or on one that spans all the ranks.")


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_for(parameters: dict[int, Tensor]) -> RankGroup | None:
    """The ranks that train these parameters, if DDP or FSDP2 wraps any of them."""
    wrappers = _wrapping(parameters)
    for wrapper in wrappers:
        if obstacle := parallel.obstacle(wrapper):
            raise UnsupportedError(f"gan_step averages gradients itself, and can't serve {obstacle}.")
    # The collector lists wrappers in no fixed order, and every rank must use theirs in the same one.
    place = {key: index for index, key in enumerate(parameters)}
    wrappers.sort(key=lambda w: min(place.get(id(p), len(place)) for p in parallel.parameters_of(w)))
    shards = [s for s in parallel.shards() if id(s.sharded) in parameters or id(s.whole) in parameters]
    return RankGroup(wrappers, shards) if wrappers or shards else None


def _wrapping(parameters: Collection[int]) -> list[Any]:
    return [w for w in parallel.wrappers() if any(id(p) in parameters for p in parallel.parameters_of(w))]


def sharded_aliases() -> dict[int, int]:
    """For `Graph`: FSDP2 puts a gathered copy of each parameter in the graph."""
    return {id(shard.whole): id(shard.sharded) for shard in parallel.shards() if shard.whole is not None}


BUCKET_BYTES = 32 * 2**20  # near DDP's 25 MiB: few collectives, and little extra memory

# Where a parameter's gradient is kept, the parameter, and its process group.
Slot = tuple[Gradients, Tensor, Any]


class GradientBuckets:
    """One phase's gradients on their way to being averaged. A rank that lacks one that others have adds zero."""

    def __init__(self, slots: list[Slot], size: int) -> None:
        self._slots, self._size = slots, size
        self.kinds = [self._kind(gradients.get(id(parameter))) for gradients, parameter, _ in slots]
        """Summed over the ranks, each says whether any has that gradient, and whether it is sparse."""
        self._zeros = {
            index: torch.zeros_like(parameter)
            for index, (kind, (_, parameter, _)) in enumerate(zip(self.kinds, slots, strict=True))
            if not kind and parameter.requires_grad
        }
        sizes: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for _, parameter, _ in slots:
            sizes.setdefault((parameter.device, parameter.dtype), []).append(parameter.numel())
        self._buckets = {
            (place, dtype): torch.empty(
                max(*counts, min(sum(counts), BUCKET_BYTES // dtype.itemsize)), dtype=dtype, device=place
            )
            for (place, dtype), counts in sizes.items()
        }

    def _kind(self, gradient: Tensor | None) -> int:
        return 0 if gradient is None else self._size + 1 if gradient.is_sparse else 1

    def run(self, kinds: Sequence[float]) -> None:
        dense: dict[tuple[torch.device, torch.dtype, Any], list[Tensor]] = {}
        for index, kind in enumerate(kinds):
            if not kind:
                continue
            gradients, parameter, process_group = self._slots[index]
            if (key := id(parameter)) not in gradients:
                gradients[key] = self._zeros[index] if index in self._zeros else torch.zeros_like(parameter)
            if kind > self._size:
                own = gradients[key]
                gradients[key] = (own if own.is_sparse else own.to_sparse(1)) / self._size
                dist.all_reduce(gradients[key], group=process_group)
            else:
                dense.setdefault((parameter.device, parameter.dtype, process_group), []).append(
                    gradients[key]
                )
        for (place, dtype, process_group), tensors in dense.items():
            bucket = self._buckets[place, dtype]
            for batch in _batches(tensors, len(bucket)):
                counts = [tensor.numel() for tensor in batch]
                flat = bucket[: sum(counts)]
                views = [part.view(like.shape) for part, like in zip(flat.split(counts), batch, strict=True)]
                shortcuts.copy_(views, batch)
                dist.all_reduce(flat.div_(self._size), group=process_group)
                shortcuts.copy_(batch, views)
        self._zeros, self._buckets = {}, {}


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


Norm = Callable[[Gradients], Tensor]


@dataclass(slots=True)
class PhaseSync:
    """What one phase does with the other ranks, in the order at the top of this file."""

    group: RankGroup
    buffers_of: Sequence[Any]
    """The wrappers whose buffers are broadcast along with the gradients."""
    is_last: bool
    """Whether the ranks go back to the user's loop after it."""

    def average(
        self,
        updates: Sequence[Update],
        sums: Mapping[OptimizerAdapter, Gradients],
        more: Sequence[Tensor],
        commit: Callable[[], None] | None,
    ) -> tuple[dict[OptimizerAdapter, Tensor], list[float]]:
        """Average the gradients in place. Returns their norms, and numbers that are the same on every rank.

        The numbers are one for each optimizer, which is finite if its norm is, and then the means of `more`. They
        travel with the first header, before the gradients do. That works because a mean's norm is finite if every
        rank's norm is, and it saves a wait for the device.
        """
        average = self.group.prepare([(adapter.parameters, found) for adapter, found in sums.items()])
        values = [*self._squares(sums, gradients.norm), *(each.double() / self.group.size for each in more)]
        vector = gradients.gather(values) if values else None
        if commit is not None:
            commit()
        subject = ", ".join(f"{u.name!r} after {u.adapters[0].record.count} held" for u in updates)
        totals = self.group.agree(subject or "no loss", vector, average.kinds)
        self.group.average(average, totals[len(values) :], self.buffers_of)
        for found in sums.values():
            gradients.coalesce(found)
        norms, numbers = self._norms(sums, gradients.norm, totals)
        return norms, numbers + totals[2 * len(sums) : len(values)]

    def wide_norms(
        self, sums: Mapping[OptimizerAdapter, Gradients]
    ) -> tuple[dict[OptimizerAdapter, Tensor], list[float]]:
        """The same norms and numbers again, for gradients whose squares overflow."""
        totals = self.group.agree("a second look", gradients.gather(self._squares(sums, gradients.wide_norm)))
        self.group.next = Next.NOTHING
        return self._norms(sums, gradients.wide_norm, totals)

    def _squares(self, sums: Mapping[OptimizerAdapter, Gradients], norm: Norm) -> list[Tensor]:
        """For each optimizer, this rank's share of the squared norm of what is averaged, and of the rest."""
        squares = []
        for found in sums.values():
            averaged, own = self.group.divide(found)
            shares = [norm(part).double().square() / copies for copies, part in own.items()]
            rest = gradients.gather(shares).sum() if shares else torch.zeros((), dtype=torch.float64)
            squares += [norm(averaged).double().square() / self.group.size, rest]
        return squares

    def _norms(
        self, sums: Mapping[OptimizerAdapter, Gradients], norm: Norm, totals: Sequence[float]
    ) -> tuple[dict[OptimizerAdapter, Tensor], list[float]]:
        norms, numbers = {}, []
        for (adapter, found), bound, rest in zip(sums.items(), totals[::2], totals[1::2], strict=False):
            numbers.append(bound + rest)
            norms[adapter] = norm(self.group.divide(found)[0])
            if rest:
                like = next(iter(adapter.parameters.values()))
                other = torch.full((), math.sqrt(rest), dtype=torch.float64, device=like.device)
                wide = torch.promote_types(like.dtype.to_real(), torch.float32)
                norms[adapter] = gradients.joint_norm([norms[adapter].double(), other]).to(wide)
        return norms, numbers

    def agree_to_step(self) -> None:
        """Clipping and hooks can fail too, so the ranks meet once more after all of that."""
        self.group.agree("the step")
        self.end()

    def end(self) -> None:
        self.group.next = Next.LEAVE if self.is_last else Next.USER_CODE
