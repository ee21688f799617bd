"""What oom_guard saves and what it costs. Run `python -m benchmarks.memory`, optionally naming some sections.

Tensor memory is counted by `Allocations`: activations and gradients, without the weights and Adam's state.
"""

from __future__ import annotations

import argparse
import gc
import logging
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from benchmarks.allocations import Allocations
from benchmarks.step import Loops, conv_pair, narrow_pair
from benchmarks.timing import DEVICE, race, table, verdict
from examples.edgeconnect import losses
from examples.edgeconnect.networks import InpaintGenerator, PatchDiscriminator
from safetrain._memory.limit import resident
from safetrain._memory.recompute import recomputing

MIB = 2**20
Row = tuple[str, str, str]


class Pair:
    """EdgeConnect's inpainting networks, always with the same initial weights. No layer couples samples."""

    def __init__(self, width: int, blocks: int, device: torch.device = DEVICE) -> None:
        torch.manual_seed(0)
        self.device = device
        self.G, self.D = InpaintGenerator(width, blocks).to(device), PatchDiscriminator(3, width).to(device)
        self.opt_g, self.opt_d = (torch.optim.Adam(net.parameters(), 1e-4) for net in (self.G, self.D))
        self.step(*self.batch(1, 24))  # Adam builds its state

    def batch(self, samples: int, side: int) -> tuple[Tensor, ...]:
        image, edges, mask = torch.rand(samples, 5, side, side).to(self.device).split([3, 1, 1], 1)
        return image.contiguous(), edges.round(), mask.round()

    def step(
        self, image: Tensor, edges: Tensor, mask: Tensor, *, accumulate: int = 1
    ) -> safetrain.StepReport:
        painted = self.G(image, edges, mask)
        real, fake = self.D(image).scores, self.D(painted).scores
        g_loss = losses.reconstruction(painted, image, mask) + 0.1 * losses.adversarial(fake)
        return safetrain.gan_step(
            D=(losses.discriminator(real, fake), self.opt_d), G=(g_loss, self.opt_g), accumulate=accumulate
        )

    def step_by_hand(self, batch: Sequence[Tensor], pieces: int, recompute: bool) -> None:
        for piece in zip(*(tensor.tensor_split(pieces) for tensor in batch), strict=True):
            with recomputing([self.G, self.D]) if recompute else nullcontext():
                self.step(*piece, accumulate=pieces)

    def guarded(self, step: Callable[..., Any] | None = None, **options: Any) -> Any:
        return safetrain.oom_guard(self.G, self.D, **options)(step or self.step)

    def distance(self, other: Pair) -> float:
        """The largest difference in any weight or buffer."""
        ours, theirs = (
            [*pair.G.state_dict().values(), *pair.D.state_dict().values()] for pair in (self, other)
        )
        return max(float((a - b).abs().max()) for a, b in zip(ours, theirs, strict=True))


def peak_of(run: Callable[[], object]) -> int:
    with Allocations() as memory:
        run()
    return memory.peak


def split() -> Iterator[Row]:
    plain, pair = Pair(8, 4), Pair(8, 4)
    batch = plain.batch(32, 64)
    full = peak_of(partial(plain.step, *batch))
    step = pair.guarded(rungs=["recompute", "split"])
    with Allocations(budget=full // 16):
        step(*batch)
        distance = pair.distance(plain)
    share = peak_of(partial(step, *batch)) / full
    yield f"batch 32: peak, {step.plan.describe()}", f"1/{1 / share:.1f}", verdict(share, 1 / 16)
    yield "the same: largest difference in a weight", f"{distance:.1e}", ""


def settling() -> Iterator[Row]:
    pair = Pair(8, 2)
    batch = pair.batch(128, 24)
    budget = sum(peak_of(partial(pair.step, *pair.batch(samples, 24))) for samples in (15, 16)) // 2

    def fits(pieces: int, recompute: bool) -> bool:
        trial = Pair(8, 2)
        with suppress(torch.OutOfMemoryError), Allocations(budget):
            trial.step_by_hand(batch, pieces, recompute)
            return True
        return False

    for rungs in (["split"], ["recompute", "split"]):
        sizes: list[int] = []

        def noted(*batch: Tensor, sizes: list[int] = sizes) -> None:
            try:
                pair.step(*batch)
            except torch.OutOfMemoryError:
                sizes.append(len(batch[0]))
                raise

        step = pair.guarded(noted, rungs=rungs)
        with Allocations(budget):
            for _ in range(3):
                step(*batch)
        name = f"batch 128 where 15 fit, by {' and '.join(rungs)}"
        yield f"{name}: failed attempts", f"{len(sizes)}", verdict(len(sizes), 2)

        for _ in range(21):  # until it stops watching
            step(*batch)
        recompute = step.plan.recompute
        fewest = next(pieces for pieces in range(1, 129) if fits(pieces, recompute))
        by_hand = {
            f"{pieces} pieces": partial(Pair(8, 2).step_by_hand, batch, pieces, recompute)
            for pieces in (fewest, fewest + 1, 2 * fewest)
        }
        times = race({"guard": partial(step, *batch), **by_hand}, rounds=9)
        best = min(by_hand, key=times.seconds)
        ratio = times.ratio("guard", best)
        name = f"the same, {step.plan.describe()}: time over the best by hand ({best})"
        yield name, f"{ratio:.2f}", verdict(ratio, 1.1)

    with suppress(ImportError):
        from accelerate.utils import find_executable_batch_size

        sizes = []

        def attempt(size: int) -> None:
            sizes.append(size)
            if size > 15:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        find_executable_batch_size(attempt, starting_batch_size=128)()
        yield "accelerate's failed attempts from 128 to 15", f"{len(sizes) - 1}", ""


def resident_peak(allowance: int | None, samples: int = 16, side: int = 128) -> tuple[int, int, str]:
    """The limit, the most that this process has ever held, and the plan. Call it in a fresh process."""
    warnings.simplefilter("ignore", safetrain.SplitWarning)
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    pair = Pair(32, 2, torch.device("cpu"))
    batch = pair.batch(samples, side)
    limit = resident() + (allowance or 0)
    step = pair.guarded(memory_limit=allowance and limit)
    for _ in range(2):
        step(*batch)
    # Unlike getrusage's, this high-water mark isn't inherited from the parent.
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return limit, peak, step.plan.describe()


def limit() -> Iterator[Row]:
    if sys.platform != "linux":
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        _, unlimited, _ = fresh.submit(resident_peak, None).result()
        for allowance in (300, 100):
            cap, peak, plan = fresh.submit(resident_peak, allowance * MIB).result()
            name = f"a step of {unlimited / MIB:.0f} MiB under memory_limit={cap / MIB:.0f}MiB, {plan}"
            yield f"{name}: resident peak over the limit", f"{peak / cap:.2f}", verdict(peak / cap, 1.15)


def endurance() -> Iterator[Row]:
    G, D = (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 64)) for _ in "GD")
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 1e-3) for net in (G, D))
    real, readings = torch.randn(256, 64), []

    @safetrain.oom_guard(G, D)
    def step(real: Tensor) -> safetrain.StepReport:
        return adversarial_step(G, D, opt_g, opt_d, torch.randn_like(real), real)

    with Allocations() as memory:
        for number in range(1, 2001):
            # Somewhere in the forward or backward pass, and a different place each time.
            memory.fail_at = {memory.count + 10 + number // 10 % 50} if number % 10 == 0 else ()
            step(real)
            if number in (200, 2000):
                readings.append((memory.live, resident(), len(gc.get_objects())))
    tensors, held, objects = (last - first for first, last in zip(*readings, strict=True))
    name = f"2,000 steps with {memory.failures} recoveries: growth after step 200"
    yield f"{name}, in bytes of tensors", f"{tensors}", verdict(tensors, 0)
    yield "the same, in resident memory and Python objects", f"{held / MIB:+.1f} MiB, {objects:+}", ""


def adversarial_step(
    G: nn.Module,
    D: nn.Module,
    opt_g: torch.optim.Optimizer,
    opt_d: torch.optim.Optimizer,
    z: Tensor,
    real: Tensor,
) -> safetrain.StepReport:
    score = D(G(z))
    d_loss = F.softplus(-D(real)).mean() + F.softplus(score).mean()
    return safetrain.gan_step(D=(d_loss, opt_d), G=(F.softplus(-score).mean(), opt_g))


def overhead() -> Iterator[Row]:
    """What the guard costs while memory suffices."""
    for title, pair, rounds, targets in (
        ("the conv pair", conv_pair(), 40, (1.02, 1.05, 1.05)),
        ("the deep, narrow pair", narrow_pair(), 40, (None, None, None)),
    ):

        def step(*_batch: Tensor, pair: Loops = pair) -> None:
            pair.alternating()

        pair.alternating()
        held = resident() if DEVICE.type == "cpu" else torch.cuda.memory_reserved()
        steps: dict[str, Callable[..., object]] = {
            "the decorator, not watching": safetrain.oom_guard(pair.G, pair.D)(step),
            "the `with` form": partial(watched, step),
            "the decorator, 500 MiB from a limit": safetrain.oom_guard(
                pair.G, pair.D, memory_limit=held + 500 * MIB
            )(step),
        }
        contenders = {
            name: partial(run, *pair.inputs, pair.real) for name, run in {"plain": step, **steps}.items()
        }
        times = race(contenders, rounds=rounds)
        for name, target in zip(steps, targets, strict=True):
            ratio = times.ratio(name, "plain")
            label = f"nothing to do, on {title} ({times.seconds('plain') * 1e3:.3g} ms): {name}"
            yield label, f"{ratio:.3f}", "" if target is None else verdict(ratio, target)

    x = torch.ones(4, device=DEVICE, requires_grad=True)
    for name, operation in {"an operation": x.neg, "one that saves a tensor": x.exp}.items():

        def many(operation: Callable[[], Tensor] = operation) -> None:
            for _ in range(2000):
                operation()

        times = race({"plain": many, "watched": partial(watched, many)}, rounds=30)
        added = (times.seconds("watched") - times.seconds("plain")) / 2000
        yield f"watching adds, to {name}", f"{added * 1e6:.1f} µs", ""


def watched(step: Callable[..., object], *batch: Tensor) -> None:
    with safetrain.oom_guard():
        step(*batch)


SECTIONS = {section.__name__: section for section in (split, settling, limit, endurance, overhead)}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    names = parser.parse_args(argv).sections or list(SECTIONS)
    if unknown := set(names).difference(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=safetrain.SplitWarning):
        print(table(["Measure", "Result", "Target"], [row for name in names for row in SECTIONS[name]()]))


if __name__ == "__main__":
    main(sys.argv[1:])
