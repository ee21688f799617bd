"""A close look at one run, for what running several times changes. It is slow, so only the first few get one."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from safetrain._errors import SplitWarning
from safetrain._memory import trees
from safetrain._memory.networks import Strangers
from safetrain._memory.rebuilt import Rebuilt
from safetrain._memory.snapshot import Scope
from safetrain._patch import Patch
from safetrain._threads import Inherited

if TYPE_CHECKING:
    from safetrain._memory.history import History

_IN_A_ROW = 16  # a lazy regulariser adds its term once in so many batches

_LOOK: Inherited[Look | None] = Inherited(None)


class Looks:
    """Which of a guard's runs have had a look."""

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()
        self._phases: set[Hashable] = set()

    def due(self, moved: Sequence[Sequence[Tensor]], fraction: float) -> bool:
        return self.counts[_kind(moved, fraction)] < (_IN_A_ROW if any(moved) else 1)

    def meet(self, phase: Hashable) -> None:
        """A phase of a new shape, as when a loss is no longer None, is worth looking at again."""
        if phase not in self._phases:
            self._phases.add(phase)
            self.counts.clear()


def _kind(moved: Sequence[Sequence[Tensor]], fraction: float) -> Hashable:
    return fraction == 1, *map(bool, moved)


class Look:
    def __init__(
        self, history: History, scope: Scope, moved: Sequence[Sequence[Tensor]], fraction: float
    ) -> None:
        self._history, self._scope = history, scope
        self._kind = _kind(moved, fraction)
        self._lasting = self._ahead = False
        self._strangers = Strangers(scope)
        self.rebuilt = Rebuilt(moved)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        silence = self._history.together.silenced(lambda: self._ahead)
        # Compiled code would be traced again with this mode in it.
        with _LOOK.holding(self), torch.compiler.set_stance("force_eager"), _CALLS, silence, self.rebuilt:
            yield

    def call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._strangers.meet(layer)
        result = _CALLS.original(layer, *args, **kwargs)
        if isinstance(layer, torch.jit.ScriptModule):  # its calls can't be seen
            self.rebuilt.derive(result, (args, kwargs, [*layer.parameters()]))
        return result

    def _state(self) -> list[Tensor]:
        states = [thing.state_dict() for thing in self._scope.state if not isinstance(thing, torch.Generator)]
        return trees.tensors((self._scope.buffers(), states))

    def enter(self, segment: int) -> None:
        self._lasting = False
        self.rebuilt.reach(segment, self._state())

    def outrun(self, parameters: Iterable[int]) -> None:
        """The run goes on before these have stepped, since other pieces are still to come."""
        self._ahead = True
        self.rebuilt.outrun(parameters)

    def keeps(self, value: object) -> None:
        """This outlives the run, unless the segment that it is in is only being passed over."""
        self._lasting = self._lasting or self.rebuilt.affects(value)

    def weigh(self, losses: Sequence[Tensor]) -> None:
        if self.rebuilt.affects(losses):
            self._history.warn_once(
                SplitWarning,
                "rebuilt",
                f"To fit in memory, {self._history.name} was run again for a later phase, whose loss uses a value "
                "that an earlier phase's network made before it stepped. That value now comes from the new weights. To "
                "keep the result exact, give both losses to one gan_step call as tensors, or step the discriminator "
                "first.",
            )
        else:
            self.check_lasting(None)
        self.rebuilt.paused = True

    def check_lasting(self, result: object) -> None:
        if self._lasting or self.rebuilt.affects(result) or any(map(self.rebuilt.reached, self._state())):
            self._history.warn_once(
                SplitWarning,
                "lasting",
                f"To fit in memory, {self._history.name} ran several times, so a value that it returns, logs or stores "
                "after a gan_step comes from the weights on the other side of that step. The updates are as meant. "
                "Take losses from the report, put other values in a buffer, a state= object or self.log before the "
                "gan_step, and run a stepped network outside the guarded function.",
            )

    def check_strangers(self) -> None:
        if (layer := self._strangers.changed()) is not None:
            self._history.warn_once(
                SplitWarning,
                "stranger",
                f"To fit in memory, {self._history.name} ran several times. It changes the buffers or gradients of a "
                f"{type(layer).__name__} in a network that oom_guard wasn't given, so those aren't rolled back. Name "
                "every network that it runs, as in @oom_guard(G, D), or make each a submodule of the one guarded.",
            )

    def finish(self) -> None:
        """The run has gone as far as it was meant to."""
        self.check_strangers()
        self._history.shapes.stacked |= self.rebuilt.stacked
        self._history.looks.counts[self._kind] += 1


def _call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    look = _LOOK.get()
    return _CALLS.original(layer, *args, **kwargs) if look is None else look.call(layer, args, kwargs)


_CALLS = Patch(nn.Module, "__call__", _call)
