"""The warnings about a phase that is valid, but probably not what was meant."""

from __future__ import annotations

import itertools
from collections.abc import KeysView, Mapping, Sequence, Set

from safetrain._errors import (
    ChainedGeneratorWarning,
    DeadTermWarning,
    LeftoverGradientWarning,
    SharedParameterWarning,
)
from safetrain._step.engines import Engine
from safetrain._step.graph import Graph
from safetrain._step.ledger import LEDGERS, Ledger, parameters_of
from safetrain._step.route import Route
from safetrain._step.terms import describe_term, terms_of

_SHAPES_REMEMBERED = 256


def discard_gradients(engines: Sequence[Engine]) -> None:
    """Set every `.grad` to None, with a warning if it can only have come from a stray backward pass."""
    for engine in engines:
        leftovers = 0
        for parameter in engine.parameters.values():
            if parameter.grad is not None:
                parameter.grad = None
                leftovers += 1
        if leftovers and engine.ledger.has_stepped:
            engine.ledger.warn_once(
                LeftoverGradientWarning,
                None,
                f"{engine.ledger.name!r}: {leftovers} of its parameters hold a gradient from a backward() "
                "outside gan_step. It is discarded. Remove that call, and add its loss to this update's if it "
                "was meant to count.",
            )


def advise(routes: Sequence[Route], later: Set[int]) -> None:
    """Look for the other warnings, unless these updates have had graphs of these shapes before.

    `later` has the ids of the parameters that only the call's later phases step.
    """
    shape = 0
    for route in routes:
        shape = hash(
            (shape, route.update.name, *route.update.parameters, *route.graph.leaves, route.graph.shape)
        )
    ledger = routes[0].update.engines[0].ledger
    if shape in ledger.shapes:
        return
    _shared_parameters(routes)
    _dead_terms(routes)
    if _chained_generators(routes, later):
        if len(ledger.shapes) >= _SHAPES_REMEMBERED:
            ledger.shapes.clear()
        ledger.shapes.add(shape)


def _shared_parameters(routes: Sequence[Route]) -> None:
    engines = {engine: route.update.name for route in routes for engine in route.update.engines}
    for one, other in itertools.combinations(engines, 2):
        if shared := [p for key, p in one.parameters.items() if key in other.parameters and p.requires_grad]:
            names = " and ".join(dict.fromkeys((repr(engines[one]), repr(engines[other]))))
            one.ledger.warn_once(
                SharedParameterWarning,
                other.ledger,
                f"Two optimizers of {names} share {len(shared)} parameters, which step twice in this phase; the "
                f"first has shape {tuple(shared[0].shape)}. Give each parameter to one optimizer, and list that "
                "optimizer in every update that should train it: name=(loss, [opt_a, opt_b]).",
            )


def _dead_terms(routes: Sequence[Route]) -> None:
    terms = {route: terms_of(route.graph) for route in routes}
    live = {route: route.needed().intersection(terms[route]) for route in routes}
    for route in routes:
        update = route.update
        # In a zero-sum game, G=(-d_loss, opt_g), a term that is dead for one player trains the other.
        players = (other for other in routes if not live[route].isdisjoint(terms[other]))
        alive = set().union(*map(live.__getitem__, players))
        for place, term in enumerate(terms[route]):
            if term not in alive:
                update.engines[0].ledger.warn_once(
                    DeadTermWarning,
                    (update.name, place, type(term).__name__),
                    f"{update.name!r}: term {place + 1} of the {len(terms[route])} in this loss (it ends in "
                    f"{describe_term(term)}) reaches none of the update's parameters, so it trains nothing. Remove "
                    "the detach() on its way, or list the optimizer that it is for. If it is only there to be "
                    "reported, detach() the term itself.",
                )


def _chained_generators(routes: Sequence[Route], later: Set[int]) -> bool:
    """Warn of `earlier -> this update -> a discriminator`. False if that can only be judged on a later call.

    A discriminator's loss also depends on an earlier network. But it ends at its own layers, and other losses
    pass through those.
    """
    owners = {ledger: parameters_of(optimizer).keys() for optimizer, ledger in LEDGERS.items()}
    flows = {route: _flows(route.graph, owners) for route in routes}
    new = {route for route in routes if not route.update.engines[0].ledger.examined}
    for route, flow in flows.items():
        own = {engine.ledger for engine in route.update.engines}
        for ledger in own:
            ledger.examined = True
        for source, sink in flow:
            if source in own and sink not in own:
                sink.passed_through = True

    settled = True
    for route, flow in flows.items():
        update = route.update
        own = {engine.ledger for engine in update.engines}
        if any(ledger.passed_through for ledger in own):
            continue
        judges = {sink for source, sink in flow if source in own} - own
        earlier = {source for source, sink in flow if sink in own} - own - judges
        for ledger in sorted(earlier, key=lambda ledger: ledger.name) if judges else ():
            # Its loss may yet pass through this network, even if it didn't in pretraining.
            if not ledger.examined or (route in new and not later.isdisjoint(owners[ledger])):
                settled = False
                continue
            update.engines[0].ledger.warn_once(
                ChainedGeneratorWarning,
                ledger,
                f"{update.name!r}: this loss depends on the output of {ledger.name!r}, whose optimizer it doesn't "
                f"list, so {ledger.name!r} learns nothing from it. To train both, list both: "
                f"{update.name}=(loss, [its optimizer, that of {ledger.name}]). If not, detach() that output.",
            )
    return settled


def _flows(graph: Graph, owners: Mapping[Ledger, KeysView[int]]) -> set[tuple[Ledger, Ledger]]:
    """The pairs of optimizers in which the first one's output is an input of the second one's layers."""
    present = {ledger: keys for ledger, keys in owners.items() if not keys.isdisjoint(graph.leaves)}
    if len(present) < 2:
        return set()
    layers = {ledger: graph.layers(keys) for ledger, keys in present.items()}
    outputs = {ledger: graph.above(found) for ledger, found in layers.items()}
    return {
        (source, sink)
        for source, sink in itertools.permutations(present, 2)
        if present[source].isdisjoint(present[sink])
        and not outputs[source].isdisjoint(layers[sink] - layers[source])
    }
