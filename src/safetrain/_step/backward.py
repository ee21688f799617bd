"""Runs each loss's backward pass to its own parameters alone, and frees what no later loss needs."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from safetrain._errors import (
    FreedGraphError,
    LostGradientError,
    ModeError,
    SafeTrainError,
    StaleGraphError,
)
from safetrain._step.checks import stale_error, steps_after, unreachable_error
from safetrain._step.gradients import separate
from safetrain._step.graph import INSIDE, Graph, LossGraph
from safetrain._step.optimizers import RECORDS, parameters_of
from safetrain._torch import nodes
from safetrain._torch.nodes import Leaf, Node


def backward(
    graph: LossGraph, seed: Tensor | None, onto: dict[int, Tensor], *, retain: bool
) -> dict[int, Tensor]:
    """The gradient of each parameter that gets one, by id, added to `onto`. `.grad` is None before and after."""
    update = graph.update
    while onto:
        key, held = onto.popitem()
        update.parameters[key].grad = held
    # Named even if they are all the leaves: mode_guard takes that to mean that their gradients will be used.
    inputs: tuple[Any, ...] = tuple(map(nodes.variable, graph.reached.values()))
    if graph.checkpoints:
        inputs += tuple(GradientEdge(node, 0) for node in graph.own_checkpoints())
    run = partial(torch.autograd.backward, graph.loss, seed, retain_graph=retain, inputs=inputs)
    try:
        if graph.checkpoints:
            with ReentrantBackward(graph).around(graph.checkpoints):
                update.adapters[0].backward(graph.loss, run)
        else:
            update.adapters[0].backward(graph.loss, run)
    except RuntimeError as error:
        if (ours := _translate(graph, error)) is None:
            raise
        raise ours from error

    gradients = {}
    for key, parameter in update.parameters.items():
        if (gradient := parameter.grad) is not None:
            gradients[key] = gradient
            parameter.grad = None
    if len(gradients) != len(graph.reached) or graph.checkpoints:
        _check_delivery(graph, gradients)
    separate(gradients)
    return gradients


def _check_delivery(graph: LossGraph, gradients: Mapping[int, Tensor]) -> None:
    if not gradients and not graph.reached:
        raise unreachable_error(graph.update, graph.leaves)
    # Some may rightly get none: a penalty on D's gradient is joined to biases that it doesn't depend on.
    missing = [graph.update.parameters[key] for key in graph.reached if key not in gradients]
    lost = [parameter for parameter in missing if not gradients or nodes.steps_in_backward(parameter)]
    if lost:
        raise LostGradientError(
            f"{graph.label(graph.reached[id(p)] for p in lost)}: the loss depends on {len(lost)} of its parameters "
            f"that the backward pass left without a gradient; the first has shape {tuple(lost[0].shape)}. A hook took "
            "it, or a custom autograd Function returned None for it. Remove hooks that step or clear gradients "
            "in backward, and use checkpoint(..., use_reentrant=False) in place of a hand-written checkpoint."
        )


_OVERWRITTEN = "modified by an inplace operation"
_TENSOR = re.compile(r"\[[^\[\]]*\[([\d, ]*)\]\](?:, which is output \d+ of (\w+),)? is at version (\d+)")
_NO_DERIVATIVE = re.compile(r"derivative for \S*backward\S* is not implemented|support double backward")
_VIEWS = ("AsStrided", "T", "Transpose", "Permute", "View", "Expand", "Select", "Slice", "AccumulateGrad")


def _translate(graph: LossGraph, error: RuntimeError) -> SafeTrainError | None:
    """Our error for one of torch's that says little about its cause."""
    message = "" if isinstance(error, SafeTrainError) else str(error)
    if nodes.FREED in message:
        cure = (
            "Each callable term is freed before the next, so compute what two of them share before the call, or put "
            "both in one term"
            if len(graph.update.passes) > 1
            else "Give all the losses that share a forward pass to one gan_step call, as tensors"
        )
        return FreedGraphError(
            f"{graph.label(_refusing(graph, nodes.FREED))}: an earlier backward pass freed a part of the graph that "
            f"this loss needs. {cure}; or run that part again for this loss; or detach() what is carried over from an "
            "earlier step."
        )
    if _OVERWRITTEN in message:
        return _overwritten(graph, message)
    if "can only be called in training mode" in message:
        rnns = (node for node in graph.operations if "Rnn" in type(node).__name__)
        return ModeError(
            f"{graph.label(rnns)}: an RNN ran in eval mode with gradients on, and cuDNN can't differentiate that, "
            "whatever the mode is now. Run the forward pass inside `with safetrain.mode_guard(model):`, which keeps "
            "eval mode's numbers and makes it differentiable."
        )
    if _NO_DERIVATIVE.search(message):  # the table of known errors adds the cure for each kind of layer
        kinds = {node: type(node).__name__ for node in graph.operations}
        second = (
            node for node, kind in kinds.items() if kind == "NotImplemented" or "BackwardBackward" in kind
        )
        error.add_note(
            f"{graph.label(second)}: this loss differentiates a gradient, as a gradient penalty does."
        )
    return None


def _refusing(graph: LossGraph, text: str) -> list[Node]:
    """The oldest node that raises this error. The failed pass has itself freed some of the younger ones."""
    refusing = (node for node in graph.needed() if nodes.refuses(node, text))
    return sorted(refusing, key=nodes.age)[:1]


def _overwritten(graph: LossGraph, message: str) -> StaleGraphError:
    """torch has one message for a stepped weight and an overwritten activation, but their cures differ."""
    at_fault, found = _refusing(graph, _OVERWRITTEN), _TENSOR.search(message)
    if found is None:
        return stale_error(graph, at_fault, "a weight or activation was changed in place")
    shape = tuple(map(int, re.findall(r"\d+", found[1])))
    maker = (found[2] or "").partition("Backward")[0].rstrip(string.digits)
    is_weight = (not maker or maker in _VIEWS) and _is_weight(graph, at_fault, shape, int(found[3]))
    if is_weight:
        return stale_error(
            graph,
            at_fault,
            f"a weight of shape {shape} was changed in place, by an optimizer's step or a clamp_(),",
        )
    if maker:
        what = "an activation" if maker in _VIEWS else f"an activation (the output of {maker})"
        cure = "Write that operation out of place: inplace=False for ReLU and its like, and `x = x + y` for `x += y`."
    else:
        what = "an input, buffer or frozen weight"
        cure = (
            "Use inplace=False on a first layer, change a .clone() of it, or make the change after gan_step."
        )
    return StaleGraphError(
        f"{graph.label(at_fault)}: {what} of shape {shape} was changed in place after a layer had saved it for "
        f"backward, so the gradient would be wrong. {cure} torch.autograd.detect_anomaly() shows the layer that "
        "saved it."
    )


def _is_weight(graph: LossGraph, at_fault: list[Node], shape: tuple[int, ...], version: int) -> bool:
    """Where hooks hide what a node saved, the tensor's size and version have to do."""
    known = (p for optimizer in list(RECORDS) for p in parameters_of(optimizer).values())
    leaves = (leaf for leaf in map(nodes.variable, graph.leaves.values()) if isinstance(leaf, nn.Parameter))
    alike = [p for p in (*known, *leaves) if (p.numel(), p._version) == (math.prod(shape), version)]
    saved = [
        t for node in at_fault for t in nodes.saved_here(node) if t.shape == shape and t._version == version
    ]
    return any(not saved or any(t.data_ptr() == p.data_ptr() for t in saved) for p in alike)


class RetainedNodes:
    """What one call's backward passes ran through and haven't freed."""

    __slots__ = ("_kept", "_shared", "_unfreed")

    def __init__(self) -> None:
        self._unfreed: set[Node] = set()
        self._kept: set[Node] = set()
        self._shared: set[Node] = set()

    def share(self, graphs: Sequence[LossGraph], start: int | None) -> None:
        """Keep what was there before a callable term began, at age `start`, since the next may use it too.

        That is G's graph, if two terms use one `fake`. The last term gives None.
        """
        if start is None:
            self._shared = set()
        else:
            self._shared = self._shared.union(*(graph.older_than(start) for graph in graphs))

    def _keep(self, graphs: Sequence[LossGraph], later: Collection[int]) -> set[Node]:
        """The nodes, of this phase and earlier ones, that a later phase's loss may still run through."""
        self._kept = self._kept | _for_later_phases(graphs, later) if later else set()
        return self._kept | self._shared if self._shared else self._kept

    def differentiate(
        self, graphs: Sequence[LossGraph], run: Callable[..., dict[int, Tensor]], later: Collection[int]
    ) -> Iterator[tuple[LossGraph, dict[int, Tensor]]]:
        """Each loss's gradients, from `run`. `later` has the ids of the parameters that only later phases step."""
        kept = self._keep(graphs, later)
        overlapping = len(graphs) > 1 and _overlap(graphs)
        if overlapping:
            # The largest goes last, so that torch frees it as it runs.
            graphs = sorted(graphs, key=lambda graph: len(graph.needed()))
        for index, graph in enumerate(graphs):
            wanted = kept.union(*(other.needed() for other in graphs[index + 1 :])) if overlapping else kept
            again = wanted & graph.needed() if wanted else wanted
            # A reentrant checkpoint has to run to show whether it was needed.
            if not graph.checkpoints and not any(map(nodes.holds_state, again)):
                yield graph, run(graph, retain=False)
                continue
            try:
                with nodes.retainable(graph.needed().intersection(graph.custom), again):
                    gradients = run(graph, retain=True)
            finally:
                self._unfreed |= graph.needed()
            self.release(but=wanted)
            yield graph, gradients
        self.release(but=kept)

    def free_without_backward(self, graphs: Sequence[LossGraph], later: Collection[int]) -> None:
        """oom_guard is replaying this phase, so backward won't run. Free its activations by hand."""
        for graph in graphs:
            self._unfreed |= graph.above(graph.reached.values())
        self.release(but=self._keep(graphs, later))

    def release(self, but: Collection[Node] = ()) -> None:
        if self._unfreed:
            spent = self._unfreed.difference(but)
            self._unfreed -= spent
            nodes.release(spent)


def _overlap(graphs: Sequence[LossGraph]) -> bool:
    seen: set[Node] = set()
    for graph in graphs:
        if any(type(node) is not Leaf for node in seen.intersection(graph.edges)):
            return True
        seen.update(graph.edges)
    return False


def _for_later_phases(graphs: Sequence[LossGraph], later: Collection[int]) -> set[Node]:
    """The nodes that a callable's loss could still run through: a shared decoder, say.

    Layers that this phase steps will be stale, so the discriminator's pass over an undetached fake isn't kept.
    """
    kept: set[Node] = set()
    for graph in graphs:
        if starts := graph.leaves_of(later):
            stepped = graph.layers({key for other in graphs for key in other.update.parameters})
            kept |= graph.above(starts, lambda node: node not in stepped)  # noqa: B023
    return kept


class ReentrantBackward:
    """Backward through reentrant checkpoints, which ignore `inputs=`.

    Each runs a backward pass of its own, which gives gradients to all its parameters. This drops the gradients of
    those that aren't the update's, and checks for stale weights once the checkpoint shows what it holds.
    """

    def __init__(self, graph: LossGraph) -> None:
        self._graph, self._update = graph, graph.update
        # Asked here, since `_run` may be on a device thread, which has stepped nothing.
        self._steps = list(steps_after(graph))
        self._before: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._inside: dict[Node, set[int]] = {}

    @contextlib.contextmanager
    def around(self, checkpoints: Sequence[Node]) -> Iterator[None]:
        originals = {node: node.run_function for node in checkpoints if hasattr(node, "run_function")}
        try:
            # For hand-written checkpoints, which can't be looked into.
            for optimizer in list(RECORDS):
                self._set_aside(parameters_of(optimizer))
            for node, function in originals.items():
                node.run_function = functools.partial(self._run, function, node)
            with nodes.REENTRANT_ALLOWED:
                yield
            for node, keys in self._inside.items():
                node.metadata[INSIDE] = keys
        finally:
            for node, function in originals.items():
                node.run_function = function
            for parameter, gradient in self._before.values():
                parameter.grad = gradient

    def _set_aside(self, parameters: Mapping[int, Tensor]) -> None:
        for key, parameter in parameters.items():
            if key not in self._update.parameters and key not in self._before:
                self._before[key] = parameter, parameter.grad
                parameter.grad = None

    def _run(self, function: Callable[..., Any], outermost: Node, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint's second forward pass, after which its graph can be read."""
        result = function(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else (result,)
        inner = Graph(output for output in outputs if isinstance(output, Tensor) and output.requires_grad)
        operands = {id(operand) for operand in args if not isinstance(operand, nn.Parameter)}
        leaves = {key: node.variable for key, node in inner.leaves.items() if key not in operands}
        for stepped, moved, old in self._steps:
            if outermost in old and not moved.isdisjoint(leaves):
                raise stale_error(self._graph, [outermost], f"the weights of {stepped!r} were stepped")
        self._set_aside({key: leaf for key, leaf in leaves.items() if isinstance(leaf, nn.Parameter)})
        self._inside.setdefault(outermost, set()).update(leaves)
        for nested in inner.custom:
            if hasattr(nested, "run_function"):
                nested.run_function = functools.partial(self._run, nested.run_function, outermost)
        return result
