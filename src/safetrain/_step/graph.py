"""Reads an autograd graph: its nodes, the parameters at its leaves, and which nodes lead to which."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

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
