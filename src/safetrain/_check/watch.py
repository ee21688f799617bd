"""Puts the watchers in place, counts the steps, and gathers the verdict."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safetrain._check import optimizers, rivals, unused
from safetrain._check.backward import BackwardWatcher
from safetrain._check.forward import CallWatcher, ForwardWatcher
from safetrain._check.gradients import GradientSources
from safetrain._check.recording import Recording, SeenOptimizer, here
from safetrain._check.report import Finding
from safetrain._check.unused import KeptGraphs
from safetrain._errors import (
    ChainedGeneratorWarning,
    DeadTermWarning,
    DeviceError,
    LeftoverGradientWarning,
    NonFiniteWarning,
    SafeTrainError,
    SafeTrainWarning,
    SharedParameterWarning,
)
from safetrain._guards import mode_rules
from safetrain._guards.base import watching
from safetrain._patch import Patch
from safetrain._threads import calling_thread, frames
from safetrain._torch.watching import EngineCall, intercepting_engine, unobserved
from safetrain._warn import overhearing

_PATIENCE = 6  # Times the steps asked for. WGAN starts with 100 critic steps to the generator's one.
_MOST_PASSES = 1000  # With no step between them.
# safetrain's other warnings announce what oom_guard does.
_FAULTS = (
    ChainedGeneratorWarning,
    DeadTermWarning,
    LeftoverGradientWarning,
    NonFiniteWarning,
    SharedParameterWarning,
)
_OTHER_PROCESSES = (
    "The script trains in other processes, which check can't see, so it was stopped. Run it on one device, "
    "or start each rank under check: `torchrun --nproc-per-node 2 -m safetrain check train.py`."
)


class Watch:
    """`stop(ending, complete)` ends the script, by raising."""

    def __init__(self, steps: int, stop: Callable[[str, bool], None]) -> None:
        self._steps, self._stop = steps, stop
        self._recording = recording = Recording()
        self._sources = GradientSources(recording)
        self._calls = CallWatcher(self._guard_finding)
        self._forward = ForwardWatcher(recording, self._calls)
        self._backward = BackwardWatcher(recording, self._sources, self._calls)
        self._kept = KeptGraphs(recording, self._forward.alive)
        self._previous: SeenOptimizer | None = None
        self._closing: SeenOptimizer | None = (
            None  # Whose step ends the iteration in which the count was reached.
        )
        self._done = False
        self.stepping: set[int] = set()
        """The threads that have called an optimizer's step."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(mode_rules.tidy)
            # Compiled code shows neither its modules nor its graph, and compiling outlasts the whole check.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            stack.enter_context(register_module_forward_pre_hook(self._forward.before))
            stack.enter_context(register_module_forward_hook(self._forward.after, always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(intercepting_engine(self._differentiate))
            stack.enter_context(_followed_by(Optimizer, "__init__", self._built))
            stack.enter_context(_followed_by(nn.Module, "load_state_dict", self._loaded))
            stack.enter_context(overhearing(self._warned))
            homes: list[Any] = [torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]]
            for home in homes:
                stack.enter_context(Patch(home, "start_processes", self._spawning))
            yield

    def on_this_thread(self) -> AbstractContextManager[None]:
        """The part of the watching that torch keeps for each thread."""
        return watching(self._calls)

    def _built(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self._recording.owner(optimizer)

    def _loaded(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self._recording.loaded.update(map(id, module.parameters()))

    def _warned(self, category: type[SafeTrainWarning], message: str) -> None:
        """The script's own `gan_step` has found something, so the run isn't clean."""
        is_fault = issubclass(category, _FAULTS) and not _is_silenced_by_name(category, message)
        table = self._recording.findings if is_fault else self._recording.notes
        table.setdefault(message, Finding.at(here(), category.__name__, "", message))

    def _spawning(self, *_: Any, **__: Any) -> None:
        self._stop(_OTHER_PROCESSES, False)

    def _guard_finding(self, error: SafeTrainError) -> None:
        kind = "device" if isinstance(error, DeviceError) else "range"
        finding = Finding.at(here(), kind, "", error.problem, error.fix)
        self._recording.findings.setdefault((kind, here()), finding)

    def _differentiate(self, call: EngineCall) -> Any:
        if self._done:
            self._finish()
        if self._backward.passes_since_step >= _MOST_PASSES:
            self._stop(f"Stopped after {_MOST_PASSES} backward passes with no step between them.", True)
        return self._backward(call)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        recording = self._recording
        owner = recording.owner(optimizer)
        if _is_nested_step():
            owner.wrapped = True
            return None
        if self._done or (owner.steps >= self._steps and self._has_seen_enough()):
            self._finish()
        owner.stepped = here()
        self.stepping.add(calling_thread())

        def judge() -> None:
            with unobserved():
                recording.read_optimizers()
                recording.learn_names(again=owner.steps == 0)
                self._sources.before_update(owner)

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            judge()
            return None

        def judged() -> Any:  # The closure makes the gradients, as it does under Lightning.
            loss = closure()
            judge()
            return loss

        return (
            ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})
        )

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_nested_step():
            return
        owner = self._recording.owner(optimizer)
        with unobserved():
            self._sources.after_update(owner)
            self._kept.look()
        self._recording.tick += 1
        self._backward.passes_since_step = 0
        owner.steps += 1
        if owner.steps >= self._steps and self._closing is None:
            self._closing = self._previous
        self._previous = owner
        if self._closing is owner and self._has_seen_enough():
            self._finish()

    def _has_seen_enough(self) -> bool:
        return self._recording.most_steps() >= self._steps * _PATIENCE or not optimizers.waiting(
            self._recording
        )

    def _finish(self) -> None:
        if not self._done and torch.distributed.is_available() and torch.distributed.is_initialized():
            atexit.register(_end_other_ranks)
        self._done = True
        self._stop("The script was stopped after its first steps.", True)

    def crashed(self, error: BaseException) -> None:
        self._recording.names.learn(
            frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_users(frame)
        )

    def verdict(self, complete: bool) -> tuple[dict[str, int], list[Finding], list[Finding]]:
        """The steps by optimizer, the faults and the notes. What never happened is judged only if `complete`."""
        recording = self._recording
        with unobserved():
            recording.read_optimizers()
            found = [*recording.findings.values(), *rivals.stale_graphs(recording), *rivals.leaks(recording)]
            found += [*rivals.added_rivals(recording), *self._kept.findings()]
            self._sources.note_changes()
            covered = optimizers.judge(recording) if complete else optimizers.Coverage()
            if complete and recording.tick:
                found += unused.dead_terms(recording, covered.explained)
                found += unused.unused_penalties(self._backward.penalties, self._backward.penalties_used)
                optimizers.judge_idle(
                    recording, covered, has_dead_term=any(f.kind == unused.KIND for f in found)
                )
            steps: dict[str, int] = {}
            for owner in recording.owners.values():
                if owner.steps:
                    label = recording.label(owner)
                    steps[label] = steps.get(label, 0) + owner.steps
        once = {(f.file, f.line, f.kind, f.network): f for f in reversed(found + covered.findings)}
        return steps, [once[key] for key in sorted(once)], [*recording.notes.values(), *covered.notes]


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


def _is_users(frame: Any) -> bool:
    return not str(frame.f_globals.get("__name__")).startswith(("safetrain.", "torch.", "runpy"))


def _is_nested_step() -> bool:
    """From a step hook: whether a wrapping optimizer, or a subclass through `super()`, made this call."""
    wrapper = sys._getframe(2)
    return any(frame.f_code is wrapper.f_code and frame is not wrapper for frame in frames())


def _followed_by(home: Any, name: str, action: Callable[..., None]) -> Patch:
    original = getattr(home, name)

    @functools.wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    return Patch(home, name, followed)
