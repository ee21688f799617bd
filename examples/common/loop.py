"""The training loop: progress, saving, resuming and stopping.

A step depends only on the saved state and on its own number: its batch is made from that number, and the
global random generators are seeded with it. That is why a resumed run ends where an unbroken one does.
"""

from __future__ import annotations

import enum
import logging
import random
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, SupportsFloat, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from examples.common import LAUNCHED, saving, stopping
from examples.common.world import World
from safetrain import UsageError

Batch = TypeVar("Batch")

CHECKPOINT = "checkpoint.pt"


@dataclass
class Job(Generic[Batch]):
    """What an example gives the loop."""

    recipe: Mapping[str, object]
    """The settings that define the experiment, as plain values. A checkpoint with others isn't resumed."""
    state: Mapping[str, saving.Stateful]
    """The networks (without DDP wrappers), the optimizers and the guard."""
    batch: Callable[[int], Batch]
    """Makes a step's batch on the CPU, from the step's number alone. It must pickle, for `--workers`."""
    step: Callable[[Batch], Mapping[str, SupportsFloat]]
    """Trains on a batch, and returns the figures to show."""
    preview: Callable[[], object] | None = None
    """Called on the first rank after each save but the last, to write pictures. It must change no state."""
    pretrained: bool = False
    """Whether the first weights are worth evaluating, with no checkpoint and no step."""
    how_to_use: str = ""
    """The command that runs the trained model on the user's own input."""


class _Stop(enum.IntEnum):
    NO = 0
    TIME = 1
    SIGNAL = 2


def train(job: Job[Batch], options: Namespace, world: World) -> int:
    """Train until `--steps` or `--minutes`, and return the number of steps taken since the run began.

    Ctrl-C, SIGTERM and SIGHUP finish the step, save and exit. A batch that can't be made saves too.
    """
    path = options.out / CHECKPOINT
    if not (options.steps or resumes(options) or job.pretrained):
        why = "--restart discards the checkpoint" if path.exists() else f"there is no {path}"
        raise UsageError(
            f"--steps 0 would evaluate untrained networks: {why}. Name a trained run with --out, or raise --steps."
        )
    check_writable(options.out)
    choices = f"\nTo use its model, type: {job.how_to_use}\n" if job.how_to_use else " "
    choices += "To train another, choose a new --out. --restart deletes this model, and starts again."
    done = saving.resume(path, job.recipe, job.state, choices) if resumes(options) else 0
    if done and done >= options.steps:
        world.say(f"{path} is already at step {done}. Raise --steps to go on.{choices}")
        return done
    if done:
        world.say(f"Resuming from step {done} of {path}.")

    deadline = LAUNCHED + 60 * options.minutes if options.minutes else float("inf")
    batches = stopping.batches(job.batch, range(done, options.steps), options.workers)
    stop, first = _Stop.NO, done
    with (
        _Progress(done, options.steps, world) as progress,
        stopping.catching_signals() as signalled,
        closing(batches),
    ):
        while done < options.steps:
            try:
                batch = _next_on_every_rank(batches, world)
            except Exception:
                if done > first:
                    if world.leads:
                        saving.save(path, done, job.recipe, job.state)
                    world.say(
                        f"Saved step {done} of {options.steps}. Mend the fault, and run it again to go on."
                    )
                    world.highest(0)  # torchrun ends every rank once one has failed, so wait for the save.
                raise
            _seed(options.seed, done, world.rank)
            figures = job.step(batch)
            done += 1
            wish = (
                _Stop.SIGNAL
                if signalled.is_set()
                else _Stop.TIME
                if time.monotonic() > deadline
                else _Stop.NO
            )
            stop = _Stop(world.highest(wish))
            last = bool(stop) or done == options.steps
            if world.leads and (last or done % options.save_every == 0):
                saving.save(path, done, job.recipe, job.state)
                if job.preview and not last:
                    job.preview()
            progress.advance(figures)  # After the save, since the terminal may be gone.
            if last:
                break
    if stop and done < options.steps:
        reason = f"at the limit of {options.minutes:g} minutes" if stop is _Stop.TIME else "on request"
        world.say(f"Stopped {reason} and saved step {done} of {options.steps}. Run it again to go on.")
    if stop is _Stop.SIGNAL:
        raise KeyboardInterrupt
    return done


def _next_on_every_rank(batches: Iterator[Batch], world: World) -> Batch:
    """The next batch. If one rank can't make its own, all raise."""
    try:
        batch = next(batches)
    except Exception:
        world.highest(1)
        raise
    if world.highest(0):
        raise UsageError("Another rank couldn't make its batch. See its error.")
    return batch


def resumes(options: Namespace) -> bool:
    """Whether `train` will go on from a checkpoint."""
    return not options.restart and (options.out / CHECKPOINT).exists()


def check_writable(folder: Path) -> None:
    """Find out now, not at the first save."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"Can't write to the folder {folder}: {error.strerror}. Choose another --out."
        ) from None


def _seed(*keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class _Progress(logging.Handler):
    """A bar on a terminal, or a line now and then in a log, with safetrain's messages between."""

    def __init__(self, done: int, total: int, world: World) -> None:
        super().__init__()
        self._live = sys.stderr.isatty()
        self._world = world
        self._done, self._first, self._total = done, done, total
        self._bar = tqdm(
            initial=done,
            total=total,
            unit="step",
            dynamic_ncols=True,
            disable=not (self._live and world.leads),
        )
        self._started = self._due = time.monotonic()

    def __enter__(self) -> _Progress:
        logging.getLogger("safetrain").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("safetrain").removeHandler(self)
        self._bar.close()

    def emit(self, record: logging.LogRecord) -> None:
        rank = f"rank {self._world.rank}, " if self._world.size > 1 else ""
        tqdm.write(f"[{rank}step {self._done + 1}] {record.getMessage()}", file=sys.stderr)

    def advance(self, figures: Mapping[str, SupportsFloat]) -> None:
        self._done += 1
        self._bar.update()
        now = time.monotonic()
        # Reading a figure waits for the GPU, so it isn't done at every step.
        if now < self._due and self._done < self._total:
            return
        self._due = now + (0.5 if self._live else 10)
        text = "  ".join(f"{name} {float(value):.3f}" for name, value in figures.items())
        if self._live:
            self._bar.set_postfix_str(text)
        else:
            pace = (now - self._started) / (self._done - self._first)
            self._world.say(f"step {self._done}/{self._total}  {pace:.2f} s/step  {text}")
