"""The record of which call made each value, from which a value that was dropped can be computed again.

A `Value` is what one storage held at one time, so a write in place makes a new one. Only what is certain to give
the same bits is recorded. A value without a call, such as a weight, random numbers or whatever a custom Function
or NumPy may have written, can be copied or read, but never computed again.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from safetrain._errors import StaleGraphError
from safetrain._memory.ledger import SMALL, Block
from safetrain._memory.operators import Operator
from safetrain._torch.shortcuts import version
from safetrain._torch.storages import view_of

if TYPE_CHECKING:
    from collections.abc import Mapping


class Speeds(NamedTuple):
    """For each second. Only their ratios matter, and those are much alike from card to card."""

    arithmetic: float
    memory: float
    link: float
    """The bytes that go to where moved tensors wait, or come back."""


GPU, CPU = Speeds(40e12, 1000e9, 25e9), Speeds(100e9, 5e9, 1.5e9)


class Value:
    __slots__ = ("block", "call", "hold", "index", "size", "version")

    def __init__(
        self, block: Block, call: Call | None = None, index: int = 0, version: int | None = None
    ) -> None:
        self.block: Block | None = block
        """Where it is, or None once that has been written to."""
        self.size, self.call, self.index = block.size, call, index
        self.version = version
        """What autograd's count of writes should be. If it is higher, something wrote that the guard didn't see."""
        self.hold: weakref.ref[Any] | None = None
        block.value = self

    def storage(self) -> UntypedStorage | None:
        return None if self.block is None else self.block()


# A state that is detached and carried from step to step would chain their records together for ever. So a value's
# history reaches back through this many `detach` calls at most.
_MOST_DETACHES = 3


class Operand:
    """A tensor among a call's arguments, as a view of a value."""

    __slots__ = ("detaches", "dtype", "keeps", "layout", "tensor", "value", "version")

    def __init__(self, tensor: Tensor, value: Value, storage: UntypedStorage, *, is_activation: bool) -> None:
        self.value, self.dtype = value, tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        # A mean or a scale would otherwise be gone by the time that it is needed.
        self.keeps = storage if value.size < SMALL else None
        self.tensor: weakref.ref[Tensor] | None = None if is_activation else weakref.ref(tensor)
        self.version = 0 if is_activation else version(tensor)
        self.detaches: int = 0 if value.call is None else value.call.detaches + (tensor.grad_fn is None)
        if self.detaches > _MOST_DETACHES:
            value.call, self.detaches = None, 0

    def was_written_unseen(self) -> bool:
        """Another thread's write passes no mode of ours, and shows only in the tensor's version."""
        if self.tensor is None or (tensor := self.tensor()) is None or version(tensor) == self.version:
            return False
        return (
            tensor.untyped_storage() is self.value.storage()
            and (tensor.shape, tensor.stride()) == self.layout[1:]
        )


class Call:
    __slots__ = ("_seconds", "args", "detaches", "kwargs", "made", "operands", "operator", "settings")

    def __init__(
        self, operator: Operator, args: list[Any], kwargs: Mapping[str, Any], operands: list[Operand]
    ) -> None:
        self.operator, self.args, self.kwargs, self.operands = operator, args, kwargs, operands
        self.detaches: int = max([operand.detaches for operand in operands], default=0)
        self.settings = _settings() if operator.is_layer else None
        self.made = 0
        """The bytes of its results."""
        self._seconds = 0.0

    def seconds(self, speeds: Speeds) -> float:
        """The longer of its arithmetic and its memory traffic."""
        if not self._seconds:
            traffic = self.made + sum([operand.value.size for operand in self.operands])
            self._seconds = max(self._arithmetic() / speeds.arithmetic, traffic / speeds.memory)
        return self._seconds

    def _arithmetic(self) -> float:
        operator, shapes = self.operator, [operand.layout[1] for operand in self.operands]
        if operator.is_convolution and len(shapes) > 1:
            elements = self.made / self.operands[0].dtype.itemsize
            if "backward" in operator.name:
                return 4 * math.prod(shapes[0]) * math.prod(shapes[2][1:])
            elements = math.prod(shapes[0]) if operator.argument("transposed", self.args, {}) else elements
            return 2 * elements * math.prod(shapes[1][1:])
        if operator.name in ("mm", "bmm", "addmm", "baddbmm"):
            return 2 * math.prod(shapes[-2]) * shapes[-1][-1]
        return 4 * math.prod(shapes[0]) * shapes[1][-2] if "dot_product" in operator.name else 0

    def run(self, storages: Mapping[Value, UntypedStorage]) -> Any:
        args = [_real(each, storages) for each in self.args]
        kwargs = {name: _real(each, storages) for name, each in self.kwargs.items()}
        if self.settings is None or self.settings == _settings():
            return self.operator.call(*args, **kwargs)
        with _using(self.settings):
            return self.operator.call(*args, **kwargs)


def _real(argument: Any, storages: Mapping[Value, UntypedStorage]) -> Any:
    if type(argument) is Operand:
        return view_of(storages[argument.value], argument.dtype, *argument.layout)
    is_tensors = type(argument) is list and argument and type(argument[0]) is not int
    return [_real(each, storages) for each in argument] if is_tensors else argument


# The settings by which a convolution or a matrix product chooses how to round. The script may have changed them.
_SETTINGS: list[tuple[Any, str]] = [
    (torch.backends.cudnn, "enabled"),
    (torch.backends.cudnn, "benchmark"),
    (torch.backends.cudnn, "deterministic"),
    (torch.backends.mkldnn, "enabled"),
    (torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, "fp32_precision"),
    (torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
]


def _settings() -> list[Any]:
    return [getattr(owner, name) for owner, name in _SETTINGS]


@contextmanager
def _using(settings: list[Any]) -> Iterator[None]:
    changes = [
        (*where, then, now)
        for where, then, now in zip(_SETTINGS, settings, _settings(), strict=True)
        if then != now
    ]
    try:
        for owner, name, then, _ in changes:
            setattr(owner, name, then)
        yield
    finally:
        for owner, name, _, now in changes:
            setattr(owner, name, now)


_MOST_STEPS = 24


class Recipe:
    """How to compute a value again."""

    __slots__ = ("_seen", "seconds", "sources", "steps")

    def __init__(self) -> None:
        self.steps: list[tuple[Value, Call]] = []
        """In order. The value itself comes last."""
        self.sources: list[Value] = []
        """What they start from."""
        self.seconds = 0.0
        self._seen: set[Value] = set()

    def add(self, value: Value, speeds: Speeds, most_seconds: float, depth: int = 0) -> bool:
        """Go back as far as values that are held anyway. False if something is gone for good, or it takes too long."""
        if (call := value.call) is None or depth + len(self.steps) > _MOST_STEPS:
            return False
        self.seconds += call.seconds(speeds)
        if self.seconds > most_seconds or any(map(Operand.was_written_unseen, call.operands)):
            return False
        for operand in call.operands:
            if (source := operand.value) not in self._seen:
                self._seen.add(source)
                is_held = source.hold is not None and source.hold() is not None
                if is_held or (source.call is None and source.storage() is not None):
                    self.sources.append(source)
                elif not self.add(source, speeds, most_seconds, depth + 1):
                    return False
        self.steps.append((value, call))
        return True


def replay(
    steps: list[tuple[Value, Call]],
    storages: dict[Value, UntypedStorage],
    allocate: Callable[[Callable[[], Any], int, bool], list[Any]],
) -> UntypedStorage:
    """Follow a recipe, from the `storages` of its sources.

    `allocate(task, size, is_convolution)` makes room for a task, runs it, and gives the storages of its results.
    """
    made, last_use = set(), {}
    for index, (_, call) in enumerate(steps):
        for operand in call.operands:
            last_use[operand.value] = index
            if operand.was_written_unseen():
                raise StaleGraphError(
                    f"oom_guard must compute an activation again from a tensor of shape {list(operand.layout[1])}, but "
                    "another thread has changed that tensor since the forward pass. Change it on the training thread, "
                    "or after the backward pass, or leave 'recompute' out of rungs."
                )
    for index, (value, call) in enumerate(steps):
        given, operator = storages, call.operator
        if operator.in_place and not ((old := call.args[0].value) in made and last_use[old] == index):
            given = {**storages, old: allocate(view_of(storages[old]).clone, old.size, False)[0]}
        size = 0 if operator.in_place else call.made
        storages[value] = allocate(partial(call.run, given), size, operator.is_convolution)[value.index]
        made.add(value)
        for operand in call.operands:
            if last_use[operand.value] == index:
                storages.pop(operand.value, None)
    return storages[steps[-1][0]]
