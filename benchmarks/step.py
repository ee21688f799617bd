"""gan_step against the loops that it replaces. Run `python -m benchmarks.step`, optionally naming some works."""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from benchmarks.allocations import Allocations
from benchmarks.guards import LATENT, dcgan
from benchmarks.timing import DEVICE, race, table, verdict
from examples.edgeconnect import losses
from examples.edgeconnect.networks import InpaintGenerator, PatchDiscriminator


class Loops:
    """One pair of networks, and each way to train it. All but `shared` make the same update."""

    def __init__(self, G: nn.Module, D: nn.Module, inputs: Sequence[Tensor], real: Tensor) -> None:
        self.G, self.D = G.to(DEVICE), D.to(DEVICE)
        self.inputs, self.real = [tensor.to(DEVICE) for tensor in inputs], real.to(DEVICE)
        self.opt_g, self.opt_d = (torch.optim.Adam(net.parameters(), 1e-5) for net in (self.G, self.D))

    def score(self, images: Tensor) -> Tensor:
        return self.D(images)

    def d_loss(self, score: Tensor) -> Tensor:
        real = self.score(self.real)
        return _bce(real, 1) + _bce(score, 0)

    def g_loss(self, fake: Tensor, score: Tensor) -> Tensor:
        return _bce(score, 1)

    def tutorial(self, *, freeze: bool = False) -> None:
        fake = self.G(*self.inputs)
        self.opt_d.zero_grad()
        self.d_loss(self.score(fake.detach())).backward()
        self.opt_d.step()
        if freeze:
            self.D.requires_grad_(False)
        self.opt_g.zero_grad()
        self.g_loss(fake, self.score(fake)).backward()
        self.opt_g.step()
        if freeze:
            self.D.requires_grad_(True)

    def expert(self) -> None:
        self.tutorial(freeze=True)

    def alternating(self) -> None:
        fake = self.G(*self.inputs)
        safetrain.gan_step(
            D=(self.d_loss(self.score(fake.detach())), self.opt_d),
            G=(lambda: self.g_loss(fake, self.score(fake)), self.opt_g),
        )

    def shared(self) -> None:
        fake = self.G(*self.inputs)
        score = self.score(fake)
        safetrain.gan_step(D=(self.d_loss(score), self.opt_d), G=(self.g_loss(fake, score), self.opt_g))


def _bce(scores: Tensor, target: float) -> Tensor:
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, target))


class Inpainting(Loops):
    def score(self, images: Tensor) -> Tensor:
        return self.D(images).scores

    def g_loss(self, fake: Tensor, score: Tensor) -> Tensor:
        return losses.reconstruction(fake, self.real, self.inputs[2]) + losses.INPAINT_ADVERSARIAL * _bce(
            score, 1
        )


def conv_pair(width: int = 32, depth: int = 4, batch: int = 16, side: int = 32) -> Loops:
    """G and D do the same amount of work."""

    def network(outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in [3, *[width] * (depth - 1)]:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2)]
        return nn.Sequential(*layers, nn.Conv2d(width, outputs, 3, padding=1))

    x, real = torch.randn(2, batch, 3, side, side)
    return Loops(network(3), network(1), [x], real)


def narrow_pair() -> Loops:
    """Many layers with next to no arithmetic, so the time is the host's, as it is beside a fast GPU."""

    def network(outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for _ in range(15):
            convolution = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 2, 3, padding=1))
            layers += [convolution, nn.BatchNorm2d(2), nn.LeakyReLU(0.2)]
        return nn.Sequential(*layers, nn.Conv2d(2, outputs, 3, padding=1))

    x, real = torch.randn(2, 2, 2, 4, 4)
    pair = Loops(network(2), network(1), [x], real)
    pair.opt_g, pair.opt_d = (
        torch.optim.Adam(net.parameters(), 1e-5, foreach=True) for net in (pair.G, pair.D)
    )
    return pair


def dcgan_pair() -> Loops:
    G, D = dcgan(32)
    logits = nn.Sequential(*list(D.children())[:-1])
    return Loops(G, logits, [torch.randn(32, LATENT, 1, 1)], torch.randn(32, 3, 64, 64))


def inpainting_pair() -> Loops:
    image, edges, mask = torch.rand(1, 5, 128, 128).split([3, 1, 1], 1)
    return Inpainting(
        InpaintGenerator(64, 8), PatchDiscriminator(3, 64), [image, edges.round(), mask.round()], image
    )


def mlp_pair(depth: int = 2) -> Loops:
    def network(inputs: int, outputs: int) -> nn.Module:
        hidden = [
            m for size in [inputs, *[64] * (depth - 1)] for m in (nn.Linear(size, 64), nn.LeakyReLU(0.2))
        ]
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    return Loops(network(16, 2), network(2, 1), [torch.randn(64, 16)], torch.randn(64, 2))


@dataclass(frozen=True)
class Work:
    title: str
    build: Callable[[], Loops]
    rounds: int
    calls: int
    targets: dict[tuple[str, str], float]
    """The most that a loop's time may be over another's."""


WORKS = {
    "conv": Work(
        "equal-sized conv pair, 32 px, batch 16",
        conv_pair,
        rounds=80,
        calls=1,
        targets={
            ("alternating", "tutorial"): 0.95,
            ("alternating", "expert"): 1.02,
            ("shared", "tutorial"): 0.88,
        },
    ),
    "dcgan": Work("DCGAN, width 32, 64 px, batch 32", dcgan_pair, rounds=30, calls=1, targets={}),
    "edgeconnect": Work(
        "EdgeConnect's inpainting pair, 128 px, batch 1",
        inpainting_pair,
        rounds=24,
        calls=1,
        targets={("alternating", "tutorial"): 1.0},
    ),
    # Many calls a round, or the other contenders would keep gan_step's code in the processor's cache.
    "mlp": Work("tiny MLP pair", mlp_pair, rounds=200, calls=25, targets={("alternating", "tutorial"): 1.25}),
    "narrow": Work(
        "deep, narrow pair", narrow_pair, rounds=200, calls=1, targets={("alternating", "expert"): 1.05}
    ),
}

LOOPS = {
    "tutorial": "tutorial loop",
    "expert": "expert's loop",
    "alternating": "`gan_step`, the same schedule",
    "shared": "`gan_step`, one shared pass",
}


def peak_bytes(step: Callable[[], None]) -> int:
    """Tensors alone, over two steps, so that the gradients that a loop leaves behind are counted."""
    with Allocations() as memory:
        step()
        step()
    return memory.peak


def rows_of(work: Work) -> Iterator[Sequence[object]]:
    torch.manual_seed(0)
    original = work.build()
    steps = {name: getattr(copy.deepcopy(original), name) for name in LOOPS}
    times = race(steps, rounds=work.rounds, calls=work.calls)
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    for name, label in LOOPS.items():
        targets = [
            f"over {base}'s {verdict(times.ratio(name, base), limit)}"
            for (loop, base), limit in work.targets.items()
            if loop == name
        ]
        if name == "alternating":
            targets.append(f"memory {verdict(peaks[name] / peaks['tutorial'], 1)}")
        yield (
            work.title if name == "tutorial" else "",
            label,
            f"{times.seconds(name) * 1e3:.4g}",
            *(f"{times.ratio(name, base):.3f}" for base in ("tutorial", "expert")),
            f"{peaks[name] / 2**20:.4g}",
            "; ".join(targets),
        )


def growth_rows() -> Iterator[Sequence[object]]:
    """What gan_step adds to the expert's loop, which does the same arithmetic without the checks."""
    for depth in (10, 100):
        pair = mlp_pair(depth)
        steps = {name: getattr(copy.deepcopy(pair), name) for name in ("expert", "alternating")}
        times = race(steps, rounds=4000 // depth)
        added = (times.ratio("alternating", "expert") - 1) * times.seconds("expert") * 1e6
        yield depth, f"{times.seconds('expert') * 1e3:.3g}", f"{added:.0f}", f"{added / depth:.1f}"


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(WORKS)} and growth; all by default")
    chosen = parser.parse_args(arguments).works or [*WORKS, "growth"]
    if unknown := set(chosen) - {*WORKS, "growth"}:
        parser.error(f"no such work: {', '.join(sorted(unknown))}")
    header = ["Work", "Loop", "ms", "Over tutorial", "Over expert", "Peak MiB", "Targets"]
    print(table(header, (row for name in chosen if name in WORKS for row in rows_of(WORKS[name]))))
    if "growth" in chosen:
        print(
            "\n"
            + table(["Layers in each MLP", "Expert's loop, ms", "Added, µs", "A layer, µs"], growth_rows())
        )


if __name__ == "__main__":
    main(sys.argv[1:])
