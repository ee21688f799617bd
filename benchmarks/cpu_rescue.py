"""Real time against memory on a CPU, once oom_guard has settled. Run `python -m benchmarks.cpu_rescue`.

Each guard settles under a budget on tensors' memory, and is then timed without the counting, which is slow.
"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.allocations import Allocations
from benchmarks.memory import Pair, peak_of
from benchmarks.timing import DEVICE, race, table, verdict
from examples.edgeconnect.networks import Residual

TARGETS = {0.8: 1.06, 0.5: 1.15, 0.25: 1.35}


@dataclass
class Contender:
    family: str
    step: Callable[[], object]
    peak: int
    plan: str = ""
    budget: float | None = None


def settled(
    share: float, budget: int, batch: Sequence[Tensor], make: Callable[[], Pair]
) -> Contender:
    step = make().guarded()
    for _ in range(8):
        with Allocations(budget) as memory:
            step(*batch)
        if not memory.failures:
            return Contender("oom_guard", partial(step, *batch), memory.peak, step.plan.describe(), share)
    raise RuntimeError(f"oom_guard didn't settle at {share} of the peak")


def checkpointed(pair: Pair) -> Pair:
    for layer in pair.G.modules():
        if isinstance(layer, Residual):
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    return pair






def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(argv)
    logging.getLogger("safetrain").setLevel(logging.ERROR)
    make = partial(Pair, 64, 8)
    batch = make().batch(1, options.side)
    steps: dict[str, Callable[[], object]] = {
        "plain": partial(make().step, *batch),
        "checkpoint on every block": partial(checkpointed(make()).step, *batch),
    }
    contenders = [Contender(name, step, peak_of(step)) for name, step in steps.items()]
    full = contenders[0].peak
    contenders[1:1] = [
        settled(share, int(share * full), batch, make) for share in TARGETS
    ]
    times = race({str(index): each.step for index, each in enumerate(contenders)}, rounds=options.rounds)
    points = [(each.family, each.peak / full, times.ratio(str(i), "0")) for i, each in enumerate(contenders)]
    title = f"EdgeConnect at {options.side} px, batch 1, on {DEVICE}"
    print(f"{title}: {times.seconds('0'):.3g} s and {full / 2**20:.0f} MiB\n")
    rows = [
        (
            each.family,
            each.plan,
            f"{peak:.2f}",
            f"{time:.3f}",
            verdict(time, TARGETS[each.budget]) if each.budget else "",
        )
        for each, (_, peak, time) in zip(contenders, points, strict=True)
    ]
    print(table(["Step", "Settled on", "Peak", "Time", "Target"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
