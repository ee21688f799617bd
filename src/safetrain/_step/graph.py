"""Reads an autograd graph: its nodes, its parameters, the terms of its loss, and what backward will run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from safetrain._step.updates import Update
from safetrain._torch import nodes
from safetrain._torch.nodes import Custom, Leaf, Node

# A weight is still that weight after these.
_TRANSPARENT = frozenset(
    f"{name}Backward0"
    for name in (
        "T",
        "Transpose",
        "Permute",
        "View",
        "UnsafeView",
        "Expand",
        "Unsqueeze",
        "Squeeze",
        "ToCopy",
    )
) | {"BroadcastBackward"}

# Which operand is the weight.
_WEIGHT_SLOT = {"ConvolutionBackward0": 1, "AddmmBackward0": 2, "MmBackward0": 1}

_BUILT_IN: set[type] = set()  # the kinds of node seen so far that aren't Python Functions


class Graph:
    """Everything that some tensors were computed from."""

    __slots__ = ("_parents", "custom", "edges", "leaves", "operations", "roots", "shape")

    def __init__(self, outputs: Iterable[Tensor], aliases: Mapping[int, int] | None = None) -> None:
        """`aliases` maps the id of a leaf to that of the parameter that it stands in for."""
        self.roots: list[Node] = [output.grad_fn or get_gradient_edge(output).node for output in outputs]
        # This loop runs for every node of every step.
        edges: dict[Node, tuple[tuple[Node, int], ...]] = {None: ()}
        leaves: dict[int, Node] = {}
        kinds, operations = [], []
        todo = [tuple([(root, 0) for root in self.roots])]
        for pairs in todo:
            for node, _ in pairs:
                kinds.append(kind := type(node))
                if node in edges:
                    continue
                if kind is Leaf:
                    edges[node] = ()
                    leaves[id(node.variable)] = node
                else:
                    edges[node] = below = node.next_functions
                    todo.append(below)
                    operations.append(node)
        del edges[None]
        self.edges = edges
        """Each node's operands, which are None where they need no gradient."""
        self.operations: list[Node] = operations
        """The nodes that aren't leaves."""
        self.leaves = {aliases.get(key, key): node for key, node in leaves.items()} if aliases else leaves
        """The node that accumulates each parameter's gradient, by the parameter's id."""
        self.shape = tuple(kinds)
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
        kind, operands = type(node).__name__, [child for child, _ in self.edges[node] if child is not None]
        scales = kind.startswith("MulBackward") and len(operands) == 1
        return operands[0] in weights and (scales or kind.startswith(("DivBackward", "WeightNorm")))


def _is_transparent(node: Node) -> bool:
    return type(node).__name__ in _TRANSPARENT


class LossGraph(Graph):
    """A loss, its graph, and the part of that graph that leads to the update's parameters."""

    __slots__ = ("_needed", "checkpoints", "loss", "reached", "update")

    def __init__(self, update: Update, loss: Tensor, aliases: Mapping[int, int] | None) -> None:
        self.update = update
        self.loss = loss
        super().__init__((loss,), aliases)
        own = update.parameters
        self.reached = {key: node for key, node in self.leaves.items() if key in own}
        self.checkpoints = list(filter(nodes.code_kept, self.custom))
        """Reentrant checkpoints, whose parameters only show once they run."""
        self._needed: set[Node] | None = None

    def value(self) -> Tensor:
        """A copy of the loss. The mean that mse_loss returns sits in the storage of all the errors."""
        value = self.loss.detach().clone()
        return value.reshape(()) if value.dim() else value

    def own_checkpoints(self) -> list[Node]:
        """The reentrant checkpoints that may hold some of the update's parameters."""
        return [node for node in self.checkpoints if may_hold(node, self.update.parameters)]

    def needed(self) -> set[Node]:
        """The nodes that the backward pass runs. Once it has run, those that it had to."""
        if self._needed is None or self.checkpoints:
            self._needed = self.above([*self.reached.values(), *self.own_checkpoints()])
        return self._needed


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
    parts = []
    for cell in (thing.__closure__ or ()) if inspect.isfunction(thing) else ():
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
