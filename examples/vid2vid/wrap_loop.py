"""Runs each chunk of the user's own training loop under `oom_guard`, and its updates through `gan_step`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor
from torch.optim import Optimizer

import safetrain
from examples.vid2vid.chunks import run_chunks
from examples.vid2vid.wrap_script import HOOK, Names, Script, take_apart
from safetrain._wrap.shared import memory

SIZE_MULTIPLE = 64  # Its flow module rounds sizes down to this.
_LIST = "<list>"


def run_training(path: Path, arguments: Sequence[str], options: Namespace) -> None:
    """Run the checkout's train.py, with the memory flags in `options`. Call it within `wrapping.inside`."""
    script = take_apart(path)
    loop = Loop(script, options)
    with mock.patch.object(sys, "argv", [str(path), *arguments]):
        exec(script.program, {"__name__": "__main__", "__file__": str(path), HOOK: loop.train_sequence})


class Loop:
    """Stands where the script's loop over chunks stood."""

    def __init__(self, script: Script, options: Namespace) -> None:
        self.script = script
        self.options = options
        self.guard: Any = None
        self.scope: Names = {}
        self.shown: Names = {}

    def train_sequence(self, starts: Iterable[int], scope: Names) -> Names:
        """Train on one sequence, and return the variables that the rest of the script reads."""
        script, self.scope = self.script, scope
        if self.guard is None:
            self.guard = self._make_guard()
        # After --niter_fix_global epochs the model has a new optimizer, while the script keeps the old one.
        scope["optimizer_G"] = scope["modelG"].module.optimizer_G
        history: Names = {}
        first = 0

        def train(start: int, fresh: bool) -> None:
            nonlocal history, first
            if fresh:
                history, first = _pack(script.history.run(scope)), start
            inputs = script.inputs.run(scope | {script.index: start})
            # The script takes index 0 to mean that there is no history.
            scope[script.index] = start - first
            history = self.guard(inputs, history)
            scope.update(_unpack(self.shown | history))

        try:
            run_chunks(self.guard, starts, train)
        finally:
            self.scope, self.shown = {}, {}
        return scope

    def _make_guard(self) -> Any:
        generator, discriminators = self.scope["modelG"].module, self.scope["modelD"].module
        # Across GPUs it pads each batch for --batchSize samples, so a piece of one would be misread.
        # Otherwise the default ladder serves, and warns if a split changes BatchNorm's statistics.
        unsplit = [rung for rung in memory.rungs(self.options) if rung != "split"]
        return safetrain.oom_guard(
            generator,
            discriminators,
            rungs=unsplit if len(self.scope["opt"].gpu_ids) > 1 else None,
            memory_limit=memory.limit(self.options, next(generator.parameters()).device),
            min_resolution=self.options.min_resolution,
            multiple_of=SIZE_MULTIPLE,
        )(self.train_chunk)

    def train_chunk(self, inputs: Names, history: Names) -> Names:
        """The script's own loop body, with its backward passes gathered into one `gan_step`."""
        names = {
            optimizer: name.removeprefix("optimizer_")
            for model in ("modelG", "modelD")
            for name, optimizer in vars(self.scope[model].module).items()
            if isinstance(optimizer, Optimizer)
        }
        updates: dict[str, tuple[Tensor, Optimizer]] = {}

        def gather(_opt: object, loss: Tensor, optimizer: Optimizer) -> None:
            name = names.get(optimizer, f"update_{len(updates)}")
            if name in updates:
                raise safetrain.UnsupportedError(
                    f"train.py steps optimizer_{name} twice in one chunk, which the wrapper can't keep in "
                    "order. Its README shows how to call gan_step from your own loop."
                )
            updates[name] = loss, optimizer

        # A copy, since the script appends to its history in place and a retry must start from the old one.
        results = self.script.body.run(
            self.scope | _unpack(_pack(inputs) | history) | {"loss_backward": gather}
        )
        safetrain.gan_step(updates)
        results = _pack(results)
        history = {name: results.pop(name) for name in history}
        # Pictures and figures aren't all per sample, so they don't go through the guard's merging.
        self.shown = results
        return history


def _pack(value: Any) -> Any:
    """A detached copy, with each list as a dict: the guard would split `[None, None]` in a batch of two."""
    if isinstance(value, list):
        return {_LIST: _pack(tuple(value))}
    if isinstance(value, dict):
        return {key: _pack(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_pack, value))
    return value.detach() if isinstance(value, Tensor) else value


def _unpack(value: Any) -> Any:
    """Undoes `_pack`, with the tensors laid out as the script's `.view` calls need."""
    if isinstance(value, dict):
        items = {key: _unpack(item) for key, item in value.items()}
        return list(items[_LIST]) if _LIST in items else items
    if isinstance(value, tuple):
        return tuple(map(_unpack, value))
    return value.contiguous() if isinstance(value, Tensor) else value
