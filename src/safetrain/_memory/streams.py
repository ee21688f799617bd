"""Sees a function use up what can't be put back: an iterator, a file or a queue."""

from __future__ import annotations

import builtins
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from safetrain._memory.reach import Path, Reach
from safetrain._patch import Patch
from safetrain._threads import Inherited
from safetrain._torch import modes
from safetrain._torch.guard_hooks import never_compile_alone

_ADVANCED: Inherited[set[int] | None] = Inherited(None)


class Streams:
    """Those that a walk found, as they are at its time."""

    def __init__(self, reach: Reach) -> None:
        self._streams = [(path, stream, _position(stream)) for path, stream in reach.streams]
        self._advanced: set[int] = set()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A generator doesn't show how far it has got, so `next` itself is followed."""
        if not any(position is None for *_, position in self._streams):
            yield
            return
        with _ADVANCED.holding(self._advanced), _NEXT:
            yield

    def used(self, *, unseen: bool = False) -> list[Path]:
        """With `unseen`, only those whose use shows while they are being followed."""
        return [
            path
            for path, stream, then in self._streams
            if (id(stream) in self._advanced if then is None else not unseen and _position(stream) != then)
        ]


def _position(stream: Any) -> object:
    with contextlib.suppress(Exception):  # a closed file, a pipe, or the user's own class
        if hasattr(stream, "qsize"):
            return stream.qsize()
        if hasattr(stream, "tell"):
            return stream.tell()
        if hasattr(stream, "_num_yielded"):  # a DataLoader's
            return stream._num_yielded
        if hasattr(stream, "__length_hint__"):
            return operator.length_hint(stream)
    return None


@never_compile_alone
def _next(iterator: Any, /, *default: Any) -> Any:
    if (advanced := _ADVANCED.get()) is not None:
        advanced.add(id(iterator))
    return _NEXT.original(iterator, *default)


_NEXT = modes.hidden_from_compiler(Patch(builtins, "next", _next))
