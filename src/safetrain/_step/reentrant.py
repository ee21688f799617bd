"""Backward through reentrant checkpoints, which hide their parameters until they run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from safetrain._step.blocks import parameters_in
from safetrain._step.graph import Graph
from safetrain._step.ledger import LEDGERS, parameters_of
from safetrain._step.stale import stale_error, steps_after
from safetrain._step.updates import Update
from safetrain._torch import nodes
from safetrain._torch.nodes import Node

_INSIDE = (
    "safetrain.inside"  # in a checkpoint's metadata once it has run: the ids of the leaves that it hides
)


def may_hold(checkpoint: Node, parameters: Collection[int]) -> bool:
    inside = checkpoint.metadata.get(_INSIDE)
    if inside is None:
        inside = _declared(checkpoint)
    return inside is None or any(key in parameters for key in inside)


def _declared(checkpoint: Node) -> set[int] | None:
    """What a hand-written checkpoint holds, if it says. Many can run only once, so it can't be run to find out."""
    if nodes.is_torchs_checkpoint(checkpoint):
        return None
    code = nodes.code_kept(checkpoint)
    operands = (child for child, _ in checkpoint.next_functions if type(child) is nodes.Leaf)
    listed = any(isinstance(leaf.variable, nn.Parameter) for leaf in operands)
    if listed or all(isinstance(getattr(each, "__self__", each), nn.Module) for each in code):
        return set().union(*parameters_in(code))
    return None


class Containment:
    """A checkpoint's inner backward pass gives gradients to all its parameters. This undoes the foreign ones."""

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
            for optimizer in list(LEDGERS):
                self._set_aside(parameters_of(optimizer))
            for node, function in originals.items():
                node.run_function = functools.partial(self._run, function, node)
            with nodes.REENTRANT_ALLOWED:
                yield
            for node, keys in self._inside.items():
                node.metadata[_INSIDE] = keys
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
