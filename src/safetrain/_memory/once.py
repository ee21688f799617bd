"""A call of a guarded function that runs once: what it has applied, and what is put back if it fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import _trees
from safetrain._errors import UnsupportedError
from safetrain._explain.notes import annotate
from safetrain._memory.guard import Guard
from safetrain._memory.report import IN_A_STEP, OutOfMemoryError, Shortage
from safetrain._memory.state import Checkpoints, Slot, buffer_slots
from safetrain._step import piece, ranks
from safetrain._step.gradients import GradientSum
from safetrain._step.graph import Graph
from safetrain._step.report import StepReport, extend
from safetrain._threads import calling_thread
from safetrain._torch import modes, nodes, parallel
from safetrain._torch.optimizers import after_steps


class Ending:
    """A guarded call that trains ends on all ranks together, so that none waits for one that has failed."""

    def __init__(self) -> None:
        self._trains: bool | None = None

    def finish(self, team: ranks.RankGroup | None) -> None:
        """A call that didn't train may be one rank's alone, as sampling is."""
        self._trains = bool(self._trains) or team is not None
        if team is not None:
            team.agree("the end of a guarded step")
            for wrapper in team.wrappers:
                parallel.broadcast_buffers(wrapper)

    def give_up(
        self, team: ranks.RankGroup | None, networks: Iterable[nn.Module], error: BaseException, **how: bool
    ) -> None:
        """Tell the other ranks, if they are waiting in gan_step or will be."""
        if (
            team is None
            and ranks.in_a_group()
            and (torch.is_grad_enabled() if self._trains is None else self._trains)
        ):
            with contextlib.suppress(UnsupportedError):
                team = ranks.group_for({id(p): p for network in networks for p in network.parameters()})
        if team is not None:
            team.give_up(error, **how)


def size_of(arguments: object) -> int:
    return sum(t.nbytes for t in _trees.tensors(arguments) if t.layout is torch.strided and not t.is_nested)


def without_spent_graphs(result: Any) -> Any:
    """A graph that a backward pass has been through can't be used again, and would only hold memory."""
    if result is None or type(result) is StepReport:
        return result
    return _trees.map_tensors(lambda tensor: tensor.detach() if _is_spent(tensor) else tensor, result)


def _is_spent(tensor: Tensor) -> bool:
    """Whether every way back from it ends at a node that has been freed."""
    if tensor.retains_grad:  # The caller wants its `.grad`.
        return False
    todo, seen = [tensor.grad_fn], set()
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            if type(node) is nodes.Leaf:
                return False
            if not nodes.is_freed(node):
                todo += [child for child, _ in node.next_functions]
    return bool(seen)


def attach_report(error: BaseException, applied: StepReport, *, was_stepping: bool) -> None:
    """gan_step's own report has only its call's phases. It does know of a step that was cut short."""
    own = getattr(error, "report", None)
    if own is None or isinstance(own, StepReport):
        if own is not None and was_stepping:
            applied.stepped += tuple(name for name in own.stepped if name not in applied.stepped)
        with contextlib.suppress(AttributeError):
            error.report = applied  # type: ignore[attr-defined]


def what_was_applied(report: StepReport, own_steps: int, *, was_stepping: bool) -> str:
    if was_stepping:
        return IN_A_STEP
    done = [f"the update of {name!r}" for name in report.stepped]
    if own_steps:
        done.append(f"{own_steps} call{'s' if own_steps > 1 else ''} of optimizer.step()")
    return f"It had applied {' and '.join(done)}." if done else "No update was applied."


class Calls:
    """The calls of one guarded function."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._ending = guard, Ending()
        self._slots: list[Slot] | None = None
        self._steps_itself = False

    def run(
        self, task: Callable[[], Any], arguments: object, networks: Sequence[nn.Module], state: Sequence[Any]
    ) -> Any:
        guard, size = self._guard, size_of(arguments)
        guard.plans.begin(size)
        is_watched = guard.should_watch(size)
        if is_watched or self._slots is None:
            self._slots = buffer_slots(networks)
        with guard.measuring(size) if is_watched else guard.unwatched():
            call = Once(Checkpoints(self._slots, state) if self._slots or state else None)
            # An outer guard's phases are its own.
            own = piece.current.holding(call) if piece.current.get() is None else contextlib.nullcontext()
            try:
                with (
                    guard.explaining(
                        lambda shortage: self._error(shortage, call, arguments, networks, is_watched)
                    ),
                    own,
                    after_steps(call.after_step),
                ):
                    result = task()
            except BaseException as error:
                self._abandon(call, networks, error)
                raise
            self._steps_itself |= bool(call.own_steps)
            with guard.watching() if call.team is not None else contextlib.nullcontext():
                self._ending.finish(call.team)
        guard.plans.history.succeed()
        return without_spent_graphs(result)

    def _abandon(self, call: Once, networks: Sequence[nn.Module], error: BaseException) -> None:
        try:
            # The device may be beyond use, and `error` says why.
            with contextlib.suppress(RuntimeError, MemoryError):
                if call.checkpoints is not None:
                    call.checkpoints.restore()
            attach_report(error, call.applied, was_stepping=call.is_stepping)
            if isinstance(error, Exception) and not isinstance(error, OutOfMemoryError):
                annotate(error)
        finally:
            if not self._steps_itself:
                self._ending.give_up(call.team, networks, error, stepping=call.is_stepping)

    def _error(
        self,
        shortage: Shortage,
        call: Once,
        arguments: object,
        networks: Sequence[nn.Module],
        was_watched: bool,
    ) -> OutOfMemoryError:
        guard, reporter = self._guard, self._guard.reporter
        why = reporter.nothing_left()
        if not was_watched and guard.mode.failure is None:
            why = "This call wasn't watched, since earlier ones had left ample room. Later ones will be."
            guard.watch_always()
        was_stepping = call.is_stepping or guard.mode.parking.stepping is not None
        applied = what_was_applied(call.applied, call.own_steps, was_stepping=was_stepping)
        named = [(name, each) for name, each in shortage.networks if not networks or each in networks]
        ways = ways_to_adapt(arguments, named, steps_itself=self._steps_itself or bool(call.own_steps))
        return reporter.error(
            shortage, f"{reporter.head(shortage)}. {why} {applied}", guard.ways(list(ways.values()))
        )


def ways_to_adapt(
    arguments: object, networks: Iterable[tuple[str, nn.Module]], *, steps_itself: bool
) -> dict[str, str]:
    """By rung, what to type, and what that would change in this step."""
    tensors = [tensor for tensor in _trees.tensors(arguments) if tensor.dim()]
    if not tensors:
        return {"split": "pass the batch in as tensors, with min_batch=1, so that it can be split"}
    ways = {}
    if len(tensors[0]) > 1:
        norms = [name for name, network in networks if any(map(takes_batch_statistics, network.modules()))]
        if steps_itself:
            effect = (
                "Since the function calls optimizer.step() itself, each piece is a step on a smaller batch"
            )
        elif norms:
            effect = f"The BatchNorm in {' and '.join(norms)} then sees one piece at a time, which changes the result"
        else:
            effect = "The result is the same unless samples are mixed, as rehearse() can show"
        ways["split"] = f"pass min_batch=1 to run the {len(tensors[0])} samples in pieces. {effect}"
    if sides := [
        min(tensor.shape[-2:]) for tensor in tensors if tensor.dim() >= 4 and min(tensor.shape[-2:]) > 1
    ]:
        if torch.is_grad_enabled():
            ways["resolution"] = (
                f"pass min_resolution={max(sides) // 2} to train on random crops, and not on whole images"
            )
        else:
            ways["tile"] = (
                "add 'tile' to rungs to run it on overlapping parts of the image, if it returns images"
            )
    return ways


def takes_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) and (
        layer.training or layer.running_mean is None
    )


class Once:
    """gan_step sees this as a `Piece`, which is the whole batch."""

    share, last = 1.0, True

    def __init__(self, checkpoints: Checkpoints | None) -> None:
        self.checkpoints, self.tally = checkpoints, GradientSum()
        self.applied = StepReport()
        self.team: ranks.RankGroup | None = None
        self.is_stepping = False
        self.own_steps = 0
        self._thread = calling_thread()

    def begin(self, team: ranks.RankGroup | None, names: Sequence[str] = ()) -> StepReport | None:
        self.team, self.tally = team or self.team, GradientSum()
        return None

    def weigh(self, losses: Iterable[tuple[str, Graph]]) -> None:
        pass

    def next_term(self) -> None:
        pass

    def before_step(self, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        pass

    def commit(self) -> None:
        self.is_stepping = True

    def skip(self) -> None:
        if self.checkpoints is not None:
            self.checkpoints.after_skip()

    def end(self, report: StepReport, moved: Sequence[Tensor] = ()) -> None:
        self.is_stepping, self.tally = False, GradientSum()
        extend(self.applied, report)
        if self.checkpoints is not None and report.losses:
            self.checkpoints.renew()

    @modes.uncompiled
    def after_step(self, *_: object) -> None:
        if not self.is_stepping and calling_thread() == self._thread:
            self.own_steps += 1
            if self.checkpoints is not None:
                self.checkpoints.renew()
