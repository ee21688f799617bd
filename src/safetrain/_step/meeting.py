"""What one phase does with the other ranks. `ranks.py` has the order of events."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain._step import gradients
from safetrain._step.engines import Engine
from safetrain._step.gradients import Gradients
from safetrain._step.piece import Piece
from safetrain._step.ranks import Next, Team
from safetrain._step.updates import Update

Norm = Callable[[Gradients], Tensor]


@dataclass(slots=True)
class Meeting:
    team: Team
    buffers_of: Sequence[Any]
    """The wrappers whose buffers are broadcast along with the gradients."""
    is_last: bool
    """Whether the ranks go back to the user's loop after it."""

    def average(
        self,
        updates: Sequence[Update],
        sums: Mapping[Engine, Gradients],
        more: Sequence[Tensor],
        piece: Piece | None,
    ) -> tuple[dict[Engine, Tensor], list[float]]:
        """Average the gradients in place. Returns their norms, and numbers that are the same on every rank.

        The numbers are one for each optimizer, which is finite if its norm is, and then the means of `more`. They
        travel with the first header, before the gradients do. That works because a mean's norm is finite if every
        rank's norm is, and it saves a wait for the device.
        """
        average = self.team.prepare([(engine.parameters, found) for engine, found in sums.items()])
        values = [*self._squares(sums, gradients.norm), *(each.double() / self.team.size for each in more)]
        vector = gradients.gather(values) if values else None
        if piece is not None:
            piece.commit()
        subject = ", ".join(f"{u.name!r} after {u.engines[0].ledger.count} held" for u in updates)
        totals = self.team.agree(subject or "no loss", vector, average.kinds)
        self.team.average(average, totals[len(values) :], self.buffers_of)
        for found in sums.values():
            gradients.coalesce(found)
        norms, numbers = self._norms(sums, gradients.norm, totals)
        return norms, numbers + totals[2 * len(sums) : len(values)]

    def wide_norms(self, sums: Mapping[Engine, Gradients]) -> tuple[dict[Engine, Tensor], list[float]]:
        """The same norms and numbers again, for gradients whose squares overflow."""
        totals = self.team.agree("a second look", gradients.gather(self._squares(sums, gradients.wide_norm)))
        self.team.next = Next.NOTHING
        return self._norms(sums, gradients.wide_norm, totals)

    def _squares(self, sums: Mapping[Engine, Gradients], norm: Norm) -> list[Tensor]:
        """For each optimizer, this rank's share of the squared norm of what is averaged, and of the rest."""
        squares = []
        for found in sums.values():
            averaged, own = self.team.divide(found)
            shares = [norm(part).double().square() / copies for copies, part in own.items()]
            rest = gradients.gather(shares).sum() if shares else torch.zeros((), dtype=torch.float64)
            squares += [norm(averaged).double().square() / self.team.size, rest]
        return squares

    def _norms(
        self, sums: Mapping[Engine, Gradients], norm: Norm, totals: Sequence[float]
    ) -> tuple[dict[Engine, Tensor], list[float]]:
        norms, numbers = {}, []
        for (engine, found), bound, rest in zip(sums.items(), totals[::2], totals[1::2], strict=False):
            numbers.append(bound + rest)
            norms[engine] = norm(self.team.divide(found)[0])
            if rest:
                like = next(iter(engine.parameters.values()))
                other = torch.full((), math.sqrt(rest), dtype=torch.float64, device=like.device)
                wide = torch.promote_types(like.dtype.to_real(), torch.float32)
                norms[engine] = gradients.joint_norm([norms[engine].double(), other]).to(wide)
        return norms, numbers

    def agree_to_step(self) -> None:
        """Clipping and hooks can fail too, so the ranks meet once more after all of that."""
        self.team.agree("the step")
        self.end()

    def end(self) -> None:
        self.team.next = Next.LEAVE if self.is_last else Next.USER_CODE
