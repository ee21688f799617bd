"""Finds mistakes in how a loss is written, from the calls that make it.

Most are noticed in the forward pass and left as a tag on the node. They are reported only if a backward pass goes
through that node, so a number that is computed for a log raises no alarm.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain._check.gradients import sample
from safetrain._check.names import listed
from safetrain._check.paths import (
    LINEAR,
    OUTPUTS,
    RESHAPING,
    behind,
    descend,
    operands,
    operation,
    sources_of,
    weights_of,
)
from safetrain._check.recording import NetworkOutput, Recording, Stack, here
from safetrain._check.report import Finding, Line
from safetrain._step.graph import Graph
from safetrain._torch.guard_hooks import backward_id
from safetrain._torch.nodes import Node
from safetrain._torch.shortcuts import viewed

_FAULT = "safetrain.fault"  # A finding that stands if a gradient passes through this node.
_NOTE = "safetrain.note"
_OUTER = "safetrain.outer"  # A finding for (N, 1) against (N,), which what follows the node makes a fault or a note.
_EVAL_RNN = "safetrain.eval_rnn"
_ONCE_ONLY = "safetrain.once_only"  # A `_Refusal`: this node has no second derivative in the real run.
_SCALAR = "safetrain.scalar"
_FEEDS = "safetrain.feeds"  # The scalars for which this node is one of the last trained layers.

_TAKE_LOGITS = frozenset({"binary_cross_entropy_with_logits", "cross_entropy", "softplus", "log_sigmoid"})
_DISTANCES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_ARITHMETIC = frozenset(
    f"{a}{name}{b}" for name in ("add", "sub", "mul") for a, b in (("", ""), ("__", "__"), ("__r", "__"))
)
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_BOUNDS = {"Tanh": (-1.0, 1.0), "Sigmoid": (0.0, 1.0)}
_IS_A_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_FEWEST = 3  # Steps. Once or twice is a warm-up, or a validation.
_NEARLY_ALL = 0.9  # Of an optimizer's steps.
_PIXELS = 20  # No normalised image has a value this large, and nearly every 8-bit one does.
_MARGIN = 0.25  # By which data must leave the generator's range, so that a little noise doesn't count.


class _Refusal(NamedTuple):
    what: str
    fix: str
    network: nn.Module | None = None
    is_sure: bool = True


@dataclass(eq=False)
class _Scalar:
    """A statement that reduces something with a graph to one number, over all iterations."""

    stack: Stack
    first_tick: int
    reach: int
    is_loss_function: bool
    differentiated: bool = False
    is_mean_score: bool = False
    shares_layers: bool = False  # A backward pass went through one of the last trained layers before it.
    read_with: set[_Scalar] = field(default_factory=set)  # All that are in a number for the log with it.
    is_read_at_once: bool = False  # Only its value is kept, by the very statement that computes it.
    ticks: set[int] = field(default_factory=set)
    outputs: list[NetworkOutput] = field(default_factory=list)  # Those that it is computed from directly.
    earlier: set[NetworkOutput] = field(default_factory=set)  # All that went into it, in its first iteration.


@dataclass(eq=False)
class _Inputs:
    """The range of what one network was given, from one source."""

    line: Line
    is_image: bool
    low: float = float("inf")
    high: float = float("-inf")
    activation: str | None = None


class LossRules:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._scalars: dict[Stack, _Scalar] = {}
        self._refusals: dict[Line, _Refusal] = {}
        # For each network's id, the network and its inputs, by whether they were generated.
        self._inputs: dict[int, tuple[nn.Module, dict[bool, _Inputs]]] = {}

    def called(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        """A torch call has made `result`, which has a graph."""
        node: Node = result.grad_fn
        first = args[0] if args else kwargs.get("input")
        if not isinstance(first, Tensor) or result.is_nested:
            return
        second = args[1] if len(args) > 1 else kwargs.get("target")
        if name in _TAKE_LOGITS:
            _judge_logits(name, first, node)
        elif name in _DISTANCES and isinstance(second, Tensor):
            _judge_distance(name, first, second, node)
        elif name in _ARITHMETIC and isinstance(second, Tensor):
            _judge_arithmetic(first, second, node)
        elif name in _RECURRENT and torch.backends.cudnn.enabled:
            fix = "Run the network for the penalty inside `with torch.backends.cudnn.flags(enabled=False):`."
            for part in (node, behind(node)):
                part.metadata[_ONCE_ONLY] = _Refusal("an RNN. On a GPU, cuDNN's kernel for that", fix)
        elif name in _ATTENTION and not kwargs.get("need_weights"):
            _tag_attention(name, args, first, node)
        is_loss_function = result.dim() == 0 and _IS_A_LOSS.search(name) is not None
        if (is_loss_function or (result.dim() == 0 and first.dim() > 0)) and backward_id() is None:
            self._note_scalar(result, is_loss_function)

    def _note_scalar(self, result: Tensor, is_loss_function: bool) -> None:
        recording, stack = self._recording, self._recording.stack()
        node: Node = result.grad_fn
        if (scalar := self._scalars.get(stack)) is None:
            reach = sources_of(recording, [result])
            scalar = self._scalars[stack] = _Scalar(stack, recording.tick, reach, is_loss_function)
            scalar.earlier = {
                out for below in Graph([result]).operations for out in below.metadata.get(OUTPUTS, ())
            }
        node.metadata[_SCALAR] = scalar
        if not scalar.differentiated:
            tagged, formula = descend([node], lambda below: OUTPUTS in below.metadata)
            scalar.outputs += [next(iter(below.metadata[OUTPUTS])) for below in tagged]
            scalar.is_mean_score = set(map(operation, formula)) <= LINEAR | {"Sigmoid"}
            scalar.ticks.add(recording.tick)
            scalar.shares_layers |= any(output.differentiated for output in scalar.outputs[-len(tagged) :])
            if is_loss_function and not scalar.shares_layers:
                layers, _ = descend([node], lambda below: weights_of(recording, below) & recording.held)
                scalar.shares_layers = not layers
                for layer in layers:
                    layer.metadata.setdefault(_FEEDS, set()).add(scalar)

    def read(self, number: Tensor) -> None:
        """The script takes this tensor's value, with `item()`, `detach()` or the like."""
        if number.grad_fn is None:
            return
        stack = self._recording.stack()
        stops, formula = descend([number.grad_fn], lambda below: OUTPUTS in below.metadata)
        scalars = {node.metadata[_SCALAR] for node in (*stops, *formula) if _SCALAR in node.metadata}
        for scalar in scalars:
            scalar.read_with |= scalars
            scalar.is_read_at_once |= scalar.stack[-len(stack) :] == stack

    def rnn_in_eval_mode(self, module: nn.Module, line: Line, results: Iterable[Tensor]) -> None:
        for result in results:
            node: Node = result.grad_fn
            if node is not None:
                node.metadata[_EVAL_RNN] = module, line

    def compiled(self, output: NetworkOutput, node: Node, backend: str | None) -> None:
        """A layer ran, which the real run compiles with `backend`. Those named here compile the backward pass too."""
        if backend is not None and backend.startswith(("inductor", "aot_", "cudagraphs")):
            fix = "Compute the penalty with the network as it was before `torch.compile`, outside compiled code."
            node.metadata[_ONCE_ONLY] = _Refusal(
                "code under `torch.compile`. Compiled code", fix, output.network
            )

    def network_input(self, output: NetworkOutput, inputs: list[Tensor]) -> None:
        """Keeps the range of the real data that a network is given, and that of the generated samples."""
        first = next((x for x in inputs if x.is_floating_point() and not x.is_nested and x.dim() > 1), None)
        if first is None or (values := sample(first)) is None:
            return
        activation, is_generated = None, first.grad_fn is not None
        if is_generated:
            node = behind(first.grad_fn)
            made_by = {
                operation(behind(part)) for part in (operands(node) if operation(node) == "Cat" else [node])
            }
            activation = made_by.pop() if len(made_by) == 1 else None
        _, sources = self._inputs.setdefault(id(output.network), (output.network, {}))
        known = sources.setdefault(
            is_generated, _Inputs(output.line, first.dim() >= 4, activation=activation)
        )
        low, high = torch.stack(values.aminmax()).tolist()
        known.low, known.high = min(known.low, low), max(known.high, high)
        known.activation = activation if activation == known.activation else None

    def differentiated(self, tags: dict[str, Any]) -> None:
        """A backward pass or `autograd.grad` goes through a node with these tags."""
        if _SCALAR in tags:
            tags[_SCALAR].differentiated = True
        for scalar in tags.get(_FEEDS, ()):
            scalar.shares_layers = True

    def penalty(self, line: Line, passed: list[dict[str, Any]]) -> None:
        """`autograd.grad(create_graph=True)` went through nodes with these tags."""
        for tags in passed:
            if _ONCE_ONLY in tags:
                self._refusals.setdefault(line, tags[_ONCE_ONLY])

    def watch_node(self, graph: Graph, node: Node, tags: dict[str, Any], hooks: ExitStack) -> None:
        """Report what these tags hold, if the pass that is about to run goes through the node."""
        recording = self._recording
        fault, note = tags.get(_FAULT), tags.get(_NOTE)
        if _OUTER in tags:
            users = graph.parents[node]
            is_distance = operation(node) == "Sub" and all(
                operation(user) in ("Pow", "Abs") and all(_is_total(total) for total in graph.parents[user])
                for user in users
            )
            fault, note = (tags[_OUTER], None) if is_distance else (None, tags[_OUTER])
        if _EVAL_RNN in tags:
            fault = _rnn_finding(recording.names.of(tags[_EVAL_RNN][0]), tags[_EVAL_RNN][1])
        for table, finding in (recording.findings, fault), (recording.notes, note):
            if finding is not None:
                report = partial(table.setdefault, (finding.kind, finding.file, finding.line), finding)
                hooks.enter_context(node.register_prehook(partial(_call, report)))

    def judge(self, penalties_used: set[Line], *, finds_forgotten: bool) -> Iterator[tuple[Finding, bool]]:
        """Each finding, and whether it is sure."""
        recording = self._recording
        for line, (what, fix, network, is_sure) in self._refusals.items():
            if line in penalties_used:
                message = (
                    f"This penalty needs a second derivative through {what} has none, so the real run "
                    f"{'stops' if is_sure else 'may stop'} with an error at the next `backward()`."
                )
                name = recording.names.of(network) if network else ""
                yield Finding.at(line, "second-derivative", name, message, fix), is_sure
        for network, sources in self._inputs.values():
            if len(sources) == 2:
                yield from _judge_ranges(recording.names.of(network), sources[False], sources[True])
        for scalar in self._scalars.values():
            if finds_forgotten and not scalar.differentiated and scalar.stack:
                yield from self._judge_scalar(scalar)

    def _judge_scalar(self, scalar: _Scalar) -> Iterator[tuple[Finding, bool]]:
        """A loss that is never differentiated looks much like a number for the log. These tell them apart.

        A forgotten loss is computed before the step and in every iteration, and is the only use of a forward pass, or
        of one head of it. A validation may be all that too, but it is logged, and has nothing in common with the
        real loss.
        """
        recording = self._recording
        waiting = [
            seen
            for seen in recording.holding(scalar.reach)
            if seen.steps and seen.first_tick >= scalar.first_tick
            if len(scalar.ticks) >= max(_FEWEST, _NEARLY_ALL * seen.steps)
        ]
        if not waiting or not all(output.in_train_mode for output in scalar.outputs if output.mask):
            return
        unused = [output for output in scalar.outputs if not output.differentiated]
        is_only_use = len(unused) >= len(scalar.ticks) and any(output.mask for output in unused)
        is_only_use |= scalar.is_loss_function and not scalar.shares_layers
        if scalar.is_read_at_once or not (is_only_use or scalar.is_loss_function):
            return
        is_related = any(other.differentiated for other in scalar.read_with)
        is_related |= any(output.differentiated for output in scalar.earlier)
        is_sure = is_only_use and not scalar.is_mean_score and (is_related or not scalar.read_with)
        # The statement itself may be in a helper. The line to show is in the function that calls the network.
        caller = scalar.outputs[0].stack[:1] if scalar.outputs else ()
        code, number = next((at for at in scalar.stack if caller and at[0] is caller[0][0]), scalar.stack[0])
        line = Line(code.co_filename, number)
        networks = listed(map(recording.trained_by, waiting))
        message = (
            f"This is computed before each step of {networks}, but no `backward()` ever goes through it."
        )
        fix = (
            "Add it to the loss, or call `backward()` on it. If it is only there to be logged, compute it under "
            "`torch.no_grad()`."
        )
        yield Finding.at(line, "dead-term", networks, message, fix), is_sure


def _call(action: Callable[[], object], _: object) -> None:
    action()


def _is_total(node: Node) -> bool:
    """A mean or sum over everything. Pairwise distances are reduced along one dim, or go through a kernel."""
    return type(node).__name__ in ("MeanBackward0", "SumBackward0")


def _judge_logits(name: str, logits: Tensor, node: Node) -> None:
    skipped = RESHAPING | {"Neg", "Mean", "AvgPool2D"} if name != "cross_entropy" else RESHAPING
    made_by = operation(behind(logits.grad_fn, skipped)) if logits.grad_fn is not None else None
    if made_by in ("Sigmoid", "Softmax"):
        activation = made_by.lower()
        message = (
            f"`{name}` takes raw scores (logits), but its input here has been through a {activation} already. "
            "So the loss can't get near zero, and its gradient fades."
        )
        fix = f"Remove the {activation} from the end of the network."
        node.metadata[_FAULT] = Finding.at(here(), "double-activation", "", message, fix)


def _broadcast(one: Tensor, other: Tensor, what: str) -> Finding:
    shape = list(torch.broadcast_shapes(one.shape, other.shape))
    message = (
        f"{what} gets the shapes {list(one.shape)} and {list(other.shape)}, which broadcast to {shape}. So each "
        "sample is paired with every sample of the batch, not with its own."
    )
    return Finding.at(
        here(), "broadcast", "", message, "Give both the same shape, with `view_as` or `squeeze(1)`."
    )


def _judge_distance(name: str, prediction: Tensor, target: Tensor, node: Node) -> None:
    if prediction.shape == target.shape or prediction.is_nested or target.is_nested:
        return
    shape, size = torch.broadcast_shapes(prediction.shape, target.shape), prediction.numel()
    # A target of (N, N) is the same mistake, made earlier.
    is_outer = shape.numel() > max(size, target.numel()) or (size > 1 and shape == (size, size))
    if is_outer:
        # If one side is a single label, every pair gives the same mean.
        values = [sample(side) for side in (prediction, target) if not side.requires_grad]
        is_harmless = any(v is not None and bool((v == v[0]).all()) for v in values)
        node.metadata[_NOTE if is_harmless else _FAULT] = _broadcast(prediction, target, f"`{name}`")


def _judge_arithmetic(one: Tensor, other: Tensor, node: Node) -> None:
    column, row = (one, other) if one.dim() == 2 else (other, one)
    if column.dim() != 2 or row.dim() != 1 or len(row) < 2 or column.shape != (len(row), 1):
        return
    # `x[:, None]` and `keepdim=True` ask for all pairs.
    is_meant = viewed(column).dim() == 1 or (
        column.grad_fn is not None and operation(column.grad_fn) == "Sum"
    )
    values = None if row.requires_grad else sample(row)
    if not is_meant and (values is None or not bool((values == values[0]).all())):
        node.metadata[_OUTER] = _broadcast(one, other, "This operation")


def _tag_attention(name: str, args: Sequence[Any], query: Tensor, node: Node) -> None:
    cuda = torch.backends.cuda
    if query.dtype != torch.float64 and (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
        width = query.shape[-1] // (
            args[4] if name == "multi_head_attention_forward" and len(args) > 4 else 1
        )
        fix = (
            "Run the network for the penalty inside `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`."
        )
        # The fused kernels want heads whose width is a multiple of 8. For others, torch may choose the plain one.
        node.metadata[_ONCE_ONLY] = _Refusal(
            "attention. On a GPU, the fused kernel for that", fix, None, width % 8 == 0
        )


def _rnn_finding(name: str, line: Line) -> Finding:
    message = (
        f"{name} ran in eval mode, and a gradient passes through it. A CPU allows that. On a GPU, cuDNN "
        "refuses this backward pass, even if train() is called before it."
    )
    fix = (
        f"Call `{name}.train()` before the forward pass, or train inside `with "
        "safetrain.mode_guard(model):`, which makes it differentiable with the same numbers."
    )
    return Finding.at(line, "rnn-eval-mode", name, message, fix)


def _judge_ranges(name: str, real: _Inputs, fake: _Inputs) -> Iterator[tuple[Finding, bool]]:
    """It is sure only if the data is in another usual range for images, which the generator can't reach."""
    low, high = _BOUNDS.get(fake.activation or "", (None, None))
    # A condition from -1 to 1 may be joined to the pixels.
    is_pixels = real.low >= -1 and _PIXELS < real.high <= 255 and fake.high < real.high / _PIXELS
    if low is None or high is None:
        if not (is_pixels and real.is_image):
            return
        is_sure, generated = False, f"lie from {fake.low:.2g} to {fake.high:.2g}"
    else:
        is_signed = real.low >= -1 and real.high <= 1 and real.low < min(low, fake.low) - _MARGIN
        is_unit = real.low >= 0 and 0.5 < real.high <= 1 and fake.activation == "Tanh"
        is_wider = real.low < min(low, fake.low) - _MARGIN or real.high > max(high, fake.high) + _MARGIN
        if not (is_pixels or is_signed or is_unit or (is_wider and real.is_image)):
            return
        is_sure = is_pixels or is_signed
        generated = f"come from a {str(fake.activation).lower()}, whose range is {low:g} to {high:g}"
    message = (
        f"The real data that {name} gets here lies from {real.low:.3g} to {real.high:.3g}, but the generated samples "
        f"at {fake.line} {generated}. {name} can tell them apart by their range alone."
    )
    fix = (
        "Scale the data to the generator's range. For a tanh, that is `x * 2 - 1` after `ToTensor`, or "
        "`x / 127.5 - 1` for 8-bit pixels. For a sigmoid, leave the data from 0 to 1."
    )
    yield Finding.at(real.line, "image-range", name, message, fix), is_sure
