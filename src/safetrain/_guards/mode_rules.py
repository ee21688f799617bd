"""Follows module calls, and marks the graph where a layer ran in eval mode. It changes no number.

The mark is a hook on a node of that very forward pass. So it doesn't matter what the modes are by the time of the
backward pass, whether the guard is still entered, or that the same layer also ran in train mode.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from safetrain._errors import ModeError
from safetrain._guards.base import Report, at_user_line, fail
from safetrain._guards.cat import tensors_in
from safetrain._guards.pending import report_if_stepped
from safetrain._torch import guard_hooks as internals
from safetrain._torch.guard_hooks import (
    DropoutBase,
    NormBase,
    never_compile_alone,
    spectral_norm_of,
)
from safetrain._torch.nodes import age, now


def depends_on_mode(module: nn.Module) -> bool:
    """Whether this layer's own mode is worth watching."""
    return isinstance(module, (NormBase, DropoutBase, nn.RNNBase)) or spectral_norm_of(module) is not None


def eval_effect(module: nn.Module) -> str | None:
    """What eval mode does to this layer's training, if it is in eval mode and that does anything."""
    spectral = spectral_norm_of(module)
    if spectral is not None and not spectral.training:
        return "its spectral norm kept an old estimate (a random one, before any train-mode forward)"
    if module.training:
        return None
    if isinstance(module, NormBase) and module.running_mean is not None:
        return "it normalised with its running statistics and didn't update them"
    if isinstance(module, DropoutBase) and module.p > 0:
        return "it dropped nothing"
    return None


def cudnn_would_refuse(module: nn.Module) -> bool:
    """Whether this call is one of an RNN whose backward pass cuDNN would refuse."""
    return isinstance(module, nn.RNNBase) and not module.training and torch.is_grad_enabled()


def mode_fault(layer: str, effect: str, part: str, where: str) -> ModeError:
    """The finding for a layer that ran in eval mode, in a part whose parameters are being trained."""
    return ModeError._with_fix(
        f"{layer} ran in eval mode {where}, so {effect}, and that forward pass is training {part}.",
        "Call .train() on the model before the forward pass, and validate inside `with safetrain.evaluating(model):`, "
        "which restores the modes. If the layer is meant to stay in eval mode, list it in "
        "mode_guard(..., frozen=[...]). If the part isn't meant to learn, call .requires_grad_(False) on it.",
        layer,
    )


_RNN_KERNELS = frozenset({torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu})


class DifferentiableRNN(TorchFunctionMode):
    """Runs RNN kernels in train mode without dropout: eval mode's numbers, and cuDNN keeps what backward needs.

    Only the kernel's arguments change. Subclasses, hooks and other threads still see the module in eval mode.
    """

    @never_compile_alone
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _RNN_KERNELS and len(args) == 9:
            # The packed form has batch sizes in front, which moves the weights and all that follows by one.
            dropout = 5 if isinstance(args[3], bool) else 6
            if not args[dropout + 1]:
                args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True, slots=True)
class Place:
    """A module, and where it sits in its model."""

    module: nn.Module
    name: str
    parent: Place | None = None

    def lineage(self) -> Iterator[Place]:
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent

    def label(self) -> str:
        path = ".".join(reversed([place.name for place in self.lineage() if place.name != "_orig_mod"]))
        return path if self.parent is None else f"{path} ({type(self.module).__name__})"

    def trained_part(self) -> tuple[Place, list[Tensor]] | None:
        """A layer's part is the smallest module around it that has parameters. None if all of those are frozen."""
        for part in self.lineage():
            if parameters := list(part.module.parameters()):
                trainable: list[Tensor] = [p for p in parameters if p.requires_grad and p.is_leaf]
                return (part, trainable) if trainable else None
        return None

    def descendants(self) -> Iterator[Place]:
        for name, child in internals.children(self.module):
            place = Place(child, name, self)
            yield place
            yield from place.descendants()


def root_place(module: nn.Module) -> Place:
    inner = module
    while isinstance(inner, internals.OptimizedModule):
        inner = internals.children(inner)[0][1]
    return Place(module, type(inner).__name__)


def nodes_of(output: object) -> list[Node]:
    """The nodes that a gradient for any tensor in `output` would run."""
    return [node for _, tensor in tensors_in(output) if (node := internals.lasting_node(tensor)) is not None]


@dataclass
class _Role:
    """Whether a layer's gradient may be a by-product, as D's is in G's backward pass.

    Then it is only reported if an optimizer uses it. All of the layer's marks share this, since a loss that passes
    through D(fake) may also hold D(real).
    """

    may_be_discarded: bool = False


@dataclass(slots=True)
class _Mark:
    """One eval-mode call of one layer. It sits in the graph, and holds no activations."""

    layer: Place
    effect: str
    part: Place
    parameters: list[Tensor]
    where: str
    role: _Role
    report: Report
    has_met_weights: bool = False  # It is on the output of a layer that learns.
    judged: int | None = None  # The last backward pass that ran one of this mark's nodes.

    def __call__(self, gradients: object) -> None:
        if self.judged == internals.backward_id():
            return
        self.judged = internals.backward_id()
        trained = next((p for p in self.parameters if p.requires_grad and internals.will_accumulate(p)), None)
        if trained is None:
            return
        if self.role.may_be_discarded and not internals.backward_names_inputs():
            report_if_stepped(trained, self._reporter())
        else:
            self._reporter()()

    def _reporter(self) -> Callable[[], None]:
        part = "its parameters" if self.part is self.layer else f"the parameters of {self.part.label()}"
        words, report = (self.layer.label(), self.effect, part, self.where), self.report
        return lambda: report(mode_fault(*words))


class _RunningModule(NamedTuple):
    module: nn.Module
    began: int  # The age of the first node that it makes.
    passes_through: bool


@dataclass
class _Thread(threading.local):
    running: list[_RunningModule] = field(default_factory=list)
    passes_through: bool = False  # Whether an eval-mode network that is fed by a graph is running.
    unplaced: list[_Mark] = field(default_factory=list)  # Marks that wait for an output to go on.


class ModeWatch:
    """Call `before` and `after` around module calls, from hooks of any kind; findings go to `report`.

    With `at_step`, a plain backward pass is never judged until an optimizer uses its gradient. That suits callers
    that watch every module, including those that no optimizer holds.
    """

    def __init__(self, report: Report = fail, *, at_step: bool = False) -> None:
        self._report, self._at_step = report, at_step
        self._thread = _Thread()
        self._roles: weakref.WeakValueDictionary[int, _Role] = weakref.WeakValueDictionary()

    def before(self, module: nn.Module, inputs: object) -> None:
        thread = self._thread
        outer = thread.running[-1] if thread.running else None
        thread.passes_through = (outer is not None and outer.passes_through) or (
            not module.training
            and torch.is_grad_enabled()
            and (outer is None or _is_set_apart(module, outer.module))
            and _is_fed_by_graph(inputs)
        )
        thread.running.append(_RunningModule(module, now(), thread.passes_through))

    def after(
        self, module: nn.Module, output: object, place: Place | None = None, *, excused: bool = False
    ) -> None:
        """`place` says where the module sits; without it, the running calls do. `excused` allows eval mode."""
        thread = self._thread
        try:
            if torch.is_grad_enabled():
                if output is not None and not excused and (effect := eval_effect(module)) is not None:
                    self.suspect(place or self._running_place(module), effect)
                if thread.unplaced:
                    thread.unplaced[:] = [m for m in thread.unplaced if not self._place(m, module, output)]
        finally:
            if thread.running and thread.running[-1].module is module:
                thread.running.pop()
            thread.passes_through = bool(thread.running) and thread.running[-1].passes_through
            if not thread.running and thread.unplaced and internals.children(module):
                thread.unplaced.clear()

    def suspect(self, layer: Place, effect: str) -> None:
        """Note that `layer` ran in eval mode. `after` puts the mark in the graph."""
        if (found := layer.trained_part()) is not None:
            role = self._roles.setdefault(internals.identity(layer.module), _Role())
            role.may_be_discarded |= self._at_step or self._thread.passes_through
            self._thread.unplaced.append(_Mark(layer, effect, *found, at_user_line(), role, self._report))
            if internals.backward_id() is not None:  # `reset` can't reach a device thread's marks
                internals.after_backward(self._thread.unplaced.clear)

    def reset(self) -> None:
        """Forget this thread's running calls. torch skips a module's last hook on KeyboardInterrupt."""
        self._thread.running.clear()
        self._thread.unplaced.clear()

    def _place(self, mark: _Mark, module: nn.Module, output: object) -> bool:
        """Put a mark on this module's output if it belongs there. Returns whether the mark is done with.

        The best place is the part's own output: a layer without parameters may have no node, or one that a
        backward pass for the part alone never runs. But a part may keep its result, return it inside an object, or
        not be called as a module. So what follows the layer is marked too, up to the first layer that learns.
        """
        part = internals.identity(mark.part.module)
        closes = internals.identity(module) == part
        call = next((call for call in self._thread.running if internals.identity(call.module) == part), None)
        if not closes and call is None and eval_effect(mark.layer.module) is None:
            return True  # The modes have changed, so this is another forward pass.
        if closes or not mark.has_met_weights:
            # An idle dropout layer hands on the part's input, whose node other forward passes use too.
            # Another thread may have made that one, and given it any number.
            nodes = [n for n in nodes_of(output) if closes or call is None or call.began <= age(n) < now()]
            for node in nodes:
                node.register_prehook(mark)
            mark.has_met_weights = bool(nodes) and any(p.requires_grad for p in module.parameters())
        return closes or (call is None and mark.has_met_weights)

    def _running_place(self, module: nn.Module) -> Place:
        for outer in self._thread.running:
            root = root_place(outer.module)
            if (place := next((p for p in root.descendants() if p.module is module), None)) is not None:
                return place
        return root_place(module)


def _is_set_apart(module: nn.Module, caller: nn.Module) -> bool:
    """Whether this is a whole network in eval mode, not a lone layer or a block of a larger such network."""
    siblings = (child for _, child in internals.children(caller))
    return not depends_on_mode(module) and (caller.training or any(child.training for child in siblings))


def _is_fed_by_graph(inputs: object) -> bool:
    """An input may also be a leaf: a latent code that is optimised, or what a reentrant checkpoint has cut."""
    return any(tensor.requires_grad for _, tensor in tensors_in(inputs))
