"""`mode_guard` and `evaluating`: the flags that they set, and the hooks that they put on modules."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import torch
from torch import nn

from safetrain._errors import UsageError
from safetrain._guards.base import Scope, kind_of
from safetrain._guards.mode_rules import (
    DifferentiableRNN,
    ModeWatch,
    Place,
    cudnn_would_refuse,
    depends_on_mode,
    eval_effect,
    nodes_of,
    root_place,
    tidy,
)
from safetrain._patch import LOCK, Patch
from safetrain._threads import Inherited
from safetrain._torch import guard_hooks as internals
from safetrain._torch.calls import eager
from safetrain._torch.guard_hooks import F


@dataclass(slots=True)
class _Hold:
    found: bool  # The flag when the hold began.
    asked: bool = True  # What `train` was last asked for.
    count: int = 0


_HELD: dict[int, _Hold] = {}


def is_held(module: nn.Module) -> bool:
    return id(module) in _HELD


def _train(self: nn.Module, mode: bool = True) -> nn.Module:
    result = _TRAIN.original(self, mode)
    if (hold := _HELD.get(id(self))) is not None:
        hold.asked, self.training = mode, False
    return result


# On the class, since anything put on a module would go into its pickles and copies.
_TRAIN: Patch = Patch(nn.Module, "train", _train)


@contextmanager
def held_in_eval(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Keep these parts in eval mode. Afterwards each has the flag it had, unless `eval()` was called meanwhile."""
    modules = [module for part in parts for module in part.modules()]
    if not modules:
        yield
        return
    with LOCK:
        for module in modules:
            _HELD.setdefault(id(module), _Hold(module.training)).count += 1
    try:
        for module in modules:
            if module.training:
                module.training = False
        with _TRAIN:
            yield
    finally:
        with LOCK:
            for module in modules:
                hold = _HELD[id(module)]
                hold.count -= 1
                if hold.count == 0:
                    del _HELD[id(module)]
                    if hold.found and hold.asked:
                        module.training = True


@contextmanager
def overriding_flags(part: nn.Module) -> Iterator[None]:
    """Eval mode by the flags alone, without running anyone's `train` method."""
    training = [module for module in part.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def in_eval_mode(parts: Sequence[nn.Module]) -> Iterator[None]:
    """`eval()` and no gradients. The way back goes through `train` too, which some layers override."""
    flags = [(module, module.training) for part in parts for module in part.modules()]
    asked = [(_HELD[id(module)], _HELD[id(module)].asked) for module, _ in flags if is_held(module)]
    try:
        for part in parts:
            part.eval()
        with torch.no_grad():
            yield
    finally:
        for module, flag in flags:  # Parents come first, so each child has the last word on itself.
            if module.training != flag:
                module.train(flag)
        for module, flag in flags:
            if module.training != flag:
                module.training = flag
        for hold, mode in asked:
            hold.asked = mode


# ---- The hooks that `mode_guard` puts on modules: they watch, hold frozen layers in eval mode and cure RNNs.
#
# All state is here and none on the modules, so that a guarded model pickles and copies as if it weren't.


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

    def hook_all() -> None:
        with LOCK:
            for module in (*modules, *frozen):
                _hook_tree(root_place(module), watch, hooked, compiled=False, wanted=True)

    try:
        with _GUARDED.holding(True), held_in_eval(frozen):
            if frozen or any(map(_needs_hooks_now, layers := internals.every_module(modules))):
                hook_all()
                yield
            else:
                with _on_first_eval(layers, hook_all):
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


def _is_in_eval_mode_that_matters(module: nn.Module) -> bool:
    return not module.training and (depends_on_mode(module) or internals.is_spectral_norm(module))


def _needs_hooks_now(module: nn.Module) -> bool:
    """Compiled code would be compiled again if hooks came and went, and may set flags without telling."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return internals.is_compiled(module) or _is_in_eval_mode_that_matters(module)


# Hooks cost a tenth of a small layer's time, and have nothing to find while every layer is in train mode. So until
# then a guard only listens for the flag, which `eval()` and a plain assignment both set through `__setattr__`.
_WAITING: list[tuple[Sequence[nn.Module], Callable[[], None]]] = []


@contextmanager
def _on_first_eval(modules: Sequence[nn.Module], action: Callable[[], None]) -> Iterator[None]:
    with LOCK:
        _WAITING.append((modules, action))
    try:
        with _SETATTR:
            yield
    finally:
        with LOCK:
            _WAITING[:] = [each for each in _WAITING if each[1] is not action]


@internals.never_compile_alone
def _setattr(self: nn.Module, name: str, value: Any) -> None:
    _SETATTR.original(self, name, value)
    if name == "training" and not value and not torch.compiler.is_compiling():
        _flag_cleared(self)


@eager
def _flag_cleared(module: nn.Module) -> None:
    if _WAITING and "_modules" in vars(module) and _is_in_eval_mode_that_matters(module):
        with LOCK:
            key = internals.identity(module)
            due = [each for each in _WAITING if key in map(internals.identity, each[0])]
            _WAITING[:] = [each for each in _WAITING if all(each is not other for other in due)]
            for _, action in due:
                action()


_SETATTR: Patch = Patch(nn.Module, "__setattr__", _setattr)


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


def _modules(values: Iterable[object], taker: str, usage: str) -> list[nn.Module]:
    modules = []
    for value in values:
        if isinstance(value, nn.Module):
            modules.append(value)
        elif isinstance(value, Iterable) and not isinstance(value, str) and not hasattr(value, "shape"):
            modules += _modules(value.values() if isinstance(value, dict) else value, taker, usage)
        else:
            raise UsageError(f"{taker} takes modules, but got {kind_of(value)}. Write {usage}.")
    return modules


class _ModuleScope(Scope):
    """A scope over some modules. On a module's method, with none named, it covers `self`."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        name = type(self).__name__
        self._usage = f"`with {name}(G, D):` or `@{name}(G, D)`"
        self._modules = _modules(modules, name, self._usage)

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        raise NotImplementedError

    def _context(self, outermost: bool) -> AbstractContextManager[object]:
        if not self._modules:
            raise UsageError(
                f"{type(self).__name__} got no modules, and isn't on a module's method. Write {self._usage}."
            )
        return self._over(self._modules)

    def __call__(self, function: F) -> F:
        decorated = super().__call__(function)
        if self._modules:
            return decorated

        @functools.wraps(function)
        def method(*args: Any, **kwargs: Any) -> Any:
            if not args or not isinstance(args[0], nn.Module):
                return decorated(*args, **kwargs)  # Raises the error that says what is missing.
            scope = object.__new__(type(self))
            vars(scope).update(self.__getstate__(), _modules=[args[0]])
            return scope(function)(*args, **kwargs)

        return cast(F, method)


class mode_guard(_ModuleScope):
    """Judge the mode that each layer of these modules was in at forward time. A context manager and a decorator.

    - An RNN that runs in eval mode with gradients on is made differentiable for cuDNN, with the same numbers.
    - A backward pass that trains a part whose BatchNorm, dropout layer or spectral norm ran in eval mode
      raises `ModeError`. A gradient that only passes through a part is no fault.
    - The `frozen` parts are held in eval mode, whoever calls `train()`, and may be trained that way.

    Example:
        A model that validation left in eval mode::

            G.eval()
            with mode_guard(G, frozen=[G.backbone]):
                loss = G(z).mean()
            loss.backward()  # ModeError: Generator.norm (BatchNorm2d) ran in eval mode at train.py:3, so ...

    Args:
        modules: The networks to watch. On a module's method the default is `self`.
        frozen: Parts of them that are meant to stay in eval mode.
    """

    _watch: ClassVar[ModeWatch] = ModeWatch()

    def __init__(self, *modules: nn.Module, frozen: nn.Module | Iterable[nn.Module] = ()) -> None:
        super().__init__(*modules)
        self._frozen = _modules([frozen], "mode_guard's frozen=", "frozen=[G.backbone]")

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        return guarding(modules, self._frozen, self._watch)


class evaluating(_ModuleScope):
    """Eval mode and no gradients; afterwards each submodule has its own flag back. Also a decorator.

    Example:
        Sampling in the middle of training::

            with evaluating(G):
                samples = G(fixed_noise)
            assert G.training  # and a BatchNorm that was in eval mode still is

    Args:
        modules: The networks to put in eval mode. On a module's method the default is `self`.
    """

    def _over(self, modules: list[nn.Module]) -> AbstractContextManager[object]:
        return in_eval_mode(modules)
