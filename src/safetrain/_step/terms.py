"""Splits a loss into the terms that were added up to make it."""

from __future__ import annotations

from safetrain._step.graph import Graph
from safetrain._torch import nodes
from safetrain._torch.nodes import Node

_SUMS = frozenset({"AddBackward0", "AddBackward1", "SubBackward0", "SubBackward1", "RsubBackward1"})
_SCALINGS = frozenset({"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "NegBackward0"})
_JOINS = frozenset({"StackBackward0", "CatBackward0"})
_REDUCTIONS = frozenset({"SumBackward0", "MeanBackward0", "SumBackward1", "MeanBackward1"})
_RESHAPINGS = ("ToCopy", "Clone", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze")


def terms_of(graph: Graph) -> list[Node]:
    """The last node of each term that has a graph. Sums inside a mean over samples aren't split."""
    terms: list[Node] = []
    todo, seen = list(graph.roots), set()
    while todo:
        node = todo.pop()
        if node not in seen:
            seen.add(node)
            if parts := _parts(graph, node):
                todo += reversed(parts)
            else:
                terms.append(node)
    return terms


def _parts(graph: Graph, node: Node) -> list[Node]:
    """What a node adds up or merely passes on. Nothing, if it ends a term."""
    kind, operands = type(node).__name__, _operands(graph, node)
    if kind in _SUMS or _passes_on(graph, node):
        return operands
    if kind not in _REDUCTIONS:
        return []
    inner, position = graph.edges[node][0]
    if tuple(nodes.shape_of(inner, position)) in ((), (1,)):
        return operands
    while _passes_on(graph, inner):
        (inner,) = _operands(graph, inner)
    return _operands(graph, inner) if type(inner).__name__ in _JOINS else []


def _operands(graph: Graph, node: Node) -> list[Node]:
    return [child for child, _ in graph.edges[node] if child is not None]


def _passes_on(graph: Graph, node: Node) -> bool:
    kind = type(node).__name__
    return (kind in _SCALINGS or kind.startswith(_RESHAPINGS)) and len(_operands(graph, node)) == 1


def describe_term(node: Node) -> str:
    """The operation that ends a term: "MseLoss"."""
    return type(node).__name__.partition("Backward")[0] or type(node).__name__
