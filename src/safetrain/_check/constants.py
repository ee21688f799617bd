"""Finds a summand of a loss that was computed from a network's output, and sends that network no gradient.

`forward` marks each tensor that loses its graph with a `Cut`, and tags the node where it meets a graph again. So it
doesn't matter how the graph was lost: by `detach`, under `no_grad`, in a hook, or by a missing `create_graph=True`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from torch import Tensor

from safetrain._check.paths import LINEAR, LossReader, descend, operation
from safetrain._check.recording import Cut, Pass, Recording, union
from safetrain._check.report import Finding
from safetrain._torch.nodes import Leaf, Node

ADDED_TO_TOTAL = "safetrain.added_to_total"  # The cuts of the constants that this node added to one number.
ADDED_PER_SAMPLE = "safetrain.added_per_sample"  # Likewise, to one number for each sample.
USED = "safetrain.used"  # The lines of cuts whose values shape this node's gradient, as a target's do.

KIND = "dead-term"
REATTACH = (
    "Remove the `detach()`, `.data` or `no_grad` on the way to this term. If it is only there to be logged, "
    "leave it out of the loss."
)


def summands(recording: Recording, loss: LossReader, tags: dict[Node, dict[str, Any]]) -> list[Cut]:
    """The constants in a loss, except those that are a part of a larger formula."""
    _, linear = descend(loss.graph.roots, lambda node: operation(node) not in LINEAR)
    reach = union(loss.reach[root] for root in loss.graph.roots)
    # A divergence from a detached `p` is `p log p - p log q`. Its first half is constant, and meant.
    used = {line for data in tags.values() for line in data.get(USED, ())}
    found = []
    for node in linear & tags.keys():
        found += [cut for cut in tags[node].get(ADDED_TO_TOTAL, ()) if cut.line not in used]
        # Sample by sample, a constant is mostly a target or a baseline. A trained network's score is neither, unless
        # that network also scores with a graph.
        for cut in tags[node].get(ADDED_PER_SAMPLE, ()):
            own = recording.mask(cut.network.parameters()) & recording.held if cut.network is not None else 0
            if cut.is_gradient or (own and not own & reach):
                found.append(cut)
    return found


def leaves(loss: LossReader, cut_in: Callable[[list[Tensor]], Cut | None]) -> list[Cut]:
    """The cuts under the terms that reach no parameter, because `requires_grad_()` only started a new graph."""
    below = loss.graph.below(term for term in loss.terms if not loss.reach[term])
    return list(filter(None, (cut_in([node.variable]) for node in below if type(node) is Leaf)))


def dead_terms(recording: Recording) -> Iterator[Finding]:
    """A constant counts if it came from a network that its pass is for. D's score of real data in G's loss doesn't."""
    stepping = union(seen.mask for seen in recording.optimizers.values() if seen.steps)
    reported = set()
    for passes in recording.by_kind():
        applied = union(seen.mask for seen in recording.holding(union(record.applied for record in passes)))
        # Only a third iteration shows that a constant is a running mean of earlier scores, which is a baseline.
        for start, record in [(a.number, b) for a, b in pairwise(passes[1:])] or [(0, passes[0])]:
            fresh = [cut for cut in record.constants if cut.after >= start]
            # A script may take a leaf's gradient, and carry it on by hand.
            unread = [cut for cut in record.leaves if cut.line not in recording.gradients_read]
            for cut in fresh + unread:
                starved = cut.sources & (applied if record.filled else stepping)
                if starved and cut.line not in reported:
                    reported.add(cut.line)
                    yield _finding(recording, record, cut, starved)


def _finding(recording: Recording, record: Pass, cut: Cut, starved: int) -> Finding:
    name = recording.describe(recording.parameters(starved))
    if cut.is_gradient:
        cause, fix = "This gradient has no graph", "Pass `create_graph=True` to `autograd.grad`."
    elif cut.network is not None:
        fix = REATTACH
        cause = (
            f"This call of {recording.names.of(cut.network)} makes no graph: it is under `no_grad`, or the network is "
            "frozen and its input is detached"
        )
    else:
        cause, fix = "A network's output loses its graph here", REATTACH
    message = (
        f"{cause}. So the term that is made from it, in the loss at {record.line}, sends {name} no gradient."
    )
    if cut in record.leaves:
        fix += " `requires_grad_()` doesn't bring a graph back."
    return Finding.at(cut.line, KIND, name, message, fix)
