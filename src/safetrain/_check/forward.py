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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain._check import losses
from safetrain._check.constants import ADDED_PER_SAMPLE, ADDED_TO_TOTAL, USED
from safetrain._check.gradients import is_flipped
from safetrain._check.paths import (
    FROZEN,
    LINEAR,
    ORIGINS,
    OUTPUTS,
    SCORES,
    descend,
    last_layers,
    operation,
    scores_in,
    sources_of,
)
from safetrain._check.recording import REAL, Cut, NetworkOutput, Recording, SeenModule, here, line_of
from safetrain._check.report import Finding
from safetrain._errors import SafeTrainError
from safetrain._guards.base import Report, call_name
from safetrain._guards.calls import CallCheckMode
from safetrain._guards.mode_flags import is_held
from safetrain._guards.mode_rules import DifferentiableRNN, ModeWatch, Place, cudnn_would_refuse, eval_effect
from safetrain._guards.range_rules import RULES, range_faults
from safetrain._torch.calls import BACKWARD_PASSES
from safetrain._torch.guard_hooks import NormBase, backward_id, children, lasting_node
from safetrain._torch.nodes import Node
from safetrain._torch.watching import compiler_backend, function_modes, inside_torch_func, unobserved
from safetrain._trees import tensors

MAY_REVERSE = "safetrain.may_reverse"  # As in `2 * x.detach() - x`, which is x with its gradient flipped.
HOOK_REVERSED = "safetrain.hook_reversed"  # A list that is filled if the script's hook flips the gradient.

_DETACHING = ("detach", "data")
_READING = frozenset({"item", "tolist", "__float__", "__format__", "__repr__"})
_JOINING = frozenset({"stack", "cat", "concat"})
_ADDING = _JOINING | {"add", "add_", "sub", "sub_", "rsub"}
_ADDING |= {f"__{prefix}{name}__" for prefix in ("", "r", "i") for name in ("add", "sub")}


class CallWatcher(CallCheckMode):
    """One function mode for the device and range rules, the loss rules and the cuts: each mode costs time."""

    def __init__(self, recording: Recording, rules: losses.LossRules, report: Report) -> None:
        super().__init__(report)
        self._recording, self._rules = recording, rules
        self.stepping_thread: int | None = None
        """One that is inside an optimizer's own arithmetic, which is most of the calls and of no interest."""
        # By storage, since `Variable(x)` and `Parameter(x)` make a new tensor that no function mode sees.
        self._cuts: dict[int, tuple[Cut, weakref.ref[Any]]] = {}

    def mark(self, tensor: Tensor, cut: Cut) -> None:
        if tensor.grad_fn is None and (storage := _storage(tensor)) is not None:
            key, cuts = id(storage), self._cuts
            cuts[key] = cut, weakref.ref(storage, lambda _: cuts.pop(key, None))

    def cut_in(self, values: Iterable[Any]) -> Cut | None:
        """The joined cuts of these tensors and lists of tensors."""
        found = None
        for value in values:
            if type(value) in (list, tuple):
                cut = self.cut_in(value)
            elif isinstance(value, Tensor) and value.grad_fn is None and not isinstance(value, nn.Parameter):
                entry = self._cuts.get(id(_storage(value)))
                cut = entry[0] if entry else None
            else:
                continue
            if found is None or cut is None:
                found = found or cut
            elif cut is not found:
                found = found.joined(cut)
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
            self._note_gradient_read(args[0])
            args = _noting_reversal(*args)
        result = super().__torch_function__(func, types, args, kwargs)
        output = result[0] if type(result) is tuple and result else result
        with unobserved():
            # A property arrives as the `__get__` of its descriptor.
            name = call_name(func)
            name = call_name(getattr(func, "__self__", func)) if name == "__get__" else name
            if isinstance(output, Tensor):
                if name == "grad" and func not in BACKWARD_PASSES:
                    self._note_gradient_read(args[0])
                elif output.grad_fn is None:
                    self._hand_on(name, func, args, kwargs, result if type(result) is tuple else (result,))
                elif torch.is_grad_enabled() and not inside_torch_func():
                    self._meet_graph(name, args, kwargs, output)
                    self._rules.called(name, args, kwargs, output)
            elif name in _READING and args and isinstance(args[0], Tensor):
                self._rules.read(args[0])
            elif func is Tensor.__setitem__ and (cut := self.cut_in(args[2:])) is not None:
                self.mark(args[0], cut)
        return result

    def _note_gradient_read(self, tensor: Tensor) -> None:
        with unobserved():
            if (cut := self.cut_in([tensor])) is not None:
                self._recording.gradients_read.add(cut.line)

    def _hand_on(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: tuple[Any, ...]
    ) -> None:
        """A call's results have no graph. Either it has cut one, or it hands on the cuts of its operands."""
        if not args or name.endswith("_like") or name.startswith("new") or func in BACKWARD_PASSES:
            return  # These take no values. A backward pass marks its own results.
        sources = _sources(name, args)
        live = [value for value in sources if isinstance(value, Tensor) and value.grad_fn is not None]
        if live:
            if results[0].is_floating_point() and not inside_torch_func():
                self.mark(results[0], self._cut(live, is_detach=name in _DETACHING))
        elif not self._cuts or call_name(func) == "__get__":
            return  # A property shares its operand's storage.
        elif (cut := self.cut_in(sources)) is not None:
            if self._joins_data(name, args, kwargs):
                cut = cut._replace(origins=cut.origins | REAL)
            for result in results:
                if isinstance(result, Tensor) and not isinstance(result, nn.Parameter):
                    self.mark(result, cut)
        elif name == "copy_":
            self._cuts.pop(id(_storage(args[0])), None)

    def _cut(self, live: list[Tensor], *, is_detach: bool) -> Cut:
        recording, line, first = self._recording, here(), live[0]
        if first.dim() == 0:
            self._rules.read(first)
            # `loss - loss.detach()` only changes the number that is shown.
            for node in descend([first.grad_fn], lambda below: operation(below) not in LINEAR)[0]:
                node.metadata.setdefault(USED, set()).add(line)
        origins = last_layers(recording, first.grad_fn) if is_detach and first.dim() else 0
        return Cut(line, recording.pass_count, sources_of(recording, live), origins)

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
        if cut is None:
            return
        node: Node = lasting_node(result)
        if name not in _ADDING:
            node.metadata.setdefault(USED, set()).add(cut.line)
            return
        node = result.grad_fn
        is_per_sample = result.numel() > 1 and name not in _JOINING
        constants = (self.cut_in([value]) for value in tensors(args) if not value.requires_grad)
        node.metadata[ADDED_PER_SAMPLE if is_per_sample else ADDED_TO_TOTAL] = list(filter(None, constants))
        if is_per_sample:
            node.metadata.setdefault(USED, set()).add(cut.line)
            if cut.origins and cut.origins == last_layers(self._recording, node):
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
    live_sources: int  # Under no_grad: the parameters that its inputs' graphs reach.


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
        if mask and not (cut and cut.origins) and torch.is_grad_enabled():
            self._rules.network_input(output, inputs)
        return _Running(output, cut, 0 if torch.is_grad_enabled() else sources_of(recording, inputs))

    def _note_module(self, module: nn.Module) -> None:
        seen = self._recording.modules.get(id(module))
        if seen is None:
            if next(module.parameters(), None) is None:
                return
            seen = self._recording.modules[id(module)] = SeenModule(module, here())
        seen.in_train_mode |= module.training
        seen.tick = self._recording.tick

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
            made = Cut(
                output.line, self._recording.pass_count, output.mask | network.live_sources, output.mask
            )
            if network.live_sources or (cut is not None and torch.is_grad_enabled()):
                made = made._replace(network=output.network)
            if cut is not None:
                made = made._replace(sources=made.sources | cut.sources, origins=made.origins | cut.origins)
            if made.sources and not result.requires_grad:
                self._calls.mark(result, made)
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
