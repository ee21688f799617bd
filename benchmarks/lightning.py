"""GANStep with guards() against Lightning's manual optimization, on a DCGAN. Run `python -m benchmarks.lightning`.

Each contender is a real Trainer in a thread of its own. They take turns, one batch at a time, so a timing holds
all that Lightning does for a batch.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import logging
import platform
import sys
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.guards import LATENT, dcgan
from benchmarks.timing import DEVICE, Timings, race, table, verdict
from safetrain.lightning import GANStep, guards

_M_ARENA_MAX = -8
WARM_UP = 10  # the steps in which guards() checks every torch call


def bce(score: Tensor, target: float) -> Tensor:
    return F.binary_cross_entropy(score, torch.full_like(score, target))


class Alternating(pl.LightningModule):
    """D steps, and then judges the same fakes again for G."""

    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.G, self.D = dcgan(width)

    def configure_optimizers(self) -> Any:
        # A rate of zero does all the work and keeps the weights, so every contender computes the same thing.
        return [torch.optim.Adam(network.parameters(), lr=0.0) for network in (self.G, self.D)]

    def sample(self, real: Tensor) -> Tensor:
        return self.G(torch.randn(len(real), LATENT, 1, 1, device=self.device))

    def training_step(self, real: Tensor, batch_idx: int) -> Any:
        fake = self.sample(real)
        return {"D": bce(self.D(real), 1) + bce(self.D(fake), 0), "G": lambda: bce(self.D(fake), 1)}


class Simultaneous(Alternating):
    """Both losses come from one pass of D over the fakes."""

    def training_step(self, real: Tensor, batch_idx: int) -> Any:
        score = self.D(self.sample(real))
        return {"D": bce(self.D(real), 1) + bce(score, 0), "G": bce(score, 1)}


class Manual(Alternating):
    """`Alternating` in the way that Lightning's page on manual optimization teaches."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.automatic_optimization = False

    def training_step(self, real: Tensor, batch_idx: int) -> Any:
        optimizers: Any = self.optimizers()
        fake = self.sample(real)
        d_loss = bce(self.D(real), 1) + bce(self.D(fake.detach()), 0)
        self.descend(d_loss, optimizers[1])
        g_loss = bce(self.D(fake), 1)
        self.descend(g_loss, optimizers[0])
        self.log_dict({"g_loss": g_loss, "d_loss": d_loss}, prog_bar=True)

    def descend(self, loss: Tensor, optimizer: Any) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


class Turns(pl.Callback):
    """Runs a fit in the background. Each call lets it go through one batch."""

    def __init__(
        self, pool: ThreadPoolExecutor, module: Alternating, callbacks: list[Any], real: Tensor
    ) -> None:
        self._go: SimpleQueue[bool] = SimpleQueue()
        self._done: SimpleQueue[object] = SimpleQueue()
        trainer = pl.Trainer(
            accelerator=DEVICE.type,
            devices=1,
            max_epochs=1,
            callbacks=[*callbacks, self],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self._fit = pool.submit(trainer.fit, module, itertools.repeat(real))
        self._fit.add_done_callback(self._done.put)
        self._wait()

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._done.put(None)
        trainer.should_stop = not self._go.get()

    def _wait(self) -> None:
        if self._done.get() is not None:
            self._fit.result()

    def __call__(self) -> None:
        self._go.put(True)
        self._wait()

    def stop(self) -> None:
        self._go.put(False)
        self._fit.result()


def race_trainers(setups: Mapping[str, tuple[Alternating, list[Any]]], real: Tensor, rounds: int) -> Timings:
    """Time a batch of each module, in a Trainer with these callbacks."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    if platform.libc_ver()[0] == "glibc":  # The threads stand for main threads, so they share the main heap.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    contenders: dict[str, Turns] = {}
    with ThreadPoolExecutor(len(setups)) as pool:
        try:
            for name, (module, callbacks) in setups.items():
                contenders[name] = Turns(pool, module, callbacks, real)
            race(contenders, rounds=WARM_UP - 2)
            return race(contenders, rounds=rounds)
        finally:
            for contender in contenders.values():
                contender.stop()


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description="Time GANStep with guards() in a Trainer.")
    parser.add_argument("--width", type=int, default=32, help="channels of the DCGAN's outer layers")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args(argv)

    base, target = "manual optimization", "GANStep with guards()"
    setups: dict[str, tuple[type[Alternating], list[Any]]] = {
        base: (Manual, []),
        "the same again (the noise of this measurement)": (Manual, []),
        "GANStep": (Alternating, [GANStep(G=0, D=1)]),
        target: (Alternating, [GANStep(G=0, D=1), *guards()]),
        f"{target}, one pass of D over the fakes": (Simultaneous, [GANStep(G=0, D=1), *guards()]),
    }
    real = torch.randn(options.batch, 3, 64, 64, device=DEVICE)
    modules = {name: (kind(options.width), callbacks) for name, (kind, callbacks) in setups.items()}
    times = race_trainers(modules, real, options.rounds)

    rows = []
    for name in setups:
        ratio = times.ratio(name, base)
        judged = verdict(ratio, 1) if name == target else ""
        rows.append([name, f"{times.seconds(name) * 1e3:.1f} ms", f"{ratio:.3f}", judged])
    work = f"DCGAN batch in a Trainer, width {options.width}, batch {options.batch}, on {DEVICE}"
    print(table([work, "Time", "Ratio", "Target"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
