"""`safetrain run`: a script under `with oom_guard():`. torch is imported only when the script imports it."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetrain._errors import SafeTrainError
from safetrain._explain.explain import explain
from safetrain._explain.notes import is_annotated
from safetrain._patch import Patch
from safetrain._program import Program, after_import, print_traceback

log = logging.getLogger("safetrain")

_RANKS = (
    "The script trains in processes that aren't guarded. Start them with torch.multiprocessing.spawn, or each one "
    "under the guard: "
    "`torchrun --nproc-per-node 2 -m safetrain run train.py`."
)
_THREADS = (
    "The script computes on other threads, which aren't guarded. Put `with safetrain.oom_guard():` inside the "
    "thread's function. In place of DataParallel, use DistributedDataParallel."
)


def run(program: Program, memory_limit: int | None) -> int:
    """Run `program`, and return its exit status. Its own SystemExit passes through."""
    home = threading.get_ident()
    try:
        with ExitStack() as stack:

            def start() -> None:
                if threading.get_ident() == home:
                    stack.enter_context(_guarding(memory_limit))
                else:
                    log.warning("safetrain run: %s", _THREADS)

            with after_import("torch", start):
                program.run()
    except Exception as error:
        print_traceback(error)
        if not isinstance(error, SafeTrainError) and not is_annotated(error) and (known := explain(error)):
            print(f"\nsafetrain knows this error:\n{known.advice()}", file=sys.stderr)
        return 1
    return 0


def _run_guarded(function: Callable[..., object], memory_limit: int | None, *args: object) -> object:
    """What a process that the script starts with `spawn` runs, in place of the script's own function."""
    with _guarding(memory_limit):
        return function(*args)


@contextmanager
def _guarding(memory_limit: int | None) -> Iterator[None]:
    import torch

    from safetrain._memory.guard import Guard
    from safetrain._memory.options import read_options
    from safetrain._torch.modes import current_mode, uncompiled
    from safetrain._torch.optimizers import before_steps

    guard = Guard("The script", read_options((), memory_limit=memory_limit))
    home, said = os.getpid(), set()

    def say(notice: str) -> None:
        if notice not in said:
            said.add(notice)
            log.warning("safetrain run: %s", notice)

    @uncompiled
    def before_step(*_: object) -> None:
        if current_mode() is None:
            say(_THREADS if os.getpid() == home else _RANKS)

    def parallel_apply(*args: Any, **kwargs: Any) -> Any:
        say(_THREADS)
        return threads.original(*args, **kwargs)

    def start_processes(fn: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        return patches[0].original(functools.partial(_run_guarded, fn, memory_limit), *args, **kwargs)

    threads = Patch(torch.nn.DataParallel, "parallel_apply", parallel_apply)
    owners = torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]
    patches = [Patch(owner, "start_processes", start_processes) for owner in owners]
    try:
        with before_steps(before_step), threads, patches[0], patches[1], guard.around_a_loop():
            yield
    finally:
        if not isinstance(sys.exception(), Exception):
            print(f"safetrain run{guard.reporter.rank}: {guard.reporter.summary()}", file=sys.stderr)
