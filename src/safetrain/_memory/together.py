"""Running out of memory on one rank of several.

A rank retries alone, so nothing that it repeats may communicate. The ranks meet only in gan_step, once a phase,
and at the end of the guarded call.
"""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain._errors import RecoveryWarning, UnsupportedError
from safetrain._internals import parallel
from safetrain._memory.snapshot import Scope
from safetrain._memory.work import Work
from safetrain._step import ranks
from safetrain._where import warn


class Together:
    """One guard's dealings with the other ranks. Without a process group, it does nothing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.obstacle: str | None = None
        """Why one rank can't retry alone."""
        self._trains: bool | None = None
        self._team: ranks.Team | None = None

    def enter(self, scope: Scope) -> AbstractContextManager[None]:
        self._team = None
        if self.obstacle is None and ranks.in_a_group():
            try:
                self._team = ranks.team_for(scope.parameters)
            except UnsupportedError:
                self._block("its wrapper or a DDP option communicates where the guard can't stop it")
            if self._team is not None and self._team.shards:
                self._block("FSDP2 gathers weights inside the forward pass")
            if any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in scope.layers):
                self._block("SyncBatchNorm communicates inside the forward pass")
            if self.obstacle is None:
                return parallel.local_forward(
                    w for w in parallel.wrappers() if isinstance(w, DistributedDataParallel)
                )
        return contextlib.nullcontext()

    def _block(self, obstacle: str) -> None:
        if self.obstacle is None:
            warn(
                RecoveryWarning,
                f"oom_guard won't recover {self._name} from running out of memory: {obstacle}, so a rank that "
                "retried alone would hang the others. Choose a batch that fits, or use plain DDP with gan_step.",
            )
            self.obstacle = obstacle

    def note_own_backward(self) -> None:
        if self._team is not None:
            self._block("it calls backward() itself, and DDP communicates inside that")

    def finish(self, work: Work) -> None:
        """A call that trained ends on all ranks together. One that didn't may be one rank's alone, as sampling is."""
        if work.own_steps or work.own_backward:
            self.note_own_backward()
        self._trains = bool(self._trains) or work.team is not None
        if work.team is not None:
            work.team.agree("the end of a guarded step")
            for wrapper in work.team.wrappers:
                parallel.broadcast_buffers(wrapper)

    def give_up(self, work: Work, error: BaseException) -> None:
        """Tell the other ranks, if they are waiting in gan_step or will be."""
        expected = torch.is_grad_enabled() if self._trains is None else self._trains
        team = work.team or (self._team if expected else None)
        if team is not None and (self.obstacle is None or (work.team and _between_collectives(error))):
            team.give_up(error)


def _between_collectives(error: BaseException) -> bool:
    return isinstance(error, ranks.OURS) and not isinstance(error, torch.OutOfMemoryError)
