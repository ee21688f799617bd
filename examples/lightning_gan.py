"""A DCGAN in Lightning whose `training_step` only returns its losses.

    python -m examples.lightning_gan
    python -m examples.lightning_gan --devices 2 --accumulate 2

It learns from the 100 faces of Labeled Faces in the Wild that come with scikit-image, so nothing is downloaded. It
writes samples.png (real faces in the top row), last.ckpt and a CSV log, and goes on from last.ckpt if there is one.
Ctrl-C, SIGTERM and SIGHUP finish the batch and save.
"""

from __future__ import annotations

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.loggers import CSVLogger
from skimage.data import lfw_subset
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

import safetrain
from safetrain.lightning import GANStep, guards

SIDE, LATENT, WIDTH, BATCH = 24, 32, 16, 32


def load_faces() -> Tensor:
    """Each face at its four 24 px crops, and mirrored: [800, 1, 24, 24] in -1 to 1."""
    faces = torch.from_numpy(lfw_subset()[:100]).float().unsqueeze(1) * 2 - 1
    crops = torch.cat([faces[..., y : y + SIDE, x : x + SIDE] for y in (0, 1) for x in (0, 1)])
    return torch.cat([crops, crops.flip(-1)])


class FaceGAN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.G = nn.Sequential(nn.Unflatten(1, (LATENT, 1, 1)), nn.ConvTranspose2d(LATENT, 4 * WIDTH, 3))
        for before, after in (4 * WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 1):
            self.G.extend([nn.BatchNorm2d(before), nn.ReLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)])
        self.G.append(nn.Tanh())
        self.D = nn.Sequential()
        for before, after in (1, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, 4 * WIDTH):
            self.D.extend([spectral_norm(nn.Conv2d(before, after, 4, 2, 1)), nn.LeakyReLU(0.2)])
        self.D.append(nn.Conv2d(4 * WIDTH, 1, 3))

    def configure_optimizers(self) -> Any:
        return [
            torch.optim.Adam(network.parameters(), 1e-3, betas=(0.5, 0.999)) for network in (self.G, self.D)
        ]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Any]:
        (real,) = batch
        fake = self.G(torch.randn(len(real), LATENT, device=self.device))
        return {
            "D": F.softplus(-self.D(real)).mean() + F.softplus(self.D(fake)).mean(),
            "G": lambda: F.softplus(-self.D(fake)).mean(),  # a callable, so it sees D after D's step
        }

    def on_train_start(self) -> None:
        # Each rank draws its own noise, and a resumed run doesn't repeat the first one's.
        torch.manual_seed(
            torch.initial_seed() + 1 + self.global_rank + self.global_step * self.trainer.world_size
        )

    def sample(self, count: int) -> Tensor:
        noise = torch.randn(count, LATENT, generator=torch.Generator().manual_seed(0))
        with safetrain.evaluating(self.G):
            return self.G(noise.to(self.device)).cpu()


class StopOnSignal(pl.Callback):
    """Ends `fit` between batches, on every rank. A second Ctrl-C ends it at once."""

    signalled = False

    def on_train_start(self, *_: Any) -> None:
        # Lightning puts the earlier handlers back when `fit` ends.
        signal.signal(signal.SIGINT, self.note)
        signal.signal(signal.SIGTERM, self.note)
        if (
            hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        ):  # Not under nohup.
            signal.signal(signal.SIGHUP, self.note)

    def note(self, *_: object) -> None:
        self.signalled = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(self.signalled, all=False)


def is_checkpoint(path: Path) -> bool:
    """Whether the file is whole, and holds only plain data: older Lightning would run any code in it."""
    try:
        return "optimizer_states" in torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler has no one type for a damaged file.
        return False


def save_sheet(images: Tensor, columns: int, path: Path) -> None:
    sheet = images.reshape(-1, columns, SIDE, SIDE).transpose(1, 2).reshape(-1, columns * SIDE)
    picture = Image.fromarray(((sheet + 1) * 127.5).round().byte().numpy())
    picture.resize((picture.width * 3, picture.height * 3), Image.Resampling.NEAREST).save(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small DCGAN on faces with Lightning.")
    parser.add_argument("--steps", type=int, default=1000, help="the step to stop at; default: %(default)s")
    parser.add_argument("--accumulate", type=int, default=1, help="batches for each step")
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or processes on a CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/lightning_gan"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    for name in ("steps", "accumulate", "devices"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be 1 or more, but is {getattr(options, name)}")

    torch.manual_seed(options.seed)
    faces, model, checkpoint = load_faces(), FaceGAN(), options.out / "last.ckpt"
    if checkpoint.exists() and not is_checkpoint(checkpoint):
        parser.error(
            f"{str(checkpoint)!r} is damaged, or isn't a checkpoint. Delete it, or choose another --out."
        )
    trainer = pl.Trainer(
        callbacks=[GANStep(G=0, D=1, accumulate=options.accumulate), *guards(), StopOnSignal()],
        max_steps=options.steps,
        devices=options.devices,
        logger=CSVLogger(options.out, name="logs"),
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    if trainer.is_global_zero:
        # The guards get no min_batch=, since G's BatchNorm would learn something else from smaller batches.
        print("If memory runs out, the batch is never split, and the images keep their size.")
    loader = DataLoader(TensorDataset(faces), BATCH, shuffle=True, drop_last=True)
    trainer.fit(model, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)
    if trainer.is_global_zero:
        save_sheet(torch.cat([faces[:10], model.sample(40)]), 10, options.out / "samples.png")
        print(f"Stopped at step {trainer.global_step}. See {options.out / 'samples.png'}")


if __name__ == "__main__":
    main()
