"""The hooks that `mode_guard` puts on modules: they watch, hold frozen layers in eval mode and cure RNNs.

All state is here and none on the modules, so that a guarded model pickles and copies as if it weren't guarded.

A checkpoint runs its block again in the backward pass, perhaps after the guard has exited. A cured RNN or a frozen part
must then run as it first did. So its graph holds a *lease*, which keeps the hooks on until that graph is freed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from safetrain._guards.mode_flags import held_in_eval, is_held, overriding_flags
from safetrain._guards.mode_rules import (
    DifferentiableRNN,
    ModeWatch,
    Place,
    cudnn_would_refuse,
    depends_on_mode,
    eval_effect,
    nodes_of,
    root_place,
)
from safetrain._guards.pending import tidy
from safetrain._patch import LOCK
from safetrain._threads import Inherited
from safetrain._torch import guard_hooks as internals
from safetrain._torch.calls import eager


@dataclass(slots=True)
class _Hooked:
    place: Place
    watch: ModeWatch
    compiled_layers: Sequence[Place] = ()
    guards: int = 0
    leases: int = 0
    leased_frozen: bool = False


class _Lease:
    """Keeps one module hooked while a graph may still recompute it, so that it runs then as it ran now."""

    def __init__(self, hooked: _Hooked, frozen: bool) -> None:
        with LOCK:
            hooked.leases += 1
            hooked.leased_frozen |= frozen
        weakref.finalize(self, _release, hooked, 0, 1).atexit = False


@dataclass
class _Thread(threading.local):
    undo: list[tuple[nn.Module, ExitStack]] = field(default_factory=list)
    leases: list[_Lease] = field(default_factory=list)  # Waiting for an output that has a graph.


_HOOKED: dict[int, _Hooked] = {}
_THREAD = _Thread()
_GUARDED = Inherited(False)


@contextmanager
def guarding(modules: Sequence[nn.Module], frozen: Sequence[nn.Module], watch: ModeWatch) -> Iterator[None]:
    hooked: list[_Hooked] = []
    try:
        with _GUARDED.holding(True), held_in_eval(frozen):
            with LOCK:
                for module in (*modules, *frozen):
                    _hook_tree(root_place(module), watch, hooked, compiled=False, wanted=True)
            yield
    finally:
        if not _GUARDED.get():
            while _THREAD.undo:  # torch skips a module's last hook on KeyboardInterrupt.
                _THREAD.undo.pop()[1].close()
            _THREAD.leases.clear()
            watch.reset()
        for entry in hooked:
            _release(entry, 1, 0)
        tidy()


def _hook_tree(
    place: Place, watch: ModeWatch, hooked: list[_Hooked], compiled: bool, wanted: bool
) -> list[Place]:
    """Hook the layers that depend on the mode and the modules around them. Returns those layers."""
    module = place.module
    if isinstance(module, torch.jit.ScriptModule):
        return []
    layers = [place] if depends_on_mode(module) else []
    boundary = isinstance(module, internals.OptimizedModule)
    if children := internals.children(module):
        # Dropout on plain data has no graph to mark, so the mark waits for a neighbour's output.
        neighbours = any(isinstance(child, internals.DropoutBase) for _, child in children)
        for name, child in children:
            layers += _hook_tree(Place(child, name, place), watch, hooked, compiled or boundary, neighbours)
    if layers or wanted:
        key = internals.identity(module)
        if key not in _HOOKED:
            _HOOKED[key] = _Hooked(place, watch, layers if boundary else ())
            leaves_graph = isinstance(module, nn.RNNBase) or (
                not compiled and _may_be_at_fault(place, layers)
            )
            internals.add_hooks(module, *(_LEAVING_GRAPH if leaves_graph else _STAYING_IN_GRAPH))
        _HOOKED[key].guards += 1
        hooked.append(_HOOKED[key])
    return layers


def _may_be_at_fault(place: Place, layers: Sequence[Place]) -> bool:
    if not layers or layers[0] is not place:
        return False
    return place.module.training or (not is_held(place.module) and place.trained_part() is not None)


def _release(hooked: _Hooked, guards: int, leases: int) -> None:
    with LOCK:
        hooked.guards -= guards
        hooked.leases -= leases
        hooked.leased_frozen &= hooked.leases > 0
        if not hooked.guards and not hooked.leases:
            del _HOOKED[internals.identity(hooked.place.module)]
            internals.remove_hooks(hooked.place.module)


@eager
def _before(module: nn.Module, *inputs: Any) -> None:
    hooked = _HOOKED.get(internals.identity(module))
    if hooked is None:
        return
    if hooked.leased_frozen and internals.backward_id() is not None:
        _until_return(module).enter_context(overriding_flags(module))
    elif module.training and is_held(hooked.place.module):  # Someone set the flag without calling train().
        module.training = False
    if cudnn_would_refuse(module) and (hooked.guards or internals.backward_id() is not None):
        _until_return(module).enter_context(DifferentiableRNN())
    if hooked.guards:
        hooked.watch.before(module, inputs)


def _until_return(module: nn.Module) -> ExitStack:
    _THREAD.undo.append((module, ExitStack()))
    return _THREAD.undo[-1][1]


@eager
def _after(module: nn.Module, args: Any, output: Any) -> None:
    thread = _THREAD
    while thread.undo and thread.undo[-1][0] is module:
        thread.undo.pop()[1].close()
    hooked = _HOOKED.get(internals.identity(module))
    if hooked is None or not hooked.guards:
        return
    frozen = is_held(hooked.place.module)
    if torch.is_grad_enabled():
        needs_hooks = (frozen or cudnn_would_refuse(module)) and internals.saved_tensors_are_hooked()
        if needs_hooks and internals.backward_id() is None:  # a checkpoint's second run has no third
            thread.leases.append(_Lease(hooked, frozen))
        if thread.leases and (nodes := nodes_of(output)):
            for node in nodes:
                node.metadata.setdefault("safetrain", []).extend(thread.leases)  # type: ignore[attr-defined]
            thread.leases.clear()
        # Hooks don't run inside compiled code, so its layers are judged as it returns.
        for layer in hooked.compiled_layers:
            if (effect := eval_effect(layer.module)) is not None and not is_held(layer.module):
                hooked.watch.suspect(layer, effect)
    hooked.watch.after(module, output, hooked.place, excused=frozen)


def _traceable(hook: Callable[..., None], leaves_graph: bool) -> Callable[..., None]:
    """torch.compile traces the result as nothing, or, in the rare calls that need `hook`, as a graph break."""

    def traceable(module: nn.Module, *args: Any) -> None:
        if not torch.compiler.is_compiling() or (
            leaves_graph and not module.training and torch.is_grad_enabled()
        ):
            hook(module, *args)

    return internals.never_compile_alone(traceable)


_LEAVING_GRAPH = _traceable(_before, True), _traceable(_after, True)
_STAYING_IN_GRAPH = _traceable(_before, False), _traceable(_after, False)
