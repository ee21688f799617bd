"""Refuses an edit to a checkout's backward function, which `gan_step` replaces, unless the edit can run.

The function is called on every step, with stand-ins for its losses and optimizers. An edit that leaves the update
alone, such as a `print`, simply runs. One that touches a gradient or a weight asks a stand-in for something that it
doesn't have, and one that drops or repeats a step shows in the list of calls.
"""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from safetrain._errors import UnsupportedError


class Calls:
    """Makes the stand-ins for one call of a backward function, and judges what it does with them."""

    def __init__(self) -> None:
        self._made: list[str] = []

    def loss(self, name: str) -> SimpleNamespace:
        def backward(*, retain_graph: bool = False) -> None:
            self._made.append(f"{name}.backward()")

        return SimpleNamespace(backward=backward)

    def optimizer(self, name: str) -> SimpleNamespace:
        def zero_grad(set_to_none: bool = True) -> None:
            self._made.append(f"{name}.zero_grad()")

        return SimpleNamespace(step=lambda: self._made.append(f"{name}.step()"), zero_grad=zero_grad)

    def require(self, expected: Sequence[str], function: Any, *arguments: object, losses_are_in: str) -> None:
        """Call `function`, and raise unless it makes each expected call once. It may also clear gradients."""
        try:
            function(*arguments)
        except (AttributeError, TypeError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            edit = frames[min(1, len(frames) - 1)]
            raise _refusal(function, f"line {edit.lineno} is `{edit.line}`", losses_are_in) from error
        counts = Counter(self._made)
        for call in expected:
            if counts[call] != 1:
                raise _refusal(function, f"it calls {call} {counts[call]} times in this step", losses_are_in)


def _refusal(function: Callable[..., object], edit: str, losses_are_in: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{function.__qualname__}` in {function.__code__.co_filename} has been edited: {edit}. The wrapper makes the "
        "updates with gan_step in its place, so this edit would be ignored. Nothing from this step was saved. Take "
        f"the edit out. To change a loss, edit {losses_are_in}. To clip or change gradients, put that code in a "
        "function, and call optimizer.register_step_pre_hook(function) where the optimizer is made."
    )
