"""The error that ends a run: where memory ran out, and what holds it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import sysconfig
import traceback
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain import _trees
from safetrain._errors import SafeTrainError, SafeTrainWarning
from safetrain._memory.limit import describe_memory
from safetrain._memory.store import Store
from safetrain._memory.watch import Failure, Watch
from safetrain._out_of_memory import is_fatal, is_out_of_memory
from safetrain._step.gradients import local
from safetrain._step.optimizers import RECORDS
from safetrain._text import format_size
from safetrain._torch import nodes
from safetrain._torch.calls import is_dense
from safetrain._warn import is_library, user_frames

_LONGEST_CHAIN = 8  # of exceptions raised while another was being handled. A chain can be circular.


class OutOfMemoryError(SafeTrainError, torch.OutOfMemoryError):
    """oom_guard ran out of things to try, or memory ran out where nothing can be undone."""


@dataclass(frozen=True)
class OutOfMemory:
    """What an out-of-memory error said. The error itself would keep the failed attempt's tensors alive."""

    message: str
    line: str

    @classmethod
    def of(cls, error: BaseException, failure: Failure | None = None) -> OutOfMemory:
        frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_library(f)]
        place = f" at {frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else ""
        if (
            failure is not None
        ):  # it knows the line that called backward, which a device thread's traceback lacks
            place = f" at {failure.where}"
        return cls(str(error).strip().partition("\n")[0] or type(error).__name__, place)

    @classmethod
    def behind(
        cls, error: BaseException, handled: object, failure: Failure | None, *, refused: bool
    ) -> OutOfMemory | None:
        """Look through the chain of exceptions, since the function's own `except` may have raised another error.

        `handled` is the exception that the caller was in the middle of, which has nothing to do with this call.
        """
        link: BaseException | None = error
        for _ in range(_LONGEST_CHAIN):
            if link is None or link is handled:
                break
            if is_out_of_memory(link, refused=refused):
                found = cls.of(link, failure)
                return (
                    found
                    if link is error
                    else replace(found, message=f"{found.message} It became {error!r}.")
                )
            if isinstance(link, SafeTrainError | SafeTrainWarning) or is_fatal(link):
                break
            link = link.__cause__ or link.__context__
        return None

    def reason(self) -> str:
        """The first two sentences, which in torch's messages give the size that was asked for."""
        return ". ".join(self.message.split(". ")[:2]).rstrip(".")


def went_on(name: str, watch: Watch, seconds: float) -> str:
    """What a watch did, in a stretch of work that took so long."""
    store = watch.store
    return (
        f"{name} ran out of memory at {watch.where}, and went on after moving {format_size(store.most_away)} of its "
        f"{format_size(store.most_saved)} of saved activations to {store.destination}. The result is the same. That "
        f"took {store.seconds:.2g} s of {seconds:.2g} s."
    )


def nothing_left(store: Store) -> str:
    if not store.may_move:
        return "No activation was moved, since rungs leaves out 'offload'."
    return store.obstacle or "No saved activation was left to move."


_MOST_OBJECTS, _DEEPEST = 100_000, 6  # bounds on the walk, which then takes a few tenths of a second
_SHOWN = 4  # of the largest of each kind, which is enough to find the culprit
_MANY_GRAPHS = 32  # in one variable. A step's own list of features or of frames is shorter.


@dataclass
class Census:
    """The tensors on one device that the running code's variables lead to. Sizes are in bytes."""

    device: torch.device
    sizes: Counter[str] = field(default_factory=Counter)
    """Of the weights, their gradients and the like."""
    kept: Counter[str] = field(default_factory=Counter)
    """Of all other tensors, with what their graphs have saved, by variable."""
    counts: Counter[str] = field(default_factory=Counter)
    with_graphs: Counter[str] = field(default_factory=Counter)
    layers: dict[int, str] = field(default_factory=dict)
    """The module of each parameter, by its id."""

    def describe(
        self, activations: Mapping[int, int], earlier: Census | None, growth: float
    ) -> tuple[str, str]:
        """A sentence on a leak, if there is one, and a list of all the holders.

        `earlier` is from when memory first ran out, and `growth` how far it has risen since the start.
        """
        by_module: Counter[str] = Counter()
        for key, size in activations.items():
            by_module[self.layers.get(key, "others")] += size
        lines = [
            f"{name}: {format_size(size)}" for name, size in self.sizes.items() if size or name == "weights"
        ]
        lines += [_line("saved activations", by_module)] * bool(by_module)
        lines += [_line("tensors kept between calls", self.kept)] * bool(self.kept.total())
        listing = "\n  ".join(["What holds the memory:", *lines]) + "\n" + describe_memory(self.device)
        return self._leak(
            earlier, growth, self.sizes.total() + self.kept.total() + by_module.total()
        ), listing

    def _leak(self, earlier: Census | None, growth: float, total: int) -> str:
        def has_grown(name: str) -> bool:
            count = self.counts[name]
            return (
                (earlier is not None and count > earlier.counts[name] + 1)
                or (count > 2 and growth > self.kept[name] / 2)
                or self.with_graphs[name] >= _MANY_GRAPHS
            )

        name = next(
            (name for name, size in self.kept.most_common() if size > total / 20 and has_grown(name)), None
        )
        if name is None:
            return ""
        cure = (
            "They still have their graphs: store x.detach(), or loss.item()."
            if self.with_graphs[name]
            else "Keep fewer, or move them away with .cpu()."
        )
        return (
            f"Tensors kept between calls have been growing, which is a memory leak: {name} now holds "
            f"{format_size(self.kept[name])} in {self.counts[name]} tensors. {cure}\n"
        )


def _line(title: str, sizes: Counter[str]) -> str:
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.most_common(_SHOWN) if size)
    return f"{title}: {format_size(sizes.total())} ({parts})"


def take_census(
    device: torch.device, modules: Iterable[nn.Module] = (), batch: Iterable[Tensor] = ()
) -> Census:
    census, seen = Census(device), set[int]()

    def size(tensors: Iterable[Tensor | None]) -> int:
        total = 0
        for tensor in (local(each) for each in tensors if each is not None):
            if (
                is_dense(tensor)
                and tensor.device == device
                and id(storage := tensor.untyped_storage()) not in seen
            ):
                seen.add(id(storage))
                total += storage.nbytes()
        return total

    found = list(_walk([*_variables(), *((type(module).__name__, module) for module in modules)]))
    networks = [(name, thing) for name, thing in found if isinstance(thing, nn.Module)]
    for name, network in reversed(networks):
        for path, parameter in network.named_parameters():
            census.layers[id(parameter)] = ".".join([name, *path.split(".")[:-1][:2]])
    weights = [t for _, network in networks for t in (*network.parameters(), *network.buffers())]
    optimizers = [*(thing for _, thing in found if isinstance(thing, Optimizer)), *RECORDS]
    census.sizes["weights"] = size(weights)
    census.sizes["gradients"] = size(t.grad for t in weights if t.is_leaf)
    census.sizes["gradients"] += size(g for record in RECORDS.values() for g in record.window.values())
    census.sizes["optimizer state"] = size(_trees.tensors([list(each.state.values()) for each in optimizers]))
    census.sizes["the batch"] = size(batch)
    visited: set[nodes.Node] = set()
    for name, tensor in found:
        if isinstance(tensor, Tensor) and (held := size([tensor, *_saved_behind(tensor, visited)])):
            census.kept[name] += held
            census.counts[name] += 1
            census.with_graphs[name] += tensor.grad_fn is not None
    return census


def _variables() -> Iterator[tuple[str, object]]:
    """Outermost first, since the loop's own names are the ones that the user knows."""
    installed = (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
    )  # a launcher, or a notebook's kernel
    for frame in reversed(
        [f for f in user_frames() if not f.f_code.co_filename.startswith(installed)] or [*user_frames()]
    ):
        variables = frame.f_locals
        yield from list(variables.items())
        # Before Python 3.13 that dict is a copy which the frame keeps, and with it every value in it.
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
            variables.clear()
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
        if depth < _DEEPEST and not issubclass(kind, Tensor | Optimizer):
            parts = itertools.islice(_parts(name, thing), max(0, _MOST_OBJECTS - len(todo)))
            todo.extend((label, part, depth + 1) for label, part in parts)


def _parts(name: str, thing: object) -> Iterator[tuple[str, object]]:
    if issubclass(type(thing), dict | list | tuple | set | deque):
        items = list(dict.values(thing) if isinstance(thing, dict) else thing)  # type: ignore[call-overload]
        yield from ((name, item) for item in items)
    elif type(thing).__dictoffset__:
        with contextlib.suppress(AttributeError, TypeError):
            attributes = list(object.__getattribute__(thing, "__dict__").items())
            yield from ((f"{name}.{key}", value) for key, value in attributes if key != "_parameters")


def _saved_behind(tensor: Tensor, visited: set[nodes.Node]) -> Iterator[Tensor]:
    todo = [tensor.grad_fn]
    for node in todo:
        if node is not None and node not in visited:
            visited.add(node)
            todo += [child for child, _ in node.next_functions]
            yield from nodes.saved_here(node)
