"""Reads an autograd graph: its nodes, its parameters, the terms of its loss, and what backward will run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, compress, repeat
from operator import is_, itemgetter, not_
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from safetrain._step.updates import Update, label
from safetrain._torch import nodes
from safetrain._torch.nodes import Custom, Leaf, Node

# A weight is still that weight after these.
_TRANSPARENT = frozenset(
    {
        "T",
        "Transpose",
        "Permute",
        "View",
        "UnsafeView",
        "Expand",
        "Unsqueeze",
        "Squeeze",
        "ToCopy",
        "Broadcast",
    }
)

# Which operand is the weight.
_WEIGHT_SLOT = {"ConvolutionBackward0": 1, "AddmmBackward0": 2, "MmBackward0": 1}

node_of = itemgetter(0)  # an edge is a node, and which of its results is used

_BUILT_IN: set[type] = set()  # the kinds of node seen so far that aren't Python Functions


class Graph:
    """Everything that some tensors were computed from."""

    __slots__ = ("_parents", "custom", "edges", "leaves", "operations", "roots", "shape")

    def __init__(self, outputs: Iterable[Tensor], aliases: Mapping[int, int] | None = None) -> None:
        """`aliases` maps the id of a leaf to that of the parameter that it stands in for."""
        self.roots: list[Node] = [output.grad_fn or get_gradient_edge(output).node for output in outputs]
        # This loop runs for every node of every step, so all else is left to `map` and its like, which run in C.
        edges: dict[Node, tuple[tuple[Node, int], ...]] = {None: ()}
        todo = [tuple(zip(self.roots, repeat(0)))]
        for pairs in todo:
            for node, _ in pairs:
                if node not in edges:
                    edges[node] = below = node.next_functions
                    if below:
                        todo.append(below)
        del edges[None]
        is_leaf = list(map(is_, map(type, edges), repeat(Leaf)))
        ends = list(compress(edges, is_leaf))
        leaves = dict(zip(map(id, map(nodes.variable, ends)), ends, strict=True))
        self.edges = edges
        """Each node's operands, which are None where they need no gradient."""
        self.operations: list[Node] = list(compress(edges, map(not_, is_leaf)))
        """The nodes that aren't leaves."""
        self.leaves = {aliases.get(key, key): node for key, node in leaves.items()} if aliases else leaves
        """The node that accumulates each parameter's gradient, by the parameter's id."""
        self.shape = tuple(map(type, map(node_of, chain.from_iterable(todo))))
        """The kind of node at the end of every edge."""
        self.custom: list[Node] = []
        """The nodes of Python Functions, compiled code among them."""
        if not _BUILT_IN.issuperset(self.shape):
            self.custom = [node for node in edges if isinstance(node, Custom)]
            _BUILT_IN.update(kind for kind in self.shape if not issubclass(kind, Custom))
        self._parents: dict[Node, list[Node]] | None = None

    @property
    def parents(self) -> dict[Node, list[Node]]:
        """The nodes that use each node's result."""
        if self._parents is None:
            parents: dict[Node, list[Node]] = {node: [] for node in self.edges}
            for node, pairs in self.edges.items():
                for child, _ in pairs:
                    if child is not None:
                        parents[child].append(node)
            self._parents = parents
        return self._parents

    def operands(self, node: Node) -> list[Node]:
        """The nodes that made those of this node's operands which need a gradient."""
        return [child for child, _ in self.edges[node] if child is not None]

    def leaves_of(self, parameters: Collection[int]) -> list[Node]:
        return [node for key, node in self.leaves.items() if key in parameters]

    def above(self, starts: Iterable[Node], through: Callable[[Node], bool] | None = None) -> set[Node]:
        """`starts` and all that was computed from them: what a backward pass runs in order to reach them."""
        parents = self.parents
        todo = list(starts)
        found = set(todo)
        for node in todo:
            for parent in parents[node]:
                if parent not in found and (through is None or through(parent)):
                    found.add(parent)
                    todo.append(parent)
        return found

    def below(self, starts: Iterable[Node]) -> set[Node]:
        """`starts` and all that they were computed from."""
        todo = list(starts)
        found = set(todo)
        for node in todo:
            for child, _ in self.edges[node]:
                if child is not None and child not in found:
                    found.add(child)
                    todo.append(child)
        return found

    def layers(self, parameters: Collection[int]) -> set[Node]:
        """The nodes that take one of these parameters as an operand, or a normalised one as their weight."""
        weights = self.above(self.leaves_of(parameters), _is_transparent)
        found = {user for weight in weights for user in self.parents[weight]} - weights
        normalised = self.above((node for node in found if self._normalises(node, weights)), _is_transparent)
        for weight in normalised:
            for user in self.parents[weight]:
                slot = _WEIGHT_SLOT.get(type(user).__name__)
                if slot is not None and self.edges[user][slot][0] is weight:
                    found.add(user)
        return found

    def is_frozen_layer(self, node: Node) -> bool:
        slot = _WEIGHT_SLOT.get(type(node).__name__)
        return slot is not None and self.edges[node][slot][0] is None

    def _normalises(self, node: Node, weights: set[Node]) -> bool:
        """Spectral norm, weight norm, or an equalised learning rate."""
        kind, operands = type(node).__name__, self.operands(node)
        scales = kind.startswith("MulBackward") and len(operands) == 1
        return operands[0] in weights and (scales or kind.startswith(("DivBackward", "WeightNorm")))


def _is_transparent(node: Node) -> bool:
    return describe_term(node) in _TRANSPARENT


class LossGraph(Graph):
    """A loss, its graph, and the part of that graph that leads to the update's parameters."""

    __slots__ = ("_needed", "checkpoints", "loss", "reached", "terms", "update")

    def __init__(
        self, update: Update, loss: Tensor, terms: Mapping[str, Tensor], aliases: Mapping[int, int] | None
    ) -> None:
        self.update = update
        self.loss = loss
        self.terms = terms
        """The named terms that `loss` is the sum of, if it was given as such."""
        super().__init__((loss,) if loss.requires_grad else (), aliases)
        own = update.parameters
        self.reached = {key: node for key, node in self.leaves.items() if key in own}
        self.checkpoints = list(filter(nodes.code_kept, self.custom))
        """Reentrant checkpoints, whose parameters only show once they run."""
        self._needed: set[Node] | None = None

    def root_of(self, term: str) -> Node | None:
        value = self.terms[term]
        return get_gradient_edge(value).node if value.requires_grad else None

    def terms_above(self, starts: Iterable[Node]) -> list[str]:
        """The named terms that were computed from any of these nodes."""
        found = self.above(starts) if self.terms else set()
        return [term for term in self.terms if self.root_of(term) in found]

    def label(self, at_fault: Iterable[Node] = ()) -> str:
        """For a message: the update, and the terms that lead to these nodes."""
        return label(self.update.name, self.terms if len(self.terms) == 1 else self.terms_above(at_fault))

    def older_than(self, start: int) -> set[Node]:
        """The operations that ran before this thread made the node of age `start`.

        Other threads number their nodes from zero, so one that was computed from a new node counts as new.
        """
        since = range(start, nodes.now())
        old = {node for node in self.operations if nodes.age(node) not in since}
        return old and old - self.above(node for node in self.operations if node not in old)

    def own_checkpoints(self) -> list[Node]:
        """The reentrant checkpoints that may hold some of the update's parameters."""
        return [node for node in self.checkpoints if may_hold(node, self.update.parameters)]

    def needed(self) -> set[Node]:
        """The nodes that the backward pass runs. Once it has run, those that it had to."""
        if self._needed is None or self.checkpoints:
            self._needed = self.above([*self.reached.values(), *self.own_checkpoints()])
        return self._needed


# The operations that are linear in an operand, by the names that `describe_term` gives.
SUMS = frozenset({"Add", "Sub", "Rsub"})
SCALINGS = frozenset({"Mul", "Div", "Neg"})
JOINS = frozenset({"Stack", "Cat"})
REDUCTIONS = frozenset({"Sum", "Mean"})
RESHAPINGS = frozenset({"ToCopy", "Clone", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"})
LINEAR = SUMS | SCALINGS | JOINS | REDUCTIONS | RESHAPINGS


def terms_of(graph: Graph, root: Node | None = None) -> list[Node]:
    """The last node of each term that has a graph. Sums inside a mean over samples aren't split."""
    terms: list[Node] = []
    todo, seen = list(graph.roots) if root is None else [root], set()
    while todo:
        node = todo.pop()
        if node not in seen:
            seen.add(node)
            if parts := parts_of(graph, node):
                todo += reversed(parts)
            else:
                terms.append(node)
    return terms


def parts_of(graph: Graph, node: Node) -> list[Node]:
    """What a node adds up or merely passes on. Nothing, if it ends a term."""
    kind, operands = describe_term(node), graph.operands(node)
    if kind in SUMS or _passes_on(graph, node):
        return operands
    if kind not in REDUCTIONS:
        return []
    inner, position = graph.edges[node][0]
    if tuple(nodes.shape_of(inner, position)) in ((), (1,)):
        return operands
    while _passes_on(graph, inner):
        (inner,) = graph.operands(inner)
    return graph.operands(inner) if describe_term(inner) in JOINS else []


def _passes_on(graph: Graph, node: Node) -> bool:
    return describe_term(node) in SCALINGS | RESHAPINGS and len(graph.operands(node)) == 1


def describe_term(node: Node) -> str:
    """The operation that ends a term: "MseLoss"."""
    return type(node).__name__.partition("Backward")[0] or type(node).__name__


def parameters_in(code: Iterable[object]) -> list[set[int]]:
    """The parameters' ids for each module that these callables are, are bound to, or enclose."""
    found, todo = [], list(code)
    seen = set(map(id, todo))
    for thing in todo:
        if isinstance(thing, nn.Module):
            found.append(set(map(id, thing.parameters())))
        for part in _referents(thing):
            if id(part) not in seen:
                seen.add(id(part))
                todo.append(part)
    return found


def _referents(thing: Any) -> list[object]:
    if inspect.ismethod(thing):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if not inspect.isfunction(thing):
        return []
    parts = []
    for cell in thing.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            parts.append(cell.cell_contents)
    return parts


INSIDE = "safetrain.inside"  # in a checkpoint's metadata once it has run: the ids of the leaves that it hides


def may_hold(checkpoint: Node, parameters: Collection[int]) -> bool:
    """False if this reentrant checkpoint is known to use none of these parameters."""
    inside = checkpoint.metadata.get(INSIDE)
    if inside is None:
        inside = _declared_parameters(checkpoint)
    return inside is None or any(key in parameters for key in inside)


def _declared_parameters(checkpoint: Node) -> set[int] | None:
    """What a hand-written checkpoint holds, if it says. Many can run only once, so it can't be run to find out."""
    if nodes.is_torchs_checkpoint(checkpoint):
        return None
    code = nodes.code_kept(checkpoint)
    operands = (child for child, _ in checkpoint.next_functions if type(child) is nodes.Leaf)
    listed = any(isinstance(leaf.variable, nn.Parameter) for leaf in operands)
    if listed or all(isinstance(getattr(each, "__self__", each), nn.Module) for each in code):
        return set().union(*parameters_in(code))
    return None
