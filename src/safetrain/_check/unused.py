"""Finds terms of a loss that train nothing."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Hashable, Iterator, Mapping, Set

from torch import Tensor

from safetrain._check.forward import CALLS, Cut, Stage
from safetrain._check.recording import ModuleOutput, Pass, Recording, Term, listed, variables
from safetrain._check.report import Finding, Line
from safetrain._step.graph import Graph
from safetrain._text import count
from safetrain._torch.nodes import Node
from safetrain._warn import user_frames

KIND = "dead-term"
_LINEAR = (
    "Add",
    "Sub",
    "Rsub",
    "Neg",
    "Sum",
    "Mean",
    "Stack",
    "Cat",
    "View",
    "Squeeze",
    "Unsqueeze",
    "ToCopy",
)
_REATTACH = (
    "Remove the `detach()`, `.data` or `no_grad` on the way to this term. If it is only there to be logged, "
    "leave it out of the loss."
)
_FEWEST = 3  # A pass that trains nothing once or twice is a warm-up, or a skipped step.


def judge_constant_term(recording: Recording, graph: Graph, node: Node, cut: Cut) -> None:
    """`node` added something without a graph. That is a term only if the loss is linear in it."""

    def is_linear(user: Node) -> bool:
        name = type(user).__name__.partition("Backward")[0]
        return name in _LINEAR or (name in ("Mul", "Div") and any(c is None for c, _ in graph.edges[user]))

    if (
        cut.line is None
        or (KIND, cut.line) in recording.findings
        or graph.above([node], is_linear).isdisjoint(graph.roots)
    ):
        return
    trained = recording.describe(
        leaf.variable for key, leaf in graph.leaves.items() if key in recording.masks
    )
    if cut.stage is Stage.GRADIENT:
        message = (
            f"A penalty made from this gradient is added to the loss of {trained}, but it has no graph, so "
            "it trains nothing."
        )
        fix = "Pass `create_graph=True` to `autograd.grad`."
    else:
        message = (
            f"{recording.names.of(cut.network)} is frozen, and its input here is cut from its graph. So the "
            f"term made from it is a constant in the loss, and {trained} learns nothing from it."
        )
        fix = _REATTACH
    recording.findings[KIND, cut.line] = Finding.at(cut.line, KIND, trained, message, fix)


def unused_penalties(made: Mapping[Line, int], used: Set[Line]) -> Iterator[Finding]:
    for line, times in made.items():
        if times >= _FEWEST and line not in used:
            message = (
                "This gradient is made with `create_graph=True`, but no backward pass ever goes through it."
            )
            fix = "Add the penalty to the loss. If it is only there to be logged, drop `create_graph=True`."
            yield Finding.at(line, KIND, "", message, fix)


def dead_terms(recording: Recording, explained: int) -> Iterator[Finding]:
    """`explained` are the optimizers that have a finding of their own, which their terms would only repeat."""
    kinds: dict[Hashable, list[Pass]] = {}
    for record in recording.passes:
        kinds.setdefault(record.kind, []).append(record)
    live = explained | sum(owner.bit for owner in recording.owners.values() if not owner.steps)
    for records in kinds.values():
        used = 0
        for record in records:
            used |= record.used_by
        first = records[0]
        if used:
            for term in first.terms:
                if not term.reaches & (used | live) and not _is_excused(term, first):
                    yield _dead_term(recording, first, term, used)
        elif (
            len({record.tick for record in records}) >= _FEWEST
            and first.reaches
            and not first.reaches & live
            and (call := _only_on_cut_input(first))
        ):
            name = recording.names.of(call.network)
            message = (
                f"{name}'s input here is cut from its graph, so the backward pass at {first.line} reaches "
                f"only {name}, whose gradients are cleared before it steps. That loss trains nothing."
            )
            starved = [
                owner for owner in recording.owners.values() if owner.steps and not owner.had_gradients
            ]
            yield Finding.at(
                call.line, KIND, listed(map(recording.trained_by, starved)) or name, message, _REATTACH
            )


def _only_on_cut_input(record: Pass) -> ModuleOutput | None:
    """Other unused passes have their reasons: sharpness-aware steps, attacks on the input, measurements."""
    calls = [call for call, _ in record.calls]
    return calls[0] if calls and all(call.input_is_cut for call in calls) else None


def _is_excused(term: Term, record: Pass) -> bool:
    if term.unowned or not term.reaches:  # Whether those ought to be trained is another rule's question.
        return True
    # A minimax loss has a term for real data, constant for the generator, beside the one that trains it.
    call = term.call
    return (
        call is not None
        and not call.input_is_cut
        and any(other.network is call.network and reaches & ~other.owners for other, reaches in record.calls)
    )


def _dead_term(recording: Recording, record: Pass, term: Term, used: int) -> Finding:
    trained = listed(map(recording.trained_by, recording.among(used)))
    reached = recording.trained_by(recording.among(term.reaches)[0])
    source = (
        f"that comes from this call of {recording.names.of(term.call.network)}"
        if term.call
        else "of this loss"
    )
    message = (
        f"The term {source} (it ends in {term.operation}) doesn't reach {trained}, which the backward pass "
        f"at {record.line} is for. It reaches only {reached}, whose gradients are cleared unused, so it "
        "trains nothing."
    )
    fix = f"{_REATTACH} If it is meant for {reached}, step that optimizer before its gradients are cleared."
    return Finding.at(term.call.line if term.call else record.line, KIND, trained, message, fix)


_FEWEST_KEPT = 5
_NEARLY_ALL = 0.9  # A window of the last few losses doesn't grow.


class KeptGraphs:
    """Asked after every step, since the variables that hold graphs may be gone when the script has ended."""

    def __init__(self, recording: Recording, alive: list[weakref.ref[ModuleOutput]]) -> None:
        self._recording, self._alive = recording, alive
        self._made: dict[Line, set[int]] = {}
        self._holder: str | None = None
        self._growing: tuple[ModuleOutput, int] | None = None

    def look(self) -> None:
        growing = self._find()
        if growing is not None and self._growing is None:
            gc.collect()  # A graph in a reference cycle is only waiting for this.
            if (growing := self._find()) is not None:
                self._holder = _holder()
        self._growing = growing

    def _find(self) -> tuple[ModuleOutput, int] | None:
        kept: dict[Line, dict[int, ModuleOutput]] = {}
        self._alive[:] = [reference for reference in self._alive if reference() is not None]
        for call in filter(None, (reference() for reference in self._alive)):
            kept.setdefault(call.line, {})[call.tick] = call
        for line, calls in kept.items():
            made = self._made.setdefault(line, set())
            made.update(calls)
            if len(calls) >= max(_FEWEST_KEPT, _NEARLY_ALL * len(made)):
                return ModuleOutput(**vars(next(iter(calls.values())))), len(calls)
        return None

    def findings(self) -> list[Finding]:
        if self._growing is None:
            return []
        call, steps = self._growing
        name = self._recording.names.of(call.network)
        message = (
            f"The graphs of this call of {name} are still alive from {count(steps, 'step')}"
            f"{f', held by {self._holder}' if self._holder else ''}. Memory grows with every step."
        )
        fix = "Store or add up `loss.item()` or `tensor.detach()`, not the tensor itself."
        return [Finding.at(call.line, "kept-graph", name, message, fix)]


def _holder() -> str | None:
    """The variable whose tensors' graphs come from the most steps."""
    tensors: dict[str, list[Tensor]] = {}
    for path, value in variables(reversed(list(user_frames()))):
        if issubclass(type(value), Tensor) and value.grad_fn is not None:  # type: ignore[attr-defined]
            tensors.setdefault(path.partition("[")[0], []).append(value)  # type: ignore[arg-type]

    def steps(name: str) -> int:
        nodes = Graph(tensors[name]).edges
        return len({call.tick for node in nodes for call, _ in node.metadata.get(CALLS, ())})

    best = max(tensors, key=steps, default=None)
    return best if best is not None and steps(best) >= _FEWEST_KEPT - 1 else None
