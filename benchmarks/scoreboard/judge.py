"""Plays a game under a tool, and judges it by what it left and what it said."""

from __future__ import annotations

import contextlib
import datetime
import enum
import io
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch import distributed as dist

import safetrain
from benchmarks.scoreboard import tools
from benchmarks.scoreboard.game import Game, reference
from benchmarks.scoreboard.standins import SmallMemory

TORCH, ANOMALY, LIGHTNING, ACCELERATE = "torch", "`detect_anomaly`", "Lightning", "accelerate"
CHECK, SAFETRAIN = "`safetrain check`", "safetrain"
COLUMNS = (TORCH, ANOMALY, LIGHTNING, ACCELERATE, CHECK, SAFETRAIN)
PATIENCE = datetime.timedelta(seconds=10)


class Outcome(enum.StrEnum):
    PREVENTED = "prevented"
    REPORTED = "reported"
    CRASHED = "crashed"
    HUNG = "hung"
    MISSED = "missed"


@dataclass
class Run:
    """What one process did."""

    right: bool = False
    error: str = ""
    said: list[str] = field(default_factory=list)
    alarmed: bool = False
    """safetrain warned, or `check` had a finding."""


def applies(row: type[Game], column: str) -> bool:
    return not row.lightning_only or column in (LIGHTNING, CHECK, SAFETRAIN)


def judge(row: type[Game], column: str) -> tuple[Outcome, str]:
    """The outcome, and the message that decided it."""
    runs = play(row, column, faulty=True)
    errors = [run.error for run in runs if run.error]
    if all(run.right for run in runs):
        return Outcome.PREVENTED, ""
    if any(re.search("timed out|timeout", error, re.IGNORECASE) for error in errors):
        return Outcome.HUNG, errors[
            0
        ]  # By default that takes half an hour, so what is said then is too late.
    if naming := _naming(row, runs):
        return Outcome.REPORTED, naming
    if errors:
        return Outcome.CRASHED, errors[0]
    return Outcome.MISSED, ""


def control(row: type[Game], column: str) -> None:
    """The correct twin must come out right and unremarked, or the outcome might not be the fault's doing."""
    runs = play(row, column, faulty=False)
    if _naming(row, runs) or any(run.alarmed or not run.right for run in runs):
        raise AssertionError(f"The correct twin of {row.__name__} isn't clean under {column}: {runs}")


def _naming(row: type[Game], runs: list[Run]) -> str:
    messages = (message for run in runs for message in (run.error, *run.said))
    return next((message for message in messages if re.search(row.cause, message, re.IGNORECASE)), "")


def play(row: type[Game], column: str, *, faulty: bool) -> list[Run]:
    with tempfile.TemporaryDirectory() as folder:
        if row.ranks == 1:
            with contextlib.chdir(folder):
                return [_play(row, column, faulty)]
        # Forking from a server saves each rank from importing torch.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            [__name__, "benchmarks.scoreboard.trainer", "accelerate", "torch._dynamo"]
        )
        with context.Pool(row.ranks) as pool:
            jobs = [(row, column, faulty, rank, Path(folder)) for rank in range(row.ranks)]
            return pool.starmap_async(_play_rank, jobs, chunksize=1).get(timeout=180)


def _play_rank(row: type[Game], column: str, faulty: bool, rank: int, folder: Path) -> Run:
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(row.ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(row.ranks), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), 12 * PATIENCE, row.ranks, rank)
    if faulty and row.may_hang:
        dist.distributed_c10d._set_pg_timeout(PATIENCE)
    return _play(row, column, faulty, rank)


def _play(row: type[Game], column: str, faulty: bool, rank: int | None = None) -> Run:
    start, meant, peak = _meant(row)
    game, run = row(faulty, rank), Run()
    tool = _tool(game, column)
    memory = SmallMemory(int(row.memory * peak)) if faulty and row.memory else contextlib.nullcontext()
    with _listening(run):
        try:
            with row.machine(), memory:
                tools.checked(tool.run) if column == CHECK else tool.run()
        except Exception as error:
            run.error = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            return run
    result = game.result()
    run.right = all(_close(result[name], meant[name], start[name], *row.tolerance) for name in meant)
    return run


def _tool(game: Game, column: str) -> tools.Plain:
    if column == LIGHTNING or game.lightning_only:
        from benchmarks.scoreboard.trainer import Callbacks, Lightning

        return Callbacks(game) if column == SAFETRAIN else Lightning(game)
    kinds = {ANOMALY: tools.Anomaly, ACCELERATE: tools.Accelerate, SAFETRAIN: tools.Safetrain}
    return kinds.get(column, tools.Plain)(game)


def _meant(row: type[Game]) -> tuple[dict[str, Tensor], dict[str, Tensor], int]:
    """The values before and after the reference run, and the memory that it needs."""
    game = row(faulty=False)
    start = game.result()
    with SmallMemory() as memory:
        reference(game)
    return start, game.result(), memory.peak


def _close(got: Tensor, meant: Tensor, start: Tensor, share: float, amount: float) -> bool:
    change = meant - start if start.shape == meant.shape else meant
    return got.shape == meant.shape and bool((got - meant).norm() <= share * change.norm() + amount)


@contextlib.contextmanager
def _listening(run: Run) -> Iterator[None]:
    """Collects warnings and log records, whoever makes them."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run.said.append(record.getMessage())
            run.alarmed |= record.name == tools.log.name

    loggers = [logging.getLogger(name) for name in ("", "pytorch_lightning", "lightning_fabric")]
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [Collector()]
        stack.enter_context(mock.patch("sys.__stderr__", io.StringIO()))  # where check prints tracebacks
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield
    # detect_anomaly quotes the forward pass's source, whose words are no diagnosis.
    run.said += [str(warning.message).partition("Traceback of forward call")[0] for warning in caught]
    run.alarmed |= any(issubclass(warning.category, safetrain.SafeTrainWarning) for warning in caught)
