"""The private torch APIs through which `safetrain check` sees an unedited script."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame

from safetrain._errors import SafeTrainWarning
from safetrain._patch import Patch

# A context in which function modes, check's own among them, don't see the calls that are made.
unobserved: Callable[[], Any] = torch._C.DisableTorchFunction
inside_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


@contextmanager
def compiling_off(on_call: Callable[[], None]) -> Iterator[None]:
    """Run compiled functions and modules eagerly, and tell `on_call` whenever one is called."""

    def chosen(callback: object) -> object:
        if callback:  # `torch.compiler.disable` comes by too, with None.
            on_call()
        return patch.original(callback)

    patch = Patch(eval_frame, "_callback_from_stance", chosen)
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    added = warnings.filters[0]
    try:
        with torch.compiler.set_stance("force_eager"), patch:
            yield
    finally:
        filters: Any = warnings.filters
        if added in filters:
            filters.remove(added)


def compiler_backend() -> str | None:
    """The name of the backend that would compile the running code, if any would."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (
        frame.f_globals is vars(eval_frame) and frame.f_code.co_name in ("compile_wrapper", "_fn")
    ):
        frame = frame.f_back
    # Each of dynamo's wrappers keeps what it wraps. Under `torch.compiler.disable` there is no callback.
    inner = frame and frame.f_locals.get("callback")
    while inner and not hasattr(inner, "compiler_name"):
        inner = getattr(
            inner, "_torchdynamo_orig_backend", getattr(inner, "_torchdynamo_orig_callable", None)
        )
    return inner.compiler_name if inner else None


def warnings_at_their_lines() -> Patch:
    """torch's warnings point at their caller. Under a function mode that is the mode, so point them further up."""
    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep

    def show(warning: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe(1)
        if not warning.filename.startswith(ours) or issubclass(warning.category, SafeTrainWarning):
            frame = None
        while frame and (frame.f_code.co_filename, frame.f_lineno) != (warning.filename, warning.lineno):
            frame = frame.f_back
        if frame:  # Python would show it only once for our line, whoever the caller is.
            frame.f_globals.get("__warningregistry__", {}).clear()
        while frame and (
            (is_relay := frame.f_code.co_name == "handle_torch_function")
            or frame.f_code.co_filename.startswith(ours)
        ):
            # A function that is written in Python is on the stack twice: it calls the mode, which calls it again.
            frame = frame.f_back and frame.f_back.f_back if is_relay else frame.f_back
        if frame is None:
            patch.original(warning)
        else:
            names = frame.f_globals
            where = frame.f_code.co_filename, frame.f_lineno, str(names.get("__name__"))
            warnings.warn_explicit(
                warning.message, warning.category, *where, names.setdefault("__warningregistry__", {})
            )

    patch = Patch(warnings, "_showwarnmsg", show)
    return patch


def rank_store() -> torch.distributed.Store:
    """The key-value store through which the ranks found each other. Unlike a collective, it needs no partner."""
    return torch.distributed.distributed_c10d._get_default_store()
