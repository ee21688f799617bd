"""Judges whether the losses of a batch's pieces add up to the whole batch's."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from safetrain._memory.findings import Findings
from safetrain._memory.reductions import Reductions, Term, kind_of, needs_second_size
from safetrain._step.graph import Graph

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
