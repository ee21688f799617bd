"""Running out of memory on one rank of several.

A rank retries alone, so nothing that it repeats may communicate. The ranks meet only in gan_step, once a phase,
and at the end of the guarded call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import nn

from safetrain._errors import UnsupportedError
from safetrain._memory.once import Ending
from safetrain._step import ranks
from safetrain._torch import parallel

_MOVE_IT = "Move all_reduce and its like out of the guarded function, and leave backward() to gan_step."


class RankSync(Ending):
    """One guard's dealings with the other ranks. Without a process group, it does nothing."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self.obstacle: str | None = None
        """Why one rank can't retry alone."""
        self._team: ranks.RankGroup | None = None
        self._count: int | None = None
        """The collectives that are accounted for, while they are being counted."""
        self._spoke = False

    def enter(self, networks: Sequence[nn.Module]) -> AbstractContextManager[None]:
        self._team = self._count = None
        if self.obstacle is None and ranks.in_a_group():
            try:
                self._team = ranks.group_for({id(p): p for network in networks for p in network.parameters()})
            except UnsupportedError:
                self._block("its wrapper or a DDP option communicates where the guard can't stop it")
            if self._team is not None and self._team.shards:
                self._block("FSDP2 gathers weights inside the forward pass")
            if any(
                isinstance(layer, nn.SyncBatchNorm) and layer.training
                for n in networks
                for layer in n.modules()
            ):
                self._block("SyncBatchNorm communicates inside the forward pass")
            if self.obstacle is None:
                self._count, self._spoke = parallel.collectives(), False
                return parallel.local_forward()
        return contextlib.nullcontext()

    def _block(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def check_collectives(self, *, ours: bool = False) -> None:
        """Record whether the user's code has called a collective, such as all_reduce. `ours` ignores gan_step's."""
        if self._count is not None:
            before, self._count = self._count, parallel.collectives()
            self._spoke |= self._count != before and not ours

    def check_silent(self) -> None:
        """The function is about to run for another piece, which the other ranks know nothing of."""
        self.check_collectives()
        if self._spoke:
            raise _unsplittable(self._name)

    def refuse_collective(self) -> None:
        """A piece that is ahead of the phase in which the others wait was about to communicate."""
        if self._count is not None:
            raise _unsplittable(self._name)

    def note_own_backward(self) -> None:
        if self._team is not None:
            self._block("it calls backward() itself, and DDP communicates inside that")

    def note_own_collectives(self) -> None:
        self.check_collectives()
        if self._spoke:
            self._block("it communicates with the other ranks itself")


def _unsplittable(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has to be split to fit in memory, but it communicates with the other ranks itself, and would do "
        f"so once for each piece. {_MOVE_IT}"
    )
