"""Sees every module call, and leaves a `ModuleOutput` on the graph nodes of those that the rules ask about."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain._check.recording import ModuleOutput, Recording, SeenModule, here
from safetrain._check.report import Finding, Line
from safetrain._errors import SafeTrainError
from safetrain._guards.base import Report, call_name
from safetrain._guards.cat import tensors_in
from safetrain._guards.device import DeviceWatch
from safetrain._guards.mode import is_held
from safetrain._guards.mode_rules import DifferentiableRNN, ModeWatch, Place, cudnn_would_refuse, eval_effect
from safetrain._guards.range import RULES, range_faults
from safetrain._torch.guard_hooks import NormBase, backward_id, children
from safetrain._torch.watching import function_modes, output_position, unobserved

CONSTANT_TERM = "safetrain.constant_term"
_DETACHING = ("detach", "data")
_ADDING = frozenset(
    {"add", "add_", "sub", "sub_", "rsub", "stack", "cat"}
    | {f"__{prefix}{name}__" for prefix in ("", "r", "i") for name in ("add", "sub")}
)


class Stage(IntEnum):
    DETACHED = 1  # Computed from a tensor that had a graph, or by a network under no_grad.
    JUDGED = 2  # That, after a frozen network.
    GRADIENT = 3  # From autograd.grad without create_graph.


class Cut(NamedTuple):
    stage: Stage
    line: Line | None = None
    network: nn.Module | None = None


DETACHED = Cut(Stage.DETACHED)


class CallWatcher(DeviceWatch):
    """One function mode for all three jobs, since each mode costs microseconds a call."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._cuts: dict[int, tuple[Cut, weakref.ref[Tensor]]] = {}

    def mark(self, tensor: Tensor, cut: Cut) -> None:
        if not tensor.requires_grad:
            key, cuts = id(tensor), self._cuts
            cuts[key] = cut, weakref.ref(tensor, lambda _: cuts.pop(key, None))

    def cut_in(self, values: Iterable[object]) -> Cut | None:
        """The furthest stage among these tensors and lists of tensors."""
        found = None
        for value in values:
            if type(value) in (list, tuple):
                cut = self.cut_in(value)  # type: ignore[arg-type]
            else:
                cut = entry[0] if (entry := self._cuts.get(id(value))) else None
            if cut is not None and (found is None or cut.stage > found.stage):
                found = cut
        return found

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in RULES:
            for finding in range_faults(func, args, kwargs or {}):
                self.report(finding)
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and args:
            with unobserved():
                self._follow(func, args, result)
        return result

    def _follow(self, func: Callable[..., Any], args: Sequence[Any], result: Tensor) -> None:
        cut = self.cut_in(args)
        if result.requires_grad:
            if cut is not None and cut.stage > Stage.DETACHED and call_name(func) in _ADDING:
                self._note_constant_term(args, result, cut)
        elif cut is not None:
            name = call_name(func)
            if not (name.endswith("_like") or name.startswith("new")):  # These take no values.
                self.mark(result, cut)
        elif isinstance(args[0], Tensor) and args[0].grad_fn is not None:
            # A property arrives as the `__get__` of its descriptor.
            name = call_name(func)
            if (call_name(func.__self__) if name == "__get__" else name) in _DETACHING:  # type: ignore[attr-defined]
                self.mark(result, DETACHED)

    def _note_constant_term(self, args: Sequence[Any], result: Tensor, cut: Cut) -> None:
        # Sample by sample, a frozen network's output is also subtracted as a target or a baseline.
        is_total = result.numel() == 1 or type(args[0]) in (list, tuple)
        if result.grad_fn is not None and (is_total or cut.stage is Stage.GRADIENT):
            result.grad_fn.metadata.setdefault(CONSTANT_TERM, cut)  # type: ignore[attr-defined]


CALLS = "safetrain.calls"


class _Network(NamedTuple):
    module: nn.Module
    owners: int
    line: Line
    input_is_cut: bool
    input_width: int


@dataclass
class _Thread(threading.local):
    network: _Network | None = None
    depth: int = 0  # Of the calls inside that network.


class ForwardWatcher:
    def __init__(self, recording: Recording, cuts: CallWatcher) -> None:
        self._recording, self._cuts = recording, cuts
        self._thread = _Thread()
        self._modes = ModeWatch(self._wrong_mode, at_step=True)
        self._layers: dict[str, _Network] = {}  # By the label that a finding about the mode starts with.
        self.alive: list[weakref.ref[ModuleOutput]] = []
        """Each dies with its graph."""

    def before(self, module: nn.Module, args: Any) -> None:
        thread = self._thread
        with unobserved():
            self._modes.before(module, args)
            if thread.network is not None:
                thread.depth += 1
            else:
                thread.network, thread.depth = self._as_network(module, args), 0
            if torch.is_grad_enabled():
                self._sight(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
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
            self._modes.after(module, output, place, excused=is_held(module) or _is_singled_out(place))
            # What runs during a backward pass is a checkpoint's second run, and was seen the first time.
            if network is not None and backward_id() is None:
                is_head = isinstance(output, Tensor) and _is_score(output, network) and _is_layer(module)
                if is_whole or is_head or refused:
                    self._record(module, network, output, refused)

    def _as_network(self, module: nn.Module, args: Any) -> _Network | None:
        masks = {self._recording.masks.get(id(parameter), 0) for parameter in module.parameters()}
        if not masks or len(masks - {0}) > 1:
            return None
        inputs = [tensor for _, tensor in tensors_in(args)]
        is_cut = self._cuts.cut_in(inputs) is not None
        width = max(
            (tensor.shape[-1] for tensor in inputs if tensor.dim() and not tensor.is_nested), default=0
        )
        return _Network(module, max(masks), here(), is_cut, width)

    def _sight(self, module: nn.Module) -> None:
        seen_module = self._recording.modules.get(id(module))
        if seen_module is None:
            if next(module.parameters(), None) is None:
                return
            seen_module = self._recording.modules[id(module)] = SeenModule(module, here())
        seen_module.in_train_mode |= module.training

    def _record(self, module: nn.Module, network: _Network, output: object, refused: bool) -> None:
        for index, (_, tensor) in enumerate(tensors_in(output)):
            if tensor.grad_fn is not None:
                call = ModuleOutput(
                    module,
                    network.module,
                    network.owners,
                    network.line,
                    self._recording.tick,
                    slot=(id(module), index),
                    position=output_position(tensor),
                    is_score=_is_score(tensor, network),
                    input_is_cut=network.input_is_cut,
                    cudnn_refuses=refused,
                )
                # The rules keep calls, so what dies with the graph is a twin.
                twin = ModuleOutput(**vars(call))
                tensor.grad_fn.metadata.setdefault(CALLS, []).append((call, twin))  # type: ignore[attr-defined]
                self.alive.append(weakref.ref(twin))
            elif module is not network.module:
                continue
            elif not torch.is_grad_enabled():
                if network.owners:
                    self._cuts.mark(tensor, DETACHED)
            elif network.input_is_cut:
                self._cuts.mark(tensor, Cut(Stage.JUDGED, network.line, module))

    def _place(self, module: nn.Module, network: _Network | None) -> Place | None:
        """Where a layer in eval mode sits, under the name that the user gave its network."""
        if network is None or not torch.is_grad_enabled() or eval_effect(module) is None:
            return None
        self._recording.learn_names()
        root = Place(network.module, self._recording.names.of(network.module))
        place = (
            root
            if module is network.module
            else next((p for p in root.descendants() if p.module is module), None)
        )
        if place is not None:
            self._layers[place.label()] = network
        return place

    def _wrong_mode(self, error: SafeTrainError) -> None:
        network = self._layers.get(error.layer or "")
        line, name = (network.line, self._recording.names.of(network.module)) if network else (here(), "")
        self._recording.findings.setdefault(
            ("eval-mode", name), Finding.at(line, "eval-mode", name, error.problem, error.fix)
        )


def _is_singled_out(place: Place | None) -> bool:
    """A norm layer with no weights to freeze, set to eval mode inside a part that trains, is frozen too."""
    if place is None or place.parent is None or not isinstance(place.module, NormBase):
        return False
    return place.parent.module.training and not place.module.affine


def _is_layer(module: nn.Module) -> bool:
    own = [name for name, _ in children(module)]
    return own in ([], ["parametrizations"]) and next(module.parameters(), None) is not None


def _is_score(output: Tensor, network: _Network) -> bool:
    """Whether this has one number for each sample or patch, or two logits. A grey picture doesn't."""
    if output.is_nested or not output.is_floating_point():
        return False
    if output.dim() <= 2:
        return output.dim() < 2 or output.shape[1] <= 2
    return output.shape[1] == 1 and output.shape[-1] < max(network.input_width, 2)
