"""The command line. Each command imports what it needs, so that `explain` starts without torch."""

from __future__ import annotations

import argparse
import dataclasses
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn, cast

import safetrain
from safetrain._errors import UsageError
from safetrain._text import parse_size, printable

if TYPE_CHECKING:
    from safetrain._program import Program

COULD_NOT_RUN = 2
_JSON_FORMAT = 1


class _BadArguments(SystemExit):
    message = ""


class _Parser(argparse.ArgumentParser):
    """Keeps the text of its complaint, for `--json`."""

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        print(f"{self.prog}: error: {printable(message)}", file=sys.stderr)
        error = _BadArguments(COULD_NOT_RUN)
        error.message = message
        raise error


class _Version(argparse.Action):
    """Reads the package's metadata only when asked, since that would slow every command's start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"safetrain {safetrain.__version__}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. `main(["explain", "train.log"])` is `safetrain explain train.log`."""
    parser = _parser()
    words = sys.argv[1:] if argv is None else argv
    try:
        options = parser.parse_args(words)
    except _BadArguments as error:
        # After the script's name, a --json is the script's own.
        if "--json" in takewhile(lambda word: word != "-m" and not word.endswith(".py"), words):
            _show(argparse.Namespace(json=True), "", {"error": error.message})
        raise
    if options.command is None:
        parser.print_help(sys.stderr)
        return COULD_NOT_RUN
    options.owns_process = argv is None
    try:
        return options.run(options)
    except UsageError as error:
        print(f"safetrain {options.command}: {printable(str(error))}", file=sys.stderr)
        if options.json:
            _show(options, "", {"error": str(error)})
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="safetrain", description="Find what is wrong with a training run.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the installed version, and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, status: str) -> argparse.ArgumentParser:
        epilog = f"Exit status: {status}, 2 if it could not run."
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        return sub

    check = command("check", "run a script's first steps, and report its faults", "0 if clean, 1 with faults")
    check.usage = (
        "safetrain check [--steps N] [--wait SECONDS] [--sync] [--json] (SCRIPT | -m MODULE) [ARGS ...]"
    )
    check.add_argument(
        "--steps", type=_positive, default=20, metavar="N", help="steps of the busiest optimizer (default 20)"
    )
    check.add_argument(
        "--wait",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long to go on for optimizers and networks that haven't had their turn (default 60)",
    )
    check.add_argument("--sync", action="store_true", help="make CUDA errors surface at their true line")
    _add_program(check)
    check.set_defaults(run=_check)

    summary = "run a script, and survive running out of memory"
    run = commands.add_parser(
        "run", help=summary, description=summary, epilog="Exit status: the script's.", allow_abbrev=False
    )
    run.usage = "safetrain run [--memory-limit SIZE] (SCRIPT | -m MODULE) [ARGS ...]"
    run.add_argument(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="a cap such as 11GiB on the GPU, or on a CPU's process",
    )
    _add_program(run)
    run.set_defaults(run=_run, json=False)

    explain = command("explain", "name the first cause in a log", "0 if it names a cause, 1 if it knows none")
    explain.add_argument(
        "log", nargs="?", default="-", metavar="LOG", help="a file (default: standard input)"
    )
    explain.set_defaults(run=_explain)

    doctor = command("doctor", "check that compiled code suits the GPU", "0 if clean, 1 with faults")
    doctor.add_argument(
        "--capability", action="append", default=[], metavar="X.Y", help="judge for this GPU (repeatable)"
    )
    doctor.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="extensions or folders (default: those installed)"
    )
    doctor.set_defaults(run=_doctor)

    summary = "train an unedited checkout of edge-connect or vid2vid"
    epilog = "`safetrain wrap PROJECT --help` lists the flags."
    wrap = commands.add_parser("wrap", help=summary, description=summary, epilog=epilog, allow_abbrev=False)
    wrap.usage = "safetrain wrap (edge-connect | vid2vid) PATH [ARGS ...]"
    wrap.add_argument("project", choices=["edge-connect", "vid2vid"], help="whose code it is")
    wrap.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="PATH",
        help="your checkout, then its train.py's arguments",
    )
    wrap.set_defaults(run=_wrap, json=False)
    return parser


def _add_program(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, as in python -m"
    )
    command.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script and its arguments"
    )


def _program(options: argparse.Namespace) -> Program:
    from safetrain._program import Program

    if options.module is None:
        return Program.script(options.script, options.command)
    return Program.module(options.module + options.script, options.command)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError:
        raise argparse.ArgumentTypeError(
            f"needs a size with a unit, such as 11GiB or 500MB, not {text!r}"
        ) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"needs a number of seconds, 0 or more, not {text!r}")
    return float(text)


def _show(
    options: argparse.Namespace, text: str, data: dict[str, object], out: IO[str] | None = None
) -> None:
    out = out or sys.stdout
    if options.json:
        text = json.dumps({"format": _JSON_FORMAT, **data}, indent=2)
    # A terminal that can't show a log's or a path's characters gets escapes, not a crash.
    encoding = getattr(out, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=out, flush=True)
    except BrokenPipeError:
        # The reader has seen enough, as with `| head`. Python flushes again at exit, which must not fail too.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), out.fileno())


def _explain(options: argparse.Namespace) -> int:
    from safetrain._explain import logs
    from safetrain._explain.explain import explain_log

    piped = options.log == "-"
    if piped and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    try:
        with nullcontext(sys.stdin.buffer) if piped else open(options.log, "rb") as stream:
            zipped = isinstance(stream, io.BufferedReader) and stream.peek(2).startswith(b"\x1f\x8b")
            found = explain_log(logs.read(cast(IO[bytes], gzip.open(stream)) if zipped else stream))  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"can't read {options.log[:200]}: {reason}. Give a log file, or pipe the text to standard input."
        ) from error
    unknown = "No error that safetrain knows ended this run. Give it the whole log, with standard error."
    _show(options, str(found or unknown), {"explanation": found and dataclasses.asdict(found)})
    return 0 if found else 1


def _doctor(options: argparse.Namespace) -> int:
    from safetrain._doctor.doctor import examine

    report = examine(options.paths, options.capability)
    _show(options, str(report), dataclasses.asdict(report))
    return report.status


def _run(options: argparse.Namespace) -> int:
    from safetrain._memory.script import run

    return run(_program(options), options.memory_limit)


def _wrap(options: argparse.Namespace) -> int:
    from safetrain._wrap.command import wrap

    wrap(options.project, options.arguments)
    return 0


def _check(options: argparse.Namespace) -> int:
    from safetrain._check.report import Report
    from safetrain._check.run import check
    from safetrain._program import report_stream

    program = _program(options)
    with report_stream(alone=options.json) as out:

        def publish(report: Report) -> None:
            _show(options, f"\n{report}", dataclasses.asdict(report), out)

        settings = {name: getattr(options, name) for name in ("steps", "wait", "sync", "owns_process")}
        return check(program, publish, **settings)
