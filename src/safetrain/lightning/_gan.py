"""GANStep: `gan_step` on the losses that `training_step` returns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safetrain._errors import UsageError
from safetrain._oom_guard import Guarded
from safetrain._step.gan_step import gan_step
from safetrain._step.report import StepReport
from safetrain._step.state import fits
from safetrain._step.updates import ClipNorm, NonFinite, read_options
from safetrain._torch import lightning as internals
from safetrain._torch import parallel
from safetrain.lightning._base import FORMAT, TRAINING, Layer, Step, current, listed
from safetrain.lightning._oom import OOMGuard

Indices = int | Sequence[int]

_SHAPE = "Write GANStep(G=0, D=1): each loss's name, and its optimizers' places in configure_optimizers."


class GANStep(Layer):
    """Apply the losses that `training_step` returns by name, such as `{"G": g_loss, "D": d_loss}`.

    Each is a tensor, a callable, a mapping of named terms or None, as in `gan_step`; one that is left out counts as
    None. The callback turns on manual optimization, advances `global_step` once for each batch that steps,
    steps the schedulers and logs.

    Example:
        With `configure_optimizers` returning `[opt_g, opt_d]`::

            def training_step(self, real):
                fake = self.G(torch.randn(len(real), 64, device=self.device))
                return {
                    "D": softplus(-self.D(real)).mean() + softplus(self.D(fake)).mean(),
                    "G": lambda: softplus(-self.D(fake)).mean(),
                }

            Trainer(callbacks=[GANStep(G=0, D=1)]).fit(model, loader)

    Args:
        updates: For each name, the index or indices of its optimizers. Or give them by keyword.
        accumulate: Step an optimizer on the mean of this many losses.
        clip_norm: The largest 2-norm of an update's gradient: a number, "auto" for spikes, or a mapping by name.
        nonfinite: On a NaN or infinity, "skip" the phase with a warning, "raise", or "ignore" it unchecked.
    """

    _depth = 4
    _steps = (TRAINING,)

    def __init__(
        self,
        updates: Mapping[str, Indices] | None = None,
        *,
        accumulate: int = 1,
        clip_norm: ClipNorm = None,
        nonfinite: NonFinite = "skip",
        **named: Indices,
    ) -> None:
        super().__init__()
        self._updates = _read(updates, named)
        read_options(list(self._updates), accumulate, clip_norm, nonfinite)
        self._options: dict[str, Any] = {
            "accumulate": accumulate,
            "clip_norm": clip_norm,
            "nonfinite": nonfinite,
        }
        self.report = StepReport()
        """What the latest batch did."""
        self._stepped: set[int] = set()  # the optimizers that the latest batch stepped
        self._counts: Counter[int] = Counter()
        self._skips: Counter[str] = Counter()
        self._broadcasts = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        guarded = any(isinstance(callback, OOMGuard) for callback in trainer.callbacks)
        _check_trainer(trainer, pl_module)
        self._broadcasts = not guarded  # the guard does that itself
        self._counts.clear()

        def steps_after(optimizer: Any) -> int | None:
            index = trainer.optimizers.index(optimizer)
            return self._counts[index] if index in self._stepped else None

        self._undo.enter_context(internals.optimizing(pl_module, automatic=False))
        self._undo.enter_context(internals.scheduling(trainer, steps_after))
        self._undo.enter_context(internals.logging_by_step(trainer, lambda: bool(self._stepped)))
        self._undo.enter_context(internals.checkpointing_by_step(trainer))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        count = len(trainer.optimizers)
        for name, indices in self._updates.items():
            if max(indices) >= count:
                raise UsageError(
                    f"GANStep gives {name!r} optimizer {max(indices)}, but configure_optimizers returned {count}, "
                    "which count from 0."
                )
        if idle := set(range(count)).difference(*self._updates.values()):
            raise UsageError(
                f"No update of GANStep lists optimizer {min(idle)} of configure_optimizers, so it would never step. "
                f"Add name={min(idle)}, or list it beside another: G=[0, {min(idle)}]."
            )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._stepped, self.report = set(), StepReport()  # the module may yet skip this batch

    def _around(self, trainer: Any, name: str, step: Step) -> Step:
        return functools.partial(self._apply, internals.wrapped_optimizers(trainer), step)

    def _apply(self, optimizers: list[Any], step: Step, *args: Any) -> tuple[StepReport, dict[str, Any]]:
        """The part that OOMGuard may run several times."""
        returned = step(*args)
        returned = {} if returned is None else returned
        if not isinstance(returned, Mapping):
            raise UsageError(
                f"training_step returned a {type(returned).__name__}, and GANStep needs losses by name. {self._ask()}"
            )
        losses: dict[str, Any] = {name: None for name in self._updates if name not in returned}
        extras = {}
        for name, value in returned.items():
            if name in self._updates:
                losses[name] = value
            elif any(map(_is_loss, value.values() if isinstance(value, Mapping) else [value])):
                raise UsageError(
                    f"training_step returned a loss named {name!r}, which GANStep has no optimizer for. {self._ask()} "
                    "If it is only there to be reported, detach() it."
                )
            else:
                extras[name] = value.detach() if isinstance(value, Tensor) else value
        updates = {
            name: (loss, [optimizers[i] for i in self._updates[name]]) for name, loss in losses.items()
        }
        return gan_step(updates, **self._options), extras

    def _ask(self) -> str:
        return "Return {" + ", ".join(f"{name!r}: ..." for name in self._updates) + "}."

    def _outside(self, trainer: Any, name: str, step: Step) -> Step:
        return functools.partial(self._keep_books, trainer, step)

    def _keep_books(self, trainer: Any, step: Step, *args: Any) -> dict[str, Any]:
        with internals.counting_once(trainer) as self._stepped:
            self.report, extras = step(*args)
        self._counts.update(self._stepped)
        self._skips.update(self.report.skipped)
        # Under manual optimization, Lightning's DDP stops doing this after the first batch.
        if self._broadcasts and isinstance(trainer.strategy.model, DistributedDataParallel):
            parallel.broadcast_buffers(trainer.strategy.model)
        if not trainer.barebones:
            log = functools.partial(internals.log_for_step, trainer)
            for name, loss in self.report.losses.items():
                log(f"loss/{name}", loss, prog_bar=True)
                for term, value in self.report.terms.get(name, {}).items():
                    log(f"loss/{name}/{term}", value)
                log(f"grad_norm/{name}", self.report.grad_norms[name])
            for name, count in self._skips.items():
                log(f"skipped/{name}", torch.tensor(float(count)))
        return {**extras, **self.report.losses}

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "stepped": sorted(self._stepped),
            "counts": dict(self._counts),
            "skips": dict(self._skips),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = current(state_dict)
        for name, form in {
            "stepped": tuple[int, ...],
            "counts": dict[int, int],
            "skips": dict[str, int],
        }.items():
            if not fits(state.get(name), form):
                raise UsageError(
                    f"GANStep's {name!r} is missing or damaged in this checkpoint. Resume from an earlier one."
                )
        self._stepped = set(state["stepped"])
        self._counts, self._skips = Counter(state["counts"]), Counter(state["skips"])


def _is_loss(value: object) -> bool:
    return callable(value) or (isinstance(value, Tensor) and value.requires_grad and value.numel() == 1)


def _read(updates: object, named: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
    if not isinstance(updates, Mapping | None):
        raise UsageError(f"GANStep takes updates by name, not a {type(updates).__name__}. {_SHAPE}")
    if twice := [name for name in named if name in (updates or {})]:
        raise UsageError(f"{twice[0]!r} is given both in the mapping and by keyword. Give it once.")
    given = {**(updates or {}), **named}
    if not given:
        raise UsageError(f"GANStep was given no update. {_SHAPE}")
    for name, indices in given.items():
        sound = listed(indices) and all(type(index) is int and index >= 0 for index in listed(indices))
        if not isinstance(name, str) or not sound:
            shown = repr(indices) if isinstance(indices, int | float | str) else f"a {type(indices).__name__}"
            raise UsageError(
                f"{name!r} is {shown}, but is neither an optimizer's index, a list of them, nor one of the options "
                f"accumulate, clip_norm and nonfinite. {_SHAPE}"
            )
    return {name: listed(indices) for name, indices in given.items()}


def _check_trainer(trainer: Any, module: Any) -> None:
    """Manual optimization ignores these, and Lightning looked for them before it was turned on."""
    if trainer.gradient_clip_val:
        raise UsageError(
            f"GANStep does the clipping. Replace Trainer(gradient_clip_val={trainer.gradient_clip_val}) with "
            f"GANStep(..., clip_norm={trainer.gradient_clip_val})."
        )
    if (count := trainer.accumulate_grad_batches) != 1:
        raise UsageError(
            f"GANStep does the accumulating. Replace Trainer(accumulate_grad_batches={count}) with "
            f"GANStep(..., accumulate={count})."
        )
    if isinstance(type(module).training_step, Guarded):
        raise UsageError(
            "@oom_guard on training_step ends before GANStep's backward passes begin. Remove it, and add the "
            "OOMGuard() callback, which takes the same options."
        )
