"""The columns in which a Lightning Trainer runs the loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.tuner.tuning import Tuner
from torch import Tensor, nn

from benchmarks.scoreboard.game import Batch
from benchmarks.scoreboard.tools import Plain

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class _Module(pl.LightningModule):
    def __init__(self, tool: Lightning) -> None:
        super().__init__()
        self.tool, self.game, self.batch_size = tool, tool.game, tool.game.batch_size
        self.automatic_optimization = False

    def configure_optimizers(self) -> Any:
        self.tool.opt = self.game.optimizers()
        return list(self.tool.opt.values())

    def on_fit_start(self) -> None:
        self.game.start()

    def train_dataloader(self) -> Any:
        self.game.batch_size = max(1, self.batch_size)  # The tuner sets the module's.
        return self.game.loader()

    val_dataloader = predict_dataloader = train_dataloader

    def training_step(self, batch: Batch) -> Any:
        self.tool.opt = dict(zip(self.tool.opt, self.trainer.strategy._lightning_optimizers, strict=True))
        return self.tool.iterate(batch)

    def validation_step(self, batch: Batch) -> None:
        self.game.generate(batch)

    def predict_step(self, batch: Batch) -> Tensor:
        return self.game.generate(batch)


class _ScalingOnly(MixedPrecision):
    """Half precision's scaler, without its rounding."""

    def forward_context(self) -> Any:
        return contextlib.nullcontext()


class Lightning(Plain):
    """Manual optimization with `toggle_optimizer`. The Trainer places batches, sets modes and casts."""

    def options(self) -> dict[str, Any]:
        return self.game.trainer_options()

    def run(self) -> None:
        game = self.game
        self.module = _Module(self)
        options: dict[str, Any] = {"accelerator": "cpu", "devices": game.ranks, "max_epochs": 1, **QUIET}
        options |= {"limit_val_batches": int(game.validates), "val_check_interval": 1}
        options |= {"use_distributed_sampler": False, "plugins": [LightningEnvironment()]}
        if game.scaled:
            options["plugins"].append(_ScalingOnly("16-mixed", "cpu", self.scaler))
        if game.autocasts:
            options["precision"] = "bf16-mixed"
        options |= self.options()
        if game.memory and game.faulty:
            Tuner(pl.Trainer(**options)).scale_batch_size(
                self.module,
                method="predict" if game.samples else "fit",
                init_val=game.batch_size,
                max_trials=4,
            )
        if game.samples:
            outputs: Any = pl.Trainer(**options).predict(self.module)
            game.outputs = outputs
        else:
            pl.Trainer(**options).fit(self.module)

    @contextlib.contextmanager
    def turn(self, name: str) -> Iterator[None]:
        self.module.toggle_optimizer(self.opt[name])
        try:
            yield
        finally:
            self.module.untoggle_optimizer(self.opt[name])

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self.module.manual_backward(loss, retain_graph=retain_graph)

    def norm(self, name: str) -> Tensor:
        # The Trainer unscales, inside the step.
        return nn.utils.get_total_norm([w.grad for w in self.weights(name) if w.grad is not None])

    def step(self, name: str) -> None:
        if self.game.clip:
            self.module.clip_gradients(self.opt[name], self.game.clip)
        self.opt[name].step()

    def logged(self, loss: Tensor) -> Tensor:
        self.module.log("loss", loss)
        return self.module.trainer.callback_metrics["loss"]


class Callbacks(Lightning):
    """safetrain's callbacks, for the faults that only a Trainer has."""

    def options(self) -> dict[str, Any]:
        from safetrain.lightning import GANStep, guards

        options = super().options()
        step = GANStep(D=0, G=1, clip_norm=options.pop("gradient_clip_val", self.game.clip))
        return options | {"callbacks": [step, *guards()]}

    def iterate(self, batch: Batch) -> Any:
        return self.game.losses(batch)
