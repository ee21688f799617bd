"""Runs each loss's backward pass to its own parameters alone, and frees what no later loss needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from safetrain._errors import FreedGraphError, LostGradientError, ModeError, SafeTrainError
from safetrain._step.checks import stale_error, steps_after, unreachable_error
from safetrain._step.gradients import separate
from safetrain._step.graph import INSIDE, Graph, LossGraph
from safetrain._step.optimizers import RECORDS, parameters_of
from safetrain._step.updates import Update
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
            with ReentrantBackward(update, graph).around(graph.checkpoints):
                update.adapters[0].backward(graph.loss, run)
        else:
            update.adapters[0].backward(graph.loss, run)
    except RuntimeError as error:
        if (ours := _translate(update.name, error)) is None:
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
        raise unreachable_error(graph)
    # Some may rightly get none: a penalty on D's gradient is joined to biases that it doesn't depend on.
    missing = [graph.update.parameters[key] for key in graph.reached if key not in gradients]
    lost = [parameter for parameter in missing if not gradients or nodes.steps_in_backward(parameter)]
    if lost:
        raise LostGradientError(
            f"{graph.update.name!r}: the loss depends on {len(lost)} of its parameters that the backward pass "
            f"left without a gradient; the first has shape {tuple(lost[0].shape)}. A hook took it, or a "
            "custom autograd Function returned None for it. Remove hooks that step or clear gradients in "
            "backward, and use checkpoint(..., use_reentrant=False) in place of a hand-written checkpoint."
        )


def _translate(name: str, error: RuntimeError) -> SafeTrainError | None:
    """Our error for one of torch's that says little about its cause."""
    message = "" if isinstance(error, SafeTrainError) else str(error)
    if nodes.FREED in message:
        return FreedGraphError(
            f"{name!r}: an earlier backward pass freed a part of the graph that this loss needs. Give all the "
            "losses that share a forward pass to one gan_step call, as tensors; or run that part again for this "
            "loss; or detach() what is carried over from an earlier step."
        )
    if "modified by an inplace operation" in message:
        return stale_error(name, None)
    if "can only be called in training mode" in message:
        return ModeError(
            f"{name!r}: an RNN ran in eval mode with gradients on, and cuDNN can't differentiate that, whatever "
            "the mode is now. Run the forward pass inside `with safetrain.mode_guard(model):`, which keeps eval "
            "mode's numbers and makes it differentiable."
        )
    return None


class RetainedNodes:
    """What one call's backward passes ran through and haven't freed."""

    __slots__ = ("_kept", "_unfreed")

    def __init__(self) -> None:
        self._unfreed: set[Node] = set()
        self._kept: set[Node] = set()

    def _keep(self, graphs: Sequence[LossGraph], later: Collection[int]) -> set[Node]:
        """The nodes, of this phase and earlier ones, that a later phase's loss may still run through."""
        self._kept = self._kept | _for_later_phases(graphs, later) if later else set()
        return self._kept

    def differentiate(
        self,
        graphs: Sequence[LossGraph],
        seeds: dict[LossGraph, Tensor | None],
        so_far: Callable[[LossGraph], dict[int, Tensor]],
        later: Collection[int],
    ) -> Iterator[tuple[LossGraph, dict[int, Tensor]]]:
        """Each loss's gradients. `later` has the ids of the parameters that only later phases step."""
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
                yield graph, backward(graph, seeds[graph], so_far(graph), retain=False)
                continue
            try:
                with nodes.retainable(graph.needed().intersection(graph.custom), again):
                    gradients = backward(graph, seeds[graph], so_far(graph), retain=True)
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

    def __init__(self, update: Update, graph: Graph) -> None:
        self._update = update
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
                raise stale_error(self._update.name, stepped)
        self._set_aside({key: leaf for key, leaf in leaves.items() if isinstance(leaf, nn.Parameter)})
        self._inside.setdefault(outermost, set()).update(leaves)
        for nested in inner.custom:
            if hasattr(nested, "run_function"):
                nested.run_function = functools.partial(self._run, nested.run_function, outermost)
        return result
