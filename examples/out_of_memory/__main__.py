"""Runs one GAN with plenty of memory, with too little, under `safetrain run`, and with `min_batch=`.

This program stands in for a container: it kills a run whose resident memory passes the limit.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

MIB = 2**20
TRAIN, ADAPT = "examples.out_of_memory.train", "examples.out_of_memory.adapt"


@dataclass
class Run:
    title: str
    seconds: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    was_killed: bool = False


def run(title: str, arguments: list[object], limit: float = float("inf")) -> Run:
    print(f"\n== {title}", flush=True)
    found, start = Run(title), time.monotonic()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with psutil.Popen(
        [sys.executable, "-m", *map(str, arguments)], env=environment, stderr=subprocess.STDOUT
    ) as child:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if size := child.memory_info().rss:
                    found.sizes.append(size)
                    found.seconds.append(time.monotonic() - start)
                if size > limit and not found.was_killed:
                    child.kill()
                    found.was_killed = True
                    print(f"Killed: out of memory at {limit / MIB:.0f} MiB.")
            time.sleep(0.01)
        if child.returncode and not found.was_killed:
            raise SystemExit(f"That run failed with status {child.returncode}.")
    return found


def compare(path: Path, reference: Path) -> None:
    pairs = zip(*(torch.load(each, weights_only=True) for each in (path, reference)), strict=True)
    gap = max((one - other).abs().max().item() for one, other in pairs)
    print(
        "The weights are those of the run with plenty, "
        + (f"to within {gap:.0e}." if gap else "bit for bit.")
    )


def draw(path: Path, runs: list[Run], limit: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.7), dpi=110, layout="constrained")
    for index, (axes, each) in enumerate(
        zip(figure.subplots(1, 4, sharex=True, sharey=True), runs, strict=True)
    ):
        sizes = [size / MIB for size in each.sizes]
        axes.fill_between(each.seconds, sizes, color=f"C{(7, 3, 0, 2)[index]}", alpha=0.7, linewidth=0)
        if index:
            axes.axhline(limit / MIB, color="black", linestyle="--", linewidth=1)
            axes.annotate(
                "killed" if each.was_killed else "limit", (1, limit / MIB), (0, 3), textcoords="offset points"
            )
        axes.set(title=each.title, xlabel="seconds", ylabel="" if index else "resident memory, MiB")
        axes.margins(x=0)
    axes.set_ylim(0)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.out_of_memory", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/out-of-memory"), help="where the picture goes")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    plenty = run("plenty of memory", [TRAIN, out / "plenty.pt"])
    # This process has imported torch too, so its own size tells what a run needs before it trains.
    idle = psutil.Process().memory_info().rss
    limit = idle + (max(plenty.sizes) - idle) * 3 // 10
    # On a CPU the guard works from forecasts, so it aims below the point at which a run is killed.
    aim = f"{0.85 * limit / MIB:.0f}MiB"
    runs = [plenty, run("too little", [TRAIN, out / "short.pt"], limit)]
    runs.append(
        run("safetrain run", ["safetrain", "run", "--memory-limit", aim, "-m", TRAIN, out / "run.pt"], limit)
    )
    if not runs[-1].was_killed:
        compare(out / "run.pt", out / "plenty.pt")
    runs.append(run("min_batch=1", [ADAPT, out / "adapt.pt", aim], limit))
    if not runs[-1].was_killed:
        compare(out / "adapt.pt", out / "plenty.pt")
    draw(out / "memory.png", runs, limit)
    print(f"\nMemory over time is drawn in {out / 'memory.png'}.")
    if [each.was_killed for each in runs] != [False, True, False, False]:
        raise SystemExit("Only the unguarded run should have been killed.")


if __name__ == "__main__":
    main()
