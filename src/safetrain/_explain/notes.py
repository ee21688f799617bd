"""Adds what the table of known errors says to someone else's exception. Nothing here imports torch."""

from __future__ import annotations

from safetrain._errors import SafeTrainError, SafeTrainWarning
from safetrain._explain.explain import describe, explain

HEADING = "safetrain knows this error:"


def is_annotated(error: BaseException) -> bool:
    """Whether `annotate` has left its note on `error`."""
    return any(str(note).startswith(HEADING) for note in getattr(error, "__notes__", ()))


def annotate(error: BaseException) -> None:
    """Add one note with the cause and the fix, if `error` is a known one. Its type and message stay."""
    if isinstance(error, SafeTrainError | SafeTrainWarning) or is_annotated(error):
        return
    # Only its own message and frames count: an error raised while another was handled may have nothing to do with it.
    explanation = explain(describe(error))
    if explanation is not None:
        error.add_note(f"{HEADING}\n{explanation.advice()}")
