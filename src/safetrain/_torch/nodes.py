"""Autograd nodes: their age, what they saved, and how to free it without running them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, methodcaller
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from safetrain._patch import Patch
from safetrain._torch.shortcuts import viewed


class Packed(ABC):
    """Stands in a graph node for one tensor that its backward pass needs."""

    __slots__ = ()

    @abstractmethod
    def peek(self) -> Any:
        """The tensor, if it is at hand and unchanged. Or else None."""

    @abstractmethod
    def release(self) -> None:
        """Drop every reference through which this keeps tensors alive. It won't be unpacked again."""

    def is_released(self) -> bool:
        return False


Node: TypeAlias = Any  # torch.autograd.graph.Node declares few of the attributes that nodes have

Leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
variable = attrgetter("variable")  # the tensor whose gradient a Leaf accumulates
Custom = BackwardCFunction

# Each thread numbers the nodes that it makes, counting up.
age = methodcaller("_sequence_nr")
now = torch._C._autograd._get_sequence_nr

FREED = "Trying to backward through the graph a second time"
_RELEASED = "safetrain.released"


def serve_last(node: Node) -> None:
    """Of the nodes that are ready, the engine runs the youngest first."""
    node._set_sequence_nr(0)


@functools.cache
def _slots(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def holds_state(node: Node) -> bool:
    """Whether a backward pass that doesn't retain the graph can make this node unusable."""
    kind: Any = type(node)
    return bool(_slots(kind)) or kind.__name__ in ("CopySlices", "CppFunction")


def _saved(node: Node) -> list[Any]:
    kind: Any = Custom if isinstance(node, Custom) else type(node)  # every compile makes a new class
    found: list[Any] = []
    for slot in _slots(kind):
        try:
            value = getattr(node, slot)
        except RuntimeError:  # a list of tensors that has been freed
            continue
        found.extend(value if isinstance(value, tuple) else (value,))
    return found


def _drop(_: object) -> None:
    return None


def _refuse(_: object) -> NoReturn:
    raise RuntimeError(f"{FREED}: gan_step freed it after its own backward pass.")


def release(nodes: Iterable[Node]) -> None:
    """Free what these nodes saved, as a backward pass without `retain_graph` would have."""
    frames: dict[int, Any] = {}
    for node in nodes:
        if type(node).__name__ == "CopySlices":
            _run_empty(node)
        for saved in _saved(node):
            if saved is None:
                continue
            hook = getattr(saved, "unpack_hook", None)
            if hook is None:
                if getattr(saved, "data", saved) is None:
                    continue
                # Under a dispatch mode, this fails halfway for a Python number, and the next look at it crashes.
                with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
                    saved.register_hooks(_drop, _refuse)
            elif isinstance(saved.data, Packed):
                saved.data.release()
            elif (frame := _frame_of(hook)) is not None:
                setattr(saved.data, _RELEASED, True)
                frames[id(frame)] = frame
    for frame in frames.values():
        holders = (reference() for reference in frame.weak_holders)
        if all(holder is None or hasattr(holder, _RELEASED) for holder in holders):
            frame.recompute_fn = lambda *_: _refuse(None)
            frame.saved_args, frame.input_saver = [], _NoInputs()


class _NoInputs:
    @property
    def grad_fn(self) -> NoReturn:
        _refuse(None)


def _run_empty(node: Node) -> None:
    """An in-place change to a view hides its saved tensors. Given no gradient, it frees them and does nothing."""
    like = node._input_metadata[0]
    edge = GradientEdge(node, 0)
    seed = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
    with node.register_prehook(lambda _: (None,)):
        torch.autograd.backward([edge], [seed], inputs=[edge])


def _frame_of(hook: Any) -> Any:
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint" or not hasattr(hook, "__closure__"):
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["frame"].cell_contents if "frame" in cells else None


def checkpoint_of(node: Node) -> Callable[..., object] | None:
    """The function with which a non-reentrant checkpoint would recompute this node's saved tensors."""
    frames = (_frame_of(getattr(saved, "unpack_hook", None)) for saved in _saved(node))
    return next((frame.recompute_fn for frame in frames if frame is not None), None)


def code_kept(node: Node) -> list[object]:
    """The code that a custom Function keeps to run in backward, as reentrant checkpoints do."""
    return [
        value
        for name, value in vars(node).items()
        if name == "run_function"
        or isinstance(value, nn.Module | functools.partial)
        or inspect.ismethod(value)
        or (inspect.isfunction(value) and value.__closure__ is not None)
    ]


def is_torchs_checkpoint(node: Node) -> bool:
    return node._forward_cls.__module__ == "torch.utils.checkpoint"


def saved_unchanged(node: Node) -> Iterator[Tensor]:
    """The tensors that this node saved as they are, and that haven't been changed since."""
    kind: Any = type(node)
    for slot in _slots(kind):
        with contextlib.suppress(RuntimeError):  # changed, or freed
            saved = getattr(node, slot)
            if getattr(saved, "unpack_hook", True) is None:
                tensor = getattr(node, slot.removeprefix("_raw"))
            else:
                tensor = packed.peek() if isinstance(packed := getattr(saved, "data", None), Packed) else None
            if tensor is not None:
                yield viewed(tensor)


def saved_here(node: Node) -> Iterator[Tensor]:
    """The saved tensors that this node keeps in memory, as far as this torch shows them."""
    for saved in _saved(node):
        data = getattr(saved, "data", None)
        if isinstance(tensor := data.peek() if isinstance(data, Packed) else data, Tensor):
            yield tensor


def packed_in(node: Node) -> Iterator[Packed]:
    """What our saved-tensor hooks have left in this node."""
    found = (getattr(saved, "data", None) for saved in _saved(node))
    return (each for each in found if isinstance(each, Packed))


def is_freed(node: Node) -> bool:
    """Whether a backward pass has let go of what this node saved, so that it can't run again."""
    kind: Any = Custom if isinstance(node, Custom) else type(node)
    for slot in _slots(kind):
        try:
            found = getattr(node, slot)
            for saved in found if isinstance(found, tuple) else (found,):
                if getattr(saved, "unpack_hook", None) is _refuse:
                    return True
                if isinstance(data := getattr(saved, "data", None), Packed) and data.is_released():
                    return True
                if saved is not None and data is None and saved.unpack_hook is None:
                    getattr(node, slot.removeprefix("_raw"))
        except RuntimeError as error:
            if FREED in str(error):
                return True
    return False


def shape_of(node: Node, position: int) -> Sequence[int]:
    """The shape of one of the tensors that a node made."""
    return node._input_metadata[position].shape


def _same_saved_tensors(node: Node) -> tuple[Tensor | None, ...]:
    tensors = list(torch._C._FunctionBase.saved_tensors.__get__(node))  # type: ignore[attr-defined]
    for index, saved in enumerate(node._raw_saved_tensors):
        if (
            isinstance(packed := getattr(saved, "data", None), Packed)
            and (given := packed.peek()) is not None
        ):
            unpacked = tensors[index]
            if given.grad_fn is unpacked.grad_fn and given.requires_grad == unpacked.requires_grad:
                tensors[index] = given
    return tuple(tensors)


# Under saved-tensor hooks, a custom Function gets back new tensors. One that adds to `weight.main_grad` needs its own.
SAME_SAVED_TENSORS = Patch(BackwardCFunction, "saved_tensors", property(_same_saved_tensors))

# Lets reentrant checkpoints run under `inputs=`. The caller must drop the gradients that they spill.
REENTRANT_ALLOWED = Patch(torch.autograd, "_is_checkpoint_valid", lambda: True)


class _Copied(Packed):
    """A saved tensor that is copied for each use, since a compiled backward may overwrite it."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()

    def unpack(self) -> Tensor:
        if (tensor := self.tensor) is None:
            _refuse(None)
        storage = tensor.untyped_storage().clone()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def peek(self) -> Tensor | None:
        return self.tensor

    def release(self) -> None:
        self.tensor = None


@contextlib.contextmanager
def retainable(nodes: Iterable[Node], again: set[Node]) -> Iterator[None]:
    """Let compiled nodes run with `retain_graph`, though their backward was compiled to reuse its buffers.

    Those in `again` will run another time, so they get copies to overwrite.
    """
    donated: dict[int, tuple[Any, Any]] = {}
    for node in nodes:
        function = node._forward_cls
        plan = getattr(function, "metadata", None)
        if not getattr(plan, "bw_donated_idxs", None):
            continue
        if function.compiled_bw is None and getattr(function, "_lazy_backward_info", True) is not None:
            continue  # not compiled yet, and torch won't donate once it sees a retained graph
        donated[id(plan)] = plan, plan.bw_donated_idxs  # type: ignore[union-attr]
        if node in again:
            for saved, tensor in zip(node._raw_saved_tensors, node.saved_tensors, strict=True):
                if not isinstance(tensor, nn.Parameter):
                    with contextlib.suppress(RuntimeError):  # hooked by an earlier pass
                        saved.register_hooks(_Copied, _Copied.unpack)
    try:
        for plan, _ in donated.values():
            plan.bw_donated_idxs = []
        yield
    finally:
        for plan, indices in donated.values():
            plan.bw_donated_idxs = indices


def steps_in_backward(parameter: Tensor) -> bool:
    """Whether a hook gets to take this parameter's gradient away as soon as it arrives."""
    return bool(parameter._post_accumulate_grad_hooks)


def saved_option(node: Node, name: str) -> Any:
    """One of the arguments that a node's operation was called with, such as `dim`, or None."""
    if isinstance(node, Custom):
        return None
    saved: Any = getattr(node, f"_raw_saved_{name}", None)
    if getattr(
        saved, "unpack_hook", None
    ):  # Unpacking could rerun a checkpoint. Plain numbers aren't packed.
        return saved.data.peek() if isinstance(saved.data, Packed) else None
    return getattr(node, f"_saved_{name}", None)


def dtype_of(node: Node) -> torch.dtype:
    """That of the first tensor that a node made."""
    return node._input_metadata[0].dtype


def refuses(node: Node, text: str) -> bool:
    """Whether unpacking one of this node's saved tensors raises an error that says `text`."""
    kind: Any = type(node)
    for slot in _slots(kind):
        try:
            # Unpacking under another's hook could rerun a checkpoint.
            if getattr(getattr(node, slot), "unpack_hook", True) in (None, _refuse):
                getattr(node, slot.removeprefix("_raw"))
        except RuntimeError as error:
            if text in str(error):
                return True
    return False
