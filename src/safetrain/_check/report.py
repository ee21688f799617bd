"""What `check` found, and how it reads."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from safetrain._explain.explain import Explanation
from safetrain._text import count, paragraph, printable


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        here = os.getcwd() + os.sep
        return f"{self.file.removeprefix(here)}:{self.number}"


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


@dataclass(frozen=True)
class Report:
    """`steps` counts by optimizer. `ending` says why the run ended."""

    status: int
    ending: str
    steps: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    crash: Crash | None = None

    def __str__(self) -> str:
        blocks = []
        if self.crash is not None and self.crash.explanation is not None:
            blocks.append(f"The error above:\n{self.crash.explanation.advice()}")
        blocks += map(str, self.findings)
        blocks += [
            paragraph(f"{Line(note.file, note.line)}: {note.message}", "note: ", 0) for note in self.notes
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
        return "\n\n".join([*blocks, paragraph(summary, indent=0)])
