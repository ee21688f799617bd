"""Checks a phase's losses before backward: errors for a wrong gradient, and warnings for a likely mistake."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence, Set

from torch import Tensor

from safetrain._errors import (
    ChainedGeneratorWarning,
    DeadTermWarning,
    LeftoverGradientWarning,
    LossError,
    LostGradientError,
    SharedParameterWarning,
    StaleGraphError,
)
from safetrain._step.graph import Graph, LossGraph, describe_term, parameters_in, terms_of
from safetrain._step.optimizers import RECORDS, OptimizerAdapter, OptimizerRecord, parameters_of, steps_since
from safetrain._torch import nodes
from safetrain._torch.nodes import Node


def check_loss(name: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise LossError(
            f"{name!r}: the loss is a {type(loss).__name__}, not a tensor. Pass it without .item(), or pass None "
            "to leave this update out."
        )
    if loss.numel() != 1:
        raise LossError(f"{name!r}: the loss has shape {tuple(loss.shape)}, not a scalar's. Add .mean().")
    if not loss.requires_grad:
        raise LossError(
            f"{name!r}: the loss has no graph. It was detached, rebuilt with torch.tensor(), or computed under "
            "no_grad or from frozen parameters alone. Pass None to leave this update out."
        )
    if loss.is_complex():
        raise LossError(
            f"{name!r}: the loss is complex, so there is nothing to minimise. Use .abs() or .real."
        )
    return loss


def check_graph(graph: LossGraph) -> None:
    """Raise if backward would give the update no gradient, or a wrong one."""
    if not graph.reached and not graph.own_checkpoints():
        raise unreachable_error(graph)
    own = graph.update.parameters
    for key in graph.reached:
        if not own[key].requires_grad:
            raise LostGradientError(
                f"{graph.update.name!r}: a parameter of shape {tuple(own[key].shape)} was frozen after the forward "
                "pass, so it would get no gradient from this loss. gan_step needs no freezing: remove that "
                "requires_grad_(False). To leave a layer out of training, freeze it before the forward pass."
            )
    check_fresh(graph.update.name, graph, graph.needed)


def unreachable_error(graph: LossGraph) -> LossError:
    update = graph.update
    others = [
        repr(record.name)
        for optimizer, record in RECORDS.items()
        if not graph.leaves.keys().isdisjoint(parameters_of(optimizer))
    ]
    if not any(parameter.requires_grad for parameter in update.parameters.values()):
        cause = "They are all frozen: call requires_grad_(True) on the network before its forward pass."
    else:
        cause = (
            (f"It does reach those of {' and '.join(others)}. " if others else "")
            + "Remove a detach() or no_grad between the network and the loss, or check that the optimizer "
            "was built from this network's current parameters."
        )
    return LossError(f"{update.name!r}: the loss reaches none of its optimizers' parameters. {cause}")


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
    """Raise if a node that the backward pass needs used a weight that has stepped since.

    torch's version check sees only weights that a node saved as they are. It misses those that autocast copied, and
    those that a checkpoint or FSDP fetches again in backward. So each node's sequence number, its age, is compared
    with the number at which each optimizer last stepped.
    """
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


# A loop has a few shapes of graph. One whose length follows the data has endless ones, and mustn't leak memory.
_SHAPES_REMEMBERED = 256


def discard_gradients(adapters: Sequence[OptimizerAdapter]) -> None:
    """Set every `.grad` to None, with a warning if it can only have come from a stray backward pass."""
    for adapter in adapters:
        leftovers = 0
        for parameter in adapter.parameters.values():
            if parameter.grad is not None:
                parameter.grad = None
                leftovers += 1
        if leftovers and adapter.record.has_stepped:
            adapter.record.warn_once(
                LeftoverGradientWarning,
                None,
                f"{adapter.record.name!r}: {leftovers} of its parameters hold a gradient from a backward() "
                "outside gan_step. It is discarded. Remove that call, and add its loss to this update's if it "
                "was meant to count.",
            )


def warn_about(graphs: Sequence[LossGraph], later: Set[int]) -> None:
    """Look for the other warnings, unless these updates have had graphs of these shapes before.

    `later` has the ids of the parameters that only the call's later phases step.
    """
    shape = 0
    for graph in graphs:
        shape = hash((shape, graph.update.name, *graph.update.parameters, *graph.leaves, graph.shape))
    record = graphs[0].update.adapters[0].record
    if shape in record.shapes:
        return
    _shared_parameters(graphs)
    _dead_terms(graphs)
    if _chained_generators(graphs, later):
        if len(record.shapes) >= _SHAPES_REMEMBERED:
            record.shapes.clear()
        record.shapes.add(shape)


def _shared_parameters(graphs: Sequence[LossGraph]) -> None:
    adapters = {adapter: graph.update.name for graph in graphs for adapter in graph.update.adapters}
    for one, other in itertools.combinations(adapters, 2):
        if shared := [p for key, p in one.parameters.items() if key in other.parameters and p.requires_grad]:
            names = " and ".join(dict.fromkeys((repr(adapters[one]), repr(adapters[other]))))
            one.record.warn_once(
                SharedParameterWarning,
                other.record,
                f"Two optimizers of {names} share {len(shared)} parameters, which step twice in this phase; the "
                f"first has shape {tuple(shared[0].shape)}. Give each parameter to one optimizer, and list that "
                "optimizer in every update that should train it: name=(loss, [opt_a, opt_b]).",
            )


def _dead_terms(graphs: Sequence[LossGraph]) -> None:
    terms = {graph: terms_of(graph) for graph in graphs}
    live = {graph: graph.needed().intersection(terms[graph]) for graph in graphs}
    for graph in graphs:
        update = graph.update
        # In a zero-sum game, G=(-d_loss, opt_g), a term that is dead for one player trains the other.
        players = (other for other in graphs if not live[graph].isdisjoint(terms[other]))
        alive = set().union(*map(live.__getitem__, players))
        for place, term in enumerate(terms[graph]):
            if term not in alive:
                update.adapters[0].record.warn_once(
                    DeadTermWarning,
                    (update.name, place, type(term).__name__),
                    f"{update.name!r}: term {place + 1} of the {len(terms[graph])} in this loss (it ends in "
                    f"{describe_term(term)}) reaches none of the update's parameters, so it trains nothing. Remove "
                    "the detach() on its way, or list the optimizer that it is for. If it is only there to be "
                    "reported, detach() the term itself.",
                )


def _chained_generators(graphs: Sequence[LossGraph], later: Set[int]) -> bool:
    """Warn of `earlier -> this update -> a discriminator`. False if that can only be judged on a later call.

    A discriminator's loss also depends on an earlier network. But it ends at its own layers, and other losses
    pass through those.
    """
    owners = {record: parameters_of(optimizer).keys() for optimizer, record in RECORDS.items()}
    flows = {graph: _flows(graph, owners) for graph in graphs}
    new = {graph for graph in graphs if not graph.update.adapters[0].record.examined}
    for graph, flow in flows.items():
        own = {adapter.record for adapter in graph.update.adapters}
        for record in own:
            record.examined = True
        for source, sink in flow:
            if source in own and sink not in own:
                sink.passed_through = True

    settled = True
    for graph, flow in flows.items():
        update = graph.update
        own = {adapter.record for adapter in update.adapters}
        if any(record.passed_through for record in own):
            continue
        judges = {sink for source, sink in flow if source in own} - own
        earlier = {source for source, sink in flow if sink in own} - own - judges
        for record in sorted(earlier, key=lambda record: record.name) if judges else ():
            # Its loss may yet pass through this network, even if it didn't in pretraining.
            if not record.examined or (graph in new and not later.isdisjoint(owners[record])):
                settled = False
                continue
            update.adapters[0].record.warn_once(
                ChainedGeneratorWarning,
                record,
                f"{update.name!r}: this loss depends on the output of {record.name!r}, whose optimizer it doesn't "
                f"list, so {record.name!r} learns nothing from it. To train both, list both: "
                f"{update.name}=(loss, [its optimizer, that of {record.name}]). If not, detach() that output.",
            )
    return settled


def _flows(
    graph: Graph, owners: Mapping[OptimizerRecord, KeysView[int]]
) -> set[tuple[OptimizerRecord, OptimizerRecord]]:
    """The pairs of optimizers in which the first one's output is an input of the second one's layers."""
    present = {record: keys for record, keys in owners.items() if not keys.isdisjoint(graph.leaves)}
    if len(present) < 2:
        return set()
    layers = {record: graph.layers(keys) for record, keys in present.items()}
    outputs = {record: graph.above(found) for record, found in layers.items()}
    return {
        (source, sink)
        for source, sink in itertools.permutations(present, 2)
        if present[source].isdisjoint(present[sink])
        and not outputs[source].isdisjoint(layers[sink] - layers[source])
    }
