"""One loss's way to its own parameters."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from safetrain._errors import FreedGraphError, LossError, LostGradientError, ModeError, SafeTrainError
from safetrain._step.gradients import separate
from safetrain._step.graph import Graph
from safetrain._step.ledger import LEDGERS, parameters_of
from safetrain._step.reentrant import Containment, may_hold
from safetrain._step.stale import check_fresh, stale_error
from safetrain._step.updates import Update
from safetrain._torch import nodes
from safetrain._torch.nodes import Node


def check_loss(name: str, loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise LossError(
            f"{name!r}: the loss is a {type(loss).__name__}, not a tensor. Pass it without .item(), or pass None "
            "to leave this update out."
        )
    if loss.numel() != 1:
        raise LossError(f"{name!r}: the loss has shape {tuple(loss.shape)}, not a scalar's. Add .mean().")
    if not loss.requires_grad:
        raise LossError(
            f"{name!r}: the loss has no graph. It was detached, rebuilt with torch.tensor(), or computed under "
            "no_grad or from frozen parameters alone. Pass None to leave this update out."
        )
    if loss.is_complex():
        raise LossError(
            f"{name!r}: the loss is complex, so there is nothing to minimise. Use .abs() or .real."
        )
    return loss


class Route:
    """A loss, its graph, and the part of that graph that leads to the update's parameters."""

    __slots__ = ("_needed", "graph", "hidden", "loss", "reached", "update")

    def __init__(self, update: Update, loss: Tensor, aliases: Mapping[int, int] | None) -> None:
        self.update = update
        self.loss = loss
        self.graph = graph = Graph((loss,), aliases)
        own = update.parameters
        self.reached = {key: node for key, node in graph.leaves.items() if key in own}
        self.hidden = list(filter(nodes.code_kept, graph.custom))
        """Reentrant checkpoints, whose parameters only show once they run."""
        self._needed: set[Node] | None = None

    def value(self) -> Tensor:
        """A copy of the loss. The mean that mse_loss returns sits in the storage of all the errors."""
        value = self.loss.detach().clone()
        return value.reshape(()) if value.dim() else value

    def suspects(self) -> list[Node]:
        """The reentrant checkpoints that may hold some of the update's parameters."""
        return [node for node in self.hidden if may_hold(node, self.update.parameters)]

    def needed(self) -> set[Node]:
        """The nodes that the backward pass runs. Once it has run, those that it had to."""
        if self._needed is None or self.hidden:
            self._needed = self.graph.above([*self.reached.values(), *self.suspects()])
        return self._needed

    def check(self) -> None:
        if not self.reached and not self.suspects():
            raise self._unreachable()
        own = self.update.parameters
        for key in self.reached:
            if not own[key].requires_grad:
                raise LostGradientError(
                    f"{self.update.name!r}: a parameter of shape {tuple(own[key].shape)} was frozen after the forward "
                    "pass, so it would get no gradient from this loss. gan_step needs no freezing: remove that "
                    "requires_grad_(False). To leave a layer out of training, freeze it before the forward pass."
                )
        check_fresh(self.update.name, self.graph, self.needed)

    def _unreachable(self) -> LossError:
        update = self.update
        others = [
            repr(ledger.name)
            for optimizer, ledger in LEDGERS.items()
            if not self.graph.leaves.keys().isdisjoint(parameters_of(optimizer))
        ]
        if not any(parameter.requires_grad for parameter in update.parameters.values()):
            cause = "They are all frozen: call requires_grad_(True) on the network before its forward pass."
        else:
            cause = (
                (f"It does reach those of {' and '.join(others)}. " if others else "")
                + "Remove a detach() or no_grad between the network and the loss, or check that the optimizer "
                "was built from this network's current parameters."
            )
        return LossError(f"{update.name!r}: the loss reaches none of its optimizers' parameters. {cause}")

    def backward(self, seed: Tensor | None, onto: dict[int, Tensor], *, retain: bool) -> dict[int, Tensor]:
        """The gradient of each parameter that gets one, by id, added to `onto`. `.grad` is None before and after."""
        update = self.update
        while onto:
            key, held = onto.popitem()
            update.parameters[key].grad = held
        # Named even if they are all the leaves: mode_guard takes that to mean that their gradients will be used.
        inputs: tuple[Any, ...] = tuple(map(nodes.variable, self.reached.values()))
        if self.hidden:
            inputs += tuple(GradientEdge(node, 0) for node in self.suspects())
        run = partial(torch.autograd.backward, self.loss, seed, retain_graph=retain, inputs=inputs)
        try:
            if self.hidden:
                with Containment(update, self.graph).around(self.hidden):
                    update.engines[0].backward(self.loss, run)
            else:
                update.engines[0].backward(self.loss, run)
        except RuntimeError as error:
            if (ours := _translate(update.name, error)) is None:
                raise
            raise ours from error

        gradients = {}
        for key, parameter in update.parameters.items():
            if (gradient := parameter.grad) is not None:
                gradients[key] = gradient
                parameter.grad = None
        if len(gradients) != len(self.reached) or self.hidden:
            self._check_delivery(gradients)
        separate(gradients)
        return gradients

    def _check_delivery(self, gradients: Mapping[int, Tensor]) -> None:
        if not gradients and not self.reached:
            raise self._unreachable()
        # Some may rightly get none: a penalty on D's gradient is joined to biases that it doesn't depend on.
        missing = [self.update.parameters[key] for key in self.reached if key not in gradients]
        lost = [parameter for parameter in missing if not gradients or nodes.steps_in_backward(parameter)]
        if lost:
            raise LostGradientError(
                f"{self.update.name!r}: the loss depends on {len(lost)} of its parameters that the backward pass "
                f"left without a gradient; the first has shape {tuple(lost[0].shape)}. A hook took it, or a "
                "custom autograd Function returned None for it. Remove hooks that step or clear gradients in "
                "backward, and use checkpoint(..., use_reentrant=False) in place of a hand-written checkpoint."
            )


def _translate(name: str, error: RuntimeError) -> SafeTrainError | None:
    """Our error for one of torch's that says little about its cause."""
    message = "" if isinstance(error, SafeTrainError) else str(error)
    if nodes.FREED in message:
        return FreedGraphError(
            f"{name!r}: an earlier backward pass freed a part of the graph that this loss needs. Give all the "
            "losses that share a forward pass to one gan_step call, as tensors; or run that part again for this "
            "loss; or detach() what is carried over from an earlier step."
        )
    if "modified by an inplace operation" in message:
        return stale_error(name, None)
    if "can only be called in training mode" in message:
        return ModeError(
            f"{name!r}: an RNN ran in eval mode with gradients on, and cuDNN can't differentiate that, whatever "
            "the mode is now. Run the forward pass inside `with safetrain.mode_guard(model):`, which keeps eval "
            "mode's numbers and makes it differentiable."
        )
    return None
