"""Finds a network that the function runs, and that the walk didn't reach, as one inside another library's object."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from safetrain._memory.findings import Findings
from safetrain._memory.scope import TrackedState
from safetrain._memory.torch_calls import is_dense
from safetrain._torch.activations import version


class UnlistedModules:
    def __init__(self, tracked: TrackedState, findings: Findings) -> None:
        held = [
            layer
            for thing in (*tracked.state, *tracked.skipped)
            if isinstance(thing, nn.Module)
            for layer in thing.modules()
        ]
        self._known = set(map(id, (*tracked.layers, *held)))
        self._parameters, self._findings = tracked.parameters, findings
        self._seen: list[tuple[weakref.ref[nn.Module], object]] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def meeting(self) -> Iterator[UnlistedModules]:
        with register_module_forward_pre_hook(self._meet):
            try:
                yield self
            finally:
                self.check()

    def _meet(self, layer: nn.Module, _args: object) -> None:
        if id(layer) not in self._known and threading.get_ident() == self._thread:
            self._known.add(id(layer))
            self._seen.append((weakref.ref(layer), self._marks(layer)))

    def _marks(self, layer: nn.Module) -> object:
        own = [p for p in layer.parameters(recurse=False) if p.is_leaf and id(p) not in self._parameters]
        tensors: list[Tensor | None] = [*layer.buffers(recurse=False), *(p.grad for p in own)]
        return [
            (id(t), version(t)) for t in tensors if t is not None and is_dense(t) and not t.is_inference()
        ]

    def check(self) -> None:
        """Name one whose buffers or gradients the run has changed."""
        for reference, then in self._seen:
            if (layer := reference()) is not None and (now := self._marks(layer)) and now != then:
                self._findings.lost(
                    f"a {type(layer).__name__} in a network that oom_guard wasn't given",
                    "name every network that it runs, as in @oom_guard(G, D)",
                )
