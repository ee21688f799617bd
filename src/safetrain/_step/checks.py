"""Checks a phase's losses before backward: errors for a wrong gradient, and warnings for a likely mistake."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any, NamedTuple

from safetrain._errors import (
    ChainedGeneratorWarning,
    LossError,
    LostGradientError,
    SharedParameterWarning,
    StaleGraphError,
    UnsupportedError,
)
from safetrain._step import gradients
from safetrain._step.graph import (
    RESHAPINGS,
    SCALINGS,
    SUMS,
    Graph,
    LossGraph,
    describe_term,
    node_of,
    parameters_in,
)
from safetrain._step.nonfinite import last_nodes
from safetrain._step.optimizers import (
    RECORDS,
    OptimizerAdapter,
    OptimizerRecord,
    parameters_of,
    remember,
    steps_since,
)
from safetrain._step.terms import Addend, addends_of
from safetrain._step.updates import Update
from safetrain._torch import nodes
from safetrain._torch.nodes import Node


def check_graph(graph: LossGraph) -> None:
    """Raise if backward would give the update no gradient, or a wrong one."""
    update, own = graph.update, graph.update.parameters
    # One of several passes may train nothing. That is a dead term, unless they all do.
    if not graph.reached and len(update.passes) == 1 and not graph.own_checkpoints():
        raise unreachable_error(update, graph.leaves)
    for key in graph.reached:
        if not own[key].requires_grad:
            raise LostGradientError(
                f"{graph.label([graph.reached[key]])}: a parameter of shape {tuple(own[key].shape)} was frozen after "
                "the forward pass, so it would get no gradient from this loss. gan_step needs no freezing: remove "
                "that requires_grad_(False). To leave a layer out of training, freeze it before the forward pass."
            )
    check_fresh(graph)


def unreachable_error(update: Update, leaves: Collection[int]) -> LossError:
    others = [
        repr(record.name)
        for optimizer, record in RECORDS.items()
        if not parameters_of(optimizer).keys().isdisjoint(leaves)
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


def stale_error(graph: LossGraph, at_fault: Iterable[Node], what: str) -> StaleGraphError:
    """The error for a graph that is older than a change of its weights."""
    return StaleGraphError(
        f"{graph.label(at_fault)}: {what} after the forward pass that this loss comes from, so its gradient would be "
        "wrong. If a tensor is carried over from an earlier step, such as an RNN's hidden state or a past frame, "
        "detach() it before you use it again. Otherwise give all the losses as tensors to one gan_step call, which "
        "differentiates them before it steps, or run the forward pass after the step: "
        f"{graph.update.name}=(lambda: ..., opt)."
    )


def check_fresh(graph: LossGraph) -> None:
    """Raise if a node that the backward pass needs used a weight that has stepped since.

    torch's version check sees only weights that a node saved as they are. It misses those that autocast copied, and
    those that a checkpoint or FSDP fetches again in backward. So each node's sequence number, its age, is compared
    with the number at which each optimizer last stepped.
    """
    for stepped, moved, old in steps_after(graph, only_users=True):
        if graph.leaves.keys().isdisjoint(moved):
            users, stale = old, _reruns_frozen_weights(graph, old, moved, graph.needed)
        else:
            users = graph.layers(moved) & old if _uses(graph, old, moved) else set()
            stale = _needs_a_user(users, moved, graph.needed())
        if stale:
            raise stale_error(graph, users, f"the weights of {stepped!r} were stepped")


def _uses(graph: Graph, old: Iterable[Node], moved: frozenset[int]) -> bool:
    """Whether one of these nodes takes one of these parameters."""
    operands = itertools.chain.from_iterable(map(graph.edges.__getitem__, old))
    return not set(map(graph.leaves.get, graph.leaves.keys() & moved)).isdisjoint(map(node_of, operands))


def steps_after(graph: Graph, *, only_users: bool = False) -> Iterator[tuple[str, frozenset[int], set[Node]]]:
    """The steps that came after a part of this graph: whose, of which parameters, and the nodes that came before.

    With `only_users`, a step is left out if its parameters are in the graph, but only in the newer part. That is D's
    step in every alternating loop, so it has to be quick.
    """
    ages = list(map(nodes.age, graph.operations))
    for stepped, moved, moved_at in steps_since(min(ages, default=nodes.now())):
        old = set(itertools.compress(graph.operations, map(moved_at.__gt__, ages)))
        if only_users and not graph.leaves.keys().isdisjoint(moved) and not _uses(graph, old, moved):
            continue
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
        joined = old.intersection(graph.operands(node)) - found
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
    if not code:
        return False
    kept = {id(each): each for node in needed().intersection(code) for each in code[node]}
    return any(keys and keys <= moved for keys in parameters_in(kept.values()))


def clear_gradients(adapters: Sequence[OptimizerAdapter]) -> None:
    """Set every `.grad` to None, and raise if that loses the gradient of a backward pass outside gan_step.

    What is there at an optimizer's first call doesn't count, since pretraining leaves its last gradient behind.
    """
    for adapter in adapters:
        record = adapter.record
        filled = [parameter for parameter in adapter.parameters.values() if parameter.grad is not None]
        # `zero_grad(set_to_none=False)` leaves zeros, in which nothing is lost.
        if filled and record.owns_gradients and _holds_values(filled):
            raise LostGradientError(
                f"{record.name!r}: {len(filled)} of its parameters hold a gradient from a backward() outside "
                "gan_step, which this step would throw away. If that loss is meant to count, remove its backward() "
                "and add it to this update's loss. If you have applied it yourself, or don't want it, call "
                "zero_grad() on this optimizer before gan_step."
            )
        for parameter in filled:
            parameter.grad = None
        record.owns_gradients = True


def _holds_values(parameters: Sequence[Any]) -> bool:
    found = {id(parameter): parameter.grad for parameter in parameters}
    gradients.coalesce(found)
    return bool(gradients.largest(found))


class Summary(NamedTuple):
    """What is worked out once for each shape of graph. It holds no node, only places in `graph.operations`."""

    kind: int
    """The same for graphs with the same terms and sorts of operation, in any process. See health.py."""
    cast: int | None
    """A cast to 16 bits, which shows whether autocast is using float16."""
    probes: tuple[tuple[str, int], ...]
    addends: tuple[Addend, ...]


def examine(graphs: Sequence[LossGraph], later: Set[int]) -> list[Summary]:
    """Summarise these graphs and look for the warnings, unless these updates have had these shapes before.

    `later` has the ids of the parameters that only the call's later phases step.
    """
    shape = 0
    for graph in graphs:
        update = graph.update
        terms = [(term, value.requires_grad) for term, value in graph.terms.items()]
        shape = hash(
            (shape, update.name, len(update.passes), *terms, *update.parameters, *graph.leaves, graph.shape)
        )
    shapes = graphs[0].update.adapters[0].record.shapes
    summaries: list[Summary]
    summaries, is_settled = shapes.get(shape, ([], False))
    if not is_settled:
        summaries = summaries or [_summarise(graph, graphs) for graph in graphs]
        _shared_parameters(graphs)
        remember(shapes, shape, (summaries, _chained_generators(graphs, later)))
    return summaries


def _summarise(graph: LossGraph, phase: Sequence[LossGraph]) -> Summary:
    kinds = [type(node).__name__ for node in graph.operations]
    if "Error" in kinds:
        # torch joins this node to no parameter, so a backward pass with `inputs=` would pass it by in silence.
        stops = [node for node in graph.operations if type(node).__name__ == "Error"]
        raise UnsupportedError(
            f"{graph.label(stops)}: this loss differentiates a gradient, and a custom Function on its way is marked "
            "@once_differentiable, so a part of the result would be missing. Remove that decorator and write its "
            "backward with torch's operations, or use plain layers where the gradient penalty passes."
        )
    casts = (place for place, kind in enumerate(kinds) if kind == "ToCopyBackward0")
    cast = next((place for place in casts if nodes.dtype_of(graph.operations[place]).itemsize == 2), None)
    glue = (
        SUMS | SCALINGS | RESHAPINGS
    )  # A loss is of the same kind however its terms are weighted and added.
    sorts = sorted({type(node).__name__ for node in graph.operations if describe_term(node) not in glue})
    kind = zlib.crc32(ascii((graph.update.name, sorted(graph.terms), sorts, len(graph.leaves))).encode())
    return Summary(kind, cast, last_nodes(graph), addends_of(graph, phase))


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
                "optimizer in every update that should train it: name=(loss, [opt_a, opt_b]). If both steps are meant, "
                "as in InfoGAN, give the second its own phase: name=(lambda: ..., opt).",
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
        if not judges:
            continue
        earlier = {source for source, sink in flow if sink in own} - own - judges
        for record in sorted(earlier, key=lambda record: record.name):
            # Its loss may yet pass through this network, even if it didn't in pretraining.
            if not record.examined or (graph in new and not later.isdisjoint(owners[record])):
                settled = False
                continue
            update.adapters[0].record.warn_once(
                ChainedGeneratorWarning,
                record,
                f"{graph.label(graph.leaves_of(owners[record]))}: this loss depends on the output of {record.name!r}, "
                f"whose optimizer it doesn't list, so {record.name!r} learns nothing from it. To train both, list "
                f"both: {update.name}=(loss, [its optimizer, that of {record.name}]). If not, detach() that output.",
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
