"""Runs each chunk of the user's own training loop under `oom_guard`, and its updates through `gan_step`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import safetrain
from safetrain import _trees
from safetrain._patch import Patch
from safetrain._wrap import adapting
from safetrain._wrap.edits import Calls
from safetrain._wrap.shared import memory
from safetrain._wrap.shared.chunks import run_chunks
from safetrain._wrap.vid2vid.frames import SIZE_MULTIPLE
from safetrain._wrap.vid2vid.script import HOOK, STEP, Names, Script, take_apart

_LIST = "<list>"
_OF_A_MODULE = ("__name__", "__file__")  # Warnings and tracebacks look for these.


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
        self.names: dict[Optimizer, str] = {}
        self.variables: Names = {}
        """Those of the script's variables that the body uses, apart from its inputs and its history."""
        self.shown: Names = {}
        """What the body has set, for the pictures and figures that the script shows after the loop."""

    def train_sequence(self, starts: Iterable[int], scope: Names) -> Names:
        """Train on one sequence, and return the variables that the rest of the script reads."""
        script, models = self.script, (scope["modelG"].module, scope["modelD"].module)
        if self.guard is None:
            self.guard = self._make_guard(models)
        # After --niter_fix_global epochs the model has a new optimizer, while the script keeps the old one.
        scope["optimizer_G"] = models[0].optimizer_G
        self.names = {
            optimizer: name.removeprefix("optimizer_")
            for model in models
            for name, optimizer in vars(model).items()
            if isinstance(optimizer, Optimizer)
        }
        history: Names = {}
        first = 0

        def train(start: int, fresh: bool) -> None:
            nonlocal history, first
            if fresh:
                history, first = _pack(script.history.run(scope)), start
            inputs = _pack(script.inputs.run(scope | {script.index: start}))
            # The script takes index 0 to mean that there is no history.
            scope[script.index] = start - first
            wanted = script.used.union(_OF_A_MODULE).difference(inputs, history)
            self.variables = {name: value for name, value in scope.items() if name in wanted}
            history = self.guard(inputs, history)
            scope.update(_unpack(self.shown | history))

        try:
            run_chunks(self.guard, starts, train)
        finally:
            self.variables, self.shown = {}, {}
        return scope

    def _make_guard(self, models: Sequence[nn.Module]) -> Any:
        options = self.options
        adapting.announce(options)
        return safetrain.oom_guard(
            *models,
            rungs=adapting.rungs(options),
            memory_limit=memory.limit(options, next(models[0].parameters()).device),
            # If the body runs more than once, a failed run must leave no trace in a list that the user has added.
            state=["variables", "shown"] if options.min_batch or options.min_resolution else [],
            min_batch=options.min_batch,
            min_resolution=options.min_resolution,
            multiple_of=SIZE_MULTIPLE,
        )(self.train_chunk)

    def train_chunk(self, inputs: Names, history: Names) -> Names:
        """The script's own loop body, with its backward passes gathered into one `gan_step`."""
        updates: dict[str, tuple[Tensor, Optimizer]] = {}

        def gather(opt: object, loss: Tensor, optimizer: Optimizer) -> None:
            if (theirs := self.variables.get("loss_backward")) is not None:
                _check_backward(theirs, opt)
            name = self.names.get(optimizer, f"update_{len(updates)}")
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
            self.variables | _unpack(inputs | history) | {"loss_backward": gather, STEP: step}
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
    """`value` detached, with each list as a dict: the guard would split `[None, None]` in a batch of two."""
    if isinstance(value, list):
        return {_LIST: _pack(tuple(value))}
    return value.detach() if isinstance(value, Tensor) else _trees.map_children(_pack, value)


def _unpack(value: Any) -> Any:
    """Undoes `_pack`, with the tensors laid out as the script's `.view` calls need."""
    if isinstance(value, dict) and _LIST in value:
        return list(_unpack(value[_LIST]))
    return value.contiguous() if isinstance(value, Tensor) else _trees.map_children(_unpack, value)
