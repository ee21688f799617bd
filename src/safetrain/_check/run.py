"""Runs a program under watch, and says how it ended. torch is imported only when the program imports it."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from safetrain._check import supervisor
from safetrain._check.files import PythonWrites
from safetrain._check.report import Crash, Ending, Finding, Line, Report, Words
from safetrain._check.threads import Stop, Threads
from safetrain._errors import SafeTrainError
from safetrain._explain.explain import explain, headline
from safetrain._explain.notes import is_annotated
from safetrain._program import Program, after_import, print_traceback
from safetrain._threads import calling_thread

if TYPE_CHECKING:
    from safetrain._check.watch import TrainingObserver

T = TypeVar("T")


WAIT = 60.0  # Seconds. A WGAN's first 300 critic steps take less on a GPU.
_STOPS_IGNORED = 20  # A bare `except:` in the loop catches every one, and then only ending the process helps.
_GRACE_SECONDS = 5.0  # For `finally` blocks, before the process is ended.


def _is_crash(error: BaseException) -> bool:
    return not isinstance(error, KeyboardInterrupt | SystemExit)


def conclude(
    watch: TrainingObserver | None,
    text: str,
    ending: Ending,
    crash: Crash | None = None,
    *,
    is_known: bool = False,
) -> Report:
    if watch is None:  # The script never imported torch.
        return Report.of(text, ending, {}, [], [], crash, is_known=is_known, saw_all=True)
    return watch.report(text, ending, crash, is_known=is_known)


def conclude_after(watch: TrainingObserver | None, error: BaseException | None, words: Words) -> Report:
    """The report for a script that has ended by itself, with this error or with none."""
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return conclude(watch, f"{words.subject} ran to its end.", Ending.FINISHED)
    if not _is_crash(error):
        what = f"exited with {error.code!r}" if isinstance(error, SystemExit) else "was interrupted"
        return conclude(watch, f"{words.subject} {what}.", Ending.BROKEN)
    if watch is not None:
        watch.crashed(error)
    explanation = explain(error)
    crash = Crash(headline(error), None if is_annotated(error) else explanation)
    is_known = explanation is not None or isinstance(error, SafeTrainError)
    return conclude(
        watch, f"{words.subject} raised {type(error).__name__}.", Ending.BROKEN, crash, is_known=is_known
    )


class _Run:
    def __init__(
        self, steps: int, wait: float, publish: Callable[[Report], None], outside: FrameType
    ) -> None:
        self._steps, self._wait, self._publish, self._outside = steps, wait, publish, outside
        self._watch: TrainingObserver | None = None
        self._stopped: Report | None = None
        self._stops = 0
        self._process = os.getpid()
        self._home = threading.get_ident()
        self._published = False
        self._lock = threading.RLock()
        self.threads = Threads(self._watch_thread)

    def start_watching(self, stack: ExitStack) -> None:
        from safetrain._check.watch import TrainingObserver

        self._watch = TrainingObserver(self._steps, self._wait, self._stop, self._outside, Words())
        stack.enter_context(self._watch.installed())
        self._watch_thread()

    def _watch_thread(self) -> None:
        if self._watch is not None and (stack := self.threads.stack()) is not None:
            stack.enter_context(self._watch.on_this_thread())

    def await_training(self) -> None:
        """The script's last line has run. If it trains on another thread, that one's end is the run's."""
        if self._watch is None or self._home not in self._watch.stepping:
            self.threads.wait()
            if self.threads.error is not None:
                raise self.threads.error

    def _stop(self, text: str, ending: Ending) -> None:
        if os.getpid() != self._process:
            return
        # Judged here, while the script's variables still exist.
        self._stopped = self._stopped or conclude(self._watch, text, ending)
        self._stops += 1
        if self._stops > _STOPS_IGNORED:
            self._leave(self._stopped)
        if calling_thread() != self._home:  # The main thread may wait for this one for ever.
            _later(self._leave, self._stopped)
        raise Stop

    def _leave(self, report: Report) -> None:
        with self._lock:
            if not self._published:
                self.publish(report)
                os._exit(report.status)

    def was_stopped(self) -> bool:
        return self._stopped is not None

    def conclude(self, error: BaseException | None) -> Report:
        if self._stopped is not None:
            return self._stopped
        # Python has printed a thread's error already.
        if error is not None and _is_crash(error) and error is not self.threads.error:
            print_traceback(error)
        return conclude_after(self._watch, error, Words())

    def publish(self, report: Report) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with suppress(AttributeError, OSError, ValueError):  # The script may have replaced or closed it.
                stream.flush()  # type: ignore[union-attr]
        with self._lock:
            self._published = True
            self._publish(report)


def check(
    program: Program,
    publish: Callable[[Report], None],
    *,
    steps: int,
    wait: float = WAIT,
    sync: bool = False,
    owns_process: bool = False,
) -> int:
    """Run `program` for its first steps, put back the files that it changed, and hand the report to `publish`.

    Returns the exit status. `owns_process` says that the process ends with it, so that it may fork.
    """
    notes = []
    if sync:
        os.environ.update(CUDA_LAUNCH_BLOCKING="1", HIP_LAUNCH_BLOCKING="1")
        message = "`--sync` set CUDA_LAUNCH_BLOCKING=1. That makes a GPU slower, and may hide a race between streams."
        notes.append(Finding.at(Line(program.target, 1), "altered", "", message))

    def publish_with_notes(report: Report) -> None:
        publish(replace(report, notes=[*report.notes, *notes]))

    send = supervisor.fork(publish_with_notes) if owns_process else None
    if send is not None:
        return _check(program, send, steps, wait)
    writes, reports = PythonWrites(), []

    def put_back_and_publish(report: Report) -> None:
        reports.append(report.with_files(writes.put_back()))
        publish_with_notes(reports[0])

    with ExitStack() as stack:
        if owns_process:
            atexit.register(writes.close)  # It is the last to run, after the script's own handlers.
        else:
            stack.enter_context(writes)
        _check(program, put_back_and_publish, steps, wait)
    return reports[0].status


def _check(program: Program, publish: Callable[[Report], None], steps: int, wait: float) -> int:
    run, threads = _Run(steps, wait, publish, sys._getframe()), set(threading.enumerate())
    with ExitStack() as stack:
        try:
            with run.threads.followed(), after_import("torch", lambda: run.start_watching(stack)):
                replace(program, then=run.await_training).run()
        except BaseException as error:
            report, cut_short = run.conclude(error), True
        else:
            report, cut_short = run.conclude(None), run.was_stopped()
    run.publish(report)
    if cut_short and any(not thread.daemon for thread in set(threading.enumerate()) - threads):
        # Python would wait for ever for a thread that feeds a loop which no longer runs.
        _later(os._exit, report.status)
    return report.status


def _later(action: Callable[[T], object], argument: T) -> None:
    timer = threading.Timer(_GRACE_SECONDS, action, [argument])
    timer.daemon = True
    timer.start()
