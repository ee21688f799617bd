"""A short way through the commonest phase: one loss, one plain optimizer, and a graph that nothing else needs.

It is the general way with its idle parts left out, which would take a twentieth of a tiny network's step.
"""

from __future__ import annotations

import math

from torch.optim import SparseAdam

from safetrain._internals.foreach import in_autocast
from safetrain._step import gradients
from safetrain._step.apply import Phase, step
from safetrain._step.engines import Engine
from safetrain._step.report import StepReport, extend
from safetrain._step.route import Route
from safetrain._step.tally import Tally
from safetrain._step.updates import Options


def is_direct(route: Route) -> bool:
    engines = route.update.engines
    engine = engines[0]
    return (
        len(engines) == 1
        and type(engine) is Engine
        and not (engine.ledger.count or route.hidden or in_autocast())
        and not isinstance(engine.optimizer, SparseAdam)
    )


def run_directly(route: Route, options: Options, report: StepReport) -> None:
    """Differentiate and step. Sparse and non-finite gradients are handed to `Phase`."""
    name = route.update.name
    loss, found = route.value(), route.backward(None, retain=False)
    values: list[float] = []
    if not gradients.coalesce(found):
        norm = gradients.norm(found)
        if options.nonfinite != "ignore":
            values = gradients.gather((norm, loss)).tolist()
        if math.isfinite(sum(values)):
            report.losses[name], report.grad_norms[name] = loss, norm
            step(route.update.engines[0], found)
            report.stepped += (name,)
            return
    tally = Tally()
    tally.add(route.update, loss, found)
    phase = Phase([route.update], tally, options, values)
    try:
        phase.conclude(None, None, None)
    finally:
        extend(report, phase.report)
