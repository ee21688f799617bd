"""What the guards cost: on a DCGAN step, and for each call. Run `python -m benchmarks.guards`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from benchmarks.timing import DEVICE, race, table, verdict

LATENT = 100


def dcgan(width: int) -> tuple[nn.Module, nn.Module]:
    """The generator and discriminator for 64 px images."""
    widths = [8 * width, 4 * width, 2 * width, width]
    up: list[nn.Module] = []
    down: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for before, after in zip([LATENT, *widths], widths, strict=False):
        stride, padding = (2, 1) if up else (1, 0)
        up += [
            nn.ConvTranspose2d(before, after, 4, stride, padding, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        ]
    for before in widths[:0:-1]:
        down += [
            nn.Conv2d(before, 2 * before, 4, 2, 1, bias=False),
            nn.BatchNorm2d(2 * before),
            nn.LeakyReLU(0.2),
        ]
    G = nn.Sequential(*up, nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh())
    D = nn.Sequential(*down, nn.Conv2d(8 * width, 1, 4), nn.Sigmoid())
    return G.to(DEVICE), D.to(DEVICE)


def step_rows(width: int, batch: int, rounds: int) -> list[Sequence[object]]:
    G, D = dcgan(width)
    # A rate of zero does all the work and keeps the weights, so every contender computes the same thing.
    opt_g, opt_d = (torch.optim.Adam(network.parameters(), lr=0.0) for network in (G, D))
    z, real = torch.randn(batch, LATENT, 1, 1, device=DEVICE), torch.randn(batch, 3, 64, 64, device=DEVICE)
    ones = torch.ones(batch, 1, 1, 1, device=DEVICE)

    def step(guard: AbstractContextManager[object]) -> None:
        with guard:
            score = D(G(z))
            d_loss = F.binary_cross_entropy(D(real), ones) + F.binary_cross_entropy(score, 1 - ones)
            safetrain.gan_step(D=(d_loss, opt_d), G=(F.binary_cross_entropy(score, ones), opt_g))

    guards: dict[str, AbstractContextManager[object]] = {
        "mode_guard": safetrain.mode_guard(G, D),
        "device_guard": safetrain.device_guard(),
        "range_guard": safetrain.range_guard(),
        "nothing (the noise of this measurement)": nullcontext(),
    }
    contenders = {name: partial(step, guard) for name, guard in guards.items()}
    times = race({"plain": partial(step, nullcontext()), **contenders}, rounds=rounds)
    rows: list[Sequence[object]] = []
    for name in guards:
        added = 100 * (times.ratio(name, "plain") - 1)
        plain = f"DCGAN step, width {width}, batch {batch}: {times.seconds('plain') * 1e3:.0f} ms"
        rows.append([plain, name, f"{added:+.1f}%", verdict(added, 2) if name == "mode_guard" else ""])
    return rows


def hook_row(rounds: int) -> Sequence[object]:
    """`mode_guard`'s cost depends on the layers alone, so the thinnest DCGAN shows it above the noise."""
    G, D = dcgan(1)
    z = torch.randn(2, LATENT, 1, 1, device=DEVICE)

    def passes(guard: AbstractContextManager[object]) -> None:
        with guard:
            fake = G(z)
            D(fake)
            D(fake)

    guarded = partial(passes, safetrain.mode_guard(G, D))
    times = race({"plain": partial(passes, nullcontext()), "guarded": guarded}, rounds=5 * rounds)
    base = times.seconds("plain") * 1e3
    added = base * (times.ratio("guarded", "plain") - 1)
    return [
        f"that step's forward passes, width 1, batch 2: {base:.1f} ms",
        "mode_guard",
        f"{added:+.2f} ms",
        "",
    ]


def call_rows(rounds: int) -> list[Sequence[object]]:
    x, labels = torch.randn(8, 10, device=DEVICE), torch.zeros(8, dtype=torch.long, device=DEVICE)
    pair, named = [x, x], {"image": x, "labels": x}
    calls = 200

    def repeated(call: Callable[[], object], guard: AbstractContextManager[object]) -> None:
        with guard:
            for _ in range(calls):
                call()

    def row(
        work: str,
        plain: Callable[[], object],
        name: str,
        call: Callable[[], object] | None = None,
        guard: AbstractContextManager[object] | None = None,
    ) -> Sequence[object]:
        contenders = {
            "plain": partial(repeated, plain, nullcontext()),
            name: partial(repeated, call or plain, guard or nullcontext()),
        }
        times = race(contenders, rounds=5 * rounds)
        base, added = times.seconds("plain") * 1e6 / calls, times.ratio(name, "plain") - 1
        return [
            f"{work}: {base:.1f} µs",
            name,
            f"{base * added:+.1f} µs",
            verdict(base * added, 5) if call else "",
        ]

    def join() -> object:
        return torch.cat(pair, 1)

    return [
        row("torch.cat of two", join, "safetrain.cat of a list", lambda: safetrain.cat(pair, 1)),
        row("torch.cat of two", join, "safetrain.cat of a dict", lambda: safetrain.cat(named, 1)),
        row("x + x", lambda: x + x, "device_guard", guard=safetrain.device_guard()),
        row("x + x", lambda: x + x, "range_guard", guard=safetrain.range_guard()),
        row(
            "cross_entropy", lambda: F.cross_entropy(x, labels), "range_guard", guard=safetrain.range_guard()
        ),
    ]


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description="Time the guards.")
    parser.add_argument("--width", type=int, default=32, help="channels of the DCGAN's outer layers")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    rows = [
        *step_rows(options.width, options.batch, options.rounds),
        hook_row(options.rounds),
        *call_rows(options.rounds),
    ]
    print(table([f"Work, on {DEVICE}", "With", "Adds", "Target"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
