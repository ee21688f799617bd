"""Follows what a run computes from weights other than those that a single run would have seen.

To reach a later phase, the function is run again after earlier ones have stepped. What it computes on the way from
their weights differs from the first time. That matters only if it is used later, as D's loss uses G's output
when G steps first. A `detach` hides that from the graph, so the data is followed through torch's calls instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from safetrain._internals.activations import viewed
from safetrain._memory import trees
from safetrain._memory.torch_calls import is_dense, leaves, name_of, written_by

_IGNORES_VALUES = (
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
    "rand_like",
    "randn_like",
    "randint_like",
)
_USES_ONLY_THE_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_READS = ("item", "tolist", "__float__")


class Rebuilt(TorchFunctionMode):
    def __init__(self, moved: Sequence[Sequence[Tensor]]) -> None:
        """`moved` has the parameters that each phase already applied has stepped."""
        self.paused = False
        self.stacked: set[int] = set()
        """The lengths of the vectors that were built from single numbers."""
        self._moved = moved
        self._marked = WeakIdKeyDictionary()
        self._written: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._early: set[int] = set()
        self._numbers: dict[
            int, float
        ] = {}  # read from marked tensors, by id. Python's arithmetic can't be followed.
        self.reach(0)

    def reach(self, phase: int, restored: Iterable[Tensor] = ()) -> None:
        """The run has come to the code before this phase, where earlier phases' new weights are the right ones."""
        self._early = {id(parameter) for parameters in self._moved[phase:] for parameter in parameters}
        self._written.clear()
        for buffer in restored:
            self.forget(buffer)

    def forget(self, tensor: Tensor) -> None:
        self._marked.pop(tensor, None)

    def outrun(self, parameters: Iterable[int]) -> None:
        self._early = set(parameters)

    def affects(self, value: object) -> bool:
        return any(self._affects(item) for item, _ in trees.walk(value))

    def _affects(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return id(viewed(value)) in self._early or value in self._marked
        return id(value) in self._numbers

    def reached(self, buffer: Tensor) -> bool:
        """As `affects`, and also if it was written through a view or `.data`."""
        return buffer in self._marked or (is_dense(buffer) and buffer.untyped_storage() in self._written)

    def derive(self, result: object, operands: object) -> None:
        if self.affects(operands):
            for tensor in trees.tensors(result):
                # A view of a weight shows its value of the moment, whenever it was made.
                if not isinstance(tensor, nn.Parameter) and id(viewed(tensor)) not in self._early:
                    self._marked[tensor] = True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), name_of(func)
        if self.paused or name in _IGNORES_VALUES or (name.startswith("new") and name != "new_tensor"):
            return result
        if name in ("stack", "tensor") and result.dim() == 1 and result.is_floating_point():
            self.stacked.add(len(result))
        if name in _READS and self._affects(args[0]):
            self._numbers.update(
                (id(number), number) for number in leaves((result,)) if isinstance(number, float)
            )
        operands = args[:1] if name in _USES_ONLY_THE_FIRST else (args, kwargs)
        self.derive(args[0] if name == "__setitem__" else result, operands)
        if (written := written_by(func, args, kwargs)) and self.affects((args[1:], kwargs)):
            self._written.update(tensor.untyped_storage() for tensor in written if is_dense(tensor))
        return result
