"""`check` watches a training loop, and judges what reached its optimizers.

Here is the form for notebooks. `run` has the command, and `watch` is where to start reading how both work.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from safetrain._check.files import PythonWrites
from safetrain._check.report import Ending, Report, Words
from safetrain._check.run import WAIT, conclude_after
from safetrain._check.threads import Stop
from safetrain._errors import UsageError

if TYPE_CHECKING:
    from types import TracebackType

_WORDS = Words("The block", "`steps=`", "`wait=`")


class check:
    """Watch the loop inside a `with` block for its first steps, stop it, and print its faults.

    It does what `safetrain check train.py` does, where there is no script to run, as in a notebook. The loop really
    runs, so the networks keep those steps. Files that the block changes through Python, `torch.save` or safetensors
    are put back. An error in the block is raised as usual, after the report.

    Args:
        steps: Stop when the busiest optimizer has taken this many steps, and the others have had their turn.
        wait: The seconds to go on after that, for an optimizer that hasn't stepped or a network that hasn't run.

    Returns:
        A report, which is filled in when the block ends. Its `status` is 0 for no faults, 1 for faults, and 2 if a
        part of the training wasn't seen. `findings` and `notes` have a `kind`, `file`, `line`, `network`, `message`
        and `fix`. `files` lists what was `restored` and what was `created`.

    Example:
        This loop forgets `optimizer.zero_grad()`.

        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> with safetrain.check(steps=5) as report:  # doctest: +ELLIPSIS
        ...     while True:
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         _ = optimizer.step()
        <...: reused-gradient (model)...
        >>> report.status
        1
    """

    def __init__(self, steps: int = 20, *, wait: float = WAIT) -> None:
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            given = repr(steps)[:40] if isinstance(steps, int | float | str) else f"a {type(steps).__name__}"
            raise UsageError(
                f"check's steps= is a whole number from 1 up, not {given}. Write `with check(steps=20):`."
            )
        if isinstance(wait, bool) or not isinstance(wait, int | float) or not wait >= 0:
            raise UsageError(f"check's wait= is a number of seconds, 0 or more, not {repr(wait)[:40]}.")
        self._steps, self._wait = steps, wait

    def __enter__(self) -> Report:
        # It imports torch, which the command leaves to the script.
        from safetrain._check.watch import TrainingObserver

        caller = sys._getframe(1)
        watch = TrainingObserver(self._steps, self._wait, self._stop, caller.f_back, _WORDS)
        with ExitStack() as stack:
            stack.enter_context(watch.installed())
            self._writes = stack.enter_context(PythonWrites())
            watch.adopt(caller)
            stack.enter_context(watch.on_this_thread())
            self._watch, self._installed = watch, stack.pop_all()
        self._stopped: Report | None = None
        self._report = Report(2, "The block hasn't ended yet.")
        return self._report

    def _stop(self, text: str, ending: Ending) -> None:
        self._stopped = self._stopped or self._watch.report(text, ending)
        raise Stop

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        try:
            with self._installed:
                files = self._writes.put_back()
            report = (self._stopped or conclude_after(self._watch, error, _WORDS)).with_files(files)
        finally:
            del self._watch  # It holds every parameter that it has seen.
        vars(self._report).update(vars(report))
        print(self._report)
        return isinstance(error, Stop)
