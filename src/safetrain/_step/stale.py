"""Finds a graph whose weights were stepped after its forward pass.

torch's version check sees only weights that a node saved as they are. It misses those that autocast copied,
and those that a checkpoint or FSDP fetches again in backward. So nodes' ages are compared with steps' too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from safetrain._errors import StaleGraphError
from safetrain._step.blocks import parameters_in
from safetrain._step.graph import Graph
from safetrain._step.ledger import steps_since
from safetrain._torch import nodes
from safetrain._torch.nodes import Node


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
    for stepped, moved, old in steps_after(graph):
        weights = set(graph.leaves_of(moved))
        if not weights:
            stale = _reruns_frozen_weights(graph, old, moved, needed)
        elif weights.isdisjoint([child for node in old for child, _ in graph.edges[node]]):
            continue
        else:
            stale = _needs_a_user(graph.layers(moved) & old, moved, needed())
        if stale:
            raise stale_error(name, stepped)


def steps_after(graph: Graph) -> Iterator[tuple[str, frozenset[int], set[Node]]]:
    """The steps that came after a part of this graph: whose, of which parameters, and the nodes that came before."""
    ages = list(map(nodes.age, graph.operations))
    for stepped, moved, moved_at in steps_since(min(ages)) if ages else ():
        old = {node for node, age in zip(graph.operations, ages, strict=False) if age < moved_at}
        if old := old - _from_other_threads(graph, old, range(moved_at, nodes.now())):
            yield stepped, moved, old


def _from_other_threads(graph: Graph, old: set[Node], since: range) -> set[Node]:
    """The nodes that only seem old, because each thread numbers its own from zero.

    A GPU's thread builds a gradient penalty, and DataParallel starts new threads for every forward pass. But a node
    can't be older than its operand. So one that uses a node which this thread has numbered `since` the step gives
    itself away, and with it the low-numbered nodes that it is joined to.
    """
    todo = [
        node
        for node in old
        for child, _ in graph.edges[node]
        if child is not None and child not in old and nodes.age(child) in since
    ]
    found = graph.above(todo) & old if todo else set()
    todo = list(found)
    for node in todo:
        joined = old.intersection(child for child, _ in graph.edges[node]) - found
        found |= joined
        todo += joined
    return found


def _needs_a_user(users: set[Node], moved: frozenset[int], needed: set[Node]) -> bool:
    # A node that holds a weight as it is now only seems old: the whole forward pass ran on another thread.
    if any(id(tensor) in moved for user in users for tensor in nodes.saved_unchanged(user)):
        return False
    if not users.isdisjoint(needed):
        return True
    checkpoints = set(map(nodes.checkpoint_of, users)) - {None}
    return bool(checkpoints) and not checkpoints.isdisjoint(map(nodes.checkpoint_of, needed))


def _reruns_frozen_weights(
    graph: Graph, old: set[Node], moved: frozenset[int], needed: Callable[[], set[Node]]
) -> bool:
    """Weights that were frozen for the forward pass aren't in the graph, but a checkpoint fetches them again.

    It may keep modules that it doesn't run, so only one that has stepped as a whole counts.
    """
    code: dict[Node, list[object]] = {
        node: [each] for node in filter(graph.is_frozen_layer, old) if (each := nodes.checkpoint_of(node))
    }
    code.update((node, nodes.code_kept(node)) for node in old.intersection(graph.custom))
    kept = {id(each): each for node in (needed().intersection(code) if code else ()) for each in code[node]}
    return any(keys and keys <= moved for keys in parameters_in(kept.values()))
