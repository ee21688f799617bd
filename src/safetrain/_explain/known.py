"""What a row of the table of known errors holds, and the rows for safetrain's own errors."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

from safetrain import _errors
from safetrain._explain.clues import Clue
from safetrain._explain.lines import Context


class Depth(IntEnum):
    """How near a message is to what went wrong. A nearer one wins, wherever it stands in a log."""

    CAUSE = 0
    SYMPTOM = 1
    AFTERMATH = 2


@dataclass(frozen=True)
class Case:
    """One of several causes behind the same message. `when` recognises it, and `title` says how, in words."""

    title: str
    when: Clue
    cause: str
    fix: str
    prevent: str = ""
    certain: bool = False


@dataclass(frozen=True)
class Known:
    """An error, and what to tell whoever meets it.

    `phrases` are compared by their letters and operators, so numbers, case and line breaks in a log don't matter.
    In a phrase, "..." stands for any few words. `patterns` are regular expressions, for messages too short to be
    known by their letters; each starts with a literal, which keeps the search fast. If there is a `when`, the words
    count only where it holds. The first of `cases` that holds replaces the advice.

    A row is `certain` only if its words prove the cause, so that the fix can't be the wrong one. Any other row lists
    the causes that it knows.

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
    certain: bool = False
    patterns: tuple[str, ...] = ()
    when: Clue | None = None
    cases: tuple[Case, ...] = ()
    lasting: bool = False
    own: bool = False  # It is one of safetrain's own errors or warnings.

    def narrowed(self, context: Context) -> Known:
        """This row, with the advice for the cause that `context` points to."""
        for case in self.cases:
            if case.when(context):
                return replace(
                    self, cause=case.cause, fix=case.fix, prevent=case.prevent, certain=case.certain
                )
        return self


# click, IPython and torch have classes of these names too, and a notebook prints an error's name without its module.
_COMMON_NAMES = (
    "UsageError",
    "UnsupportedError",
    "DeviceError",
    "ShapeError",
    "RangeError",
    "OutOfMemoryError",
)


def _is_ours(name: str, context: Context) -> bool:
    if context.words != name or not context.rest.startswith(":"):
        return False
    if module := re.search(r"[\w.]+$", context.lead[-80:]):
        return re.search(r"\bsafetrain\.(?:\w+\.)*$", module[0]) is not None
    last_file, _, last_frame = context.frames.rpartition(".py")
    return name not in _COMMON_NAMES or (
        "safetrain" in last_file.rpartition("\n")[2] and "raise" in last_frame
    )


def _own(name: str, meaning: str) -> Known:
    """The row for one of safetrain's own errors or warnings. Their messages carry the advice, so none is repeated."""
    fix = "safetrain's message names what is at fault, and says what to change."
    if name == "RankError":
        fix = "Read the log of the rank that the message names, or compare the ranks' logs."
    depth = Depth.SYMPTOM if name == "RankError" or name.endswith("Warning") else Depth.CAUSE
    when = partial(_is_ours, name)
    return Known(
        f"safetrain.{name}", name, (name,), meaning, fix, depth=depth, certain=True, when=when, own=True
    )


OWN = (
    *(
        _own(name, (kind.__doc__ or "").partition("\n")[0])
        for name, kind in vars(_errors).items()
        if isinstance(kind, type) and issubclass(kind, _errors.SafeTrainError | _errors.SafeTrainWarning)
    ),
    # Its class derives from torch's, so it can't be imported here.
    _own("OutOfMemoryError", "A step ran out of memory, and `oom_guard` had nothing left to try."),
)
