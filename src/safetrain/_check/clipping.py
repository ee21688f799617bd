"""Finds gradient clipping that doesn't limit the gradients which a step then applies."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from safetrain._check.gradients import Clip, GradientSources
from safetrain._check.recording import Recording, SeenOptimizer, here
from safetrain._check.report import Finding, Line
from safetrain._patch import Patch
from safetrain._torch.watching import unobserved

KIND = "clipping"
_FEWEST = 3  # Calls. A GradScaler skips the first steps.
# A limit above this share of the scaler's factor may have been multiplied by it, which is correct.
_SCALED = 0.01


class Clipping:
    """Sees each call of torch's two clipping functions, and what becomes of the gradients that it clipped."""

    def __init__(self, recording: Recording, sources: GradientSources) -> None:
        self._recording, self._sources = recording, sources
        self._calls: Counter[Line] = Counter()
        self._given_nothing: Counter[Line] = Counter()
        self._applied: set[Line] = set()
        self._scaled: dict[Line, tuple[Finding, bool]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        unscale = GradScaler.unscale_

        @functools.wraps(unscale)
        def unscaling(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> None:
            if scaler.is_enabled():
                parameters = [p for group in optimizer.param_groups for p in group["params"]]
                self._judge_scaled(parameters, scaler.get_scale())
            unscale(scaler, optimizer)

        with ExitStack() as stack:
            stack.enter_context(Patch(GradScaler, "unscale_", unscaling))
            for home in (torch.nn.utils, torch.nn.utils.clip_grad):
                for name, limit in ("clip_grad_norm_", "max_norm"), ("clip_grad_value_", "clip_value"):
                    stack.enter_context(Patch(home, name, self._watched(getattr(home, name), limit)))
            yield

    def _watched(self, clip: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @functools.wraps(clip)
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            result = clip(listed or parameters, *args, **kwargs)  # torch warns of some empty generators.
            limit = float(args[0] if args else kwargs[keyword])
            # An infinite limit only measures the norm, and `gan_step` sees to its own clipping.
            if math.isfinite(limit) and not sys._getframe(1).f_globals["__name__"].startswith("safetrain."):
                with unobserved():
                    self._note(Clip(here(), limit), listed, is_iterator=isinstance(parameters, Iterator))
            return result

        return watched

    def _note(self, clip: Clip, parameters: list[Tensor], *, is_iterator: bool) -> None:
        self._calls[clip.line] += 1
        self._given_nothing[clip.line] += is_iterator and not parameters
        for clips in self._sources.clips_of(parameters):
            clips.add(clip)
        # Where no step has shown yet that the gradients can be followed, as under FSDP, nothing is known.
        holders = self._recording.holding(self._recording.mask(parameters))
        if parameters and not any(seen.followed and seen.steps_with_gradients for seen in holders):
            self._calls[clip.line] -= 1

    def before_update(self, seen: SeenOptimizer) -> None:
        parameters = seen.parameters()
        self._applied.update(clip.line for clips in self._sources.clips_of(parameters) for clip in clips)
        if (scale := getattr(seen.optimizer, "grad_scale", None)) is not None:  # A fused optimizer unscales.
            self._judge_scaled(parameters, float(scale))

    def _judge_scaled(self, parameters: list[Tensor], scale: float) -> None:
        """These gradients still carry the scaler's factor, so they did when they were clipped."""
        for line, limit in set().union(*self._sources.clips_of(parameters)):
            if line not in self._scaled and scale > 1:
                network = self._recording.describe(parameters)
                message = (
                    f"The gradients of {network} are clipped while they still carry the GradScaler's factor of "
                    f"{scale:g}. So the true limit isn't {limit:g} but {limit / scale:.2g}."
                )
                fix = "Call `scaler.unscale_(optimizer)` before this line."
                self._scaled[line] = Finding.at(line, KIND, network, message, fix), limit < _SCALED * scale

    def judge(self) -> Iterator[tuple[Finding, bool]]:
        """Each finding, and whether it is sure."""
        yield from self._scaled.values()
        for line, calls in self._calls.items():
            if self._given_nothing[line] >= _FEWEST - 1:
                message = "This clips nothing: the iterator that it gets is empty. An iterator can be used only once."
                fix = "Keep the parameters in a `list(...)`, or call `parameters()` anew here."
                yield Finding.at(line, KIND, "", message, fix), True
            elif calls >= _FEWEST and line not in self._applied:
                message = "No step applies the gradients that are clipped here."
                fix = "Clip between `backward()` and `step()`, and give it the parameters of that step."
                yield Finding.at(line, KIND, "", message, fix), False
