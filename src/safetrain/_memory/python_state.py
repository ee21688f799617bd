"""Compares the containers that a walk copied with how they are now, and puts them back."""

from __future__ import annotations

import builtins
import contextlib
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import is_
from typing import Any

from safetrain._memory.reach import ABSENT, Box, Path, Reach
from safetrain._patch import Patch
from safetrain._threads import Inherited
from safetrain._torch import modes
from safetrain._torch.guard_hooks import never_compile_alone

WHOLE: Any = object()  # the key of a change to a list, a set or an array


@dataclass(frozen=True, slots=True)
class Change:
    box: Box
    key: Hashable
    old: Any
    new: Any

    @property
    def path(self) -> Path:
        return self.box.path if self.key is WHOLE else self.box.path_of(self.key)  # type: ignore[return-value]

    @property
    def is_count(self) -> bool:
        """Whether a whole number went up by one."""
        return type(self.old) is type(self.new) is int and self.new == self.old + 1


def changes(boxes: Iterable[Box]) -> Iterator[Change]:
    for box in boxes:
        then, now = box.held, box.read()
        if type(then) is dict and type(now) is dict:
            if (
                len(then) == len(now)
                and all(map(is_, then.values(), now.values()))
                and then.keys() == now.keys()
            ):
                continue
            for key in [*then, *(key for key in now if key not in then)]:
                if (old := then.get(key, ABSENT)) is not (new := now.get(key, ABSENT)):
                    yield Change(box, key, old, new)
        elif not _is_same(then, now):
            yield Change(box, WHOLE, then, now)


def _is_same(then: Any, now: Any) -> bool:
    if type(then) is not type(now):
        return False
    if isinstance(then, list):
        return len(then) == len(now) and all(map(is_, then, now))
    return then == now if isinstance(then, int) else then.tobytes() == now.tobytes()


def assign(box: Box, key: Hashable, value: Any) -> None:
    owner = box.owner
    if key is not WHOLE:
        if isinstance(owner, dict):
            owner.pop(key, None) if value is ABSENT else owner.__setitem__(key, value)
        elif isinstance(owner, type):
            delattr(owner, str(key)) if value is ABSENT else setattr(owner, str(key), value)
        else:  # it may be frozen
            object.__delattr__(owner, str(key)) if value is ABSENT else object.__setattr__(
                owner, str(key), value
            )
    elif isinstance(value, int):  # too long to have been copied
        while isinstance(owner, list | deque) and len(owner) > value:
            owner.pop()
        while isinstance(owner, dict) and len(owner) > value:
            owner.popitem()
    elif isinstance(value, list | dict):
        owner.clear()
        owner.update(value) if isinstance(owner, dict | set) else owner.extend(value)
    else:
        owner[...] = value


def only_lost(box: Box) -> bool:
    """Whether items were taken out and nothing else changed. Such a container is a queue, which others may fill."""
    if box.by_name:
        return False
    then, now = box.held, box.read()
    if isinstance(then, int) or isinstance(now, int):
        return _length(now) < _length(then)
    if isinstance(then, dict):
        return len(now) < len(then) and all(then.get(key, ABSENT) is value for key, value in now.items())
    return isinstance(then, list) and len(now) < len(then) and set(map(id, now)) <= set(map(id, then))


def _length(held: Any) -> int:
    return held if isinstance(held, int) else len(held)


def restore(reach: Reach, *, queues_too: bool = False) -> list[Box]:
    """Put everything back as that walk found it, but for the containers that only lost items, which are returned."""
    drained: dict[int, Box] = {}
    found = list(changes(reach.boxes))
    for change in () if queues_too else found:
        if id(change.box) not in drained and only_lost(change.box):
            drained[id(change.box)] = change.box
    for change in found:
        if id(change.box) not in drained:
            assign(change.box, change.key, change.old)
    return list(drained.values())


def repeat(made: Iterable[Change], reach: Reach) -> None:
    """Make these changes of an earlier run again, to the containers that have the same names now."""
    boxes = {(box.path, box.keys): box for box in reach.boxes}
    for change in made:
        box = boxes.get((change.box.path, change.box.keys), change.box)
        old, new = change.old, change.new
        are_lists = change.key is WHOLE and all(isinstance(each, list) for each in (box.owner, old, new))
        if are_lists and _is_same(old, new[: len(old)]):  # it grew, and this run's own items must stay
            box.owner.extend(new[len(old) :])
        else:
            with contextlib.suppress(AttributeError):
                assign(box, change.key, new)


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
