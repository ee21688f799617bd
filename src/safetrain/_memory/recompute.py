"""Drops the activations of a forward pass, to be rebuilt in backward.

Blocks are stretches of torch calls rather than modules, so the model's structure doesn't matter and it is
never touched. A call goes on tape if it uses one of the modules' parameters or the result of a call on tape.
When a block has dropped enough, the next begins, and whatever that reads from earlier blocks is kept as a
checkpoint. A call that might not repeat itself exactly stays off the tape, and keeps its tensors as usual.
"""

from __future__ import annotations

import math
import numbers
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from safetrain._memory.store import KEEP, Kept
from safetrain._memory.tape import Input, RecordedCall, Saved, Settings, Tape, Value, may_be_statistics
from safetrain._torch import modes
from safetrain._torch.calls import (
    BACKWARD_PASSES,
    Function,
    is_dense,
    leaves,
    name_of,
    substitute,
    tensors_in,
    written_by,
)
from safetrain._torch.shortcuts import version

_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_TORCH_MODULES = frozenset({"torch._tensor", "torch.functional", "torch.nn.functional"})
# cuDNN's RNNs draw dropout from a state that can't be saved. The others are common, and give no new tensor.
_OFF_TAPE = frozenset(
    {"lstm", "gru", "rnn_tanh", "rnn_relu", "size", "dim", "numel", "detach", "register_hook"}
)
_CONSTANTS = (
    *(numbers.Number, str, slice, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def can_recompute(modules: Sequence[nn.Module]) -> bool:
    """Whether any layer has weights that a replay can use."""
    return any(True for _ in _weights(modules))


def _weights(modules: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    for module in modules:
        # TorchScript's calls can't be seen. FSDP's weights are whole only while their own layer runs.
        if not isinstance(module, torch.jit.ScriptModule) and not hasattr(type(module), "reshard"):
            yield from module.parameters(recurse=False)
            yield from _weights(module.children())


@contextmanager
def recomputing(modules: Sequence[nn.Module], wanted: int | None = None) -> Iterator[Recorder]:
    """Forward passes of these modules keep few activations. Backward may come at any later time.

    With `wanted`, only the earliest activations are dropped, until that saves so many bytes.
    """
    recorder = Recorder(modules, wanted)
    # A compiled graph is one call that saves everything, so compiled code runs eagerly here.
    eager = torch.compiler.set_stance("force_eager")
    try:
        with eager, modes.packing(recorder.pack, Saved.unpack), recorder:
            yield recorder
    finally:
        recorder.close()


class Recorder(TorchFunctionMode):
    def __init__(self, modules: Sequence[nn.Module], wanted: int | None) -> None:
        super().__init__()
        self._wanted = math.inf if wanted is None else wanted
        self.most_dropped = 0
        """The most bytes that it has saved at once."""
        self._parameters = {id(parameter): parameter for parameter in _weights(modules)}
        self._keep = KEEP.get()
        self._tape = Tape()
        self._calls = 0
        self._block = _Stretch(0)
        self._saving: list[tuple[Saved, Tensor]] | None = None  # by the call that is running
        self._sharing: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[Value]]
        self._sharing = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._tape.known.clear()
        self._parameters.clear()

    def pack(self, tensor: Tensor) -> Saved:
        saved = Saved(self._tape)
        if self._saving is not None:
            self._saving.append((saved, tensor))
            return saved
        saved.keep(self._keep(tensor))
        if (value := self._known(tensor)) is not None:
            self._checkpoint(value, tensor)  # it is held anyway, and shortens the replays after it
        return saved

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD_PASSES:
            self._tape.known.clear()
            return func(*args, **kwargs)
        if "batch_norm" in name_of(func):  # it writes to its statistics without counting a change
            self._protect([tensor for tensor in tensors_in(args, kwargs) if may_be_statistics(tensor)])
        written = written_by(func, args, kwargs)
        if (
            torch.is_grad_enabled()
            and self._wants_more()
            and (tensors := self._recordable(func, args, kwargs))
        ):
            return self._record(func, args, kwargs, tensors, written)
        self._protect(written)
        return func(*args, **kwargs)

    def _wants_more(self) -> bool:
        dropped = self._tape.dropped - self._tape.checkpoint_bytes()
        self.most_dropped = max(self.most_dropped, dropped)
        return dropped < self._wanted

    def _recordable(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The call's tensors if it belongs on tape, or none."""
        pure = isinstance(func, _BUILT_IN) or getattr(func, "__module__", None) in _TORCH_MODULES
        if not pure or name_of(func) in _OFF_TAPE:
            return []
        tensors = tensors_in(args, kwargs)
        if not any(id(tensor) in self._parameters or self._known(tensor) for tensor in tensors):
            return []
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, nn.Parameter) and id(leaf) not in self._parameters:
                return []  # someone else's, or gathered by FSDP for a moment
            if not _is_replayable(leaf):
                return []
        return tensors if any(tensor.requires_grad for tensor in tensors) else []

    def _record(
        self,
        func: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: Sequence[Tensor],
        written: Sequence[Tensor],
    ) -> Any:
        self._calls += 1
        if self._block.is_full(self._tape):
            self._block = _Stretch(self._calls)
        changing = {id(tensor) for tensor in written}
        inputs = {id(t): Input(self._input(t), t.requires_grad, id(t) in changing) for t in tensors}
        self._protect(written)
        settings = Settings.now({tensor.device for tensor in tensors})
        saving = self._saving = []
        try:
            result = func(*args, **kwargs)
        finally:
            self._saving = None

        unchanged = {id(t): t for t in tensors if version(t) == inputs[id(t)].value.version}
        outputs = tensors_in(result)
        new = [tensor for tensor in outputs if tensor.grad_fn is not None and id(tensor) not in unchanged]
        foreseen = all(id(t) in unchanged or id(t) in changing or may_be_statistics(t) for t in tensors)
        if not (new and foreseen and all(map(is_dense, new))):
            for saved, tensor in saving:
                saved.keep(self._keep(tensor))
            return result

        settings.forget_unused()
        args, kwargs = substitute((args, kwargs), inputs)
        call = RecordedCall(self._calls, func, args, kwargs, [*inputs.values()], settings, len(saving), [])
        values = {key: inputs[key].value for key in unchanged}
        for position, tensor in enumerate(outputs):
            if any(tensor is other for other in new):
                values[id(tensor)] = self._tape.known[tensor] = self._product(call, position, tensor)
        # What shares memory with a kept input, such as a transposed weight, costs nothing to keep.
        held = [t.untyped_storage() for key, t in unchanged.items() if values[key].kept is not None]
        for position, (saved, tensor) in enumerate(saving, len(outputs)):
            if not is_dense(tensor) or tensor.untyped_storage() in held or tensor.dim() <= 1:
                saved.keep(self._keep(tensor))
                continue
            value = values.get(id(tensor)) or self._product(call, position, tensor)
            self._block.dropped += 0 if value.savers else value.nbytes
            saved.drop(value, call.number)
        return result

    def _known(self, tensor: Tensor) -> Value | None:
        value = self._tape.known.get(tensor)
        return value if value is not None and value.alive() is tensor else None

    def _input(self, tensor: Tensor) -> Value:
        value = self._known(tensor)
        if value is None:
            value = Value(tensor, None)
            value.original = None
            if may_be_statistics(tensor):
                value.kept = Kept(tensor.clone())
            else:
                # Its own alias, or assigning to the tensor's `.data` would change what is kept.
                value.kept = self._keep(tensor if isinstance(tensor, nn.Parameter) else tensor.detach())
                self._watch(value, tensor)
        elif value.call is not None and value.call.number < self._block.start:
            self._checkpoint(value, tensor)
        value.first_use = min(value.first_use, self._calls)
        return value

    def _product(self, call: RecordedCall, position: int, tensor: Tensor) -> Value:
        value = Value(tensor, call)
        call.products.append((position, tensor.shape, weakref.ref(value)))
        self._watch(value, tensor)
        self._block.add(tensor)
        return value

    def _checkpoint(self, value: Value, tensor: Tensor) -> None:
        if value.kept is None:
            value.kept, value.call = self._keep(tensor), None
            self._tape.checkpoints.add(value)

    def _watch(self, value: Value, tensor: Tensor) -> None:
        self._sharing.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(value)

    def _protect(self, written: Sequence[Tensor]) -> None:
        """Copy what a replay needs before it is overwritten. Going by storage covers views and `.data`."""
        for tensor in written:
            if is_dense(tensor):
                for value in self._sharing.pop(tensor.untyped_storage(), ()):
                    value.original = None
                    if value.kept is not None:
                        value.kept.isolate()


def _is_replayable(value: object) -> bool:
    """Whether an argument will still mean the same at the replay. A generator or an array may not."""
    if isinstance(value, Tensor):
        return is_dense(value) and not value.is_inference()
    if isinstance(value, slice):
        return all(isinstance(bound, _CONSTANTS) for bound in (value.start, value.stop, value.step))
    return isinstance(value, _CONSTANTS)


class _Stretch:
    """The calls since the last checkpoints."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.dropped = 0
        self._largest = 0
        self._in_use: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    def add(self, tensor: Tensor) -> None:
        self._largest = max(self._largest, tensor.nbytes)
        self._in_use.setdefault(tensor.untyped_storage(), tensor.nbytes)

    def is_full(self, tape: Tape) -> bool:
        """Whether it has dropped several times what ending it here would keep.

        That favours narrow places, such as the gap between residual blocks. Blocks also grow with the
        checkpoints so far, so that in a deep network both stay near the square root of the whole.
        """
        spare = self.dropped - 6 * min(sum(self._in_use.values()), 2 * self._largest)
        return spare > 0 and spare > 2 * tape.checkpoint_bytes()
