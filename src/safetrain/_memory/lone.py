"""Keeps a piece of one sample clear of a fault in torch's InstanceNorm on the CPU.

Given one sample and a channels_last gradient, its backward pass is silently wrong (torch 2.6 to 2.13). A model that
is right on its whole batch must not meet that because the guard split it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from safetrain._torch.activations import viewed

_NORMS = (nn.InstanceNorm2d, nn.InstanceNorm3d)


def _plainly_strided(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone(memory_format=torch.contiguous_format)


def _fix_gradient(_layer: nn.Module, _args: object, output: Tensor) -> None:
    if output.requires_grad and not torch.compiler.is_compiling():
        # An in-place ReLU on a view, which InstanceNorm returns, would bypass a hook on the view.
        viewed(output).register_hook(_plainly_strided)


@contextlib.contextmanager
def instance_norm_fixed(layers: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, _NORMS):
                hooks.enter_context(layer.register_forward_hook(_fix_gradient))
        yield
