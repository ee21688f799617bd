"""What `check` found, and how it reads."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from safetrain._explain.explain import Explanation
from safetrain._text import count, paragraph, printable

_FILES_SHOWN = 10


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


class Words(NamedTuple):
    """What a report calls the checked code and the options. The command's words are the defaults."""

    subject: str = "The script"
    steps: str = "`--steps`"
    wait: str = "`--wait`"


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{_short(self.file)}:{self.number}"


@dataclass(frozen=True)
class Finding:
    """One fault, or one note. `network` is its name in the user's code, where there is one."""

    kind: str
    file: str
    line: int
    network: str
    message: str
    fix: str

    @classmethod
    def at(cls, line: Line, kind: str, network: str, message: str, fix: str = "") -> Finding:
        return cls(kind, line.file, line.number, network, message, fix)

    def __str__(self) -> str:
        heading = f"{Line(self.file, self.line)}: {self.kind}" + (
            f" ({self.network})" if self.network else ""
        )
        source = linecache.getline(self.file, self.line).strip()[:200]
        # The guards' messages hold aligned tables, which wrapping would break.
        body = [f"  {row}" if row.startswith("  ") else paragraph(row) for row in self.message.splitlines()]
        lines = [heading, source and f"  | {source}", *body, paragraph(self.fix, "Fix: ")]
        return printable("\n".join(filter(None, lines)))


@dataclass(frozen=True)
class Crash:
    error: str
    explanation: Explanation | None


@dataclass
class Files:
    """What the script did to the disk. `not_restored` gives the reason, and where the original's copy is.

    `saw_all` is false where only Python's own writes and checkpoints could be watched.
    """

    restored: list[str] = field(default_factory=list)
    created: list[str] = field(default_factory=list)
    not_restored: dict[str, str] = field(default_factory=dict)
    saw_all: bool = True

    def __str__(self) -> str:
        lines = [
            f"Could not put back {_short(path)}: {reason}." for path, reason in self.not_restored.items()
        ]
        titles = "Changed or removed by the run, and put back as they were", "New files, left in place"
        for title, paths in zip(titles, (self.restored, self.created), strict=True):
            more = f" and {len(paths) - _FILES_SHOWN} more" if len(paths) > _FILES_SHOWN else ""
            if paths:
                lines.append(f"{title}: {', '.join(map(_short, paths[:_FILES_SHOWN]))}{more}.")
        if not self.saw_all:
            lines.append(
                "Files written by child processes, or by compiled code such as OpenCV, weren't protected."
            )
        return paragraph("\n".join(lines), indent=0)


class Ending(Enum):
    FINISHED = auto()  # The script ran to its end.
    STOPPED = auto()  # By check.
    BROKEN = auto()  # By an error, an interrupt, or something that check can't watch.


@dataclass
class Report:
    """`status` is 0 for no faults, 1 for faults or a known crash, and 2 if not all of the training was seen.

    `steps` counts by optimizer. `ending` says why the run ended.
    """

    status: int
    ending: str
    steps: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    crash: Crash | None = None
    files: Files = field(default_factory=Files)

    def with_files(self, files: Files) -> Report:
        """A run that has left a file changed isn't clean."""
        return replace(self, files=files, status=self.status or (2 if files.not_restored else 0))

    @classmethod
    def of(
        cls,
        text: str,
        ending: Ending,
        steps: dict[str, int],
        findings: list[Finding],
        notes: list[Finding],
        crash: Crash | None,
        *,
        is_known: bool,
        saw_all: bool,
    ) -> Report:
        is_complete = ending is not Ending.BROKEN
        if is_complete and not steps:
            text += " No torch optimizer stepped, so this doesn't show that its training is right."
        elif is_complete and not saw_all:
            text += " A part of the training never ran: see the notes."
        status = 1 if findings or is_known else 0 if is_complete and steps and saw_all else 2
        return cls(status, text, steps, findings, notes, crash)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How a notebook shows it."""
        printer.text(str(self))

    def __str__(self) -> str:
        blocks = []
        if self.crash is not None and self.crash.explanation is not None:
            blocks.append(f"The error above:\n{self.crash.explanation.advice()}")
        blocks += map(str, self.findings)
        blocks += [
            paragraph(f"{Line(note.file, note.line)}: {note.message} {note.fix}", "note: ", 0)
            for note in self.notes
        ]
        if self.findings:
            verdict = count(len(self.findings), "fault")
        elif self.status == 0:
            verdict = "no faults"
        else:
            verdict = (
                "the run failed" if self.crash else "nothing was judged" if not self.steps else "unfinished"
            )
        steps = ", ".join(f"{number} of {name}" for name, number in self.steps.items())
        summary = f"safetrain check: {verdict}. {self.ending}" + (f" Steps: {steps}." if steps else "")
        return "\n\n".join(filter(None, [*blocks, str(self.files), paragraph(summary, indent=0)]))
