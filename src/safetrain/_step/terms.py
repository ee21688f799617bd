"""Splits a loss into the terms that were added up to make it."""

from __future__ import annotations

from safetrain._internals.nodes import Node
from safetrain._step.graph import Graph

_SUMS = frozenset({"AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "RsubBackward1"})
_SCALINGS = frozenset({"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "NegBackward0"})
_JOINS = frozenset({"StackBackward0", "CatBackward0"})
_REDUCTIONS = frozenset({"SumBackward0", "MeanBackward0", "SumBackward1", "MeanBackward1"})


def terms_of(graph: Graph) -> list[Node]:
    """The last node of each term that has a graph. Sums inside a mean over samples aren't split."""
    terms: list[Node] = []
    todo, seen = list(graph.roots), set()
    while todo:
        node = todo.pop()
        if node in seen:
            continue
        seen.add(node)
        kind = type(node).__name__
        operands = [child for child, _ in graph.edges[node] if child is not None]
        if kind in _SUMS or (kind in _SCALINGS and len(operands) == 1):
            todo += reversed(operands)
        elif kind in _REDUCTIONS and type(operands[0]).__name__ in _JOINS:
            todo += [child for child, _ in reversed(graph.edges[operands[0]]) if child is not None]
        else:
            terms.append(node)
    return terms


def describe_term(node: Node) -> str:
    """The operation that ends a term: "MseLoss"."""
    return type(node).__name__.partition("Backward")[0] or type(node).__name__
