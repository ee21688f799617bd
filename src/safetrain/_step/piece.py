"""All that the step knows of the memory guard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from safetrain._threads import Inherited

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from torch import Tensor

    from safetrain._step.gradients import GradientSum
    from safetrain._step.graph import Graph
    from safetrain._step.ranks import RankGroup
    from safetrain._step.report import StepReport


class Piece(Protocol):
    """One run of a guarded function, on all or part of a batch."""

    share: float
    """The weight of this piece's losses in the batch's."""

    last: bool
    """Whether the phase is to be applied once this piece is added."""

    tally: GradientSum
    """What the batch's earlier pieces gave for the current phase."""

    def begin(self, team: RankGroup | None, names: Sequence[str] = ()) -> StepReport | None:
        """A phase of these updates starts. If an earlier run applied it to this batch, say what it did."""

    def weigh(self, losses: Iterable[tuple[str, Graph]]) -> None:
        """These are the phase's losses, by name."""

    def before_step(self, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        """These updates are about to step these parameters. Nothing has changed yet."""

    def commit(self) -> None:
        """Until `end`, a failure can't be undone."""

    def end(self, report: StepReport, moved: Sequence[Tensor] = (), *, nonfinite: bool = False) -> None:
        """The phase is over, and stepped the parameters in `moved`."""


current: Inherited[Piece | None] = Inherited(None)
