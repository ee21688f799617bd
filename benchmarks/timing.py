"""Interleaved timing. Each round runs every contender once, so drift in the machine's speed cancels in the ratios."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Timings:
    """Seconds a call, by contender and round."""

    rounds: Mapping[str, Sequence[float]]

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def ratio(self, name: str, base: str) -> float:
        """The median over rounds of `name`'s time over `base`'s."""
        return statistics.median(a / b for a, b in zip(self.rounds[name], self.rounds[base], strict=True))


def _now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(contenders: Mapping[str, Callable[[], object]], *, rounds: int = 30, calls: int = 1) -> Timings:
    """Time `calls` calls of each contender a round, in shuffled order, after two rounds of warming up."""
    order, shuffle = list(contenders), random.Random(0).shuffle
    times: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds + 2):
        shuffle(order)
        for name in order:
            run, start = contenders[name], _now()
            for _ in range(calls):
                run()
            times[name].append((_now() - start) / calls)
    return Timings({name: values[2:] for name, values in times.items()})


def verdict(value: float, limit: float) -> str:
    """A table cell that sets a figure against its target."""
    return f"at most {limit:g}: {'met' if value <= limit else 'MISSED'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
