"""Reads one loss's graph: its terms, the paths from them into the networks, and what it asks of a score.

It goes by parameters and not by modules. So it doesn't matter whether the discriminator is a module, is called through
`forward`, or shares an optimizer with the generator.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from safetrain._check.gradients import sample
from safetrain._check.recording import (
    NetworkOutput,
    OutputGradient,
    Path,
    Recording,
    Term,
    TermGradient,
    union,
)
from safetrain._step.graph import Graph, terms_of
from safetrain._torch.nodes import Leaf, Node
from safetrain._torch.watching import unobserved

# The tags that `forward` and `backward` leave on nodes for this module.
OUTPUTS = "safetrain.outputs"  # A dict whose keys are the networks' outputs that this node made.
FROZEN = "safetrain.frozen"  # The mask of this layer's frozen parameters, which a graph doesn't show.
ORIGINS = "safetrain.origins"  # See `Path.origins`.
SCORES = "safetrain.scores"  # Some values of this layer's output.
PENALTY = "safetrain.penalty"  # The line of the `autograd.grad(create_graph=True)` that returned this.
_SOURCES = "safetrain.sources"

RESHAPING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "T", "Transpose", "Permute", "Expand"}
    | {"Select", "Slice", "Split", "SplitWithSizes", "Unbind", "ToCopy", "Clone", "Alias", "Broadcast"}
)
LINEAR = RESHAPING | {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "Scale"}
_WEIGHT_OPERAND = {"Convolution": 1, "Addmm": 2, "Mm": 1}
_LARGEST_WEIGHT = 16  # Nodes. Spectral norm makes a weight in about 8; anything far larger is an activation.
_SCORES_KEPT = 16

_SQUARES = frozenset({"MseLoss", "Pow"})
_DISTANCES = _SQUARES | {"Abs", "SmoothL1Loss", "HuberLoss"}
_LOGISTIC = frozenset(
    {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "Log", "Log1P", "LogSigmoid", "Softplus"}
)
# A loss made of these wants a score higher, or lower, wherever the score stands.
_MONOTONE = LINEAR | _LOGISTIC | {"Sigmoid", "Tanh", "Relu", "Clamp", "ClampMin", "ClampMax", "Minimum"}
_MONOTONE |= {"Maximum", "Softmax", "LogSoftmax", "NllLoss", "AvgPool2D"}
_MOST = 0.8  # Of the samples. Labels are sometimes flipped on purpose.
_ON_A_LINE = 0.999  # The correlation between scores and gradients, which is 1 for one fixed target.
_APART = 0.25  # Targets nearer than this are one label, smoothed.

Gradients = tuple[Tensor | None, ...]


@cache
def _name(kind: type) -> str:
    return kind.__name__.partition("Backward")[0] or kind.__name__


def operands(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def operation(node: Node) -> str:
    """ "Mean" for a MeanBackward0. A product with a constant is "Scale"."""
    name = _name(type(node))  # type: ignore[arg-type]
    if name in ("Mul", "Div") and node.next_functions[-1 if name == "Div" else 0][0] is None:
        return "Scale"
    return "Scale" if name == "Mul" and len(operands(node)) == 1 else name


def behind(node: Node, skipped: frozenset[str] = RESHAPING) -> Node:
    """The node that made the values which this one only reshapes."""
    while operation(node) in skipped and len(below := operands(node)) == 1:
        node = below[0]
    return node


def descend(starts: Iterable[Node], stops_at: Callable[[Node], object]) -> tuple[list[Node], set[Node]]:
    """Go from the loss towards the inputs. Returns the nodes where that stopped, and those that it passed."""
    todo = list(starts)
    seen, stops = set(todo), []
    for node in todo:
        if stops_at(node):
            stops.append(node)
            continue
        for child in operands(node):
            if child not in seen:
                seen.add(child)
                todo.append(child)
    return stops, seen.difference(stops)


def weights_of(recording: Recording, node: Node) -> int:
    """The parameters that this node takes as operands. A node that has any is a *layer*."""
    pairs = node.next_functions
    if len(pairs) < 2:  # Weight decay is no layer.
        return node.metadata.get(FROZEN, 0)
    found, weight_at = node.metadata.get(FROZEN, 0), _WEIGHT_OPERAND.get(operation(node))
    for place, (child, _) in enumerate(pairs):
        if child is None:
            continue
        parts = [behind(child)]
        if place == weight_at:
            for part in parts:
                parts += operands(part)
                if len(parts) > _LARGEST_WEIGHT:
                    parts.clear()
        leaves = [part.variable for part in parts if type(part) is Leaf]
        # A learned weight of a loss term is no layer either.
        found |= recording.mask(
            p for p in leaves if recording.is_parameter(p) and (weight_at or p.numel() > 1)
        )
    return found


def last_layers(recording: Recording, node: Node) -> int:
    """The parameters of the last layers that ran on the way to a node."""
    found = 0

    def is_layer(candidate: Node) -> bool:
        nonlocal found
        found |= (weights := weights_of(recording, candidate))
        return weights != 0

    descend([node], is_layer)
    return found


def sources_of(recording: Recording, tensors: Iterable[Tensor]) -> int:
    """All the parameters that these tensors' graphs reach. Each answer is kept, so that no part is walked twice."""
    found = 0
    for tensor in tensors:
        start: Node = tensor.grad_fn
        if start is not None:
            known, passed = descend([start], lambda node: _SOURCES in node.metadata)
            leaves = (node.variable for node in passed if type(node) is Leaf)
            mask = recording.mask(filter(recording.is_parameter, leaves))
            start.metadata[_SOURCES] = mask = mask | union(node.metadata[_SOURCES] for node in known)
            found |= mask
    return found


def scores_in(output: Tensor) -> list[float] | None:
    """Some values of a tensor that has one number for each sample or patch, or two logits. Otherwise None."""
    if output.is_nested or not output.is_floating_point():
        return None
    if output.dim() == 2 and output.shape[1] == 2:
        output = output.detach().diff()
    elif output.dim() >= 2 and 1 not in (output.shape[1], output.shape[-1] if output.dim() == 3 else 0):
        return None
    values = sample(output, _SCORES_KEPT)
    return None if values is None else values.tolist()


class LossReader:
    """Knows, for each node of one graph, the parameters that went into it."""

    def __init__(self, recording: Recording, graph: Graph, tags: dict[Node, dict[str, Any]]) -> None:
        self._recording, self.graph, self._tags = recording, graph, tags
        self.reach: dict[Node, int] = {None: 0}
        self._origins: dict[Node, int] = {None: 0}
        self._frozen: dict[Node, int] = {None: 0}
        self._heads: dict[Node, int] = {}
        self._fill_masks()
        self.terms = terms_of(graph)
        layers, self.formula = descend(graph.roots, self._ends_formula)
        """`formula` has the nodes between the last layers and the loss."""
        self._paths = {node: self._path(node) for node in layers if self._heads[node]}
        self.paths = list(self._paths.values())

    def _fill_masks(self) -> None:
        reach, origins, edges, recording = self.reach, self._origins, self.graph.edges, self._recording
        frozen = self._frozen
        todo = list(edges)  # Operands mostly come later in this order, so few nodes are visited twice.
        while todo:
            node = todo[-1]
            if node in reach:
                todo.pop()
            elif missing := [child for child, _ in edges[node] if child not in reach]:
                todo += missing
            else:
                tags = self._tags.get(node, {})
                mask = fixed = tags.get(FROZEN, 0)
                cut = tags.get(ORIGINS, 0)
                if type(node) is Leaf and recording.is_parameter(node.variable):
                    mask = recording.bit(node.variable)
                for child, _ in edges[node]:
                    mask |= reach[child]
                    fixed |= frozen[child]
                    cut |= origins[child]
                reach[node], frozen[node], origins[node] = mask, fixed, cut

    def _ends_formula(self, node: Node) -> bool:
        # A penalty runs through the network backwards, so its "last layers" say nothing about whose loss it is.
        if node not in self._heads:
            is_penalty = PENALTY in self._tags.get(node, ())
            self._heads[node] = 0 if is_penalty else weights_of(self._recording, node)
        return self._heads[node] != 0 or PENALTY in self._tags.get(node, ())

    def _users(self, node: Node) -> set[Node]:
        """The nodes of the formula that use this one, directly or not."""
        return self.graph.above([node], self.formula.__contains__) - {node}

    def _path(self, layer: Node) -> Path:
        upwards = [layer]
        for node in upwards:
            if outputs := self._tags.get(node, {}).get(OUTPUTS):
                break
            upwards += [user for user in self.graph.parents[node] if user not in upwards]
        output: NetworkOutput | None = next(iter(outputs)) if outputs else None
        is_linear = set(map(operation, self._users(layer))) <= LINEAR | {"Minimum", "Min"}
        masks = self._heads[layer], self.reach[layer], self._frozen[layer], self._origins[layer]
        return Path(*masks, output, is_linear)

    def summands(self, term: Node) -> list[Node]:
        """The parts of a term that were added sample by sample, as in `(a + b).mean()`."""
        return descend([term], lambda node: node not in self.formula or operation(node) not in LINEAR)[0]

    def read_terms(self) -> Iterator[Term]:
        for term in self.terms:
            parts = self.summands(term)
            for node in [term, *parts] if len(parts) > 1 else [term]:
                paths = [
                    self._paths[stop]
                    for stop in descend([node], self._ends_formula)[0]
                    if stop in self._paths
                ]
                yield Term(self.reach[node], paths, operation(node), node is not term)

    def watch_scores(self, hooks: ExitStack) -> None:
        """For the pass that is about to run, note the gradient that each path's scores get."""
        for layer, path in self._paths.items():
            scores, users = self._tags.get(layer, {}).get(SCORES), self._users(layer)
            empty = OutputGradient(scores, [], frozenset(map(operation, users)))
            hooks.enter_context(layer.register_prehook(partial(_note_gradient, path, empty)))
            distances = [user for user in users if operation(user) in _DISTANCES]
            if len(distances) == 1 and empty.operations.isdisjoint(("Index", "Gather", "Select", "Slice")):
                hooks.enter_context(distances[0].register_prehook(partial(_note_distance, path)))
            if scores is not None and len(users.intersection(self.terms)) > 1:
                self._watch_terms(layer, path, scores, hooks)

    def _watch_terms(self, layer: Node, path: Path, scores: list[float], hooks: ExitStack) -> None:
        """Several terms use these scores, which get only the sum. So each term is read where they part."""
        graph, fork, shared = self.graph, layer, set()
        while len(users := set(graph.parents[fork])) == 1:
            (fork,) = users
            shared.add(operation(fork))
        if not shared <= RESHAPING | {"Sigmoid"}:
            return
        for user in users:
            above = graph.above([user])
            if len(terms := above.intersection(self.terms)) == 1:
                (term,) = terms
                place = next(i for i, (child, _) in enumerate(graph.edges[user]) if child is fork)
                empty = OutputGradient(scores, [], frozenset(shared.union(map(operation, above))))
                weights: list[float] = []
                note = partial(_note_term_gradient, path, self.terms.index(term), weights, empty, place)
                hooks.enter_context(term.register_prehook(partial(_note_weight, weights)))
                hooks.enter_context(user.register_hook(note))


def _read(empty: OutputGradient, gradient: Tensor | None) -> OutputGradient | None:
    with unobserved():
        values = None if gradient is None else scores_in(gradient)
    return None if values is None else empty._replace(gradients=values)


def _note_gradient(path: Path, empty: OutputGradient, gradients: Gradients) -> None:
    path.gradient = _read(empty, gradients[0])


def _note_distance(path: Path, gradients: Gradients) -> None:
    with unobserved():
        values = None if gradients[0] is None else sample(gradients[0], _SCORES_KEPT)
        path.nears_target = values is not None and values.is_floating_point() and bool(values.sum() > 0)


def _note_weight(weights: list[float], gradients: Gradients) -> None:
    if gradients[0] is not None:
        with unobserved():
            weights.append(float(gradients[0].detach().abs().sum()))


def _note_term_gradient(
    path: Path,
    term: int,
    weights: list[float],
    empty: OutputGradient,
    place: int,
    gradients: Gradients,
    _: Gradients,
) -> None:
    if weights and (gradient := _read(empty, gradients[place])) is not None:
        path.term_gradients[term] = TermGradient(weights[0], gradient)


class Aim(NamedTuple):
    """What a loss wants of a score: to equal `target` if it is a square, and otherwise to go up (1) or down (0)."""

    target: float
    is_square: bool = False


def aim_of(records: Sequence[OutputGradient]) -> Aim | None:
    """The label that these gradients stand for, or None if there is no one label.

    A gradient's sign isn't enough: a square pulls a score of -0.5 up, whether its target is 0 or 1. But its gradient
    lies on a line that crosses zero at the target. The same holds for a cross entropy and the score's sigmoid.
    """
    # A mean divides by the batch's size, and a scaler's overflow says nothing.
    size = len(records[0].gradients) if records else 0
    records = [r for r in records if len(r.gradients) == size and math.isfinite(sum(r.gradients))]
    if not records:
        return None
    operations, gradients = records[0].operations, [value for r in records for value in r.gradients]
    scores = [value for r in records for value in r.scores or ()]
    chances = [(1 + math.tanh(score / 2)) / 2 for score in scores]
    if operations & _SQUARES:
        if operations <= LINEAR | _SQUARES | {"AvgPool2D"}:
            target = _zero_crossing(scores, gradients)
            return None if target is None else Aim(target, is_square=True)
        if not operations <= LINEAR | _SQUARES | {"Sigmoid"} or not all(0 < p < 1 for p in chances):
            return None
        slopes = [value / (p * (1 - p)) for p, value in zip(chances, gradients, strict=False)]
        return _label(_zero_crossing(chances, slopes))
    if not operations <= _MONOTONE:
        return None
    if operations & _LOGISTIC and len(chances) == len(gradients):
        # A relativistic loss subtracts another score first.
        if "Sub" not in operations and (target := _zero_crossing(chances, gradients)) is not None:
            return _label(target)
        # A chance of 0.95 is pulled down by a label of 0.9 as well.
        pairs = zip(chances, gradients, strict=True)
        gradients = [value for p, value in pairs if (p < 1 - _APART if value > 0 else p > _APART)]
    up, down = sum(value < 0 for value in gradients), sum(value > 0 for value in gradients)
    return Aim(up > down) if max(up, down) > _MOST * (up + down) else None


def _label(chance: float | None) -> Aim | None:
    return None if chance is None or abs(chance - 0.5) < _APART / 2 else Aim(chance > 0.5)


def _zero_crossing(xs: list[float], ys: list[float]) -> float | None:
    try:
        if len(xs) < 3 or not statistics.correlation(xs, ys) > _ON_A_LINE:
            return None
        slope, intercept = statistics.linear_regression(xs, ys)
    except (ValueError, OverflowError):  # Their lengths differ, or one is constant.
        return None
    return -intercept / slope


def differ(one: Aim | None, other: Aim | None) -> bool | None:
    """None if they can't be compared."""
    if one is None or other is None or one.is_square != other.is_square:
        return None
    return abs(one.target - other.target) > _APART
