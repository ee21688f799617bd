"""Finds the user's line, and points warnings at it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from safetrain._errors import SafeTrainWarning
from safetrain._threads import frames

_LIBRARIES = frozenset(
    {"safetrain", "torch", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate"}
    | {"contextlib", "functools", "runpy"}
)

Listener = Callable[[type[SafeTrainWarning], str], None]
_LISTENERS: list[Listener] = []


def is_library_module(name: object) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def is_library(frame: FrameType) -> bool:
    return is_library_module(frame.f_globals.get("__name__"))


def user_frames() -> Iterator[FrameType]:
    """The running frames outside safetrain and the libraries under it, innermost first."""
    return (frame for frame in frames() if not is_library(frame))


def user_line() -> tuple[str, int]:
    """The file and line of the innermost user frame."""
    frame = next(user_frames(), None)
    return ("<unknown>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def warn(category: type[SafeTrainWarning], message: str) -> None:
    """Warn at the user's line. Callers see to it that a cause is reported once."""
    for listener in _LISTENERS:
        listener(category, message)
    frame = next(user_frames(), None) or sys._getframe(1)
    module = str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)


def warn_once(said: set[Any], cause: object, category: type[SafeTrainWarning], message: str) -> None:
    """Warn unless `cause` is in `said`. A filter that turns warnings into errors gets its error every time."""
    if cause not in said:
        warn(category, message)
        said.add(cause)


@contextmanager
def overhearing(listener: Listener) -> Iterator[None]:
    """Tell `listener` of every warning of ours, whatever the filters then do with it."""
    _LISTENERS.append(listener)
    try:
        yield
    finally:
        _LISTENERS.remove(listener)
