"""Takes over the training step of an edge-connect checkout.

Its loop moves a batch with `cuda`, gets losses from each model's `process`, computes metrics, and calls each
model's `backward`. A batch can be split only if its step is one function. So the whole step runs as soon as the batch
is moved, with the checkout's own `process` for the losses and `gan_step` for the updates. The loop's calls are
then answered from what that step computed, after a check that they ask for the same thing.
"""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import safetrain
from safetrain._patch import Patch
from safetrain._wrap import adapting
from safetrain._wrap.edge_connect.settings import EDGE, EDGE_INPAINT, JOINT, MIN_SIZE, MULTIPLE_OF
from safetrain._wrap.edits import Calls
from safetrain._wrap.shared import memory

Call = dict[str, Any]
"""A call's `inputs` and `outputs`. For `process`, also `gen_loss`, `dis_loss` and `logs`.

Each of those figures is repeated for every sample, so that the pieces of a split batch can simply be joined.
"""


def take_over(program: Any, options: Namespace, patches: ExitStack) -> None:
    """Patch the checkout's `EdgeConnect` object and its two models."""
    steps = _Steps(program, options)
    patches.enter_context(Patch.around(program, "cuda", steps.cuda))
    for name in ("sample", "eval", "test"):
        patches.enter_context(Patch.around(program, name, steps.without_training))
    for name, model in steps.models.items():
        for method in ("forward", "process", "backward"):
            patches.enter_context(Patch.around(model, method, steps.router(name, method)))


class _Steps:
    def __init__(self, program: Any, options: Namespace) -> None:
        self.models = {"edge": program.edge_model, "inpaint": program.inpaint_model}
        self._mode = program.config.MODEL
        self._training = True  # False within sample, eval and test
        self._running = False  # True within a guard, where calls reach the checkout's own methods
        self._calls: dict[str, Call] = {}
        self._holes = torch.ones(())

        guard = functools.partial(
            safetrain.oom_guard,
            *self.models.values(),
            memory_limit=memory.limit(options, program.config.DEVICE),
            min_batch=options.min_batch,
        )
        self._guarded_step = guard(
            rungs=adapting.rungs(options), min_resolution=options.min_resolution, multiple_of=MULTIPLE_OF
        )(self.train_step)
        self._guarded_call = guard(rungs=adapting.rungs(options, crops=False))(self.run_model)

    def without_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Patch(self, "_training", False), torch.no_grad():
            return original(*args, **kwargs)

    def cuda(self, original: Callable[..., Any], *items: Tensor) -> tuple[Tensor, ...]:
        batch = tuple(original(*items))
        if not self._training:
            return batch
        self._calls = {}
        with self._run(masks=batch[-1]):
            # The loop gets the batch as it was trained on, which is a crop if the resolution was lowered.
            batch, self._calls = self._guarded_step(*batch)
        return batch

    def router(self, name: str, method: str) -> Callable[..., Any]:
        """What the checkout's calls to a model's method do instead."""

        def route(original: Callable[..., Any], *args: Tensor) -> Any:
            if self._running:
                return _at_any_size(original, args) if method == "forward" else original(*args)
            if method == "backward":
                return self._check_backward(name, args)
            if self._training:
                call = self._recall(name, method, args)
            else:
                with self._run(masks=args[-1]):
                    call = self._guarded_call(name, method, *args)
            if method == "forward":
                return call["outputs"]
            self.models[name].iteration += 1
            # New tensors, whose version of 0 shows later that the loop hasn't changed them in place.
            call["gen_loss"], call["dis_loss"] = call["gen_loss"].mean(), call["dis_loss"].mean()
            logs = [(label, float(value.mean())) for label, value in call["logs"].items()]
            return call["outputs"], call["gen_loss"], call["dis_loss"], logs

        return route

    @contextmanager
    def _run(self, masks: Tensor) -> Iterator[None]:
        self._holes = masks.mean()
        with Patch(self, "_running", True):
            yield

    def train_step(
        self, images: Tensor, grey: Tensor, edges: Tensor, masks: Tensor
    ) -> tuple[tuple[Tensor, ...], dict[str, Call]]:
        calls: dict[str, Call] = {}
        if self._mode in (EDGE, JOINT):
            calls["edge"] = self.run_model("edge", "process", grey, edges, masks)
        elif self._mode == EDGE_INPAINT:
            with torch.no_grad():
                calls["edge"] = self.run_model("edge", "forward", grey, edges, masks)
        if self._mode != EDGE:
            drawn = calls["edge"]["outputs"] * masks + edges * (1 - masks) if calls else edges
            calls["inpaint"] = self.run_model("inpaint", "process", images, drawn, masks)

        updates = {}
        generators: list[torch.optim.Optimizer] = []
        for name, call in calls.items():
            if "gen_loss" in call:
                # In joint mode the inpainting loss trains the edge generator too.
                generators = [self.models[name].gen_optimizer, *generators]
                updates[f"{name}_D"] = (call["dis_loss"][0], [self.models[name].dis_optimizer])
                updates[f"{name}_G"] = (call["gen_loss"][0], generators)
        safetrain.gan_step(updates)
        return (images, grey, edges, masks), calls

    def run_model(self, name: str, method: str, *inputs: Tensor) -> Call:
        model = self.models[name]
        if method == "forward":
            return {"inputs": inputs, "outputs": model.forward(*inputs)}

        # Its L1 loss is divided by the mean of the masks. A piece must use the whole batch's, or splitting
        # would change the gradient.
        def mean(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            of_masks = len(args) == 1 and not kwargs and args[0] is inputs[-1]
            return self._holes if of_masks else original(*args, **kwargs)

        # `process` counts an iteration, which is left to the loop's own call.
        with Patch.around(torch, "mean", mean), Patch(model, "iteration", model.iteration):
            outputs, gen_loss, dis_loss, logs = model.process(*inputs)
        count = len(outputs)
        return {
            "inputs": inputs,
            "outputs": outputs,
            "gen_loss": gen_loss.expand(count),
            "dis_loss": dis_loss.expand(count),
            "logs": {label: torch.full((count,), value, dtype=torch.float64) for label, value in logs},
        }

    def _recall(self, name: str, method: str, inputs: tuple[Tensor, ...]) -> Call:
        call = self._calls.get(name)
        if call is None or ("gen_loss" in call) != (method == "process") or not _same(inputs, call["inputs"]):
            raise _edited(f"calls {name}_model.{method} in another way")
        return call

    def _check_backward(self, name: str, losses: tuple[Tensor, ...]) -> None:
        """The loop asks for an update that `train_step` has made already. It must be the very same one."""
        call = self._calls.get(name, {})
        trained = [id(call.get("gen_loss")), id(call.get("dis_loss"))]
        if list(map(id, losses)) != trained or any(loss._version for loss in losses):
            raise _edited(f"changes the losses before {name}_model.backward")
        model, calls = self.models[name], Calls()
        stand_in = SimpleNamespace(
            config=model.config,
            iteration=model.iteration,
            gen_optimizer=calls.optimizer("gen_optimizer"),
            dis_optimizer=calls.optimizer("dis_optimizer"),
        )
        calls.require(
            ["gen_loss.backward()", "dis_loss.backward()", "gen_optimizer.step()", "dis_optimizer.step()"],
            type(model).backward,
            stand_in,
            calls.loss("gen_loss"),
            calls.loss("dis_loss"),
            losses_are_in="the model's `process` method",
        )


def _at_any_size(forward: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
    """Repeat the last rows and columns up to a size that a generator takes, and cut them off its result."""
    height, width = inputs[0].shape[-2:]
    below, right = (max(MIN_SIZE - side, -side % MULTIPLE_OF) for side in (height, width))
    if not (below or right):
        return forward(*inputs)
    padded = (nn.functional.pad(each, (0, right, 0, below), mode="replicate") for each in inputs)
    return forward(*padded)[..., :height, :width]


def _same(these: tuple[Tensor, ...], those: tuple[Tensor, ...]) -> bool:
    return len(these) == len(those) and all(
        a.shape == b.shape and torch.allclose(a, b, atol=1e-6, equal_nan=True)
        for a, b in zip(these, those, strict=True)
    )


def _edited(how: str) -> safetrain.UnsupportedError:
    return safetrain.UnsupportedError(
        f"This checkout's training loop isn't the published one: it {how}, which the wrapper would ignore. "
        "Nothing from this step was saved. Make your change in the model's `process` method, which is used as it is."
    )
