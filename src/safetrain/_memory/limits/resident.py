"""Raises out-of-memory on a CPU, where the kernel would kill the process instead.

An allocation can't be refused, so each large torch call and each node of a backward pass is preceded by a
forecast of what it will take, and a look at the process's resident memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from safetrain._guards.scope import eager
from safetrain._internals.activations import gradient_bytes, viewed
from safetrain._internals.guard_hooks import never_compile_alone
from safetrain._memory.limits import host
from safetrain._memory.limits.forecast import EXPANDING, bytes_needed
from safetrain._memory.torch_calls import (
    BACKWARD_PASSES,
    Function,
    is_dense,
    leaves,
    name_of,
    tensors_in,
    written_by,
)
from safetrain._threads import Inherited

_BETWEEN_LOOKS = 2**20  # bytes allocated
_ALLOCATE_NOTHING = frozenset(
    {"__get__", "__set__", "__len__", "size", "dim", "numel", "detach", "view", "item"}
)
_JOINS = frozenset({"cat", "concat", "concatenate", "stack"})
_CHECKED = "safetrain.resident"

_WATCH: Inherited[Watch | None] = Inherited(None)


def make_room(size: int) -> None:
    """Announce an allocation during backward, which a function mode can't see."""
    if (watch := _WATCH.get()) is not None:
        watch.in_backward(size)


class Watch(TorchFunctionMode):
    """Keeps resident memory under `ceiling(resident)`, which it asks for again before it gives up."""

    def __init__(self, ceiling: Callable[[int], int]) -> None:
        super().__init__()
        self._ask = ceiling
        self._start = self._peak = host.resident()
        self._ceiling = ceiling(self._start)
        self._unseen = 0  # bytes allocated since the last look
        self._largest = 0  # of the results so far
        self._stepping = False
        # From a backward pass to the next forward pass, updates are applied, and can't be stopped halfway.
        self._resting = False

    @property
    def growth(self) -> int:
        """How far resident memory rose, or was forecast to."""
        return max(self._peak, host.resident()) - self._start

    @contextmanager
    def watching(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        weights = _bytes_of([parameter for module in modules for parameter in module.parameters()])
        with ExitStack() as stack:
            stack.enter_context(_WATCH.holding(self))
            stack.enter_context(register_optimizer_step_pre_hook(partial(self._before_step, weights)))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(self)
            yield

    def in_backward(self, size: int) -> None:
        self._resting = True
        self._expect(size)

    def _expect(self, size: int) -> None:
        """Raise unless `size` more bytes fit."""
        self._unseen += size
        if self._unseen < _BETWEEN_LOOKS or self._stepping:
            return
        self._unseen = 0
        resident = host.resident()
        self._peak = max(self._peak, resident + size)
        if resident + size <= self._ceiling:
            return
        host.trim()
        resident = host.resident()
        self._ceiling = self._ask(resident)
        if resident + size > self._ceiling:
            raise torch.OutOfMemoryError(
                f"CPU out of memory. The next operation needs about {host.format_size(size)}, and the process "
                f"holds {host.format_size(resident)} of the {host.format_size(self._ceiling)} that it may."
            )

    @eager
    def _before_step(self, weights: int, *_: object) -> None:
        self._stepping = True
        if host.resident() + 3 * weights > self._ceiling:
            host.trim()  # a step can't be stopped halfway, and Adam's first one builds its state

    @eager
    def _after_step(self, *_: object) -> None:
        self._stepping, self._resting = False, True

    @never_compile_alone
    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (
            torch.compiler.is_compiling()
            or self._stepping
            or getattr(func, "__name__", "") in _ALLOCATE_NOTHING
        ):
            return func(*args, **(kwargs or {}))
        return self._watched(func, args, kwargs or {})

    @eager
    def _watched(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func in BACKWARD_PASSES:
            _check_nodes_behind(tensors_in(args[0]))
            return func(*args, **kwargs)
        # Stopping a loop of changes in place, such as an EMA, would leave it half done.
        if written_by(func, args, kwargs):
            return func(*args, **kwargs)
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name_of(func) in EXPANDING:
            self._resting = self._resting and not given
            needed = bytes_needed(func, args, kwargs, _bytes_of(given))
        else:
            # A result is seldom larger than its operands. But an operand may be a whole data set.
            sizes = [min(_bytes_of([tensor]), 2 * self._largest) for tensor in given]
            needed = sum(sizes) if name_of(func) in _JOINS else max(sizes, default=0)
        if not self._resting:
            self._expect(needed)
        result = func(*args, **kwargs)
        made = [t for t in tensors_in(result) if viewed(t) is t and not any(t is other for other in given)]
        size = _bytes_of(made)
        self._largest = max(self._largest, size)
        self._unseen += max(0, size - needed)
        self._resting = self._resting and all(tensor.grad_fn is None for tensor in made)
        _check_nodes_behind(made)
        return result


def _check_nodes_behind(tensors: Sequence[Tensor]) -> None:
    """Have each node of the graph ask for room before it runs.

    This is done as the graph grows, because older torch doesn't show `torch.autograd.backward` to a mode.
    """
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    while pending:
        node = pending.pop()
        edges = [(target, index) for target, index in node.next_functions if target is not None]
        if not edges or _CHECKED in node.metadata:
            continue
        node.metadata[_CHECKED] = True
        pending += [target for target, _ in edges]
        needed = sum(gradient_bytes(*edge) for edge in edges)
        if "Convolution" in node.name():  # oneDNN works on copies in its own layout
            needed = 2 * needed + gradient_bytes(node, 0)
        node.register_prehook(partial(_before_node, needed))


def _before_node(needed: int, _: object) -> None:
    make_room(needed)


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(t.nbytes for t in tensors if is_dense(t) and t.is_cpu)
