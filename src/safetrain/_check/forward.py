"""Sees every module call and every torch call, and leaves tags on the graph for `backward` to read.

A tag is an entry in a node's `metadata`. It dies with the graph, and only a graph that is differentiated is judged.

A graph doesn't show where an input came from once that has been detached. So such a tensor is marked where the cut is
made, the mark is handed on by each call that uses it, and it becomes a tag where it meets a graph again.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain._check import losses
from safetrain._check.gradients import is_flipped
from safetrain._check.paths import FROZEN, ORIGINS, OUTPUTS, SCORES, last_layers, scores_in
from safetrain._check.recording import REAL, NetworkOutput, Recording, SeenModule, here, line_of
from safetrain._check.report import Finding, Line
from safetrain._errors import SafeTrainError
from safetrain._guards.base import Report, call_name
from safetrain._guards.device import DeviceWatch
from safetrain._guards.mode import is_held
from safetrain._guards.mode_rules import DifferentiableRNN, ModeWatch, Place, cudnn_would_refuse, eval_effect
from safetrain._guards.range import RULES, range_faults
from safetrain._torch.guard_hooks import NormBase, backward_id, children, lasting_node
from safetrain._torch.nodes import Node
from safetrain._torch.watching import compiler_backend, function_modes, inside_torch_func, unobserved
from safetrain._trees import tensors

CONSTANT_TERM = "safetrain.constant_term"  # A `Cut`: this node added a term that has no graph.
MAY_REVERSE = "safetrain.may_reverse"  # As in `2 * x.detach() - x`, which is x with its gradient flipped.
HOOK_REVERSED = "safetrain.hook_reversed"  # A list that is filled if the script's hook flips the gradient.

_DETACHING = ("detach", "data")
_JOINING = frozenset({"stack", "cat", "concat"})
_ADDING = _JOINING | {"add", "add_", "sub", "sub_", "rsub"}
_ADDING |= {f"__{prefix}{name}__" for prefix in ("", "r", "i") for name in ("add", "sub")}


class Stage(IntEnum):
    """How a tensor came to have no graph."""

    DETACHED = 1  # It was detached, or a network made it under no_grad.
    SCORED = 2  # It is what a frozen network, or one under no_grad, made of a generated input.
    GRADIENT = 3  # It comes from autograd.grad without create_graph.


class Cut(NamedTuple):
    stage: Stage
    origins: int = 0  # Parameters that made the tensor.
    line: Line | None = None
    network: nn.Module | None = None
    is_per_sample: bool = False


class CallWatcher(DeviceWatch):
    """One function mode for the device and range rules, the loss rules and the cuts: each mode costs time."""

    def __init__(self, recording: Recording, rules: losses.LossRules, report: Report) -> None:
        super().__init__(report)
        self._recording, self._rules = recording, rules
        self.stepping_thread: int | None = None
        """One that is inside an optimizer's own arithmetic, which is most of the calls and of no interest."""
        # By storage, since `Variable(x)` and `Parameter(x)` make a new tensor that no function mode sees.
        self._cuts: dict[int, tuple[Cut, weakref.ref[Any]]] = {}

    def mark(self, tensor: Tensor, cut: Cut) -> None:
        if not tensor.requires_grad and (storage := _storage(tensor)) is not None:
            key, cuts = id(storage), self._cuts
            cuts[key] = cut, weakref.ref(storage, lambda _: cuts.pop(key, None))

    def cut_in(self, values: Iterable[Any]) -> Cut | None:
        """The furthest stage among these tensors and lists of tensors, with all their origins."""
        found = None
        for value in values:
            if type(value) in (list, tuple):
                cut = self.cut_in(value)
            elif isinstance(value, Tensor) and value.grad_fn is None and not isinstance(value, nn.Parameter):
                entry = self._cuts.get(id(_storage(value)))
                cut = entry[0] if entry and (not value.requires_grad or entry[0].origins) else None
            else:
                continue
            if found is None or cut is None:
                found = found or cut
            elif cut is not found:
                found = (cut if cut.stage > found.stage else found)._replace(
                    origins=cut.origins | found.origins
                )
        return found

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.stepping_thread == threading.get_ident():
            return func(*args, **kwargs)
        if func in RULES:
            for finding in range_faults(func, args, kwargs):
                self.report(finding)
        elif func is Tensor.register_hook and len(args) == 2:
            args = _noting_reversal(*args)
        result = super().__torch_function__(func, types, args, kwargs)
        output = result[0] if type(result) is tuple and result else result
        if isinstance(output, Tensor):
            with unobserved():
                if output.grad_fn is not None:
                    if torch.is_grad_enabled() and not inside_torch_func():
                        name = call_name(func)
                        self._meet_graph(name, args, kwargs, output)
                        self._rules.called(name, args, kwargs, output)
                elif args and not output.requires_grad:
                    self._hand_on(func, args, kwargs, result if type(result) is tuple else (result,))
        elif func is Tensor.__setitem__:
            with unobserved():
                if (cut := self.cut_in(args[2:])) is not None:
                    self.mark(args[0], cut)
        return result

    def _hand_on(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: tuple[Any, ...]
    ) -> None:
        first, name = args[0], call_name(func)
        if isinstance(first, Tensor) and first.grad_fn is not None:
            # A property arrives as the `__get__` of its descriptor.
            if (call_name(func.__self__) if name == "__get__" else name) in _DETACHING:
                origins = last_layers(self._recording, first.grad_fn) if first.dim() else 0
                self.mark(results[0], Cut(Stage.DETACHED, origins))
        elif not self._cuts or name.endswith("_like") or name.startswith("new") or name == "__get__":
            return  # These take no values, or share their operand's storage.
        elif (cut := self.cut_in(_sources(name, args))) is not None:
            if self._joins_data(name, args, kwargs):
                cut = cut._replace(origins=cut.origins | REAL)
            for result in results:
                if isinstance(result, Tensor):
                    self.mark(result, cut)
        elif name == "copy_":
            self._cuts.pop(id(_storage(first)), None)

    def _joins_data(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether this makes one batch of real and generated samples."""
        if name not in _JOINING or not args or (args[1] if len(args) > 1 else kwargs.get("dim", 0)) != 0:
            return False
        return any(part.grad_fn is None and self.cut_in([part]) is None for part in args[0])

    def _meet_graph(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        cut = self.cut_in(_sources(name, args)) if self._cuts else None
        origins = (cut.origins if cut else 0) | (REAL if self._joins_data(name, args, kwargs) else 0)
        if origins:
            below: Node = lasting_node(result)
            below.metadata[ORIGINS] = below.metadata.get(ORIGINS, 0) | origins
        if cut is None or name not in _ADDING:
            return
        node: Node = result.grad_fn
        if cut.stage > Stage.DETACHED:
            is_per_sample = result.numel() > 1 and name not in _JOINING
            node.metadata.setdefault(CONSTANT_TERM, cut._replace(is_per_sample=is_per_sample))
        elif name not in _JOINING and cut.origins and cut.origins == last_layers(self._recording, node):
            node.metadata[MAY_REVERSE] = True


def _sources(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments whose values go into a call's result."""
    if name == "copy_":
        return args[1:]
    return args[:1] if name == "to" or name.endswith(("_as", "_as_")) else args


def _storage(tensor: Tensor) -> object:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # Sparse, lazy, or inside vmap.
        return None


def _noting_reversal(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> tuple[Tensor, Any]:
    """`x.register_hook(lambda gradient: -gradient)` is one way to write gradient reversal."""
    with unobserved():
        node: Node = tensor.grad_fn
    if node is None:
        return tensor, hook
    flips = node.metadata.setdefault(HOOK_REVERSED, [])

    def noted(gradient: Tensor) -> Tensor | None:
        result = hook(gradient)
        with unobserved():
            if isinstance(result, Tensor) and is_flipped(gradient, result):
                flips.append(True)
        return result

    return tensor, noted


class _Running(NamedTuple):
    """A network whose call hasn't returned yet."""

    output: NetworkOutput
    cut: Cut | None
    has_live_input: bool


@dataclass
class _Thread(threading.local):
    network: _Running | None = None
    depth: int = 0  # Of the calls inside that network.


@dataclass(eq=False)
class GraphToken:
    """Only a graph holds this, so it is alive for as long as the graph is."""

    output: NetworkOutput


class ForwardWatcher:
    """`before` and `after` are hooks on every module."""

    def __init__(self, recording: Recording, calls: CallWatcher, rules: losses.LossRules) -> None:
        self._recording, self._calls, self._rules = recording, calls, rules
        self._thread = _Thread()
        self._modes = ModeWatch(self._wrong_mode, at_step=True)
        self._layers: dict[str | None, NetworkOutput] = {}  # By the `layer` of a finding about the mode.
        self.alive: list[weakref.ref[GraphToken]] = []
        self.has_compiled = False
        self.evaluated_at: int | None = None
        """The tick at which a trained network first ran in eval mode."""

    def before(self, module: nn.Module, args: Any) -> None:
        thread, recording = self._thread, self._recording
        self._calls.stepping_thread = None  # A step that raised didn't say that it had ended.
        with unobserved():
            self._modes.before(module, args)
            if thread.network is not None:
                thread.depth += 1
            else:
                thread.network, thread.depth = self._as_network(module, args), 0
            if id(module) not in recording.called:
                recording.called[id(module)] = module
            if torch.is_grad_enabled():
                self._note_module(module)
            elif isinstance(module, nn.MultiheadAttention) and not module.training:
                message = (
                    "torch's fused inference path for attention is off while calls are watched, so these "
                    "outputs may differ by rounding from those of a plain run."
                )
                recording.notes.setdefault("fused", Finding.at(here(), "altered", "", message))

    def after(self, module: nn.Module, args: Any, result: Any) -> None:
        thread = self._thread
        network = thread.network
        is_whole = network is not None and thread.depth == 0
        if is_whole:
            thread.network = None
        elif network is not None:
            thread.depth -= 1
        # A mode_guard of the script's own cures an RNN with a function mode.
        refused = cudnn_would_refuse(module) and not any(
            isinstance(mode, DifferentiableRNN) for mode in function_modes()
        )
        with unobserved():
            place = self._place(module, network)
            self._modes.after(module, result, place, excused=is_held(module) or _is_singled_out(place))
            # What runs during a backward pass is a checkpoint's second run, and was seen the first time.
            if network is None or backward_id() is not None:
                return
            if isinstance(result, Tensor) and result.grad_fn is not None:
                self._tag_layer(module, network.output, result)
            if refused:
                self._rules.rnn_in_eval_mode(module, network.output.line, tensors(result))
            if is_whole:
                self._tag_output(network, tensors(result))

    def _as_network(self, module: nn.Module, args: Any) -> _Running | None:
        recording, parameters = self._recording, list(module.parameters())
        if not parameters or len({recording.holders.get(id(p)) for p in parameters} - {None}) > 1:
            return None
        mask = recording.mask(p for p in parameters if id(p) in recording.holders)
        for seen in recording.holding(mask):
            seen.is_unrelated = False
        stack = recording.stack()
        output = NetworkOutput(module, mask, stack, line_of(stack), recording.tick, module.training)
        inputs = tensors(args)
        cut = self._calls.cut_in(inputs)
        if mask and not module.training and self.evaluated_at is None and recording.tick:
            self.evaluated_at = recording.tick
        if mask and cut is None and torch.is_grad_enabled():
            self._rules.network_input(output, inputs)
        return _Running(output, cut, any(tensor.grad_fn is not None for tensor in inputs))

    def _note_module(self, module: nn.Module) -> None:
        seen = self._recording.modules.get(id(module))
        if seen is None:
            if next(module.parameters(), None) is None:
                return
            seen = self._recording.modules[id(module)] = SeenModule(module, here())
        seen.in_train_mode |= module.training

    def _tag_layer(self, module: nn.Module, output: NetworkOutput, result: Tensor) -> None:
        if [name for name, _ in children(module)] not in ([], ["parametrizations"]):
            return
        node: Node = lasting_node(result)
        if self.has_compiled:
            self._rules.compiled(output, node, compiler_backend())
        if output.mask and (parameters := list(module.parameters())):
            if frozen := self._recording.mask(p for p in parameters if not p.requires_grad) & output.mask:
                node.metadata[FROZEN] = frozen
            if (scores := scores_in(result)) is not None:
                node.metadata[SCORES] = scores

    def _tag_output(self, network: _Running, results: list[Tensor]) -> None:
        output, cut = network.output, network.cut
        token = GraphToken(output)
        for result in results:
            if (node := lasting_node(result)) is not None:
                node.metadata.setdefault(OUTPUTS, {})[output] = token  # type: ignore[attr-defined]
                continue
            origins = output.mask | (cut.origins if cut else 0)
            if cut is not None if torch.is_grad_enabled() else network.has_live_input and output.mask:
                self._calls.mark(result, Cut(Stage.SCORED, origins, output.line, output.network))
            elif output.mask:
                self._calls.mark(result, Cut(Stage.DETACHED, origins))
        self.alive.append(weakref.ref(token))

    def _place(self, module: nn.Module, network: _Running | None) -> Place | None:
        """Where a layer in eval mode sits, under the name that the user gave its network."""
        if network is None or not torch.is_grad_enabled() or eval_effect(module) is None:
            return None
        self._recording.learn_names()
        root = Place(network.output.network, self._recording.names.of(network.output.network))
        place = (
            root
            if module is root.module
            else next((p for p in root.descendants() if p.module is module), None)
        )
        if place is not None:
            self._layers[place.label()] = network.output
        return place

    def _wrong_mode(self, error: SafeTrainError) -> None:
        output = self._layers.get(error.layer)
        line, name = (output.line, self._recording.names.of(output.network)) if output else (here(), "")
        finding = Finding.at(line, "eval-mode", name, error.problem, error.fix)
        self._recording.findings.setdefault(("eval-mode", name), finding)


def _is_singled_out(place: Place | None) -> bool:
    """A norm layer with no weights to freeze, set to eval mode inside a part that trains, is frozen too."""
    if place is None or place.parent is None or not isinstance(place.module, NormBase):
        return False
    return place.parent.module.training and not place.module.affine
