"""What a step did."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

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
    """The updates that were dropped for a NaN, an infinity, a spike or the scaler's overflow."""

    terms: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """For each loss that was given as named terms, those that weren't `None`."""


def extend(report: StepReport, later: StepReport) -> None:
    """Add what a later phase did to `report`."""
    report.losses.update(later.losses)
    report.terms.update(later.terms)
    report.grad_norms.update(later.grad_norms)
    report.stepped += later.stepped
    report.skipped += later.skipped


def weighted(report: StepReport, weight: float) -> StepReport:
    """The report with its losses and terms multiplied, for a piece of a batch."""
    return replace(
        report,
        losses={name: loss * weight for name, loss in report.losses.items()},
        terms={
            name: {t: value * weight for t, value in terms.items()} for name, terms in report.terms.items()
        },
    )


def add_losses(total: StepReport, more: StepReport) -> None:
    for name, loss in more.losses.items():
        add_to(total.losses, name, loss)
    for name, terms in more.terms.items():
        for term, value in terms.items():
            add_to(total.terms.setdefault(name, {}), term, value)


def add_to(sums: dict[str, Tensor], name: str, value: Tensor) -> None:
    sums[name] = add_scalars(sums[name], value) if name in sums else value


def add_scalars(one: Tensor, other: Tensor) -> Tensor:
    """torch adds a CPU's scalar to any other, but not one accelerator's to another's."""
    return one + (other if one.is_cpu or other.is_cpu else other.to(one.device))
