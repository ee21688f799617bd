"""On Linux, runs the script in a process of its own, so that its files are put back however it ends.

There are three processes. The one that the user started only waits. Its child, the supervisor, keeps the originals
and prints the report. That one's child runs the script. The supervisor is in a process group of its own, so that it
still puts the files back after the command is killed.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from safetrain._check import syscalls
from safetrain._check.files import Originals
from safetrain._check.report import Report

Publish = Callable[[Report], None]

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5.0  # For processes that the script started, after its own end.
_COULD_NOT_RUN = 2


def fork(publish: Publish) -> Publish | None:
    """Returns only in the script's process, with the function that hands a report to the supervisor.

    It returns None if the kernel can't watch the files here. The caller then does that, and publishes, by itself.
    """
    if not syscalls.is_available():
        return None
    signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    if supervisor := os.fork():
        os._exit(_as_status(_wait(supervisor, signals, lambda: time.sleep(_POLL_SECONDS))))
    syscalls.on_parent_death(signal.SIGTERM)
    ours, theirs = socket.socketpair()
    reports = tempfile.TemporaryFile()  # noqa: SIM115 - both processes keep it until they end.
    if script := os.fork():
        status = _COULD_NOT_RUN
        try:
            theirs.close()
            os.setpgid(0, 0)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It prints from outside the terminal's group.
            status = _supervise(script, signals, ours, reports, publish)
        except BaseException:
            traceback.print_exc()
        os._exit(status)
    syscalls.on_parent_death(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    ours.close()
    with theirs:
        if not theirs.recv(1) or (listener := syscalls.install()) is None:
            return None
        socket.send_fds(theirs, [b"."], [listener])
        os.close(listener)
    process = os.getpid()

    def send(report: Report) -> None:
        if os.getpid() == process:
            pickle.dump(report, reports)
            reports.flush()

    return send


def _supervise(
    script: int, signals: set[signal.Signals], line: socket.socket, reports: IO[bytes], publish: Publish
) -> int:
    listeners: list[int] = []
    # Paths are read from the script's memory, which some systems forbid.
    with line, suppress(OSError), open(f"/proc/{script}/mem", "rb"):
        line.send(b".")
        listeners = socket.recv_fds(line, 1, 1)[1]
    if not listeners:
        return _as_status(_wait(script, signals, lambda: time.sleep(_POLL_SECONDS)))
    originals = Originals()
    try:
        code = _wait(script, signals, lambda: syscalls.answer_next(listeners[0], originals, _POLL_SECONDS))
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and syscalls.answer_next(listeners[0], originals, _POLL_SECONDS):
            pass
    finally:
        os.close(listeners[0])  # Whatever still runs can change no more files.
        files = originals.put_back()
    reports.seek(0)
    try:
        report: Report = pickle.load(reports)
    except (EOFError, pickle.UnpicklingError):
        how = f"was ended by signal {-code}" if code < 0 else f"left at once, with status {code}"
        report = Report(_COULD_NOT_RUN, f"The script {how}.")
    report = report.with_files(files)
    publish(report)
    sys.stderr.flush()
    return report.status


def _wait(child: int, signals: set[signal.Signals], meanwhile: Callable[[], object]) -> int:
    """Pass signals on to a child until it ends. Returns its exit code, which is negative for a signal."""
    while True:
        meanwhile()
        received = signal.sigtimedwait(signals, 0)
        # A terminal's Ctrl-C has no sender, and reaches the script directly.
        if received is not None and received.si_pid:
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def _as_status(code: int) -> int:
    """As a shell gives it."""
    return code if code >= 0 else 128 - code
