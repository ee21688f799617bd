"""The private torch APIs through which `safetrain check` sees an unedited script."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A context in which function modes, check's own among them, don't see the calls that are made.
unobserved: Callable[[], Any] = torch._C.DisableTorchFunction
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


@dataclass(frozen=True)
class EngineCall:
    """One call of `backward` (which `accumulates`) or of `autograd.grad`. No `inputs` means every leaf."""

    outputs: Sequence[Any]
    inputs: Sequence[Any]
    create_graph: bool
    accumulates: bool
    run: Callable[[], Any]


@contextmanager
def intercepting_engine(handler: Callable[[EngineCall], Any]) -> Iterator[None]:
    """Hand every differentiation to `handler`, under whatever name the script imported it."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def intercepted(
        outputs: Any, seeds: Any, retain: Any, create_graph: Any, inputs: Any, *more: Any, **named: Any
    ) -> Any:
        def run() -> Any:
            return original(outputs, seeds, retain, create_graph, inputs, *more, **named)

        return handler(EngineCall(outputs, inputs, create_graph, named["accumulate_grad"], run))

    autograd._engine_run_backward = intercepted
    try:
        yield
    finally:
        autograd._engine_run_backward = original


def output_position(tensor: Tensor) -> int:
    """Which of its node's results this tensor is."""
    return tensor.output_nr
