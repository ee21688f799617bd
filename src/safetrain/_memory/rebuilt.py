"""Finds out whether running a function again changes what a later phase learns.

To reach a later phase, the function is run again after earlier ones have stepped. What it computes on the way from
their weights differs from the first time. That matters only if a later loss uses it, as D's loss uses G's output
when G steps first. A `detach` hides that from the graph, so the data is followed through torch's calls instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from safetrain._internals.activations import viewed
from safetrain._memory import trees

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


class Rebuilt(TorchFunctionMode):
    def __init__(self, moved: Sequence[Sequence[Tensor]]) -> None:
        """`moved` has the parameters that each phase already applied has stepped."""
        self._moved = moved
        self._marked = WeakIdKeyDictionary()
        self._early: set[int] = set()
        self.reach(0)

    def reach(self, phase: int, restored: Iterable[Tensor] = ()) -> None:
        """The run has come to the code before this phase, where earlier phases' new weights are the right ones."""
        self._early = {id(parameter) for parameters in self._moved[phase:] for parameter in parameters}
        for buffer in restored:
            self._marked.pop(buffer, None)

    def affects(self, tensor: Tensor) -> bool:
        return id(viewed(tensor)) in self._early or tensor in self._marked

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # Compiled code would be traced again with this mode in it.
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _IGNORES_VALUES or (name.startswith("new") and name != "new_tensor"):
            return result
        operands = args[:1] if name in _USES_ONLY_THE_FIRST else (args, kwargs)
        if any(map(self.affects, trees.tensors(operands))):
            for tensor in trees.tensors(args[0] if name == "__setitem__" else result):
                # A view of a weight shows its value of the moment, whenever it was made.
                if not isinstance(tensor, nn.Parameter) and id(viewed(tensor)) not in self._early:
                    self._marked[tensor] = True
        return result
