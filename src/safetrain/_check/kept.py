"""Finds graphs that outlive their step."""

from __future__ import annotations

import gc
import weakref

from torch import Tensor

from safetrain._check.forward import CALLS
from safetrain._check.names import variables
from safetrain._check.report import Finding, Line
from safetrain._check.scene import Call, Scene
from safetrain._step.graph import Graph
from safetrain._text import count
from safetrain._warn import user_frames

_FEWEST = 5
_NEARLY_ALL = 0.9  # A window of the last few losses doesn't grow.


class KeptGraphs:
    """Asked after every step, since the variables that hold graphs may be gone when the script has ended."""

    def __init__(self, scene: Scene, alive: list[weakref.ref[Call]]) -> None:
        self._scene, self._alive = scene, alive
        self._made: dict[Line, set[int]] = {}
        self._holder: str | None = None
        self._growing: tuple[Call, int] | None = None

    def look(self) -> None:
        growing = self._find()
        if growing is not None and self._growing is None:
            gc.collect()  # A graph in a reference cycle is only waiting for this.
            if (growing := self._find()) is not None:
                self._holder = _holder()
        self._growing = growing

    def _find(self) -> tuple[Call, int] | None:
        kept: dict[Line, dict[int, Call]] = {}
        self._alive[:] = [reference for reference in self._alive if reference() is not None]
        for call in filter(None, (reference() for reference in self._alive)):
            kept.setdefault(call.line, {})[call.tick] = call
        for line, calls in kept.items():
            made = self._made.setdefault(line, set())
            made.update(calls)
            if len(calls) >= max(_FEWEST, _NEARLY_ALL * len(made)):
                return Call(**vars(next(iter(calls.values())))), len(calls)
        return None

    def findings(self) -> list[Finding]:
        if self._growing is None:
            return []
        call, steps = self._growing
        name = self._scene.names.of(call.network)
        message = (
            f"The graphs of this call of {name} are still alive from {count(steps, 'step')}"
            f"{f', held by {self._holder}' if self._holder else ''}. Memory grows with every step."
        )
        fix = "Store or add up `loss.item()` or `tensor.detach()`, not the tensor itself."
        return [Finding.at(call.line, "kept-graph", name, message, fix)]


def _holder() -> str | None:
    """The variable whose tensors' graphs come from the most steps."""
    tensors: dict[str, list[Tensor]] = {}
    for path, value in variables(reversed(list(user_frames()))):
        if issubclass(type(value), Tensor) and value.grad_fn is not None:  # type: ignore[attr-defined]
            tensors.setdefault(path.partition("[")[0], []).append(value)  # type: ignore[arg-type]

    def steps(name: str) -> int:
        nodes = Graph(tensors[name]).edges
        return len({call.tick for node in nodes for call, _ in node.metadata.get(CALLS, ())})

    best = max(tensors, key=steps, default=None)
    return best if best is not None and steps(best) >= _FEWEST - 1 else None
