"""`safetrain run`: a script under `with oom_guard():`. torch is imported only when the script imports it."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetrain._errors import SafeTrainError
from safetrain._explain.explain import explain
from safetrain._explain.notes import is_annotated
from safetrain._patch import Patch
from safetrain._program import Program, after_import, print_traceback
from safetrain._threads import calling_thread

log = logging.getLogger("safetrain")

_RANKS = (
    "The script trains in other processes, which aren't guarded. Start each rank under the guard: "
    "`torchrun --nproc-per-node 2 -m safetrain run train.py`."
)
_THREADS = (
    "The script computes on other threads, which aren't guarded. Put `with safetrain.oom_guard():` inside the "
    "thread's function. In place of DataParallel, use DistributedDataParallel."
)
_COMPILED = (
    "The script runs code under torch.compile, which stays compiled and isn't guarded. To guard all of it, set "
    "TORCHDYNAMO_DISABLE=1."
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


@contextmanager
def _guarding(memory_limit: int | None) -> Iterator[None]:
    import torch

    from safetrain._memory.block import GuardedBlock
    from safetrain._memory.oom_guard import oom_guard
    from safetrain._torch.calls import eager
    from safetrain._torch.optimizers import before_steps

    block = GuardedBlock(oom_guard(memory_limit=memory_limit).options, "The script")
    home, launched, said = (threading.get_ident(), os.getpid()), "RANK" in os.environ, set()

    def say(notice: str) -> None:
        if notice not in said:
            said.add(notice)
            log.warning("safetrain run: %s", notice)

    @eager
    def before_step(*_: object) -> None:
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        if os.getpid() != home[1] or (in_group and not launched and torch.distributed.get_world_size() > 1):
            say(_RANKS)
        elif calling_thread() != home[0]:
            say(_THREADS)

    def announced(owner: object, name: str, notice: str) -> Patch:
        def call(*args: Any, **kwargs: Any) -> Any:
            say(notice)
            return patch.original(*args, **kwargs)

        patch = Patch(owner, name, call)
        return patch

    block.watch.on_compiled = lambda: say(_COMPILED)
    with (
        before_steps(before_step),
        announced(torch.multiprocessing, "start_processes", _RANKS),
        announced(sys.modules["torch.multiprocessing.spawn"], "start_processes", _RANKS),
        announced(torch.nn.DataParallel, "parallel_apply", _THREADS),
        block.guarding(),
    ):
        yield
