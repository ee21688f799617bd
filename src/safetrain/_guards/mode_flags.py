"""Sets the `training` flags of modules for the length of a block, and puts them back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from safetrain._patch import LOCK, Patch


@dataclass(slots=True)
class _Hold:
    found: bool  # The flag when the hold began.
    asked: bool = True  # What `train` was last asked for.
    count: int = 0


_HELD: dict[int, _Hold] = {}


def is_held(module: nn.Module) -> bool:
    return id(module) in _HELD


def _train(self: nn.Module, mode: bool = True) -> nn.Module:
    result = _TRAIN.original(self, mode)
    if (hold := _HELD.get(id(self))) is not None:
        hold.asked, self.training = mode, False
    return result


# On the class, since anything put on a module would go into its pickles and copies.
_TRAIN: Patch = Patch(nn.Module, "train", _train)


@contextmanager
def held_in_eval(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Keep these parts in eval mode. Afterwards each has the flag it had, unless `eval()` was called meanwhile."""
    modules = [module for part in parts for module in part.modules()]
    if not modules:
        yield
        return
    with LOCK:
        for module in modules:
            _HELD.setdefault(id(module), _Hold(module.training)).count += 1
    try:
        for module in modules:
            if module.training:
                module.training = False
        with _TRAIN:
            yield
    finally:
        with LOCK:
            for module in modules:
                hold = _HELD[id(module)]
                hold.count -= 1
                if hold.count == 0:
                    del _HELD[id(module)]
                    if hold.found and hold.asked:
                        module.training = True


@contextmanager
def overriding_flags(part: nn.Module) -> Iterator[None]:
    """Eval mode by the flags alone, without running anyone's `train` method."""
    training = [module for module in part.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def in_eval_mode(parts: Sequence[nn.Module]) -> Iterator[None]:
    """`eval()` and no gradients. The way back goes through `train` too, which some layers override."""
    flags = [(module, module.training) for part in parts for module in part.modules()]
    asked = [(_HELD[id(module)], _HELD[id(module)].asked) for module, _ in flags if is_held(module)]
    try:
        for part in parts:
            part.eval()
        with torch.no_grad():
            yield
    finally:
        for module, flag in flags:  # Parents come first, so each child has the last word on itself.
            if module.training != flag:
                module.train(flag)
        for module, flag in flags:
            if module.training != flag:
                module.training = flag
        for hold, mode in asked:
            hold.asked = mode
