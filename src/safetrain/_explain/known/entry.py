"""One row of the table of known errors."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class Depth(IntEnum):
    """How near a message is to what went wrong. A nearer one wins, wherever it stands in a log."""

    CAUSE = 0
    SYMPTOM = 1
    AFTERMATH = 2


@dataclass(frozen=True)
class Known:
    """An error, and what to tell whoever meets it.

    `phrases` are compared by their letters alone, so numbers, punctuation, case and line breaks in a log
    don't matter. `pattern` is a regular expression, for a message too short to be known by its letters.
    A `lasting` error leaves the process broken, so it explains what follows even if it was caught.
    The texts must not quote any row's phrases: they end up in logs, as notes on exceptions.
    """

    id: str
    symptom: str
    phrases: tuple[str, ...]
    cause: str
    fix: str
    prevent: str = ""
    depth: Depth = Depth.CAUSE
    certain: bool = True
    pattern: str = ""
    lasting: bool = False
