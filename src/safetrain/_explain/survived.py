"""Tells an error that a run survived from one that ended it, by how each stands in the log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from safetrain._explain.known.entry import Depth, Known

TRACEBACK = b"Traceback (most recent call last)"
_NEAR = 400  # From an exception's message back to its last frame.
_FAR = 1 << 15  # Back to the top of a long traceback.
_EXCEPTION = re.compile(rb"(?:Error|Exception):")
_WARNING = re.compile(
    rb"(?i)warn(?:ing)?\b|\[W\d* |skipping|retrying|recover|trying (?:again|once more)|\); now "
)
_PROGRESS = re.compile(rb"(?i)\b(?:epoch|iter|iteration|step|batch|loss)[ :#\[]{1,3}\d|\dit/s")


@dataclass(frozen=True)
class Sighting:
    """Where a known error shows in a log."""

    known: Known
    offset: int
    line: int
    quote: str
    raised: bool  # It is the exception of a traceback.
    warned: bool  # It is in a warning, or a line that says how the run goes on.
    progress: int  # The offset of the last sign of training before it, or -1.


def is_raised(text: bytes, start: int, line: bytes) -> bool:
    return _EXCEPTION.search(line) is not None and TRACEBACK in text[max(start - _FAR, 0) : start]


def is_warned(text: bytes, start: int, line: bytes) -> bool:
    # A logger that takes standard error may put "WARNING" before each line of a traceback.
    return _WARNING.search(line) is not None and b'File "' not in text[max(start - _NEAR, 0) : start]


def last_progress(text: bytes, end: int, offset: int) -> int:
    """The offset of the last sign of training before `end`, in a text that starts at `offset`, or -1."""
    return max((offset + m.start() for m in _PROGRESS.finditer(text, max(end - _FAR, 0), end)), default=-1)


def is_lasting(sighting: Sighting) -> bool:
    """A bad label can be caught on a CPU. On a GPU it is a failed assertion, and kills the context."""
    return sighting.known.lasting or "assert" in sighting.quote.lower()


@dataclass(frozen=True)
class Log:
    sightings: Sequence[Sighting]
    traceback: int  # The offset of the last one, or -1.

    def survived(self, sighting: Sighting) -> bool:
        """Whether the run went on after this, and ended by something else."""
        if is_lasting(sighting):
            return False
        start = sighting.offset
        later = [other for other in self.sightings if other.line > sighting.line]
        if sighting.warned:
            return self.traceback > start or any(not other.warned for other in later)
        causes = [other for other in later if other.raised and other.known.depth is Depth.CAUSE]
        # Progress is also printed after a fatal error: from a buffer, or by another rank.
        return any(not sighting.raised or other.progress > start for other in causes)
