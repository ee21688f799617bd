"""Which layers act differently in eval mode, and what to say when one is trained that way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from safetrain._errors import ModeError
from safetrain._torch.guard_hooks import DropoutBase, NormBase, never_compile_alone, spectral_norm_of


def depends_on_mode(module: nn.Module) -> bool:
    """Whether this layer's own mode is worth watching."""
    return isinstance(module, (NormBase, DropoutBase, nn.RNNBase)) or spectral_norm_of(module) is not None


def eval_effect(module: nn.Module) -> str | None:
    """What eval mode does to this layer's training, if it is in eval mode and that does anything."""
    spectral = spectral_norm_of(module)
    if spectral is not None and not spectral.training:
        return "its spectral norm kept an old estimate (a random one, before any train-mode forward)"
    if module.training:
        return None
    if isinstance(module, NormBase) and module.running_mean is not None:
        return "it normalised with its running statistics and didn't update them"
    if isinstance(module, DropoutBase) and module.p > 0:
        return "it dropped nothing"
    return None


def cudnn_would_refuse(module: nn.Module) -> bool:
    """Whether this call is one of an RNN whose backward pass cuDNN would refuse."""
    return isinstance(module, nn.RNNBase) and not module.training and torch.is_grad_enabled()


def mode_fault(layer: str, effect: str, part: str, where: str) -> ModeError:
    """The finding for a layer that ran in eval mode, in a part whose parameters are being trained."""
    return ModeError._with_fix(
        f"{layer} ran in eval mode {where}, so {effect}, and that forward pass is training {part}.",
        "Call .train() on the model before the forward pass, and validate inside `with safetrain.evaluating(model):`, "
        "which restores the modes. If the layer is meant to stay in eval mode, list it in "
        "mode_guard(..., frozen=[...]). If the part isn't meant to learn, call .requires_grad_(False) on it.",
        layer,
    )


_RNN_KERNELS = frozenset({torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu})


class DifferentiableRNN(TorchFunctionMode):
    """Runs RNN kernels in train mode without dropout: eval mode's numbers, and cuDNN keeps what backward needs.

    Only the kernel's arguments change. Subclasses, hooks and other threads still see the module in eval mode.
    """

    @never_compile_alone
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _RNN_KERNELS and len(args) == 9:
            # The packed form has batch sizes in front, which moves the weights and all that follows by one.
            dropout = 5 if isinstance(args[3], bool) else 6
            if not args[dropout + 1]:
                args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
        return func(*args, **(kwargs or {}))
