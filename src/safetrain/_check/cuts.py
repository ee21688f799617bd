"""Sees every torch call: applies the device and range rules, and follows tensors that were cut from a graph.

A term with no graph leaves no trace in the loss's graph. So it is marked where the cut is made, followed
through the calls that use it, and noted on the node that adds it to something that does have a graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor, nn

from safetrain._check.report import Line
from safetrain._guards.base import Report, call_name
from safetrain._guards.device import DeviceWatch
from safetrain._guards.range import RULES, range_faults
from safetrain._torch.watching import unobserved

CONSTANT_TERM = "safetrain.constant_term"
_DETACHING = ("detach", "data")
_ADDING = frozenset(
    {"add", "add_", "sub", "sub_", "rsub", "stack", "cat"}
    | {f"__{prefix}{name}__" for prefix in ("", "r", "i") for name in ("add", "sub")}
)


class Stage(IntEnum):
    DETACHED = 1  # Computed from a tensor that had a graph, or by a network under no_grad.
    JUDGED = 2  # That, after a frozen network.
    GRADIENT = 3  # From autograd.grad without create_graph.


class Cut(NamedTuple):
    stage: Stage
    line: Line | None = None
    network: nn.Module | None = None


DETACHED = Cut(Stage.DETACHED)


class CallWatcher(DeviceWatch):
    """One function mode for all three jobs, since each mode costs microseconds a call."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._cuts: dict[int, tuple[Cut, weakref.ref[Tensor]]] = {}

    def mark(self, tensor: Tensor, cut: Cut) -> None:
        if not tensor.requires_grad:
            key, cuts = id(tensor), self._cuts
            cuts[key] = cut, weakref.ref(tensor, lambda _: cuts.pop(key, None))

    def cut_in(self, values: Iterable[object]) -> Cut | None:
        """The furthest stage among these tensors and lists of tensors."""
        found = None
        for value in values:
            if type(value) in (list, tuple):
                cut = self.cut_in(value)  # type: ignore[arg-type]
            else:
                cut = entry[0] if (entry := self._cuts.get(id(value))) else None
            if cut is not None and (found is None or cut.stage > found.stage):
                found = cut
        return found

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in RULES:
            for finding in range_faults(func, args, kwargs or {}):
                self.report(finding)
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and args:
            with unobserved():
                self._follow(func, args, result)
        return result

    def _follow(self, func: Callable[..., Any], args: Sequence[Any], result: Tensor) -> None:
        cut = self.cut_in(args)
        if result.requires_grad:
            if cut is not None and cut.stage > Stage.DETACHED and call_name(func) in _ADDING:
                self._note_constant_term(args, result, cut)
        elif cut is not None:
            name = call_name(func)
            if not (name.endswith("_like") or name.startswith("new")):  # These take no values.
                self.mark(result, cut)
        elif isinstance(args[0], Tensor) and args[0].grad_fn is not None:
            # A property arrives as the `__get__` of its descriptor.
            name = call_name(func)
            if (call_name(func.__self__) if name == "__get__" else name) in _DETACHING:  # type: ignore[attr-defined]
                self.mark(result, DETACHED)

    def _note_constant_term(self, args: Sequence[Any], result: Tensor, cut: Cut) -> None:
        # Sample by sample, a frozen network's output is also subtracted as a target or a baseline.
        is_total = result.numel() == 1 or type(args[0]) in (list, tuple)
        if result.grad_fn is not None and (is_total or cut.stage is Stage.GRADIENT):
            result.grad_fn.metadata.setdefault(CONSTANT_TERM, cut)  # type: ignore[attr-defined]
