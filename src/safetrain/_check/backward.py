"""Sees every backward pass: what its graph reaches, and which way it pulls each network's output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from safetrain._check import rivals, unused
from safetrain._check.forward import CALLS, CONSTANT_TERM, CallWatcher, Cut, Stage
from safetrain._check.gradients import GradientSources, is_finite, is_zero, sample
from safetrain._check.recording import (
    ModuleOutput,
    OutputGradient,
    Pass,
    Recording,
    SeenOptimizer,
    Term,
    Weight,
    here,
)
from safetrain._check.report import Finding, Line
from safetrain._step.graph import Graph, describe_term, terms_of
from safetrain._threads import frames
from safetrain._torch.nodes import Node
from safetrain._torch.watching import EngineCall, unobserved
from safetrain._warn import is_library, user_frames

_PENALTY = "safetrain.penalty"


class BackwardWatcher:
    def __init__(self, recording: Recording, sources: GradientSources, cuts: CallWatcher) -> None:
        self._recording, self._sources, self._cuts = recording, sources, cuts
        self._running: tuple[Pass, list[Tensor]] | None = None
        self.passes_since_step = 0
        self.penalties: Counter[Line] = Counter()
        """How often each `autograd.grad(create_graph=True)` ran."""
        self.penalties_used: set[Line] = set()

    def __call__(self, call: EngineCall) -> Any:
        with unobserved():
            graph = Graph(out for out in call.outputs if isinstance(out, Tensor) and out.requires_grad)
            notes = {node: node.metadata for node in graph.edges if node.metadata}
            self.penalties_used.update(data[_PENALTY] for data in notes.values() if _PENALTY in data)
        if not call.accumulates:
            return self._differentiate(call)
        if self._running is not None:
            return self._inside_checkpoint(call, graph, *self._running)
        self.passes_since_step += 1
        return self._accumulate(call, graph, notes)

    def _differentiate(self, call: EngineCall) -> Any:
        gradients = call.run()
        # torch.func asks for a graph whether or not one is wanted.
        if self._running is None and not _started_by("safetrain._step.", "torch._functorch."):
            with unobserved():
                line, found = here(), [gradient for gradient in gradients if isinstance(gradient, Tensor)]
                nodes: list[Node] = [gradient.grad_fn for gradient in found if gradient.grad_fn is not None]
                if not call.create_graph:
                    for gradient in found:
                        self._cuts.mark(gradient, Cut(Stage.GRADIENT, line))
                elif nodes:
                    self.penalties[line] += 1
                    for node in nodes:
                        node.metadata[_PENALTY] = line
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

    def _accumulate(self, call: EngineCall, graph: Graph, notes: dict[Node, dict[str, Any]]) -> Any:
        recording, managed = self._recording, _started_by("safetrain._step.")
        with ExitStack() as hooks:
            with unobserved():
                recording.read_optimizers()
                recording.learn_names()
                record = Pass(here(), None, recording.tick)
                receivers = self._receivers(call, graph, record.line)
                self._sources.drop_cleared(receivers)
                calls = [(node, found) for node, data in notes.items() for found, _ in data.get(CALLS, ())]
                for node, data in notes.items():
                    if CONSTANT_TERM in data:
                        unused.judge_constant_term(recording, graph, node, data[CONSTANT_TERM])
                for node, found in calls:
                    if found.cudnn_refuses:
                        hooks.enter_context(node.register_prehook(partial(self._refused, found)))
                if managed:  # gan_step routes its gradients, but a step outside it may escape its notice.
                    record.stale = self._stale_on_the_way(graph, calls, receivers)
                else:
                    self._read(record, graph, calls, hooks)
                    recording.passes.append(record)
            self._running, record.failed = (record, receivers), True
            try:
                result = call.run()
            finally:
                self._running = None
            record.failed = False
        with unobserved():
            self._sources.deposit(None if managed else record, receivers)
            filled = 0
            for parameter in receivers:
                filled |= recording.masks.get(id(parameter), 0)
                weight = recording.weights[id(parameter)]
                weight.pulled = weight.pulled or not is_zero(parameter.grad)
                if weight.stepped_at < 0 and id(parameter) in recording.masks and parameter.grad is not None:
                    weight.spoiled = not is_finite(parameter.grad)
            for owner in recording.among(filled):
                owner.followed = True
            if managed and record.stale:  # Had the pass failed, gan_step would have said why.
                record.used_by = filled
                recording.passes.append(record)
            if managed:  # It computes no gradient for a network that is in no optimizer, but one is due.
                for key in graph.leaves.keys() & recording.weights.keys() - recording.masks.keys():
                    recording.weights[key].pulled = True
        return result

    def _receivers(self, call: EngineCall, graph: Graph, line: Line) -> list[Tensor]:
        """The parameters whose `.grad` this pass adds to."""
        recording = self._recording
        leaves = [leaf.variable for leaf in graph.leaves.values()]
        parameters = [
            leaf for leaf in leaves if isinstance(leaf, nn.Parameter) or id(leaf) in recording.masks
        ]
        for parameter in parameters:
            if id(parameter) not in recording.weights:
                recording.weights[id(parameter)] = Weight(parameter, line, sample=sample(parameter))
        named = set(map(id, call.inputs))
        return [parameter for parameter in parameters if not named or id(parameter) in named]

    def _read(
        self, record: Pass, graph: Graph, calls: list[tuple[Node, ModuleOutput]], hooks: ExitStack
    ) -> None:
        recording = self._recording
        by_mask: dict[int, list[Node]] = {}
        for key, leaf in graph.leaves.items():
            if key in recording.masks:
                by_mask.setdefault(recording.masks[key], []).append(leaf)
        above = {mask: graph.above(leaves) for mask, leaves in by_mask.items()}

        def reaches(node: Node) -> int:
            total = 0
            for mask, nodes in above.items():
                total |= mask if node in nodes else 0
            return total

        for node, call in calls:
            mask = reaches(node)
            if call.module is call.network:
                record.calls.append((call, mask))
                record.stale += [(call, mask, owner) for owner in self._stepped_since(call)]
            if call.owners:
                hooks.enter_context(node.register_prehook(partial(_note_pull, record, call, mask)))
                if call.is_score and (feeders := mask & ~call.owners):
                    rivals.watch_terms(record, graph, node, call, feeders, hooks)
        for mask in above:
            record.reaches |= mask
        stack = tuple((frame.f_code, frame.f_lineno) for frame in user_frames())
        record.kind = stack, frozenset((call.line, mask) for call, mask in record.calls)
        record.terms = list(self._terms(graph, calls, reaches))

    def _stale_on_the_way(
        self, graph: Graph, calls: list[tuple[Node, ModuleOutput]], receivers: list[Tensor]
    ) -> list[tuple[ModuleOutput, int, SeenOptimizer]]:
        """The stale calls that lie between the loss and these parameters, and so reach whatever is filled."""
        whole = [(node, call) for node, call in calls if call.module is call.network]
        stale = [(node, call, owner) for node, call in whole for owner in self._stepped_since(call)]
        needed = graph.above(graph.leaves_of(set(map(id, receivers)))) if stale else ()
        return [(call, -1, owner) for node, call, owner in stale if node in needed]

    def _stepped_since(self, call: ModuleOutput) -> list[SeenOptimizer]:
        recording = self._recording
        if call.tick == recording.tick:
            return []
        weights = (recording.weights.get(id(parameter)) for parameter in call.network.parameters())
        moved = any(weight is not None and weight.stepped_at >= call.tick for weight in weights)
        return [owner for owner in recording.among(call.owners) if owner.steps][:1] if moved else []

    def _terms(
        self, graph: Graph, calls: list[tuple[Node, ModuleOutput]], reaches: Callable[[Node], int]
    ) -> Iterator[Term]:
        recording = self._recording
        unowned = [key for key in graph.leaves if key in recording.weights and key not in recording.masks]
        uses_unowned = graph.above(graph.leaves[key] for key in unowned)
        whole = {node: call for node, call in calls if call.module is call.network}
        for node in terms_of(graph):
            loose = frozenset(unowned if node in uses_unowned else ())
            yield Term(reaches(node), loose, _nearest(graph, node, whole), describe_term(node))

    def _refused(self, call: ModuleOutput, gradients: object) -> None:
        name = self._recording.names.of(call.module)
        message = (
            f"{name} ran in eval mode, and a gradient passes through it. A CPU allows that. On a GPU, cuDNN "
            "refuses this backward pass, even if train() is called before it."
        )
        fix = (
            f"ModuleOutput `{name}.train()` before the forward pass, or train inside `with "
            "safetrain.mode_guard(model):`, which makes it differentiable with the same numbers."
        )
        self._recording.findings.setdefault(
            ("rnn", name), Finding.at(call.line, "rnn-eval-mode", name, message, fix)
        )


def _nearest(graph: Graph, start: Node, calls: dict[Node, ModuleOutput]) -> ModuleOutput | None:
    """The last network that ran on the way to a node."""
    todo, seen = [start], {start, None}
    for node in todo:
        if node in calls:
            return calls[node]
        fresh = [child for child, _ in graph.edges[node] if child not in seen]
        seen.update(fresh)
        todo += fresh
    return None


def _started_by(*packages: str) -> bool:
    """Whether one of these packages, and not the user's code, started this pass."""
    return any(str(f.f_globals.get("__name__")).startswith(packages) for f in takewhile(is_library, frames()))


def _note_pull(record: Pass, call: ModuleOutput, reaches: int, gradients: tuple[Tensor | None, ...]) -> None:
    gradient = gradients[call.position]
    if gradient is None:
        return
    with unobserved(), torch.no_grad():
        if (values := sample(gradient)) is None:
            return
        if call.is_score:
            rows = gradient.reshape(len(gradient) if gradient.dim() else 1, -1).float()
            two_logits = gradient.dim() == 2 and gradient.shape[1] == 2
            pulls = rows[:, 0] - rows[:, 1] if two_logits else rows.sum(1)
            up, down = torch.stack([(pulls < 0).sum(), (pulls > 0).sum()]).tolist()
            if up + down:
                record.pulls.append(OutputGradient(call, reaches, up / (up + down), down / (up + down), None))
        elif values.is_floating_point() and (length := float(values.double().norm())) > 0:
            record.pulls.append(OutputGradient(call, reaches, 0, 0, values.cpu().double() / length))
