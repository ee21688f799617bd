"""Puts a dispatch mode and saved-tensor hooks in place, and takes them away wherever torch can't bear them.

| Code | What would go wrong | So |
|---|---|---|
| torch.compile, and torch.cond and flex_attention, which use it | it silently runs eagerly | both step aside |
| their backward passes | old torch has no rule for a mode | both step aside |
| torch.func.grad and its like | they refuse to run under hooks | the hooks step aside |
| a forked DataLoader worker | it inherits both, and slows down | both go for good |
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import graph
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from safetrain._patch import Patch
from safetrain._threads import Inherited
from safetrain._torch.calls import eager
from safetrain._torch.guard_hooks import never_compile_alone

_native: Any = torch._C

without_dispatch: Callable[[], Any] = _native._DisableTorchDispatch


def holders_of(storage: UntypedStorage) -> int:
    """How many tensors share this storage."""
    return _native._storage_Use_Count(storage._cdata) - 1  # `storage` itself is one more


def address_of(storage: UntypedStorage) -> int:
    return storage._cdata


def handles_itself(kind: type) -> bool:
    """Whether this tensor subclass, such as DTensor, turns operations into ones on plain tensors."""
    own = kind.__torch_dispatch__ is not _native._disabled_torch_dispatch_impl  # type: ignore[attr-defined]
    return own and not issubclass(kind, FakeTensor | FunctionalTensor)  # those have modes of their own


def is_faking() -> bool:
    """Whether operations only work out shapes, and allocate nothing. DTensor does that before each new one."""
    return _native._get_dispatch_mode(_native._TorchDispatchModeKey.FAKE) is not None


class Mode(TorchDispatchMode):
    """A dispatch mode for `seeing`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs inside compiled code, so it needs no wrapper that keeps the compiler out

    def missed_compiled_code(self) -> None:
        """Called as it steps aside for a compiled function."""

    def resize(self, resize: Callable[[], UntypedStorage], device: torch.device) -> UntypedStorage:
        """A storage's `resize_`, by which FSDP2 gathers weights, doesn't go through the dispatcher."""
        return resize()


def current_mode() -> Mode | None:
    modes = map(_native._get_dispatch_stack_at, reversed(range(_native._len_torch_dispatch_stack())))
    return next((mode for mode in modes if isinstance(mode, Mode)), None)


def _change_modes(change: Callable[[list[Any]], list[Any]]) -> list[Any]:
    before = [_pop_mode() for _ in range(_native._len_torch_dispatch_stack())][::-1]
    for mode in change(before):
        _push_mode(mode)
    return before


@contextmanager
def _without_our_modes() -> Iterator[None]:
    before = _change_modes(lambda modes: [mode for mode in modes if not isinstance(mode, Mode)])
    try:
        yield
    finally:
        _change_modes(lambda now: _merged(before, now))


def _merged(before: list[Any], now: list[Any]) -> list[Any]:
    """Ours go back where they were. The user's may have come or gone meanwhile."""
    return [m for m in before if isinstance(m, Mode) or m in now] + [m for m in now if m not in before]


@contextmanager
def seeing(mode: Mode) -> Iterator[None]:
    """`mode` sees this thread's eager operations and their backward passes, in place of any outer one of ours.

    It is pushed directly, since `with mode:` sets flags that keep the compiler off in every thread.
    """
    _forget_after_fork()
    lifted = _native._only_lift_cpu_tensors()
    with _without_our_modes(), _ASIDE_FOR_COMPILER, _ASIDE_EARLY, _RESIZE, ExitStack() as patches:
        for patch in _ASIDE_IN_BACKWARD:
            patches.enter_context(patch)
        _native._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=...) is dispatched too
        _push_mode(mode)
        try:
            yield
        finally:
            _change_modes(lambda modes: [each for each in modes if each is not mode])
            _native._set_only_lift_cpu_tensors(lifted)


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    resize = functools.partial(_RESIZE.original, storage, size)
    return resize() if (mode := current_mode()) is None else mode.resize(resize, storage.device)


_RESIZE = Patch(UntypedStorage, "resize_", never_compile_alone(_resize))

# ---- Saved-tensor hooks. Only the innermost pair runs, and torch can't say whose that is, so a list is kept.

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_HOOKS: Inherited[list[Hooks | None] | None] = Inherited(None)  # None stands for a pair of the user's


@contextmanager
def packing(*hooks: Any) -> Iterator[None]:
    """As `saved_tensors_hooks(pack, unpack)`."""
    _forget_after_fork()
    stack = _HOOKS.get() or []
    with _HOOKS.holding(stack), _ENTER_HOOKS, _EXIT_HOOKS, _ASIDE_FOR_FUNC, _ASIDE_FOR_COMPILER, _ASIDE_EARLY:
        _native._autograd._push_saved_tensors_default_hooks(*hooks)
        stack.append(hooks)
        try:
            yield
        finally:
            if stack and stack[-1] is hooks:  # a forked process has dropped them
                stack.pop()
                _native._autograd._pop_saved_tensors_default_hooks()


def _pop_our_hooks() -> list[Hooks]:
    stack, popped = _HOOKS.get() or [], []
    while stack and (hooks := stack[-1]) is not None:
        popped.append(hooks)
        stack.pop()
        _native._autograd._pop_saved_tensors_default_hooks()
    return popped


@contextmanager
def _without_our_hooks() -> Iterator[None]:
    stack, popped = _HOOKS.get() or [], _pop_our_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            _native._autograd._push_saved_tensors_default_hooks(*hooks)
            stack.append(hooks)


@never_compile_alone
def _enter_hooks(self: object) -> None:
    _ENTER_HOOKS.original(self)
    _note_users_hooks(entered=True)


@never_compile_alone
def _exit_hooks(self: object, *error: object) -> None:
    _note_users_hooks(entered=False)
    _EXIT_HOOKS.original(self, *error)


@eager
def _note_users_hooks(*, entered: bool) -> None:
    if (stack := _HOOKS.get()) is not None:
        if entered:
            stack.append(None)
        elif stack and stack[-1] is None:
            stack.pop()


_ENTER_HOOKS = Patch(graph.saved_tensors_hooks, "__enter__", _enter_hooks)
_EXIT_HOOKS = Patch(graph.saved_tensors_hooks, "__exit__", _exit_hooks)


@contextmanager
def _disable_hooks(message: str) -> Iterator[None]:
    with _without_our_hooks(), _ASIDE_FOR_FUNC.original(message):
        yield


_ASIDE_FOR_FUNC = Patch(graph, "disable_saved_tensors_hooks", _disable_hooks)

# ---- Compiled code

_HIDDEN = [_ASIDE_FOR_FUNC, _RESIZE]


def hidden_from_compiler(patch: Patch) -> Patch:
    """The compiler knows some functions by their identity, so a patch on one is lifted while it runs."""
    _HIDDEN.append(patch)
    return patch


@contextmanager
def _aside() -> Iterator[None]:
    lifted = _native._only_lift_cpu_tensors()
    with _without_our_modes(), _without_our_hooks(), ExitStack() as patches:
        for patch in _HIDDEN:
            patches.enter_context(patch.lifted())
        _native._set_only_lift_cpu_tensors(False)
        try:
            yield
        finally:
            _native._set_only_lift_cpu_tensors(lifted)


class _Compiled(threading.local):
    frame: object = None  # of torch's wrapper around the outermost compiled function that is running
    aside: Any = None


_COMPILED = _Compiled()


def _step_aside(frame: object) -> None:
    if (mode := current_mode()) is not None:
        mode.missed_compiled_code()
    if mode is not None or _HOOKS.get():
        _COMPILED.frame, _COMPILED.aside = frame, _aside()
        _COMPILED.aside.__enter__()


@never_compile_alone
def _set_compiler(callback: object) -> object:
    """torch's wrapper calls this to turn the compiler on, and again from the same frame to turn it off."""
    state, frame = _COMPILED, sys._getframe(1)
    if state.frame is None and callback is not None and frame.f_code.co_name not in ("__enter__", "__exit__"):
        _step_aside(frame)
    prior = _ASIDE_FOR_COMPILER.original(callback)
    if state.frame is frame and callback is None:
        aside, state.frame, state.aside = state.aside, None, None
        aside.__exit__(None, None, None)
    return prior


@never_compile_alone
def _begin_wrapper(callback: object) -> object:
    """Newer wrappers start with this. They go on to note whether a mode is on, so it must be off by then."""
    prior, frame = _ASIDE_EARLY.original(callback), sys._getframe(1)
    is_outermost = prior is None and _COMPILED.frame is None and frame.f_code.co_name == "compile_wrapper"
    if is_outermost and eval_frame._stance.stance != "force_eager":
        _step_aside(frame)
    return prior


_ASIDE_FOR_COMPILER = Patch(eval_frame, "_maybe_set_eval_frame", _set_compiler)
# torch 2.6 has no such name, and its wrappers have no such start. There the patch goes on nothing that matters.
_WRAPPERS = eval_frame if hasattr(eval_frame, "set_eval_frame") else SimpleNamespace(set_eval_frame=None)
_ASIDE_EARLY = Patch(_WRAPPERS, "set_eval_frame", _begin_wrapper)


def in_compiled_code() -> bool:
    return torch.compiler.is_dynamo_compiling() or bool(_native._dynamo.eval_frame.get_eval_frame_callback())


def _aside_in_backward(method: str) -> Patch:
    @never_compile_alone
    def apply(node: Any, *gradients: object) -> object:
        if not node._forward_cls.__module__.startswith(("torch._functorch", "torch._higher_order_ops")):
            return patch.original(node, *gradients)
        with _aside():
            return patch.original(node, *gradients)

    patch = Patch(BackwardCFunction, method, apply)
    return patch


_ASIDE_IN_BACKWARD = [
    _aside_in_backward(name) for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)
]


@functools.cache
def _forget_after_fork() -> None:
    """Python can't unregister this. It does nothing in a process that is forked outside a guard."""

    def forget() -> None:
        if current_mode() is not None:
            _change_modes(lambda modes: [mode for mode in modes if not isinstance(mode, Mode)])
        _pop_our_hooks()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)


# BatchNorm's kernels write to these, and most of their schemas don't say so.
_UNDECLARED = ("running_mean", "running_var")


# Views by their schemas. In inference mode they arrive whole, before torch has decided whether to copy.
_MAY_COPY = ("to", "contiguous", "reshape", "flatten", "lift_fresh")


class Description(NamedTuple):
    call: Callable[..., Any]
    """The operator without its Python wrapper."""
    name: str
    is_view: bool
    writes: bool
    """Whether it makes no new tensor, and only writes to its arguments."""
    targets: list[tuple[int, str]]
    """The place and name of each argument that it writes to."""
    side: bool
    """Whether it may have changed them by the time that an allocation fails."""
    draws: bool


def describe(op: Any) -> Description:
    if not isinstance(op, torch._ops.OpOverload):  # a higher-order operator, whose inside isn't seen
        return Description(op, "", True, False, [], False, False)
    schema = op._schema
    name = schema.name.partition("::")[2]
    declared = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    allocates = any(each.alias_info is None and "Tensor" in str(each.type) for each in schema.returns)
    written = [*declared, *(_UNDECLARED if "backward" not in name else ())]
    targets = [(index, a.name) for index, a in enumerate(schema.arguments) if a.name in written]
    # torch's own in-place kernels allocate their scratch space before they write. Others' may not.
    writes_last = not allocates and op.namespace in ("aten", "c10d", "_c10d_functional")
    return Description(
        op._op,
        name,
        bool(op.is_view) and name not in _MAY_COPY,
        bool(declared) and not allocates,
        targets,
        bool(targets) and not writes_last,
        torch.Tag.nondeterministic_seeded in op.tags,
    )
