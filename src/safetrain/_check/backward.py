"""Sees every backward pass: whose gradients it fills, and what the tags on its graph say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from safetrain._check import constants, losses
from safetrain._check.forward import HOOK_REVERSED, MAY_REVERSE, CallWatcher
from safetrain._check.gradients import GradientSources, is_flipped, is_zero, sample
from safetrain._check.paths import OUTPUTS, PENALTY, Gradients, LossReader, operands, operation
from safetrain._check.recording import (
    Cut,
    NetworkOutput,
    Pass,
    Recording,
    StaleUse,
    Weight,
    here,
    line_of,
    union,
)
from safetrain._check.report import Line
from safetrain._step.graph import Graph
from safetrain._threads import EngineCall, frames
from safetrain._torch.nodes import Node
from safetrain._torch.watching import unobserved
from safetrain._warn import is_library

Tags = dict[Node, dict[str, Any]]


class BackwardWatcher:
    """Is called in place of autograd's engine, for `backward()` and for `autograd.grad`."""

    def __init__(
        self, recording: Recording, sources: GradientSources, calls: CallWatcher, rules: losses.LossRules
    ) -> None:
        self._recording, self._sources, self._calls, self._rules = recording, sources, calls, rules
        self._running: tuple[Pass, list[Tensor]] | None = None
        self.passes_since_step = 0
        self.penalties: Counter[Line] = Counter()
        """How often each `autograd.grad(create_graph=True)` ran."""
        self.penalties_used: set[Line] = set()

    def __call__(self, call: EngineCall) -> Any:
        self._calls.stepping_thread = None
        with unobserved():
            graph = Graph(out for out in call.outputs if isinstance(out, Tensor) and out.requires_grad)
            tags = {node: data for node in graph.operations if (data := node.metadata)}
            for data in tags.values():
                if PENALTY in data:
                    self.penalties_used.add(data[PENALTY])
                for output in data.get(OUTPUTS, ()):
                    output.differentiated = True
                self._rules.differentiated(data)
        if not call.accumulates:
            return self._grad(call, graph, tags)
        if self._running is not None:
            return self._inside_checkpoint(call, graph, *self._running)
        self.passes_since_step += 1
        return self._backward(call, graph, tags)

    def _grad(self, call: EngineCall, graph: Graph, tags: Tags) -> Any:
        gradients = call.run()
        # torch.func asks for a graph whether or not one is wanted.
        if self._running is not None or _started_by("safetrain._step.", "torch._functorch."):
            return gradients
        with unobserved():
            line, found = here(), [gradient for gradient in gradients if isinstance(gradient, Tensor)]
            nodes: list[Node] = [gradient.grad_fn for gradient in found if gradient.grad_fn is not None]
            if not call.create_graph:
                recording = self._recording
                sources = recording.mask(
                    filter(recording.is_parameter, (x.variable for x in graph.leaves.values()))
                )
                for gradient in found:
                    self._calls.mark(gradient, Cut(line, recording.pass_count, sources, is_gradient=True))
            elif nodes:
                self.penalties[line] += 1
                for node in nodes:
                    node.metadata[PENALTY] = line
                inputs = {(get_gradient_edge(x) if isinstance(x, Tensor) else x).node for x in call.inputs}
                passed = graph.above(inputs & graph.edges.keys()) - inputs
                self._rules.penalty(line, [data for node, data in tags.items() if node in passed])
        return gradients

    def _inside_checkpoint(
        self, call: EngineCall, graph: Graph, record: Pass, receivers: list[Tensor]
    ) -> Any:
        """A reentrant checkpoint runs a pass of its own, to parameters that the outer graph didn't show."""
        with unobserved():
            inner = self._receivers(call, graph, record.line)
            seen = set(map(id, receivers))
            self._sources.drop_cleared([parameter for parameter in inner if id(parameter) not in seen])
            receivers += inner
            record.terms.clear()
        return call.run()

    def _backward(self, call: EngineCall, graph: Graph, tags: Tags) -> Any:
        recording, by_gan_step = self._recording, _started_by("safetrain._step.")
        with ExitStack() as hooks:
            with unobserved():
                recording.read_optimizers()
                recording.learn_names()
                recording.pass_count += 1
                outputs = [(node, output) for node, data in tags.items() for output in data.get(OUTPUTS, ())]
                loss = LossReader(recording, graph, tags)
                # One line in a helper may serve every loss, so the networks' calls tell the kinds apart too.
                stack = recording.stack()
                kind = stack, frozenset((out.line, out.mask) for _, out in outputs)
                record = Pass(line_of(stack), stack, kind, recording.tick, recording.pass_count, by_gan_step)
                receivers = self._receivers(call, graph, record.line)
                self._sources.drop_cleared(receivers)
                record.stale = list(self._stale(loss, outputs))
                record.constants = constants.summands(recording, loss, tags)
                record.leaves = constants.leaves(loss, self._calls.cut_in)
                weighted = self._watch_weights(loss, hooks)
                for node, data in tags.items():
                    self._rules.watch_node(graph, node, data, hooks)
                # With no `inputs=`, as under FSDP, gan_step drops the rival's gradients afterwards, unseen.
                if call.inputs or not by_gan_step:
                    record.paths = loss.paths
                    loss.watch_scores(hooks)
                    self._watch_reversal(loss, tags, hooks)
                if not by_gan_step:
                    record.terms = list(loss.read_terms())
                    recording.passes.append(record)
            self._running, record.failed = (record, receivers), True
            try:
                result = call.run()
            finally:
                self._running = None
            record.failed = False
        with unobserved():
            self._sources.deposit(record, receivers)
            self._note_zeros(call, record, union(weighted))
            recording.reversed |= union(loss.reach[n] for n, data in tags.items() if data.get(HOOK_REVERSED))
            if by_gan_step:
                record.applied = record.filled
                # It is added only now: had the pass failed, gan_step would have said why.
                recording.passes.append(record)
                # It computes no gradient for a network that is in no optimizer, but one is due.
                for key in graph.leaves.keys() & recording.weights.keys() - recording.holders.keys():
                    recording.weights[key].had_gradient = True
        return result

    def _receivers(self, call: EngineCall, graph: Graph, line: Line) -> list[Tensor]:
        """The parameters whose `.grad` this pass adds to."""
        recording = self._recording
        parameters = [
            leaf.variable for leaf in graph.leaves.values() if recording.is_parameter(leaf.variable)
        ]
        for parameter in parameters:
            if id(parameter) not in recording.weights:
                recording.weights[id(parameter)] = Weight(parameter, line, sample=sample(parameter))
        named = set(map(id, call.inputs))
        return [parameter for parameter in parameters if not named or id(parameter) in named]

    def _stale(self, loss: LossReader, outputs: list[tuple[Node, NetworkOutput]]) -> Iterator[StaleUse]:
        """The outputs that were computed from weights which a step has changed since."""
        recording = self._recording
        for node, output in outputs:
            if output.tick < recording.tick:
                weights = (recording.weights.get(id(p)) for p in output.network.parameters())
                moved = recording.mask(w.parameter for w in weights if w and w.stepped_at >= output.tick)
                steppers = [seen for seen in recording.holding(moved & loss.reach[node]) if seen.steps]
                for seen in steppers[:1]:
                    yield StaleUse(output, loss.reach[node], seen, seen.stepped)

    def _watch_weights(self, loss: LossReader, hooks: ExitStack) -> list[int]:
        """The pass fills the returned list with the reach of each term whose factor isn't zero."""
        weighted: list[int] = []

        def note(reach: int, gradients: Gradients) -> None:
            with unobserved():
                if not all(map(is_zero, gradients)):
                    weighted.append(reach)

        for node in {part for term in loss.terms for part in loss.summands(term)}:
            hooks.enter_context(node.register_prehook(partial(note, loss.reach[node])))
        return weighted

    def _note_zeros(self, call: EngineCall, record: Pass, weighted: int) -> None:
        """A gradient of zero is no surprise if the loss is zero, or if its terms have a factor of zero."""
        for seen in self._recording.holding(record.filled):
            seen.is_switched_off = False
            if not seen.mask & record.filled & ~record.zero:
                is_meant = not seen.mask & weighted or all(
                    is_zero(out) for out in call.outputs if isinstance(out, Tensor)
                )
                seen.zero_from = None if is_meant else record.line
                seen.is_switched_off = is_meant

    def _watch_reversal(self, loss: LossReader, tags: Tags, hooks: ExitStack) -> None:
        """Look for gradient reversal, with which one loss is meant to train two networks against each other."""

        def note(reach: int, results: Gradients, gradients: Gradients) -> None:
            with unobserved():
                if any(is_flipped(gradients[0], result) for result in results):
                    self._recording.reversed |= reach

        nodes = [node for node, data in tags.items() if MAY_REVERSE in data]
        nodes += [child for node in nodes for child in operands(node) if operation(child) in ("Neg", "Scale")]
        for node in {*nodes, *loss.graph.custom} - loss.formula:
            hooks.enter_context(node.register_hook(partial(note, loss.reach[node])))


def _started_by(*packages: str) -> bool:
    """Whether one of these packages, and not the user's code, started this pass."""
    return any(str(f.f_globals.get("__name__")).startswith(packages) for f in takewhile(is_library, frames()))
