"""Puts the watchers in place, decides when enough has been seen, and gathers the verdict.

While the script runs, `forward` tags each graph, `backward` reads the tags and notes whose gradients a pass fills, and
`gradients` notes which passes each step applies. All of that goes into one `Recording`. When the run has ended, the
rules in `rivals`, `losses`, `constants`, `unused`, `clipping` and `optimizers` read it.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safetrain._check import constants, optimizers, rivals, unused
from safetrain._check.backward import BackwardWatcher
from safetrain._check.clipping import Clipping
from safetrain._check.forward import CallWatcher, ForwardWatcher
from safetrain._check.gradients import GradientSources
from safetrain._check.losses import LossRules
from safetrain._check.names import variables
from safetrain._check.ranks import RankComparison
from safetrain._check.recording import Recording, SeenOptimizer, here, union
from safetrain._check.report import Crash, Ending, Finding, Report, Words
from safetrain._errors import DeviceError, SafeTrainError, SafeTrainWarning, SplitWarning, UsageError
from safetrain._guards import mode_rules, pending
from safetrain._guards.base import watching
from safetrain._patch import Patch
from safetrain._threads import EngineCall, calling_thread, frames, intercepting_engine
from safetrain._torch.watching import compiling_off, unobserved, warnings_at_their_lines
from safetrain._warn import is_library, overhearing

_FEWEST_STEPS = 3  # Of every optimizer. The second shows a gradient that is reused, and the third a habit.
_PATIENCE = 6  # Times the steps asked for. WGAN starts with 100 critic steps to the generator's one.
_MOST_PASSES = 1000  # With no step between them.
_ACTIVE: list[TrainingObserver] = []
_OTHER_PROCESSES = (
    "{} trains in other processes, which check can't see, so it was stopped. Run it on one device, "
    "or start each rank under check: `torchrun --nproc-per-node 2 -m safetrain check train.py`."
)


class TrainingObserver:
    """`stop` ends the script, by raising. `outside` is the innermost frame that isn't the script's."""

    def __init__(
        self,
        steps: int,
        wait: float,
        stop: Callable[[str, Ending], None],
        outside: FrameType | None,
        words: Words,
    ) -> None:
        self._steps, self._wait, self._stop = steps, wait, stop
        self._recording = recording = Recording(outside, words)
        self._sources = GradientSources(recording)
        self._losses = LossRules(recording)
        self._calls = CallWatcher(recording, self._losses, self._guard_finding)
        self._forward = ForwardWatcher(recording, self._calls, self._losses)
        self._backward = BackwardWatcher(recording, self._sources, self._calls, self._losses)
        self._kept = unused.KeptGraphs(recording, self._forward.alive)
        self._clipping = Clipping(recording, self._sources)
        self._ranks = RankComparison(recording, min(steps, _FEWEST_STEPS))
        self._schedulers: list[optimizers.SeenScheduler] = []
        self._previous: SeenOptimizer | None = None
        # The optimizer whose step ends the iteration in which the count was reached.
        self._closing: SeenOptimizer | None = None
        self._deadline: float | None = None
        self._is_done = False
        self.stepping: set[int] = set()
        """The threads that have called an optimizer's step."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        if _ACTIVE:
            raise UsageError(
                "a check is already running. Use `safetrain check` or one `with safetrain.check():`."
            )
        with ExitStack() as stack:
            _ACTIVE.append(self)
            stack.callback(_ACTIVE.clear)
            stack.callback(pending.tidy)
            # Compiled code shows neither its modules nor its graph, and compiling outlasts the whole check.
            stack.enter_context(compiling_off(self._compiled))
            stack.enter_context(warnings_at_their_lines())
            stack.enter_context(register_module_forward_pre_hook(self._forward.before))
            stack.enter_context(register_module_forward_hook(self._forward.after, always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(intercepting_engine(self._differentiate))
            stack.enter_context(_followed_by(Optimizer, "__init__", self._built))
            stack.enter_context(_followed_by(LRScheduler, "__init__", self._scheduled))
            stack.enter_context(_followed_by(ReduceLROnPlateau, "__init__", self._scheduled))
            stack.enter_context(_followed_by(nn.Module, "load_state_dict", self._loaded))
            stack.enter_context(self._clipping.installed())
            stack.enter_context(overhearing(self._warned))
            homes: list[Any] = [torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]]
            for home in homes:
                stack.enter_context(Patch(home, "start_processes", self._spawning))
            yield

    def on_this_thread(self) -> AbstractContextManager[None]:
        """The part of the watching that torch keeps for each thread."""
        return watching(self._calls)

    def adopt(self, frame: FrameType) -> None:
        """Take in what was built before the watching began. Other cells' networks have no part in this training."""
        recording, used = self._recording, _names_used(frame)
        recording.learn_names(again=True)
        for path, value in variables([frame]):
            is_named = path.replace("[", ".").partition(".")[0] in used
            if issubclass(type(value), Optimizer) and "param_groups" in vars(value):
                recording.seen(value).is_unrelated = not is_named  # type: ignore[arg-type]
            elif issubclass(type(value), LRScheduler):
                self._scheduled(value)
            elif issubclass(type(value), nn.Module) and not is_named:
                recording.unrelated.add(id(value))

    def _built(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self._recording.seen(optimizer)

    def _scheduled(self, scheduler: Any, *_: Any, **__: Any) -> None:
        self._schedulers.append(
            optimizers.SeenScheduler(scheduler, here(), getattr(scheduler, "last_epoch", None))
        )

    def _loaded(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self._recording.loaded.update(map(id, module.parameters()))

    def _compiled(self) -> None:
        if not self._forward.has_compiled:
            self._forward.has_compiled = True
            message = "check turned `torch.compile` off to watch, so errors of compiled code weren't seen."
            self._recording.notes["compile"] = Finding.at(here(), "altered", "", message)

    def _warned(self, category: type[SafeTrainWarning], message: str) -> None:
        """The script's own `gan_step` has found something, so the run isn't clean."""
        # A SplitWarning only says what oom_guard does.
        is_fault = not (issubclass(category, SplitWarning) or _is_silenced_by_name(category, message))
        table = self._recording.findings if is_fault else self._recording.notes
        table.setdefault(message, Finding.at(here(), category.__name__, "", message))

    def _spawning(self, *_: Any, **__: Any) -> None:
        self._stop(_OTHER_PROCESSES.format(self._recording.words.subject), Ending.BROKEN)

    def _guard_finding(self, error: SafeTrainError) -> None:
        kind = "device" if isinstance(error, DeviceError) else "range"
        self._recording.findings.setdefault(
            (kind, here()), Finding.at(here(), kind, "", error.problem, error.fix)
        )

    def _differentiate(self, call: EngineCall) -> Any:
        if self._is_done:
            self._finish()
        if self._backward.passes_since_step >= _MOST_PASSES:
            self._stop(
                f"Stopped after {_MOST_PASSES} backward passes with no step between them.", Ending.STOPPED
            )
        return self._backward(call)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        recording = self._recording
        seen = recording.seen(optimizer)
        if _is_nested_step():
            seen.is_wrapped = seen.stepped is None
            return None
        if self._is_done or (seen.steps >= self._steps and self._has_seen_enough()):
            self._finish()
        seen.stepped, seen.is_wrapped, seen.is_unrelated = here(), False, False
        self.stepping.add(calling_thread())

        def judge() -> None:
            with unobserved():
                recording.read_optimizers()
                recording.learn_names(again=seen.steps == 0)
                self._sources.before_update(seen)
                self._clipping.before_update(seen)
                if seen.steps <= self._steps:
                    self._ranks.before_update(seen)
            self._calls.stepping_thread = threading.get_ident()

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            judge()
            return None

        def judged() -> Any:  # The closure makes the gradients, as it does under Lightning.
            self._calls.stepping_thread = None
            loss = closure()
            judge()
            return loss

        return (
            ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})
        )

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_nested_step():
            return
        recording, self._calls.stepping_thread = self._recording, None
        seen = recording.seen(optimizer)
        with unobserved():
            self._sources.after_update(seen)
            self._kept.after_step()
        if not seen.steps:
            seen.first_tick = recording.tick
        seen.last_tick = recording.tick
        recording.tick += 1
        seen.steps += 1
        self._backward.passes_since_step = 0
        for other in recording.optimizers.values():
            # The two references are the recording's and this call's.
            other.is_discarded = other.is_discarded or sys.getrefcount(other.optimizer) <= 2
        if seen.steps >= self._steps and self._deadline is None:
            self._closing, self._deadline = self._previous, time.monotonic() + self._wait
            recording.learn_names(again=True)
        self._previous = seen
        if (self._closing is seen or self._is_late()) and self._has_seen_enough():
            self._finish()

    def _is_late(self) -> bool:
        """Whether the wait is over. The iteration in which the count was reached is always finished."""
        has_gone_on = self._recording.most_steps() > self._steps
        return has_gone_on and self._deadline is not None and time.monotonic() >= self._deadline

    def _has_seen_enough(self) -> bool:
        """The busiest optimizer has taken its steps. Wait for the rest of the training, but not for ever."""
        recording = self._recording
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return True
        fewest = min(self._steps, _FEWEST_STEPS)
        is_long = recording.most_steps() >= self._steps * _PATIENCE
        for seen in recording.optimizers.values():
            is_awaited = seen.steps < fewest and not seen.is_discarded and seen.is_expected()
            if is_awaited and not (is_long and optimizers.wastes_a_loss(recording, seen)):
                return False
        with unobserved():
            if next(optimizers.untrained_networks(recording), None) is not None:
                return False
        if is_long:
            return True
        # A discriminator's loss may have a factor of zero for the first steps.
        if any(
            seen.steps and seen.followed and seen.zero_from is None and seen.steps_with_gradients < fewest
            for seen in recording.optimizers.values()
            if not seen.is_discarded
        ):
            return False
        # After 20 steps of D and then 20 of G, only D's next step shows what becomes of G's gradient in D.
        stepping = union(
            seen.mask for seen in recording.optimizers.values() if seen.steps and not seen.is_discarded
        )
        for passes in recording.by_kind():
            settled = union(record.applied | record.cleared | record.zero for record in passes)
            if passes[0].filled & stepping & ~settled:
                return False
        return True

    def _finish(self) -> None:
        if not self._is_done and torch.distributed.is_available() and torch.distributed.is_initialized():
            atexit.register(_end_other_ranks)
        self._is_done = True
        is_late = self._deadline is not None and time.monotonic() >= self._deadline and self._wait > 0
        when = f"a wait of {self._wait:g} s for the rest of its training" if is_late else "its first steps"
        self._stop(f"{self._recording.words.subject} was stopped after {when}.", Ending.STOPPED)

    def crashed(self, error: BaseException) -> None:
        walked = traceback.walk_tb(error.__traceback__)
        self._recording.names.learn(frame for frame, _ in walked if not is_library(frame))

    def report(
        self, text: str, ending: Ending, crash: Crash | None = None, *, is_known: bool = False
    ) -> Report:
        recording = self._recording
        with unobserved():
            verdict = self._verdict(ending)
            steps: Counter[str] = Counter()
            for seen in recording.optimizers.values():
                if seen.steps:
                    steps[recording.label(seen)] += seen.steps
        once = {(f.file, f.line, f.kind, f.network): f for f in reversed(verdict.findings)}
        findings, notes = [once[key] for key in sorted(once)], [*verdict.notes, *verdict.unseen]
        return Report.of(
            text, ending, dict(steps), findings, notes, crash, is_known=is_known, saw_all=not verdict.unseen
        )

    def _verdict(self, ending: Ending) -> optimizers.Verdict:
        recording, backward = self._recording, self._backward
        recording.read_optimizers()
        self._sources.note_changes()
        # What never happened is judged only if the script had its chance.
        is_complete, has_ended = ending is not Ending.BROKEN, ending is Ending.FINISHED
        verdict = optimizers.Verdict()
        if is_complete:
            is_over = has_ended or backward.passes_since_step >= _MOST_PASSES
            is_long = recording.most_steps() >= self._steps * _PATIENCE
            verdict = optimizers.judge(recording, is_over=is_over, is_long=is_long)
        verdict.findings[:0] = [*recording.findings.values(), *unused.stale_graphs(recording)]
        cut_terms = list(constants.dead_terms(recording))
        verdict.findings += [*rivals.findings(recording), *self._kept.findings(), *cut_terms]
        # A term that is detached also looks forgotten, and the advice to add it to the loss would be wrong.
        finds_forgotten = is_complete and not cut_terms
        if finds_forgotten and self._previous is not None:
            verdict.findings += unused.unused_penalties(backward.penalties, backward.penalties_used)
        verdict.notes[:0] = recording.notes.values()
        judged = [
            *self._losses.judge(backward.penalties_used, finds_forgotten=finds_forgotten),
            *self._ranks.judge(),
            *self._clipping.judge(),
        ]
        for finding, is_sure in judged:
            (verdict.findings if is_sure else verdict.notes).append(finding)
        if not is_complete or self._previous is None:
            return verdict
        return self._judge_omissions(verdict, self._previous, has_ended=has_ended)

    def _judge_omissions(
        self, verdict: optimizers.Verdict, last: SeenOptimizer, *, has_ended: bool
    ) -> optimizers.Verdict:
        """For a run that has trained, and wasn't cut short. `last` is the optimizer that stepped last."""
        recording = self._recording
        verdict.findings += unused.dead_terms(recording, verdict.explained)
        fewest_steps = 1 if has_ended else min(self._steps, _FEWEST_STEPS - 1)
        optimizers.judge_idle(recording, verdict, fewest_steps=fewest_steps)
        optimizers.judge_stopped_weights(recording, verdict)
        last_line = last.stepped or last.built
        optimizers.judge_untrained(recording, verdict, last_line, has_ended=has_ended)
        optimizers.judge_schedulers(recording, verdict, self._schedulers)
        if not has_ended and self._missed_validation():
            message = "check saw no validation. One may leave a network in eval mode."
            fix = f"To see one, use a few samples, or raise {recording.words.steps}."
            verdict.notes.append(Finding.at(last_line, "no-validation", "", message, fix))
        return verdict

    def _missed_validation(self) -> bool:
        """Whether some layer depends on the mode, and training wasn't seen to go on after a validation."""
        recording, evaluated_at = self._recording, self._forward.evaluated_at
        if evaluated_at is not None and evaluated_at < recording.tick:
            return False
        trained = (ran.module for ran in recording.modules.values() if ran.in_train_mode)
        return any(mode_rules.depends_on_mode(part) for module in trained for part in module.modules())


def _names_used(frame: FrameType) -> set[str]:
    """The variables that a frame's code names, also through the notebook's functions that it names."""
    names: set[str] = set()
    codes = [frame.f_code]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars} - names:
            names.add(name)
            if (
                type(function := frame.f_globals.get(name)) is FunctionType
                and function.__globals__ is frame.f_globals
            ):
                codes.append(function.__code__)
    return names


def _end_other_ranks() -> None:
    """Lightning starts the other ranks from this one. Unwatched, they would wait for it until a timeout."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get("LOCAL_RANK") != os.environ.get("LOCAL_RANK"):
                child.kill()


def _is_silenced_by_name(category: type[SafeTrainWarning], message: str) -> bool:
    """A filter for one of our classes says that the script means it. One for all warnings doesn't."""
    actions = (
        action
        for action, text, kind, *_ in warnings.filters
        if isinstance(kind, type)
        and issubclass(kind, SafeTrainWarning)
        and issubclass(category, kind)
        and (not text or text.match(message))
    )
    return next(actions, None) == "ignore"


def _is_nested_step() -> bool:
    """From a step hook: whether a wrapping optimizer, or a subclass through `super()`, made this call."""
    wrapper = sys._getframe(2)
    return any(frame.f_code is wrapper.f_code and frame is not wrapper for frame in frames())


def _followed_by(home: Any, name: str, action: Callable[..., None]) -> Patch:
    """A patch that calls `action` with the same arguments after each call of a method."""
    original = getattr(home, name)

    @functools.wraps(original)  # Lightning and others read the signatures.
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    return Patch(home, name, followed)
