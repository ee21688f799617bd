"""Finds graphs that are put to no use, or to a wrong one: dead terms, stale graphs, and graphs that are kept."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Mapping, Set

from torch import Tensor

from safetrain._check.constants import KIND, REATTACH
from safetrain._check.forward import GraphToken
from safetrain._check.names import listed, variables
from safetrain._check.paths import OUTPUTS
from safetrain._check.recording import REAL, NetworkOutput, Pass, Recording, Term, union
from safetrain._check.report import Finding, Line
from safetrain._step.graph import Graph
from safetrain._text import count

_FEWEST = 3  # A pass that trains nothing once or twice is a warm-up, or a skipped step.
_FEWEST_KEPT = 5  # Steps whose graphs are alive at once. A loop's own variables hold one or two.
_NEARLY_ALL = 0.9  # Of the steps so far. A window of the last few losses doesn't grow.


def unused_penalties(made: Mapping[Line, int], used: Set[Line]) -> Iterator[Finding]:
    for line, times in made.items():
        if times >= _FEWEST and line not in used:
            message = (
                "This gradient is made with `create_graph=True`, but no backward pass ever goes through it."
            )
            fix = "Add the penalty to the loss. If it is only there to be logged, drop `create_graph=True`."
            yield Finding.at(line, KIND, "", message, fix)


def dead_terms(recording: Recording, explained: int) -> Iterator[Finding]:
    """`explained` are the parameters that have a finding of their own, which their terms would only repeat."""
    stepping = union(seen.mask for seen in recording.optimizers.values() if seen.steps)
    excused = explained | (recording.held & ~stepping)
    for passes in recording.by_kind():
        first, applied = passes[0], union(record.applied for record in passes)
        if applied:
            for term in first.terms:
                if not term.reach & (applied | excused) and not _is_excused(recording, term, first, applied):
                    yield _dead_term(recording, first, term, applied)
        elif len({record.tick for record in passes if record.cleared}) >= _FEWEST - 1:
            # Other unused passes have their reasons: sharpness-aware steps, attacks on the input, measurements.
            is_cut = all(path.origins and not path.origins & REAL for path in first.paths)
            if first.paths and is_cut and not first.filled & excused:
                yield _dead_pass(recording, first)


def _is_excused(recording: Recording, term: Term, record: Pass, applied: int) -> bool:
    is_cut = any(path.origins & applied for path in term.paths)
    # Whether weights outside every optimizer ought to be trained is another rule's question.
    if not term.reach or (term.reach & ~recording.held and not is_cut):
        return True
    # A minimax loss has a term for real data, constant for the generator, beside the one that trains it.
    has_twin = any(path.head & term.reach and path.reach & applied for path in record.paths)
    return (has_twin or not is_cut) if term.is_per_sample else (has_twin and not is_cut)


def _dead_term(recording: Recording, record: Pass, term: Term, applied: int) -> Finding:
    # The network that was cut off may have got nothing at all from this pass.
    origins = union(path.origins for path in term.paths)
    applied |= union(seen.mask for seen in recording.holding(applied) if seen.mask & origins) & ~term.reach
    trained, reached = (recording.describe(recording.parameters(mask)) for mask in (applied, term.reach))
    output = next((path.output for path in term.paths if path.output), None)
    source = (
        f"that comes from this call of {recording.names.of(output.network)}" if output else "of this loss"
    )
    fate, fix = "which no optimizer holds", REATTACH
    if term.reach & recording.held:
        fate = "whose gradients are cleared unused"
        fix += f" If it is meant for {reached}, step that optimizer before its gradients are cleared."
    message = (
        f"The term {source} (it ends in {term.operation}) doesn't reach {trained}, which the backward pass "
        f"at {record.line} is for. It reaches only {reached}, {fate}, so it trains nothing."
    )
    return Finding.at(output.line if output else record.line, KIND, trained, message, fix)


def _dead_pass(recording: Recording, record: Pass) -> Finding:
    name, output = recording.describe(recording.parameters(record.filled)), record.paths[0].output
    message = (
        f"The input of {name} here is cut from its graph, so the backward pass at {record.line} reaches "
        f"only {name}, whose gradients are cleared before it steps. That loss trains nothing."
    )
    starved = [seen for seen in recording.optimizers.values() if seen.steps and not seen.steps_with_gradients]
    network = listed(map(recording.trained_by, starved)) or name
    return Finding.at(output.line if output else record.line, KIND, network, message, REATTACH)


def stale_graphs(recording: Recording) -> Iterator[Finding]:
    reported = set()
    for record in recording.passes:
        for output, reach, stepper, stepped in record.stale:
            # A wrong gradient that is cleared unused does no harm.
            if (record.failed or record.applied & reach) and (record.line, stepper) not in reported:
                reported.add((record.line, stepper))
                name = recording.names.of(output.network)
                outcome = "" if record.failed else " torch doesn't notice, and the gradient is used."
                message = (
                    f"This backward pass goes through {name}'s forward pass at {output.line}, but "
                    f"{recording.label(stepper)} has changed {name}'s weights since, at {stepped}.{outcome}"
                )
                fix = (
                    f"Move that forward pass to after the step of {name}, "
                    "or detach its output if this loss isn't meant to "
                    "train it. Merely moving both steps to the end lets one loss leak into the other "
                    "network. Given both losses, `safetrain.gan_step` differentiates them before it steps."
                )
                yield Finding.at(record.line, "stale-graph", name, message, fix)


class KeptGraphs:
    """Is asked after every step, since the variables that hold graphs may be gone when the script has ended."""

    def __init__(self, recording: Recording, alive: list[weakref.ref[GraphToken]]) -> None:
        self._recording, self._alive = recording, alive
        self._made: dict[Line, set[int]] = {}
        self._holder: str | None = None
        self._growing: tuple[NetworkOutput, int] | None = None

    def after_step(self) -> None:
        growing = self._find()
        if growing is not None and self._growing is None:
            gc.collect()  # A graph in a reference cycle is only waiting for this.
            if (growing := self._find()) is not None:
                self._holder = self._find_holder()
        self._growing = growing

    def _find(self) -> tuple[NetworkOutput, int] | None:
        """A call whose graphs are alive from nearly all steps, and from how many."""
        kept: dict[Line, dict[int, NetworkOutput]] = {}
        self._alive[:] = [reference for reference in self._alive if reference() is not None]
        for token in filter(None, (reference() for reference in self._alive)):
            kept.setdefault(token.output.line, {})[token.output.tick] = token.output
        for line, outputs in kept.items():
            made = self._made.setdefault(line, set())
            made.update(outputs)
            if len(outputs) >= max(_FEWEST_KEPT, _NEARLY_ALL * len(made)):
                return next(iter(outputs.values())), len(outputs)
        return None

    def _find_holder(self) -> str | None:
        """The variable whose tensors' graphs come from the most steps."""
        tensors: dict[str, list[Tensor]] = {}
        for path, value in variables(reversed(self._recording.frames())):
            if issubclass(type(value), Tensor) and value.grad_fn is not None:  # type: ignore[attr-defined]
                tensors.setdefault(path.partition("[")[0], []).append(value)  # type: ignore[arg-type]

        def steps(name: str) -> int:
            nodes = Graph(tensors[name]).edges
            return len({output.tick for node in nodes for output in node.metadata.get(OUTPUTS, ())})

        best = max(tensors, key=steps, default=None)
        return best if best is not None and steps(best) >= _FEWEST_KEPT - 1 else None

    def findings(self) -> list[Finding]:
        if self._growing is None:
            return []
        output, steps = self._growing
        name = self._recording.names.of(output.network)
        message = (
            f"The graphs of this call of {name} are still alive from {count(steps, 'step')}"
            f"{f', held by {self._holder}' if self._holder else ''}. Memory grows with every step."
        )
        fix = "Store or add up `loss.item()` or `tensor.detach()`, not the tensor itself."
        return [Finding.at(output.line, "kept-graph", name, message, fix)]
