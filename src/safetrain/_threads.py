"""State that follows a backward pass to the thread that runs it. Importing this doesn't import torch.

On a CPU, backward runs on the thread that called it. On a GPU that thread only waits, while autograd's device thread
runs the nodes, their hooks and a checkpoint's second forward pass. There a `threading.local` and a `ContextVar` are
empty, and the stack has none of the user's frames.

torch numbers each backward pass. While a value is held, a hook on the pass's first node files the caller's values
under that number, where any thread can find them. (torch's own `_stash_obj_in_tls` would be simpler, but up to
torch 2.11 it frees its object too often, and crashes.)
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from safetrain._patch import LOCK, Patch

T = TypeVar("T")

Values = dict[object, Any]

_CALLER = "caller"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.values: Values = {}


_THREAD = _Thread()
_PASSES: dict[int, Values] = {}


def _pass_number() -> int:
    return sys.modules["torch._C"]._current_graph_task_id()


def _inherited() -> Values:
    return _PASSES.get(_pass_number(), {}) if _PASSES else {}


class Inherited(Generic[T]):
    """A value for one thread, and for the backward passes that it starts."""

    def __init__(self, default: T) -> None:
        self._default = default

    def get(self) -> T:
        own = _THREAD.values
        return own[self] if self in own else _inherited().get(self, self._default)

    @contextmanager
    def holding(self, value: T) -> Iterator[None]:
        own = _THREAD.values
        before: Values = {self: own[self]} if self in own else {}
        with LOCK:
            handing_over = _engine_patch()
        own[self] = value
        try:
            with handing_over:
                yield
        finally:
            own.pop(self, None)
            own.update(before)


BEFORE_BACKWARD: Inherited[Callable[[Sequence[Any]], None] | None] = Inherited(None)
"""Is told the outputs of each `backward()`."""


class EngineCall(NamedTuple):
    """One call of `backward` (which `accumulates`) or of `autograd.grad`. No `inputs` means every leaf."""

    outputs: Sequence[Any]
    inputs: Sequence[Any]
    create_graph: bool
    accumulates: bool
    run: Callable[[], Any]


_HANDLERS: list[Callable[[EngineCall], Any]] = []


@contextmanager
def intercepting_engine(handler: Callable[[EngineCall], Any]) -> Iterator[None]:
    """Have `handler` run every thread's differentiations, under whatever name the script imported them."""
    with LOCK:
        patch = _engine_patch()
    _HANDLERS.append(handler)
    try:
        with patch:
            yield
    finally:
        _HANDLERS.remove(handler)


@functools.cache
def _engine_patch() -> Patch:
    return Patch(sys.modules["torch.autograd"], "_engine_run_backward", _hand_over)


def _hand_over(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    values = {_CALLER: threading.get_ident(), **_inherited(), **_THREAD.values}
    if kwargs.get("accumulate_grad") and (listener := BEFORE_BACKWARD.get()) is not None:
        listener(outputs)
    numbers: set[int] = set()

    def file(_: object) -> None:
        numbers.add(number := _pass_number())
        _PASSES[number] = values

    try:
        with ExitStack() as hooks:
            if len(values) > 1:  # There is more to hand over than the caller's id.
                for output in outputs:
                    if (node := output.node if hasattr(output, "node") else output.grad_fn) is not None:
                        hooks.enter_context(node.register_prehook(file))
            run = functools.partial(_engine_patch().original, outputs, *args, **kwargs)
            if not _HANDLERS:
                return run()
            _seeds, _retain_graph, create_graph, inputs, *_ = args
            return _HANDLERS[-1](EngineCall(outputs, inputs, create_graph, kwargs["accumulate_grad"], run))
    finally:
        for number in numbers:
            _PASSES.pop(number, None)


def calling_thread() -> int:
    """The id of this thread or, on a device thread, of the one that waits for it, if that holds any `Inherited`."""
    return _inherited().get(_CALLER) or threading.get_ident()


def frames() -> Iterator[FrameType]:
    """The running frames, innermost first. On a device thread, those of the thread that waits for it follow."""
    yield from _upwards(sys._getframe(1))
    if (caller := calling_thread()) != threading.get_ident():
        yield from _upwards(sys._current_frames().get(caller))


def _upwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
