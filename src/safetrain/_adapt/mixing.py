"""Reads from a loss's graph how it combines its samples, which decides whether pieces of a batch add up to the whole.

Each node's result is one of three things. It depends on the weights alone, it has a value for each sample, or it has
been reduced over the samples. A loss splits exactly if it is a weighted sum of means, or of sums, and nothing else.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor, nn

from safetrain._adapt.findings import Findings
from safetrain._step.graph import Graph, describe_term
from safetrain._torch import modes, nodes
from safetrain._torch.nodes import Leaf, Node


class _Is(Enum):
    WEIGHTS = auto()
    SAMPLES = auto()
    REDUCED = auto()


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_SUMS = _names("Sum Nansum Dot")
_STATISTICS = _names("Var Std VarMean StdMean Norm LinalgVectorNorm Max Min Amax Amin Logsumexp Median Prod")
_LINEAR = _names(
    "Add Sub Rsub Neg Mul Div Sum Mean Stack Cat ToCopy Clone View UnsafeView Reshape Squeeze Unsqueeze Select Slice "
    "Unbind Alias"
)
_LOOK_UP = _names("Embedding Index Gather Expand Repeat")  # they make samples out of weights alone
_LAYERS = _names("Convolution Addmm Mm Bmm Cat")
_USED_BY_EACH = "a mean or sum over the batch that each sample then uses"


@dataclass(frozen=True)
class Factor:
    """What a term is multiplied and divided by on its way to the loss."""

    times: float = 1
    over: float = 1
    computed: float = 1
    """The part of `over` that came as tensors. Python's numbers may be `len(x)`, but a tensor may be `mask.sum()`."""
    has_one: bool = False
    """Whether one of the numbers is 1, as `len(x)` is in a piece of one sample."""

    def __mul__(self, other: Factor) -> Factor:
        numbers = self.times * other.times, self.over * other.over, self.computed * other.computed
        return Factor(*numbers, self.has_one or other.has_one)


@dataclass(frozen=True)
class Term:
    kind: str
    """"sum" or "mean" over the samples, or "weights" for a penalty that doesn't depend on them."""
    operation: str
    factor: Factor


class Reductions:
    def __init__(self, graph: Graph, count: int, dims: Collection[int]) -> None:
        """`count` is the number of samples, which are in one of `dims`."""
        self._graph, self._count, self._dims = graph, count, dims
        self.mixing: list[str] = []
        """What mixes the samples, in words."""
        self._is: dict[Node, _Is] = {}
        self._reducers: dict[Node, str] = {}
        self._told: set[Node | None] = set()
        for node in _operands_first(graph):
            self._is[node] = self._judge(node)
        self.terms = list(self._terms())

    def _operands(self, node: Node) -> list[tuple[Node, list[int]]]:
        return [
            (child, _shape(child, place)) for child, place in self._graph.edges[node] if child is not None
        ]

    def _judge(self, node: Node) -> _Is:
        if type(node) is Leaf:
            has_samples = not isinstance(node.variable, nn.Parameter) and self._count in node.variable.shape
            return _Is.SAMPLES if has_samples else _Is.WEIGHTS
        name, operands, edges = describe_term(node), self._operands(node), self._graph.edges[node]
        kinds = [self._is[child] for child, _ in operands]
        has_constant, shape = len(operands) < len(edges), _shape(node, 0)
        grows = math.prod(shape) > max((math.prod(each) for _, each in operands), default=0)
        if _Is.SAMPLES in kinds:
            if (how := self._reduction(node, name, operands)) is not None:
                self._reducers[node] = how
                if not how:
                    self._mixes(node, f"a {name} over the batch")
                return _Is.REDUCED
            if _Is.REDUCED in kinds:
                self._mixes(node, _USED_BY_EACH)
            return _Is.SAMPLES
        if _Is.REDUCED in kinds:
            if has_constant and grows and name not in ("Stack", "Cat"):
                self._mixes(node, _USED_BY_EACH)
                return _Is.SAMPLES
            is_product = name == "Mul" and kinds.count(_Is.REDUCED) > 1
            is_ratio = name == "Div" and len(edges) > 1 and self._is.get(edges[1][0]) is _Is.REDUCED
            if name not in _LINEAR or is_product or is_ratio:
                self._mixes(node, f"a {name} of a mean or sum over the batch")
            elif any(child in self._told for child, _ in operands):
                self._told.add(node)
            return _Is.REDUCED
        if name in _LOOK_UP or isinstance(node, nodes.Custom) or (name == "Mv" and edges[0][0] is None):
            return _Is.SAMPLES
        # Spectral norm also multiplies a weight by constants, but gets nothing that is as long as the batch.
        is_layer = has_constant and (grows or name.startswith(_LAYERS) or "Norm" in name)
        return _Is.SAMPLES if is_layer and any(size % self._count == 0 for size in shape) else _Is.WEIGHTS

    def _mixes(self, node: Node, how: str) -> None:
        """Only the first of a chain of such operations is worth naming."""
        if not any(child in self._told for child, _ in self._graph.edges[node]):
            self.mixing.append(how)
        self._told.add(node)

    def _reduction(self, node: Node, name: str, operands: list[tuple[Node, list[int]]]) -> str | None:
        """ "sum", "mean", "" for another statistic, or None if it leaves the samples apart."""
        if (reduction := nodes.saved_option(node, "reduction")) is not None:
            return {1: "mean", 2: "sum"}.get(reduction)
        if name not in (*_SUMS, "Mean", *_STATISTICS):
            return None
        child, shape = operands[0]
        dims = nodes.saved_option(node, "dim")
        if dims not in (None, ()) and shape:
            # Negative ones are saved as unsigned.
            dims = {
                (dim if dim < 2**63 else dim - 2**64) % len(shape)
                for dim in (dims if isinstance(dims, tuple) else (dims,))
            }
            is_batch = (
                dim % len(shape) in dims and shape[dim] == self._count
                for dim in self._dims
                if dim < len(shape)
            )
            if len(dims) < len(shape) and (not any(is_batch) or describe_term(child) == "Stack"):
                return None
        return "sum" if name in _SUMS else "mean" if name == "Mean" else ""

    def _terms(self) -> Iterator[Term]:
        todo, seen = [(root, Factor()) for root in self._graph.roots], set()
        for node, factor in todo:
            if node in seen:
                continue
            seen.add(node)
            name, operands = describe_term(node), [child for child, _ in self._operands(node)]
            if self._is[node] is _Is.WEIGHTS:
                yield Term("weights", name, factor)
            elif how := self._reducers.get(node):
                inner = operands[0]
                # As in (x / n).sum().
                while how == "sum" and (more := _factor(inner, self._graph)) is not None:
                    factor, inner = factor * more, self._operands(inner)[0][0]
                yield Term(how, name, factor)
            elif self._is[node] is _Is.REDUCED and name in _LINEAR:
                factor *= _factor(node, self._graph) or Factor()
                if name in ("Mul", "Div"):  # a learned weight on a term is no penalty
                    operands = [child for child in operands if self._is[child] is not _Is.WEIGHTS]
                todo += [(child, factor) for child in operands]


def _factor(node: Node, graph: Graph) -> Factor | None:
    """By what single number a node multiplies its one operand, and by what it divides it."""
    name, edges = describe_term(node), graph.edges[node]
    if name not in ("Mul", "Div") or sum(child is not None for child, _ in edges) != 1:
        return None
    with contextlib.suppress(RuntimeError, TypeError, ValueError), modes.without_dispatch():
        saved = nodes.saved_option(node, "self" if edges[0][0] is None else "other")
        number = float(saved)
        computed = 1 if _was_a_python_number(saved) else number
        return (
            Factor(number, 1, 1, number == 1) if name == "Mul" else Factor(1, number, computed, number == 1)
        )
    return None


def _was_a_python_number(saved: object) -> bool:
    """Autograd saves one as a tensor, which still gives way to any real tensor's dtype."""
    if not isinstance(saved, Tensor):
        return True
    narrow = torch.empty((), dtype=torch.float16 if saved.is_floating_point() else torch.int8)
    return torch.result_type(saved, narrow) == narrow.dtype != saved.dtype


def _shape(node: Node, place: int) -> list[int]:
    try:
        return list(nodes.shape_of(node, place))
    except (RuntimeError, IndexError):  # a nested tensor has none
        return []


def _operands_first(graph: Graph) -> Iterator[Node]:
    waiting = {node: sum(child is not None for child, _ in pairs) for node, pairs in graph.edges.items()}
    ready = [node for node, count in waiting.items() if not count]
    for node in ready:
        yield node
        for parent in graph.parents[node]:
            waiting[parent] -= 1
            if not waiting[parent]:
                ready.append(parent)


def needs_second_size(term: Term, count: int) -> bool:
    """Whether a factor may be the number of samples, as in `x.sum() / len(x)`. Only another piece size can tell."""
    times = term.factor.times
    if count == 1 and term.factor.has_one:
        return True
    if term.kind == "sum":
        return term.factor.over != 1 or times != 1
    return term.kind == "mean" and count > 1 and times % count == 0 and times < 10 * count


def kind_of(term: Term, count: int, other: tuple[Term, int] | None) -> str:
    """What a term comes to with its factors: "sum", "mean", "weights", or "" if the batch normalises it."""
    if other is None:
        return term.kind
    ours, theirs = term.factor, other[0].factor
    if term.kind == "sum" and ours.computed != theirs.computed:
        return ""
    if not (ours.over and theirs.over and theirs.times):
        return term.kind
    ratio = (ours.times / ours.over) / (theirs.times / theirs.over)
    if term.kind == "sum" and math.isclose(ratio, other[1] / count, rel_tol=1e-4):
        return "mean"
    if term.kind == "mean" and math.isclose(ratio, count / other[1], rel_tol=1e-4):
        return "sum"
    # A loss weight may change from run to run, so only the divisor is compared.
    return term.kind if math.isclose(ours.over, theirs.over, rel_tol=1e-4) else ""


_MOST_SHAPES = 256  # A graph that is new in every call mustn't grow this set for ever.


class SplitLosses:
    """One guard's knowledge of them. Each shape of graph is judged once."""

    def __init__(self, findings: Findings, reduction: str) -> None:
        self._findings, self._reduction = findings, reduction
        self._judged: set[Hashable] = set()
        self._seen: dict[Hashable, tuple[list[Term], int]] = {}
        """The terms of a doubtful loss as a piece of another size had them, and that size."""

    def note(self, name: str, graph: Graph, count: int, dims: Collection[int]) -> None:
        self._seen[name] = Reductions(graph, count, dims).terms, count

    def judge(self, name: str, graph: Graph, count: int, dims: Collection[int], *, may_ask: bool) -> bool:
        """Returns False if it needs to see a piece of another size first."""
        if (shape := hash((name, graph.shape))) in self._judged:
            return True
        found = Reductions(graph, count, dims)
        others, other_count = self._seen.pop(name, ([], count))
        is_comparable = other_count != count and [t.kind for t in others] == [t.kind for t in found.terms]
        if may_ask and not is_comparable and any(needs_second_size(term, count) for term in found.terms):
            return False
        if len(self._judged) < _MOST_SHAPES:
            self._judged.add(shape)
        for what in found.mixing:
            self._findings.mixing(f"{what}, in {name}")
        kinds = [
            kind_of(term, count, (others[index], other_count) if is_comparable else None)
            for index, term in enumerate(found.terms)
        ]
        for index, (term, kind) in enumerate(zip(found.terms, kinds, strict=True)):
            if not kind:
                self._findings.mixing(
                    f"a factor that depends on the batch, such as a division by a total, in {name}"
                )
            elif kind != self._reduction and not (kind == "weights" and self._reduction == "mean"):
                is_sure = is_comparable or not needs_second_size(term, count)
                if is_sure or term.kind == "mean" or not _is_by_size(term, count):
                    self._findings.scale(
                        f"{name} {index}", self._describe(name, term, kind, set(kinds), is_sure)
                    )
        return True

    def _describe(self, name: str, term: Term, kind: str, kinds: set[str], is_sure: bool) -> str:
        what = {
            "sum": "is a sum over the samples, so it counts for too little",
            "mean": "is a mean over the samples, so it counts once a piece",
            "weights": "depends on the weights alone, so it counts once a piece",
        }[kind]
        cure = "Write each term over the samples as a mean times a constant, with reduction='mean'."
        cure = f"Pass reduction={kind!r}." if kinds == {kind} and kind != "weights" else cure
        doubt = "" if is_sure else ", unless it is divided by their number"
        return (
            f"in {name}, a term that ends in {term.operation} {what} under reduction={self._reduction!r}{doubt}. "
            f"{cure}"
        )


def _is_by_size(term: Term, count: int) -> bool:
    """Where no second size could be run, a sum that is divided by exactly the piece's length passes for a mean."""
    return term.factor.over == count > 1
