"""A phase that is NaN or infinite: finds the term and the cause, counts it, and warns or raises.

By the time that the host sees a NaN, backward has freed the graph. So a few *probes*, which are norms of tensors on
the way, are taken beforehand. They are read in the phase's one wait for the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import ASGD, SGD, Adamax, Rprop

from safetrain._errors import NonFiniteError, NonFiniteWarning
from safetrain._step import gradients
from safetrain._step.gradients import Gradients
from safetrain._step.graph import LossGraph, describe_term
from safetrain._step.optimizers import OptimizerAdapter, OptimizerRecord, Source, remember
from safetrain._step.updates import NonFinite, Turn, Update
from safetrain._torch import nodes
from safetrain._warn import warn

# A few bad batches can come together. This many mean that the weights or the code are at fault.
SKIPS_IN_A_ROW = 25
# Enough turns that a bad stretch of the data isn't most of them.
TURNS_COUNTED = 200
# No state overflows on a norm below this: its square fits even in float16.
SAFE_NORM = 255.0

_NO_SQUARES = (SGD, ASGD, Adamax, Rprop)
_FIND = "torch.autograd.detect_anomaly() finds the line."
_FLOAT32 = "Use bfloat16, or run that layer in float32 under torch.autocast(..., enabled=False)."


class Fault(NamedTuple):
    update: Update
    what: str
    cure: str


def probe_forward(graph: LossGraph, turn: Turn) -> None:
    """For a float16 graph, take the largest value of each saved tensor, if the loss is likely to be non-finite.

    A CPU's loss can be read at no cost. On an accelerator, the sign is that the update's last turn was skipped.
    """
    update = graph.update
    if graph.loss.is_cpu:
        is_suspect = not math.isfinite(graph.loss.item())
    else:
        is_suspect = (update.name, None) in update.adapters[0].record.skips
    if not is_suspect:
        return
    for node in sorted(graph.operations, key=nodes.age):
        if "Attention" in (kind := describe_term(node)):  # Its masks hold -inf on purpose.
            continue
        for tensor in nodes.saved_here(node):
            if _is_plain(tensor) and tensor.is_floating_point() and tensor.numel():
                turn.activations += ((kind, tensor.dtype, tensor.detach().abs().amax()),)


def last_nodes(graph: LossGraph) -> tuple[tuple[str, int], ...]:
    """For each term of a sum, the last node that backward runs for it alone, as a place in `graph.operations`."""
    if len(graph.terms) < 2:
        return ()
    below = {term: graph.below([root]) for term in graph.terms if (root := graph.root_of(term))}
    found = []
    for term, reached in below.items():
        others = (theirs for other, theirs in below.items() if other != term)
        alone = graph.needed().intersection(reached, graph.operations).difference(*others)
        if alone:
            found.append((term, graph.operations.index(min(alone, key=nodes.age))))
    return tuple(found)


def probe_terms(graph: LossGraph, places: Iterable[tuple[str, int]], turn: Turn) -> list[Any]:
    """Have backward take the norm of each term's gradient where it joins the others'. Returns the hooks' handles."""
    return [graph.operations[place].register_hook(partial(_probe_node, turn, term)) for term, place in places]


def _probe_node(turn: Turn, term: str, found: Sequence[Tensor | None], _: object) -> None:
    for gradient in found:
        if gradient is not None and _is_plain(gradient):
            turn.probes += ((term, gradients.norm({0: gradient})),)
            return


def probe_sum(graph: LossGraph, found: Gradients, turn: Turn) -> None:
    """After one of several backward passes, take the norm so far. The first that isn't finite names the term."""
    gradients.coalesce(found)
    norm = gradients.norm({key: gradients.local(gradient) for key, gradient in found.items()})
    turn.probes += ((next(iter(graph.terms)) if len(graph.terms) == 1 else None, norm),)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def loss_fault(update: Update, turn: Turn, where: str) -> Fault:
    what = f"The loss of {update.name!r} is {turn.value}{where}"
    bad = [f"{term!r} is {turn.read(t)}" for term, t in turn.terms.items() if not math.isfinite(turn.read(t))]
    if bad:
        what += f", because its term {' and its term '.join(bad)}"
    cure = f"Check the batch, then any log, sqrt or division; {_FIND}"
    first = next((each for each in turn.activations if not math.isfinite(turn.read(each[2]))), None)
    if first is None and turn.in_float16:
        cure = (
            "The forward pass ran in float16, which overflows above 65504. If this batch is finite without autocast, "
            f"that is the cause. {_FLOAT32} Otherwise: {cure}"
        )
    elif first is not None and first[1] is torch.float16 and math.isinf(turn.read(first[2])):
        cure = (
            f"The forward pass overflowed float16, whose largest value is 65504, at or just before a {first[0]}. "
            f"A GradScaler can't prevent that. {_FLOAT32}"
        )
    return Fault(update, what, cure)


def gradient_fault(update: Update, turn: Turn, where: str, *, has_scaler: bool) -> Fault:
    cure = f"Look for a sqrt, std or power of zero, or a branch that torch.where hides; {_FIND}"
    if turn.in_float16 and not has_scaler:
        cure += (
            " The backward pass ran in float16, and may have overflowed: pass scaler=torch.amp.GradScaler()."
        )
    what = f"The gradient of {update.name!r}{_culprit(turn, math.inf)} holds NaN or infinity{where}"
    return Fault(update, f"{what}, though its loss is finite", cure)


def overflow_fault(update: Update, turn: Turn, adapter: OptimizerAdapter, norm: float) -> Fault:
    dtypes = {parameter.dtype for parameter in adapter.parameters.values()}
    return Fault(
        update,
        f"The gradient of {update.name!r}{_culprit(turn, norm / 1e6)} is finite, but at a norm of {norm:.3g} its "
        f"square would overflow the state of {type(adapter.optimizer).__name__}, and freeze those weights for good",
        "Keep the parameters in float32, and use torch.autocast."
        if torch.float16 in dtypes
        else "Check the batch, then any exp or division. clip_norm='auto' would apply it at a usual size.",
    )


def _culprit(turn: Turn, limit: float) -> str:
    """The term of the first probe that isn't below `limit`."""
    terms = [term for term, norm in turn.probes if not turn.read(norm) < limit]
    terms = terms or [term for term in turn.terms if len(turn.terms) == 1]
    return f", from its term {terms[0]!r}," if terms and terms[0] is not None else ""


def largest_gradient(adapter: OptimizerAdapter) -> tuple[float, bool]:
    """The largest gradient that the optimizer can square, and whether float16 parameters set that limit.

    Optimizers from outside torch are taken to keep squares, as nearly all do.
    """
    optimizer = adapter.optimizer
    if isinstance(optimizer, _NO_SQUARES):
        return math.inf, False
    dtypes = {
        parameter.dtype.to_real() for parameter in adapter.parameters.values() if parameter.requires_grad
    }
    if torch.float16 not in dtypes:
        return math.sqrt(min((torch.finfo(dtype).max for dtype in dtypes), default=math.inf)), False
    # The square is worked out in float32, and only its share of the running mean is stored.
    options = optimizer.param_groups[0]
    decay = options["betas"][-1] if "betas" in options else options.get("alpha", options.get("rho", 0.0))
    return math.sqrt(torch.finfo(torch.float16).max / max(1 - float(decay), 1e-9)), True


def note_finite(update: Update) -> None:
    """Count a turn that wasn't skipped."""
    skipped = update.adapters[0].record.skipped
    if bits := skipped.get(update.name):
        skipped[update.name] = (bits << 1) % 2**TURNS_COUNTED


def note_applied(record: OptimizerRecord, sources: Iterable[Source]) -> None:
    """Only a step ends a run of skips. A finite turn whose window a later NaN drops has trained nothing."""
    for name, terms, _ in sources:
        for term in (None, *terms):
            record.skips.pop((name, term), None)


def report_skip(
    fault: Fault, updates: Sequence[Update], turns: Mapping[str, Turn], policy: NonFinite
) -> None:
    """Count a skipped turn for each update of the phase, and warn or raise.

    Each term has its own count too. So a lazy regulariser that is always NaN raises, though the turns between its own
    are finite.
    """
    streaks = {}
    for update in updates:
        record = update.adapters[0].record
        keys = [(update.name, term) for term in (None, *turns[update.name].terms)]
        for key in keys:
            remember(record.skips, key, record.skips.get(key, 0) + 1)
        streaks[update] = max(record.skips.get(key, 1) for key in keys)
        remember(
            record.skipped, update.name, (record.skipped.get(update.name, 0) << 1 | 1) % 2**TURNS_COUNTED
        )

    what = f"{fault.what}, so {' and '.join(repr(update.name) for update in updates)} didn't step"
    if policy == "raise":
        raise NonFiniteError(f"{what}. {fault.cure}")
    if policy == "ignore":
        return
    if (streak := max(streaks.values())) >= SKIPS_IN_A_ROW:
        raise NonFiniteError(
            f"{what}. That is {streak} times in a row, so training has stalled. {fault.cure}"
        )
    name, record = fault.update.name, fault.update.adapters[0].record
    if (count := record.skipped[name].bit_count()) > TURNS_COUNTED // 2:
        record.warn_once(
            NonFiniteWarning,
            name,
            f"{name!r} was skipped on most of its last {TURNS_COUNTED} turns ({count}), so it is hardly training. "
            f"{what}. {fault.cure}",
        )
    elif streaks[fault.update] == 1:
        warn(NonFiniteWarning, f"{what}; {SKIPS_IN_A_ROW} in a row will raise. {fault.cure}")
