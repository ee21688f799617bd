"""Compares the containers that a walk copied with how they are now, and puts them back."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import is_
from typing import Any

from safetrain._memory.reach import ABSENT, Box, Path, Reach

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
