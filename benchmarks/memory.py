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
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import safetrain
from benchmarks.allocations import Allocations
from benchmarks.step import Loops, conv_pair, narrow_pair
from benchmarks.timing import DEVICE, race, table, verdict
from examples.edgeconnect import losses
from examples.edgeconnect.networks import InpaintGenerator, PatchDiscriminator
from safetrain._host import resident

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

    def step_by_hand(self, batch: Sequence[Tensor], pieces: int) -> None:
        for piece in zip(*(tensor.tensor_split(pieces) for tensor in batch), strict=True):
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
    step = pair.guarded(min_batch=1)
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

    step, sizes = pair.guarded(rungs=["split"]), []
    with Allocations(budget) as memory:
        for _ in range(3):
            step(*batch)
            sizes.append(memory.failures)
    name = f"batch 128 where 15 fit, {step.plan.describe()}"
    yield f"{name}: failed allocations after the first call", f"{sizes[-1] - sizes[0]}", ""
    times = race({"guard": partial(step, *batch), "hand": partial(Pair(8, 2).step_by_hand, batch, 9)}, rounds=9)
    ratio = times.ratio("guard", "hand")
    yield "the same: time over 9 pieces by hand", f"{ratio:.2f}", verdict(ratio, 1.1)


def resident_peak(allowance: int | None, samples: int = 16, side: int = 128) -> tuple[int, int, str]:
    """The limit, the most that this process has ever held, and the plan. Call it in a fresh process."""
    warnings.simplefilter("ignore", safetrain.SplitWarning)
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    pair = Pair(32, 2, torch.device("cpu"))
    batch = pair.batch(samples, side)
    limit = resident() + (allowance or 0)
    step = pair.guarded(memory_limit=allowance and limit, min_batch=1)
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
        ("the conv pair", conv_pair(), 40, (1.02, 1.05, 1.05, None)),
        ("the deep, narrow pair", narrow_pair(), 40, (1.06, None, None, None)),
    ):

        def step(*_batch: Tensor, pair: Loops = pair) -> None:
            pair.alternating()

        pair.alternating()
        held = resident() if DEVICE.type == "cpu" else torch.cuda.memory_reserved()
        steps: dict[str, Callable[..., object]] = {
            "the decorator, not watching": safetrain.oom_guard(pair.G, pair.D)(step),
            "the `with` form": partial(inside, safetrain.oom_guard(), step),
            "the decorator, 500 MiB from a limit": safetrain.oom_guard(
                pair.G, pair.D, memory_limit=held + 500 * MIB
            )(step),
            "the decorator with min_batch=1": safetrain.oom_guard(pair.G, pair.D, min_batch=1)(step),
        }
        contenders = {
            name: partial(run, *pair.inputs, pair.real) for name, run in {"plain": step, **steps}.items()
        }
        times = race(contenders, rounds=rounds)
        for name, target in zip(steps, targets, strict=True):
            ratio = times.ratio(name, "plain")
            label = f"nothing to do, on {title} ({times.seconds('plain') * 1e3:.3g} ms): {name}"
            yield label, f"{ratio:.3f}", "" if target is None else verdict(ratio, target)


def operations() -> Iterator[Row]:
    """Python's time for each operation, which is what counts on a fast card."""

    def chain(length: int, holds: bool = False) -> None:
        x, held = torch.ones(512, device=DEVICE, requires_grad=True), []
        for _ in range(length // 2):
            x = (x * 0.5).sin()
            held += [x] if holds else []
        x.sum().backward()

    pair = narrow_pair()
    with Counting() as counted:
        pair.alternating()
    ways: dict[str, tuple[Any, int | None]] = {
        "a dispatch mode that does nothing": (Counting(), None),
        "watching": (safetrain.oom_guard(), 8),
        "recording": (safetrain.oom_guard(rungs=["recompute"]), 20),
    }
    contenders = {name: partial(inside, context, pair.alternating) for name, (context, _) in ways.items()}
    times = race({"plain": pair.alternating, **contenders}, rounds=30)
    for name, (_, target) in ways.items():
        added = 1e6 * (times.ratio(name, "plain") - 1) * times.seconds("plain") / counted.count
        label = f"{name} adds, to each of the deep, narrow pair's {counted.count:,} operations"
        yield label, f"{added:.1f} µs", "" if target is None else verdict(added, target)

    def starved(length: int, holds: bool) -> None:
        with Allocations(length * (1400 if holds else 400)), safetrain.oom_guard():
            chain(length, holds)

    for holds in (False, True):
        times = race({str(length): partial(starved, length, holds) for length in (400, 4000)}, rounds=3)
        label = "short of memory, ten times the saved tensors" + (", with half held by the script" if holds else "")
        yield label, f"{times.ratio('4000', '400'):.1f} times the time", ""


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def inside(context: AbstractContextManager[Any], step: Callable[..., object], *batch: Tensor) -> None:
    with context:
        step(*batch)


SECTIONS = {section.__name__: section for section in (split, settling, limit, endurance, overhead, operations)}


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
