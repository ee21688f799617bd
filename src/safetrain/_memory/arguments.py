"""Puts a call's arguments back as they came, for a function that changes them."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from safetrain._errors import UsageError
from safetrain._memory import trees


class Arguments:
    def __init__(self, values: Any, *, backed_up: bool) -> None:
        """Copying the batch costs memory, so it is `backed_up` only for a function seen to write to it."""
        everything = list(trees.walk(values))
        self.tensors = [value for value, _ in everything if isinstance(value, Tensor)]
        self.modules = [value for value, _ in everything if isinstance(value, nn.Module)]
        self._containers = [(value, items) for value, items in everything if items is not None]
        self._watched = [t for t in self.tensors if not isinstance(t, nn.Parameter) and not t.is_inference()]
        self._marks = [(tensor._version, tensor.requires_grad) for tensor in self._watched]
        self._backups: list[Tensor] | None = None
        if backed_up:
            self.back_up()

    def back_up(self, stepped: Container[int] = ()) -> None:
        if self._backups is None and not self.written(stepped):
            self._backups = [tensor.detach().clone() for tensor in self._watched]

    def unsaved(self) -> list[Tensor]:
        return self._watched if self._backups is None else []

    def holds(self, thing: object) -> bool:
        return any(
            thing is each for each in (*self.tensors, *(container for container, _ in self._containers))
        )

    def written(self, stepped: Container[int]) -> bool:
        """Whether any has changed, other than those that an optimizer has `stepped`."""
        return any(
            tensor._version != version and id(tensor) not in stepped
            for tensor, (version, _) in zip(self._watched, self._marks, strict=True)
        )

    def restore(self, stepped: Container[int]) -> None:
        for container, items in self._containers:
            if not trees.holds(container, items):
                trees.refill(container, items)
        if self.written(stepped) or self._backups is not None:
            if self._backups is None:
                raise UsageError(
                    "oom_guard needs to run this function again, but it has changed one of its tensor arguments in "
                    "place. Write x = x * 2 for x *= 2 or x.mul_(2), or clone() the argument first."
                )
            for tensor, backup in zip(self._watched, self._backups, strict=True):
                if id(tensor) not in stepped:
                    tensor.data.copy_(backup)
        for tensor, (_, needed_grad) in zip(self._watched, self._marks, strict=True):
            if tensor.is_leaf and tensor.requires_grad and not needed_grad:  # a gradient penalty's doing
                tensor.requires_grad, tensor.grad = False, None
