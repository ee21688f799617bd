"""Puts a dispatch mode and saved-tensor hooks in place, and takes them away wherever torch can't bear them.

| Code | What would go wrong | So |
|---|---|---|
| torch.compile | it silently runs eagerly under a mode | the mode says that it may be compiled around |
| Inductor's graphs | they allocate where no mode sees it | they are lent `torch.empty_strided` |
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
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain._patch import Patch
from safetrain._program import after_import

F = TypeVar("F", bound=Callable[..., Any])

_native: Any = torch._C
_hooks: Any = _native._autograd

without_dispatch: Callable[[], Any] = _native._DisableTorchDispatch
count_modes: Callable[[], int] = _native._len_torch_dispatch_stack


def uncompiled(function: F) -> F:
    """torch.compile leaves this function alone, and all that it calls. Unlike `disable`, this costs no time."""
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    _native._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    return function


def handles_itself(kind: type) -> bool:
    """Whether this tensor subclass, such as DTensor, turns operations into ones on plain tensors."""
    own = kind.__torch_dispatch__ is not _native._disabled_torch_dispatch_impl  # type: ignore[attr-defined]
    return own and not issubclass(kind, FakeTensor | FunctionalTensor)  # those have modes of their own


def is_faking() -> bool:
    """Whether operations only work out shapes, and allocate nothing. DTensor does that before each new one."""
    return _native._get_dispatch_mode(_native._TorchDispatchModeKey.FAKE) is not None


is_tracing: Callable[[], bool] = _native._is_tracing


def traced() -> Any:
    """torch.jit.trace records a convolution only from inside its kernel, where a mode has turned the tracer off."""
    return _native._SetExcludeDispatchKeyGuard(_native._parse_dispatch_key("Tracer"), False)


class Mode(TorchDispatchMode):
    """A dispatch mode for `install`. Its `pack` and `unpack` are the saved-tensor hooks."""

    supports_higher_order_operators = True
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]

    def call_compiled(self, run: Callable[[], Any], inputs: list[Any], written: list[Tensor]) -> Any:
        """Run one of Inductor's graphs, whose kernels no mode sees. It empties `inputs` as it goes."""
        return run()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `uncompiled` does that without a wrapper

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _stack() -> list[Any]:
    return [_native._get_dispatch_stack_at(index) for index in range(count_modes())]


def current_mode() -> Mode | None:
    """Ours, if this thread has one."""
    return next((mode for mode in _stack() if isinstance(mode, Mode)), None)


def _pop_down_to(mode: Mode | None) -> list[Any]:
    """Take `mode` off the stack, with all that are above it. They are returned, the lowest last."""
    taken: list[Any] = []
    if any(each is mode for each in _stack()):
        while not taken or taken[-1] is not mode:
            taken.append(_native._pop_torch_dispatch_stack(None))
    return taken


def _push(taken: list[Any]) -> None:
    for mode in reversed(taken):
        _native._push_on_torch_dispatch_stack(mode)


def beneath(mode: Mode | None, task: Callable[..., Any], *args: Any) -> Any:
    """Call `task` as the mode's own handler would: unseen by it, by autograd and by autocast."""
    taken = _pop_down_to(mode)
    try:
        with (
            _native._AutoDispatchBelowAutograd(),
            _native._DisableAutocast(),
            _native.DisableTorchFunction(),
            _native._DisableFuncTorch(),
        ):
            return task(*args)
    finally:
        _push(taken)


def install(mode: Mode, undo: ExitStack[Any]) -> None:
    """`mode` sees this thread's operations and their backward passes, until `undo` is closed.

    It is pushed directly, since `with mode:` sets flags that keep the compiler off in every thread.
    """
    _forget_after_fork()
    undo.enter_context(_DISABLE_HOOKS)
    undo.enter_context(_ENABLE_HOOKS)
    undo.enter_context(after_import(_GRAPHS, lambda: undo.enter_context(_graph_patch())))
    undo.callback(_native._set_only_lift_cpu_tensors, _native._only_lift_cpu_tensors())
    _native._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=...) is dispatched too
    undo.callback(_remove, mode)
    _native._push_on_torch_dispatch_stack(mode)
    # Only the innermost hooks run, and the user's must.
    if _hooks._saved_tensors_hooks_is_enabled() and _hooks._top_saved_tensors_default_hooks(True) is None:
        _hooks._push_saved_tensors_default_hooks(mode.pack, mode.unpack)


def _remove(mode: Mode | None) -> None:
    _push(_pop_down_to(mode)[:-1])
    _pop_our_hooks()


def _pop_our_hooks() -> tuple[Any, Any] | None:
    top = _hooks._top_saved_tensors_default_hooks(True)
    if top is None or not isinstance(getattr(top[0], "__self__", None), Mode):
        return None
    _hooks._pop_saved_tensors_default_hooks()
    return top


@functools.cache
def _forget_after_fork() -> None:
    """Python can't unregister this. It does nothing in a process that is forked outside a guard."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _remove(current_mode()))


class _Thread(threading.local):
    hooks_aside: tuple[Any, Any] | None = None
    in_inductor_graph = False


THREAD = _Thread()


@uncompiled
def _disable_hooks(*args: Any) -> None:
    THREAD.hooks_aside = THREAD.hooks_aside or _pop_our_hooks()
    _DISABLE_HOOKS.original(*args)


@uncompiled
def _enable_hooks() -> None:
    _ENABLE_HOOKS.original()
    if (hooks := THREAD.hooks_aside) is not None:
        THREAD.hooks_aside = None
        _hooks._push_saved_tensors_default_hooks(*hooks)


_DISABLE_HOOKS = Patch(_hooks, "_saved_tensors_hooks_disable", _disable_hooks)
_ENABLE_HOOKS = Patch(_hooks, "_saved_tensors_hooks_enable", _enable_hooks)

_GRAPHS = "torch._inductor.output_code"


@functools.cache
def _graph_patch() -> Patch:
    return Patch(sys.modules[_GRAPHS].CompiledFxGraph, "__call__", _call_graph)


@uncompiled
def _call_graph(graph: Any, inputs: Any) -> Any:
    """Each allocation of the graph becomes an operation, which can be tried again like any other."""
    if (mode := current_mode()) is None:
        return _graph_patch().original(graph, inputs)
    with ExitStack() as stack:
        if graph.cudagraph_info is not None:  # A CUDA graph needs its tensors to stay where they are.
            stack.callback(_push, _pop_down_to(mode))
        else:
            stack.enter_context(_dispatched_allocations(graph))
        stack.callback(setattr, THREAD, "in_inductor_graph", THREAD.in_inductor_graph)
        THREAD.in_inductor_graph = True
        written = [inputs[index] for index in graph.mutated_input_idxs]
        return mode.call_compiled(functools.partial(_graph_patch().original, graph, inputs), inputs, written)


@contextmanager
def _dispatched_allocations(graph: Any) -> Iterator[None]:
    module = sys.modules.get(f"torch._inductor.runtime.compile_tasks.{graph.cache_key}")
    with ExitStack() as patches:
        for device in ("cpu", "cuda", "xpu"):
            if hasattr(module, name := f"empty_strided_{device}"):
                patches.enter_context(Patch(module, name, functools.partial(_empty_strided, device)))
        yield


def _empty_strided(device: str, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
