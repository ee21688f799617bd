"""Finds a graph whose weights were stepped after its forward pass.

torch's version check sees only weights that a node saved as they are. It misses those that autocast copied,
and those that a checkpoint or FSDP fetches again in backward. So nodes' ages are compared with steps' too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from operator import itemgetter

from safetrain._errors import StaleGraphError
from safetrain._internals import nodes
from safetrain._internals.nodes import Leaf, Node
from safetrain._step.graph import Graph
from safetrain._step.ledger import steps_since

_NODE = itemgetter(0)


def stale_error(name: str, stepped: str | None) -> StaleGraphError:
    what = (
        f"the weights of {stepped!r} were stepped"
        if stepped
        else "a weight or activation was changed in place (by an optimizer's step, or by an operation such as += "
        "or ReLU(inplace=True))"
    )
    return StaleGraphError(
        f"{name!r}: {what} after the forward pass that this loss comes from, so its gradient would be wrong. "
        "Give all the losses to one gan_step call, which differentiates them before it steps, or run the forward "
        f"pass after the step: {name}=(lambda: ..., opt)."
    )


def check_fresh(name: str, graph: Graph, needed: Callable[[], set[Node]]) -> None:
    """Raise if a node that the backward pass needs used a weight that has stepped since."""
    ages = list(map(nodes.age, graph.operations))
    for ledger in steps_since(min(ages)) if ages else ():
        old = list(itertools.compress(graph.operations, map(ledger.moved_at.__gt__, ages)))
        operands = map(_NODE, itertools.chain.from_iterable(map(graph.edges.__getitem__, old)))
        if set(map(graph.leaves.get, ledger.moved)).difference((None,)).isdisjoint(operands):
            continue
        if _from_several_threads(graph):
            return
        users = graph.layers(ledger.moved).intersection(old)
        if not users.isdisjoint(needed()):
            raise stale_error(name, ledger.name)
        checkpoints = set(map(nodes.checkpoint_of, users)) - {None}
        if checkpoints and not checkpoints.isdisjoint(map(nodes.checkpoint_of, needed())):
            raise stale_error(name, ledger.name)


def check_fresh_inside(name: str, checkpoint: Node, parameters: Collection[int]) -> None:
    """The same for the parameters that a reentrant checkpoint turns out to use."""
    for ledger in steps_since(nodes.age(checkpoint)):
        if not ledger.moved.isdisjoint(parameters):
            raise stale_error(name, ledger.name)


def _from_several_threads(graph: Graph) -> bool:
    """Whether a node seems older than its operand. On a GPU, a gradient penalty is built by another thread."""
    return any(
        child is not None and type(child) is not Leaf and nodes.age(child) > nodes.age(node)
        for node, pairs in graph.edges.items()
        for child, _ in pairs
    )
