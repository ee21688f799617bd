"""What the watch tells the guard about the user's operations: which tensors they write to, and which they read.

Copying every tensor that a function can reach would cost too much, and a write through `.data` leaves no mark. So a
tensor is copied just before the watch sees its first write. Later calls, watched or not, copy it as they start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from safetrain._memory.torch_calls import is_dense, tensors_in


def _storage(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if is_dense(tensor) else None


class Journal:
    def __init__(self, tensors: Iterable[Tensor], on_write: Callable[[Tensor, Tensor], bool]) -> None:
        """`on_write(tensor, target)` comes before `target`, which shares its memory, is written to. It returns
        whether it is done with that tensor."""
        self._on_write = on_write
        self._by_storage: dict[int | None, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(_storage(tensor), []).append(tensor)
        self._by_storage.pop(None, None)
        self.paused = False
        self.stacked: set[int] = set()
        """The lengths of the vectors that the function builds from single numbers."""
        self.ahead: Ahead | None = None

    def before_stack(self, parts: Sequence[Tensor]) -> None:
        if not parts[0].dim():
            self.stacked.add(len(parts))

    def before_write(self, targets: Sequence[Tensor]) -> None:
        for target in () if self.paused else targets:
            if sharing := self._by_storage.get(_storage(target)):
                for tensor in [each for each in sharing if _overlap(each, target)]:
                    if self._on_write(tensor, target):
                        sharing[:] = [each for each in sharing if each is not tensor]


def _overlap(one: Tensor, other: Tensor) -> bool:
    """An RNN's weights, and those of a flat buffer, share one storage."""
    if not (one.is_contiguous() and other.is_contiguous()):
        return True
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


class Ahead:
    """Follows what an early piece computes from weights that have yet to step, after its own gan_step has returned."""

    def __init__(self, pending: Iterable[Tensor], on_collective: Callable[[], None]) -> None:
        self._marked = {_storage(tensor) for tensor in pending} - {None}
        self._on_collective = on_collective
        self.has_read = False

    def before(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the operation reads any of it."""
        if "c10d" in getattr(op, "namespace", ""):
            self._on_collective()
        return any(map(self.is_marked, tensors_in(args, kwargs)))

    def mark(self, results: Any) -> None:
        self.has_read = True
        self._marked.update(key for tensor in tensors_in(results) if (key := _storage(tensor)) is not None)

    def is_marked(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._marked
