"""What a step did."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(slots=True)
class StepReport:
    """What `gan_step` did, by the updates' names. Nothing in it holds a graph, so it is safe to keep.

    Example:
        Move a scheduler only when its optimizer has stepped::

            report = gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g), accumulate=4)
            if "G" in report.stepped:
                scheduler.step()
    """

    losses: dict[str, Tensor] = field(default_factory=dict)
    """Each loss that wasn't `None`."""

    grad_norms: dict[str, Tensor] = field(default_factory=dict)
    """The 2-norm of the gradient of each update's optimizers, before clipping."""

    stepped: tuple[str, ...] = ()
    """The updates whose optimizers stepped. One that is still accumulating is in neither tuple."""

    skipped: tuple[str, ...] = ()
    """The updates that were dropped for a non-finite loss or gradient, or for the scaler's overflow."""


def extend(report: StepReport, later: StepReport) -> None:
    """Add what a later phase did to `report`."""
    report.losses.update(later.losses)
    report.grad_norms.update(later.grad_norms)
    report.stepped += later.stepped
    report.skipped += later.skipped
