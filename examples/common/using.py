"""What the commands that use a trained model share: their flags, the run's checkpoint, tiles and progress."""

from __future__ import annotations

import argparse
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

import safetrain
from examples.common import loop, saving
from examples.common.borrowed import add_limit_flags, advising, memory_limit, warn
from safetrain import UsageError

Item = TypeVar("Item")

_LOG_EVERY = 10  # seconds between lines of progress, where there is no terminal


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command, description=description)
    parser.add_argument("run", type=Path, help="the folder of a training run, or its checkpoint")
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one"
    )
    add_limit_flags(parser)
    return parser


def read_run(run: Path) -> dict[str, Any]:
    """The checkpoint of a run. It is only read."""
    path = run / loop.CHECKPOINT if run.is_dir() else run
    if not path.exists():
        raise UsageError(f"There is no {path}. Give the folder of a training run first, and then your input.")
    return saving.read(path)


def default_out(run: Path, name: str) -> Path:
    return (run if run.is_dir() else run.parent) / name


def check_targets(targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Find out before the work whether the results can be written, and would replace no input."""
    # By file and not by name, since a disk may ignore letter case.
    given = {(found.st_dev, found.st_ino) for found in (path.stat() for path in inputs if path.exists())}
    for target in targets:
        if target.exists() and ((found := target.stat()).st_dev, found.st_ino) in given:
            raise UsageError(f"A result would replace your input {target}. Choose another --out.")
    for folder in {target.parent for target in targets}:
        loop.check_writable(folder)


def result_names(paths: Sequence[Path], suffix: str) -> list[Path]:
    """With this suffix. a.jpg beside a.png keeps its own too, so that the two results differ."""
    plain = [path.with_suffix(suffix) for path in paths]
    counts = Counter(str(name).lower() for name in plain)
    return [
        name if counts[str(name).lower()] == 1 else path.with_name(path.name + suffix)
        for path, name in zip(paths, plain, strict=True)
    ]


def in_tiles(
    function: Callable[..., Tensor], options: argparse.Namespace, device: torch.device, multiple_of: int
) -> Callable[..., Tensor]:
    """The function, run in tiles on any image that doesn't fit in memory."""
    limit = memory_limit(options, device)
    print("If memory runs out, an image may be made in tiles, which can change it slightly.")
    guarded = safetrain.oom_guard(rungs=["tile"], memory_limit=limit, multiple_of=multiple_of)(function)
    return advising(options, ["close other programs", "choose another --device"])(guarded)


class Progress(logging.Handler):
    """A bar on a terminal, or a line now and then in a log. It shows the tiles that safetrain logs."""

    def __init__(self, total: int, unit: str) -> None:
        super().__init__()
        self._done, self._total, self._unit = 0, total, unit
        self._live = sys.stderr.isatty()
        self._bar = tqdm(total=total, unit=unit, dynamic_ncols=True, disable=not self._live)
        self._due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.DEBUG:
            self._show(self._done + 1, record.getMessage().lower())

    def counting(self, items: Iterable[Item]) -> Iterator[Item]:
        """Each item counts as done when the next is asked for."""
        for item in items:
            yield item
            self._done += 1
            self._bar.update()
            self._show(self._done, "")

    def _show(self, number: int, detail: str) -> None:
        if self._live:
            self._bar.set_postfix_str(detail)
        elif time.monotonic() >= self._due or (number == self._total and not detail):
            self._due = time.monotonic() + _LOG_EVERY
            print(f"{self._unit} {number} of {self._total}  {detail}".rstrip(), file=sys.stderr, flush=True)

    @contextmanager
    def shown(self) -> Iterator[Progress]:
        log = logging.getLogger("safetrain")
        level = log.level
        log.setLevel(logging.DEBUG)
        log.addHandler(self)
        try:
            with warnings.catch_warnings(), self._bar:
                warnings.simplefilter("default", safetrain.SplitWarning)
                warnings.showwarning = lambda message, *_: warn(str(message))
                yield self
        finally:
            log.removeHandler(self)
            log.setLevel(level)
