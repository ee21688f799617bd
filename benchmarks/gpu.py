"""Runs the `gpu` tests, both demos and the benchmarks on this machine's GPU, and writes one report. See `make gpu`.

A borrowed GPU is short of time, so every part has a limit, and the report is rewritten as each part ends.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.timing import table

_LINES_KEPT = 400


@dataclass(frozen=True)
class Part:
    title: str
    arguments: Sequence[str]
    seconds: int


@dataclass(frozen=True)
class Outcome:
    part: Part
    verdict: str
    seconds: float
    output: str


def stages(folder: Path) -> list[list[Part]]:
    """The parts of a stage run at once, so whatever is timed has a stage to itself. The limits add up to 505 s."""
    workers = ["--numprocesses", "4"] if importlib.util.find_spec("xdist") else []
    tests = [
        "pytest",
        "-m",
        "gpu",
        "-q",
        "-ra",
        "--tb=short",
        "--show-capture=no",
        "--disable-warnings",
        *workers,
    ]
    demo = ["--preset", "demo", "--device", "cuda", "--out"]
    return [
        [
            Part("The gpu tests", tests, 220),
            Part("The EdgeConnect demo", ["examples.edgeconnect", *demo, str(folder / "edgeconnect")], 220),
            Part("The vid2vid demo", ["examples.vid2vid", *demo, str(folder / "vid2vid")], 220),
        ],
        [Part("The step", ["benchmarks.step"], 90)],
        [Part("Memory", ["benchmarks.memory", "split", "overhead", "operations"], 45)],
        [Part("Time against memory", ["benchmarks.rescue", "--scale", "32", "residual", "penalty"], 60)],
        [Part("Guards", ["benchmarks.guards"], 20)],
        [Part("The host's time", ["benchmarks.host", "--rounds", "40"], 30)],
        [Part("Lightning", ["benchmarks.lightning"], 40)],
    ]


def run(part: Part) -> Outcome:
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *part.arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env={"OMP_NUM_THREADS": "1", **os.environ},
        start_new_session=True,  # so that its own children can be stopped with it
    )
    try:
        output = process.communicate(timeout=part.seconds)[0]
        verdict = "FAILED" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output, verdict = process.communicate()[0], "OUT OF TIME"
    return Outcome(part, verdict, time.monotonic() - start, output)


def report(outcomes: Sequence[Outcome]) -> Iterator[str]:
    yield f"# safetrain on {torch.cuda.get_device_name()}"
    yield (
        f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"cuDNN {torch.backends.cudnn.version()}."
    )
    yield table(
        ["Part", "Result", "Seconds"], ((o.part.title, o.verdict, round(o.seconds)) for o in outcomes)
    )
    for outcome in outcomes:
        yield f"## {outcome.part.title}"
        yield "\n".join(["````text", *outcome.output.splitlines()[-_LINES_KEPT:], "````"])


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True, help="the Markdown file to write")
    path = parser.parse_args(argv).report
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. `python -m safetrain doctor` says why.")
    path.parent.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for stage in stages(Path(folder)):
            for outcome in pool.map(run, stage):
                outcomes.append(outcome)
                print(f"{outcome.part.title}: {outcome.verdict}, {outcome.seconds:.0f} s", flush=True)
                path.write_text("\n\n".join(report(outcomes)) + "\n", encoding="utf-8")
    print(f"The report is in {path}.")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
