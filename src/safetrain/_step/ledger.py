"""What gan_step remembers about an optimizer from call to call. It goes when the optimizer does."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.optim import Optimizer

from safetrain._errors import SafeTrainWarning
from safetrain._torch import nodes
from safetrain._where import warn

_STEPS_REMEMBERED = 64


@dataclass(slots=True, weakref_slot=True, eq=False)
class Ledger:
    name: str
    """The update that last listed the optimizer."""

    window: dict[int, Tensor] = field(default_factory=dict)
    """The unscaled sum of `count` accumulated gradients, by parameter id."""
    count: int = 0

    skips: int = 0
    """Non-finite phases since the last step."""

    has_stepped: bool = False
    has_state: bool = False
    """Whether a step has run to its end."""

    examined: bool = False
    """Whether the warnings have seen a loss of this optimizer."""
    passed_through: bool = False
    """Whether another optimizer's loss reaches its parameters through this one's, as through a discriminator."""
    shapes: set[int] = field(default_factory=set)
    said: set[tuple[type, Hashable]] = field(default_factory=set)

    def stamp(self, parameters: Sequence[Tensor]) -> None:
        """The optimizer now steps these parameters, on all that it had accumulated."""
        self.window, self.count, self.skips, self.has_stepped = {}, 0, 0, True
        note_step(self.name, parameters)

    def drop_window(self) -> None:
        self.window, self.count = {}, 0

    def warn_once(self, category: type[SafeTrainWarning], cause: Hashable, message: str) -> None:
        if (category, cause) not in self.said:
            warn(category, message)
            self.said.add((category, cause))  # not reached under a strict filter, which must raise every time


LEDGERS: WeakKeyDictionary[Optimizer, Ledger] = WeakKeyDictionary()


class _Thread(threading.local):
    """Nodes' ages only compare within a thread."""

    def __init__(self) -> None:
        self.steps: dict[frozenset[int], tuple[int, str, ref[Tensor]]] = {}
        """For each set of parameters that this thread has stepped, in order: the next node's age, the name, and one
        of the parameters. Once that is gone, the ids may be another network's."""


_THREAD = _Thread()


def note_step(name: str, parameters: Sequence[Tensor]) -> None:
    if not parameters:
        return
    order, moved = _THREAD.steps, frozenset(map(id, parameters))
    if order.pop(moved, None) is None and len(order) >= _STEPS_REMEMBERED:
        del order[next(iter(order))]
    order[moved] = nodes.now(), name, ref(parameters[0])


def steps_since(age: int) -> list[tuple[str, frozenset[int], int]]:
    """This thread's steps after it made the node of this age: whose, of which parameters, and at what age."""
    found = []
    for moved, (moved_at, name, witness) in reversed(_THREAD.steps.items()):
        if moved_at <= age:
            break
        if witness() is not None:
            found.append((name, moved, moved_at))
    return found


def parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    """An optimizer's parameters by id. Tensors hash slowly."""
    return {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
