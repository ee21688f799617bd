"""Runs each chunk of the user's own training loop under `oom_guard`, and its updates through `gan_step`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import safetrain
from safetrain._patch import Patch
from safetrain._wrap.edits import Calls
from safetrain._wrap.shared import memory
from safetrain._wrap.shared.chunks import run_chunks
from safetrain._wrap.vid2vid.frames import SIZE_MULTIPLE
from safetrain._wrap.vid2vid.script import HOOK, STEP, Names, Script, take_apart

_LIST = "<list>"


def run_training(path: Path, arguments: Sequence[str], options: Namespace) -> None:
    """Run the checkout's train.py, with the memory flags in `options`. Call it within `checkout.inside`."""
    script = take_apart(path)
    loop = Loop(script, options)
    with Patch(sys, "argv", [str(path), *arguments]):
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
        train_py = SimpleNamespace(**{name: scope[name] for name in sorted(script.used & scope.keys())})
        history: Names = {}
        first = 0

        def train(start: int, fresh: bool) -> None:
            nonlocal history, first
            if fresh:
                history, first = _pack(script.history.run(scope)), start
            inputs = _pack(script.inputs.run(scope | {script.index: start}))
            # The script takes index 0 to mean that there is no history.
            scope[script.index] = start - first
            history = self.guard(inputs, history, train_py)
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
        unsplit: list[memory.Rung] = ["recompute", "offload"]
        if self.options.min_resolution:
            unsplit.append("resolution")
        return safetrain.oom_guard(
            generator,
            discriminators,
            rungs=unsplit if len(self.scope["opt"].gpu_ids) > 1 else None,
            memory_limit=memory.limit(self.options, next(generator.parameters()).device),
            batch_dim={"train_py": None},
            min_resolution=self.options.min_resolution,
            multiple_of=SIZE_MULTIPLE,
        )(self.train_chunk)

    def train_chunk(self, inputs: Names, history: Names, train_py: SimpleNamespace) -> Names:
        """The script's own loop body, with its backward passes gathered into one `gan_step`.

        `train_py` holds the variables that the body uses. As an argument it is within the guard's reach, so an EMA or
        a list that the user has added is put back before a retry.
        """
        names = {
            optimizer: name.removeprefix("optimizer_")
            for model in ("modelG", "modelD")
            for name, optimizer in vars(self.scope[model].module).items()
            if isinstance(optimizer, Optimizer)
        }
        updates: dict[str, tuple[Tensor, Optimizer]] = {}

        def gather(opt: object, loss: Tensor, optimizer: Optimizer) -> None:
            if (theirs := self.scope.get("loss_backward")) is not None:
                _check_backward(theirs, opt)
            name = names.get(optimizer, f"update_{len(updates)}")
            if name in updates:
                raise safetrain.UnsupportedError(
                    f"train.py steps optimizer_{name} twice in one chunk, which the wrapper can't keep in "
                    "order. Add the two losses, and pass their sum to loss_backward."
                )
            updates[name] = loss, optimizer

        def step() -> None:
            if updates:
                safetrain.gan_step(updates)
                updates.clear()

        results = self.script.body.run(
            self.scope | vars(train_py) | _unpack(inputs | history) | {"loss_backward": gather, STEP: step}
        )
        results = _pack(results)
        history = {name: results.pop(name) for name in history}
        # Pictures and figures aren't all per sample, so they don't go through the guard's merging.
        self.shown = results
        return history


def _check_backward(loss_backward: object, opt: object) -> None:
    calls = Calls()
    calls.require(
        ["optimizer.zero_grad()", "loss.backward()", "optimizer.step()"],
        loss_backward,
        opt,
        calls.loss("loss"),
        calls.optimizer("optimizer"),
        losses_are_in="the loop in train.py",
    )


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
