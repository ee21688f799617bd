"""Finds what holds a device's memory, by looking through the variables of the running code."""

from __future__ import annotations

import contextlib
import itertools
import sysconfig
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._memory.ledger import Ledger
from safetrain._memory.saved import Saved
from safetrain._step.gradients import local
from safetrain._step.optimizers import RECORDS
from safetrain._text import format_size
from safetrain._torch import nodes
from safetrain._torch.calls import is_dense
from safetrain._torch.storages import variables_of

_MOST_OBJECTS, _DEEPEST = 100_000, 6  # bounds on the walk, which then takes a few tenths of a second
_SHOWN = 4  # of the largest of each kind, which is enough to find the culprit
_STEPS_OF_A_LEAK = 4  # A variable leaks if it holds tensors from so many steps. Two or three may be history.


class Census:
    """The tensors of one device that some frames' variables lead to. Sizes are in bytes."""

    def __init__(
        self, device: torch.device, ledger: Ledger, frames: Sequence[FrameType], known: Iterable[object]
    ) -> None:
        """`frames` has the outermost first. `known` are networks and optimizers that count in any case."""
        self._device, self._ledger, self._seen = device, ledger, set[int]()
        found = list(_walk([*_variables(frames), *((type(thing).__name__, thing) for thing in known)]))
        self.networks = networks = [(name, thing) for name, thing in found if isinstance(thing, nn.Module)]
        optimizers = [*(thing for _, thing in found if isinstance(thing, Optimizer)), *RECORDS]
        self._layers = {
            id(parameter): ".".join([name, *path.split(".")[:-1][:2]])
            for name, network in reversed(networks)
            for path, parameter in network.named_parameters()
        }
        weights = [t for _, network in networks for t in (*network.parameters(), *network.buffers())]
        weights += [
            p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
        ]
        windows = [each for record in RECORDS.values() for each in record.window.values()]
        self._sizes = {
            "weights": self._size(weights),
            "gradients": self._size([*(t.grad for t in weights if t.is_leaf), *windows]),
            "optimizer state": self._size(_trees.tensors([list(each.state.values()) for each in optimizers])),
        }
        self._variables: Counter[str] = Counter()
        # Each variable's bytes by the step that made them, with what has been moved and what its graphs hold.
        self._by_step: dict[str, Counter[int]] = defaultdict(Counter)
        self._with_graphs: set[str] = set()
        visited: set[nodes.Node] = set()
        for name, tensor in found:
            if isinstance(tensor, Tensor):
                self._variables[name] += self._size([tensor], name)
                for saved in _saved_behind(tensor, visited):
                    self._with_graphs.add(name)
                    if (hold := saved.hold) is not None and id(hold) not in self._seen:
                        self._seen.add(id(hold))
                        self._by_step[name][hold.step] += hold.value.size

    def _size(self, tensors: Iterable[Tensor | None], name: str = "") -> int:
        """The bytes that are on the device, and haven't been counted yet."""
        total = 0
        for tensor in (local(each) for each in tensors if each is not None):
            if is_dense(tensor) and tensor.device == self._device:
                if id(storage := tensor.untyped_storage()) in self._seen:
                    continue
                self._seen.add(id(storage))
                block = self._ledger.blocks.get(id(storage))
                total += 0 if block is not None and block.is_parked else storage.nbytes()
                if name and block is not None:
                    self._by_step[name][block.step] += block.size
        return total

    def listing(self, activations: Mapping[int, int]) -> str:
        by_module: Counter[str] = Counter()
        for key, size in activations.items():
            by_module[self._layers.get(key, "others")] += size
        lines = [f"{name}: {format_size(size)}" for name, size in self._sizes.items() if size]
        lines += [
            _line(*each)
            for each in (("saved activations", by_module), ("variables", self._variables))
            if each[1].total()
        ]
        return "\n  ".join(["What holds the memory:", *lines]) + "\n" if lines else ""

    def leak(self, growth: int) -> str:
        """A sentence on the variable that accounts for this much growth, if one does."""
        sizes = Counter(
            {name: steps.total() for name, steps in self._by_step.items() if len(steps) >= _STEPS_OF_A_LEAK}
        )
        for name, size in sizes.most_common(1):
            if size > growth / 2 > 0:
                cure = (
                    "They still have their graphs: store x.detach(), or loss.item()."
                    if name in self._with_graphs
                    else "Keep fewer."
                    if self._device.type == "cpu"
                    else "Keep fewer, or move them away with .cpu()."
                )
                return (
                    f"Memory has been growing from step to step, which is a leak: `{name}` now holds "
                    f"{format_size(size)}, in tensors from {len(self._by_step[name])} steps. {cure}"
                )
        return ""


def _line(title: str, sizes: Counter[str]) -> str:
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.most_common(_SHOWN) if size)
    return f"{title}: {format_size(sizes.total())} ({parts})"


def _variables(frames: Sequence[FrameType]) -> Iterator[tuple[str, object]]:
    """Outermost first, since the loop's own names are the ones that the user knows."""
    # Frames in installed code belong to a launcher, or to a notebook's kernel.
    installed = (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
    )
    for frame in [each for each in frames if not each.f_code.co_filename.startswith(installed)] or frames:
        yield from variables_of(frame).items()
        yield from list(frame.f_globals.items())


def _walk(roots: list[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Tensors, outermost modules and optimizers, each with the variable and attributes that lead to it."""
    todo, seen = deque((name, thing, 0) for name, thing in roots if not name.startswith("__")), set[int]()
    while todo and len(seen) < _MOST_OBJECTS:
        name, thing, depth = todo.popleft()
        kind = type(thing)  # a proxy's `__class__` may run anything
        if id(thing) in seen or issubclass(kind, ModuleType | type | FunctionType | str | int | float):
            continue
        seen.add(id(thing))
        if issubclass(kind, Tensor | nn.Module | Optimizer):
            yield name, thing
        if depth < _DEEPEST and not issubclass(kind, Tensor | Optimizer) and not _is_ours(kind):
            parts = itertools.islice(_parts(name, thing), max(0, _MOST_OBJECTS - len(todo)))
            todo.extend((label, part, depth + 1) for label, part in parts)


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith("safetrain.")


def _parts(name: str, thing: object) -> Iterator[tuple[str, object]]:
    if issubclass(type(thing), dict | list | tuple | set | deque):
        items = list(dict.values(thing) if isinstance(thing, dict) else thing)  # type: ignore[call-overload]
        yield from ((name, item) for item in items)
    elif type(thing).__dictoffset__:
        with contextlib.suppress(AttributeError, TypeError):
            attributes = list(object.__getattribute__(thing, "__dict__").items())
            yield from (
                (f"{name}.{key}", value)
                for key, value in attributes
                if key not in ("_parameters", "_modules")
            )


def _saved_behind(tensor: Tensor, visited: set[nodes.Node]) -> Iterator[Saved]:
    todo = [tensor.grad_fn]
    for node in todo:
        if node is not None and node not in visited:
            visited.add(node)
            todo += [child for child, _ in node.next_functions]
            yield from (each for each in nodes.packed_in(node) if isinstance(each, Saved))
