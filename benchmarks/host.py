"""The host's time for a step, which is what counts beside a fast GPU. Run `python -m benchmarks.host`.

The deep, narrow pair has next to no arithmetic, so all that is timed is Python and torch's dispatcher.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import safetrain
from benchmarks.lightning import Alternating, race_trainers
from benchmarks.step import Loops, narrow_pair
from benchmarks.timing import DEVICE, race, table, verdict
from safetrain._torch.calls import UserCodeMode
from safetrain.lightning import GANStep, guards

STEP = "`gan_step`"
FLOOR = "a function mode that does nothing, in forward"

# Each guard as a decorator, and the most that it may take over gan_step alone.
GUARDS: dict[str, tuple[Callable[[Loops], Any], float]] = {
    "`oom_guard`, not watching": (lambda pair: safetrain.oom_guard(pair.G, pair.D), 1.04),
    "`mode_guard`": (lambda pair: safetrain.mode_guard(pair.G, pair.D), 1.05),
    "`device_guard`, always on": (lambda _: safetrain.device_guard(), 1.15),
    "`range_guard`, always on": (lambda _: safetrain.range_guard(), 1.15),
}


class _PassThrough(UserCodeMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _under_a_mode(pair: Loops) -> None:
    """The least that any guard costs which sees each torch call."""
    with _PassThrough():
        pair.alternating()


class Narrow(Alternating):
    def __init__(self) -> None:
        super().__init__(width=1)
        self.G, self.D = (pair := narrow_pair()).G, pair.D

    def configure_optimizers(self) -> Any:
        return [torch.optim.Adam(net.parameters(), 1e-5, foreach=True) for net in (self.G, self.D)]

    def sample(self, real: torch.Tensor) -> torch.Tensor:
        return self.G(real.flip(0))

    def training_step(self, real: torch.Tensor, batch_idx: int) -> Any:
        fake, loss = self.sample(real), torch.nn.functional.softplus
        d_loss = loss(-self.D(real)).mean() + loss(self.D(fake.detach())).mean()
        return {"D": d_loss, "G": lambda: loss(-self.D(fake)).mean()}


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    rounds = parser.parse_args(arguments).rounds
    torch.manual_seed(0)
    pair = narrow_pair()
    steps = {"an expert's loop": copy.deepcopy(pair).expert, STEP: copy.deepcopy(pair).alternating}
    for name, (guard, _) in GUARDS.items():
        steps[name] = guard(twin := copy.deepcopy(pair))(twin.alternating)
    steps[FLOOR] = partial(_under_a_mode, copy.deepcopy(pair))
    plain = race(steps, rounds=rounds)
    setups: dict[str, tuple[Alternating, list[Any]]] = {
        "`GANStep`": (Narrow(), [GANStep(G=0, D=1)]),
        "with `guards()`": (Narrow(), [GANStep(G=0, D=1), *guards()]),
    }
    trainers = race_trainers(setups, pair.real, rounds)

    rows = [
        [
            name,
            base,
            f"{times.seconds(name) * 1e3:.1f}",
            f"{ratio:.3f}",
            verdict(ratio, limit) if limit else "",
        ]
        for times, name, base, limit in [
            (plain, STEP, "an expert's loop", 1.05),
            *((plain, name, STEP, limit) for name, (_, limit) in GUARDS.items()),
            (plain, FLOOR, STEP, 0),
            (trainers, "with `guards()`", "`GANStep`", 1.1),
        ]
        for ratio in [times.ratio(name, base)]
    ]
    print(table([f"Deep, narrow pair, on {DEVICE}", "Over", "ms", "Ratio", "Target"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
