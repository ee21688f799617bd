"""Time against memory on a GPU, beside torch's own ways of saving memory.

    python -m tests.standin -m benchmarks.rescue [--plot FILE]    # on paper
    python -m benchmarks.rescue --scale 32                        # on a real GPU

An unedited loop runs under a cap, which is a share of what a step needs above the weights and Adam's state. The time
of a settled step is set against an uncapped step's. On the stand-in, time is that of its clock on paper.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.networks import GAMES, Block, Game
from benchmarks.timing import table

TARGETS = {0.8: 1.05, 0.5: 1.20, 0.35: 1.30}
ON_PAPER = os.environ.get("SAFETRAIN_STANDIN") == "cuda"
CHECKPOINT, SAVE_ON_CPU = "checkpoint on every block", "save_on_cpu"


@dataclass(frozen=True)
class Outcome:
    seconds: float
    peak: int
    weights: Tensor


def _now() -> float:
    if ON_PAPER:
        return importlib.import_module("tests.standin.native").stats.picoseconds / 1e12
    torch.cuda.synchronize()
    return time.perf_counter()


def train(make: Callable[[], Game], scale: int, way: str = "plain", room: float | None = None) -> Outcome:
    gc.collect()
    torch.manual_seed(0)
    game = make()
    G, D, real = game.G.cuda(), game.D.cuda(), torch.rand(scale * game.shape[0], *game.shape[1:]).cuda()
    opt_g, opt_d = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
    for layer in G.modules():
        if way == CHECKPOINT and isinstance(layer, Block):
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)

    def step() -> None:
        fake, x = G(real), real.detach().requires_grad_(game.has_penalty)
        score = D(x)
        loss = F.softplus(-score).mean() + F.softplus(D(fake.detach())).mean()
        if game.has_penalty:
            loss = loss + torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().mean()
        loss.backward()
        opt_d.step()
        (F.softplus(-D(fake)).mean() + F.l1_loss(fake, real)).backward()
        opt_g.step()
        opt_g.zero_grad()
        opt_d.zero_grad()

    step()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    base = torch.cuda.memory_allocated()
    around: AbstractContextManager[Any] = (
        save_on_cpu(pin_memory=True) if way == SAVE_ON_CPU else nullcontext()
    )
    with ExitStack() as stack:
        stack.enter_context(around if room is None else safetrain.oom_guard(memory_limit=int(base + room)))
        for _ in range(3 if ON_PAPER else 6):
            start = _now()
            step()
            seconds = _now() - start
    weights = nn.utils.parameters_to_vector([*G.parameters(), *D.parameters()]).detach().cpu()
    return Outcome(seconds, torch.cuda.max_memory_allocated() - base, weights)


Point = tuple[float, float]  # memory and time, over the plain step's


def measure(make: Callable[[], Game], scale: int) -> tuple[list[str], dict[str, list[Point]]]:
    """One row of the table, and its points by family."""
    plain = train(make, scale)
    points: dict[str, list[Point]] = {"oom_guard": [(1, 1)]}

    def guarded(share: float) -> float | None:
        try:
            outcome = train(make, scale, room=share * plain.peak)
        except torch.OutOfMemoryError:
            return None
        # A real GPU's kernels may add up in any order, with the guard or without.
        assert not ON_PAPER or torch.equal(outcome.weights, plain.weights), "the weights differ"
        points["oom_guard"].append((share, outcome.seconds / plain.seconds))
        return outcome.seconds / plain.seconds

    cells = []
    for share, target in TARGETS.items():
        ratio = guarded(share)
        cells.append(
            "doesn't fit" if ratio is None else f"{ratio:.2f}" + (" MISSED" if ratio > target else "")
        )
    for way in (CHECKPOINT, SAVE_ON_CPU):
        other = train(make, scale, way)
        points[way] = [(share := other.peak / plain.peak, theirs := other.seconds / plain.seconds)]
        ours = guarded(share)
        cells.append(
            f"{theirs:.2f} at {share:.2f}; guard " + ("doesn't fit" if ours is None else f"{ours:.2f}")
        )
    return cells, points


def plot(path: Path, games: dict[str, dict[str, list[Point]]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    figure = Figure(figsize=(8.4, 5), dpi=110, layout="constrained")
    grid = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (name, families) in zip(grid.flat, games.items(), strict=False):
        for (family, points), marker in zip(families.items(), "osD", strict=True):
            axes.plot(*zip(*sorted(points), strict=True), marker=marker, markersize=5, label=family)
        axes.set(title=name, xlim=(0, 1.05), yscale="log")
        axes.set_yticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    grid[0, 1].legend(frameon=False, fontsize=8, loc="upper right")
    figure.supxlabel("peak memory, over the plain step's")
    figure.supylabel("time, over the plain step's")
    figure.suptitle("On paper: a modelled GPU" if ON_PAPER else torch.cuda.get_device_name())
    figure.savefig(path)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("games", nargs="*", metavar="NETWORK", help=f"any of {', '.join(GAMES)}")
    parser.add_argument(
        "--scale", type=int, default=1, help="multiplies the batch, so that a real GPU has work"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the result there")
    options = parser.parse_args(argv)
    if unknown := set(options.games).difference(GAMES):
        parser.error(f"unknown network {min(unknown)!r}; choose from {', '.join(GAMES)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. Start this through `python -m tests.standin`.")
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    results = {name: measure(GAMES[name], options.scale) for name in options.games or GAMES}
    header = [
        "Network",
        *(f"{share} (at most {target:.2f})" for share, target in TARGETS.items()),
        CHECKPOINT,
        SAVE_ON_CPU,
    ]
    print("Time over the plain step's" + (", on paper\n" if ON_PAPER else "\n"))
    print(table(header, [[name, *cells] for name, (cells, _) in results.items()]))
    if options.plot:
        plot(options.plot, {name: points for name, (_, points) in results.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
