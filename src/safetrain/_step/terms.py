"""The terms of a loss: adds up named ones, and finds those that train nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from safetrain._errors import DeadTermWarning, LossError
from safetrain._step.graph import LINEAR, LossGraph, describe_term, parts_of, terms_of
from safetrain._step.report import add_scalars
from safetrain._step.updates import TERMS_SHAPE, Update, check_scalar, label, read_terms
from safetrain._torch import nodes
from safetrain._torch.nodes import Node


def graph_of(update: Update, given: object, aliases: Mapping[int, int] | None) -> LossGraph | None:
    """The graph of a tensor, or of the sum of named terms. None if there is no loss."""
    if given is None:
        return None
    terms: dict[str, Tensor] = {}
    if isinstance(given, Tensor):
        loss = check_scalar(update.name, None, given)
    elif isinstance(given, Mapping):
        if not (terms := read_terms(update.name, given, may_call=False)):
            return None
        loss, *others = terms.values()
        with torch.enable_grad():
            for term in others:
                loss = add_scalars(loss, term)
    else:
        cure = TERMS_SHAPE if isinstance(given, list | tuple) else "Pass it without .item()."
        raise LossError(
            f"{update.name!r}: the loss is a {type(given).__name__}, not a tensor. {cure} Pass None to leave this "
            "update out."
        )
    if not loss.requires_grad and len(update.passes) == 1:
        raise LossError(
            f"{label(update.name, terms)}: the loss has no graph. It was detached, rebuilt with torch.tensor(), or "
            "computed under no_grad or from frozen parameters alone. Pass None to leave this update out."
        )
    return LossGraph(update, loss, terms, aliases)


class Addend(NamedTuple):
    """One of the things that were added up to make a loss. It holds no node, so it can be kept for later calls."""

    description: str
    is_live: bool
    """Whether it trains some of the update's parameters."""
    parameters: frozenset[int]
    curvature: int
    """As a function of the network's score: 1 if convex, as losses are, -1 if concave, and 0 if linear."""
    slope: int
    """1 if it rises with that score, -1 if it falls, and 0 if only its target could tell."""


def addends_of(graph: LossGraph, phase: Sequence[LossGraph]) -> tuple[Addend, ...]:
    """Nothing, if this is a whole loss and all of it is live."""
    ends = terms_of(graph)
    live = graph.needed().intersection(ends)
    if len(live) == len(ends) and len(graph.update.passes) == 1:
        return ()
    # In a zero-sum game, G=(-d_loss, opt_g), a term that is dead for one player trains the other.
    for other in phase:
        if not live.isdisjoint(theirs := terms_of(other)):
            live = live | other.needed().intersection(theirs)
    signs, found = _signs(graph), []
    for place, end in enumerate(ends, 1):
        description = f"term {place} of the {len(ends)} in this loss"
        if names := graph.terms_above([end]):
            is_whole = len(terms_of(graph, graph.root_of(names[0]))) == 1
            description = f"{'the' if is_whole else 'a part of the'} term {names[0]!r}"
        leaves = (nodes.variable(node) for node in graph.below([end]) if type(node) is nodes.Leaf)
        parameters = frozenset(id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter))
        description += f" (it ends in {describe_term(end)})"
        found.append(Addend(description, end in live, parameters, *_bend(graph, end, signs[end])))
    return tuple(found)


def warn_of_dead_terms(update: Update, addends: Sequence[Addend]) -> None:
    dead = [addend for addend in addends if not addend.is_live]
    players = [fake for fake in addends if fake.is_live and any(_is_minimax(real, fake) for real in dead)]
    for addend in dead:
        if not any(addend.parameters <= fake.parameters for fake in players):
            cure = (
                "leave it out of the terms"
                if "the term" in addend.description
                else "detach() the term itself"
            )
            update.adapters[0].record.warn_once(
                DeadTermWarning,
                (update.name, addend.description),
                f"{update.name!r}: {addend.description} reaches none of the update's parameters, so it trains "
                "nothing. Remove the detach() on its way, or list the optimizer that it is for. If it is only there "
                f"to be reported, {cure}.",
            )


def warn_of_constant(update: Update, term: str, value: float) -> None:
    """A term with no graph. One that is zero is a placeholder, such as for a discriminator that hasn't started."""
    if value:
        update.adapters[0].record.warn_once(
            DeadTermWarning,
            (update.name, term),
            f"{update.name!r}: the term {term!r} is {value:.3g} but has no graph, so it trains nothing. Remove the "
            "detach() or no_grad on its way, or for a gradient penalty pass create_graph=True. If it is only there "
            "to be reported, leave it out of the terms.",
        )


def _is_minimax(real: Addend, fake: Addend) -> bool:
    """Whether these are the halves of a discriminator's loss, negated: `log D(real) + log(1 - D(fake))`.

    That is the generator's loss in the textbook, and its first half is meant to train nothing. A detached fake looks
    different: its term is an ordinary loss, and pulls the score the same way as the live one.
    """
    return (
        bool(real.parameters)
        and real.parameters <= fake.parameters
        and real.curvature == fake.curvature <= 0
        and real.slope * fake.slope <= 0
    )


_CONCAVE = frozenset({"Log", "Log1P", "LogSigmoid", "ClampMax", "Minimum"})
_CONVEX = frozenset({"Softplus", "Relu", "Clamp", "ClampMin", "Maximum"})
_WITH_TARGET = frozenset({"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "MseLoss", "NllLoss", "Pow"})


def _bend(graph: LossGraph, node: Node, sign: int) -> tuple[int, int]:
    """A term's curvature and slope, read from the operations between its end and the network's last layer."""
    curvature = 0
    while len(operands := graph.operands(node)) == 1:
        kind = describe_term(node)
        if kind in _WITH_TARGET:
            return curvature or sign, 0
        if kind in _CONCAVE or kind in _CONVEX:
            curvature = curvature or (sign if kind in _CONVEX else -sign)
        elif kind not in LINEAR:
            break
        node, sign = operands[0], sign * _sign(graph, node, operands[0])
    return curvature, sign


def _signs(graph: LossGraph) -> dict[Node, int]:
    """Whether the loss adds or subtracts each of its parts."""
    signs = dict.fromkeys(graph.roots, 1)
    todo = list(signs)
    for node in todo:
        for part in parts_of(graph, node):
            if part not in signs:
                signs[part] = signs[node] * _sign(graph, node, part)
                todo.append(part)
    return signs


def _sign(graph: LossGraph, node: Node, operand: Node) -> int:
    """-1 if the node negates this operand. A factor on an accelerator isn't read, since that would be a wait."""
    kind, is_first = describe_term(node), graph.edges[node][0][0] is operand
    if kind in ("Mul", "Div"):
        with contextlib.suppress(RuntimeError):  # a freed graph, which backward will report
            factor = nodes.saved_option(node, "other" if is_first else "self")
            if isinstance(factor, Tensor):
                factor = factor.item() if factor.is_cpu and factor.numel() == 1 else None
            return -1 if isinstance(factor, int | float) and factor < 0 else 1
    return -1 if kind in ("Neg", "Rsub") or (kind == "Sub" and not is_first) else 1
