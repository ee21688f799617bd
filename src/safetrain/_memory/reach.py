"""Walks the Python state that a function can reach: through `self`, its closure, its globals and its arguments.

The walk runs on every call, so it copies only containers, and those shallowly. It is bounded, and it stays out of
other libraries' objects, whose insides may stand for files and sockets.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import io
import queue
import random
import sys
import sysconfig
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from enum import Enum, auto
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safetrain._torch.calls import eager

MOST_OBJECTS = 20_000  # about 20 ms a walk. A program that reaches more is told, if it has to run again.
MOST_ITEMS = 10_000  # of a container that is copied. A longer one can only be cut back to its length.
_MOST_ENTERED = 1_000  # of a container that is looked into. A longer one holds data.
_LARGEST_ARRAY = 2**18  # bytes

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
ABSENT: Any = object()

Path = tuple[Any, ...]  # (the parent's path, ".attribute" or an index), or (name,) for a root

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Their objects have a state_dict, but the guard looks after them in other ways.
_NEVER = (
    "safetrain.",
    "torch.amp",
    "torch.cuda",
    "torch.distributed",
    "torch.utils.data",
    "torchdata",
    "accelerate",
)


def name_of(path: Path) -> str:
    if len(path) == 1:
        return path[0]
    parent, key = path
    return name_of(parent) + (key if isinstance(key, _Attribute) else f"[{key!r}]")


def prefixes(path: Path | None) -> Iterator[Path]:
    """This path, and those that lead to it."""
    while path is not None:
        yield path
        path = path[0] if len(path) == 2 else None


class _Attribute(str):
    __slots__ = ()


def attribute(path: Path | None, name: str) -> Path:
    return (name,) if path is None else (path, _Attribute(f".{name}"))


class Kind(Enum):
    ATOM = auto()
    TENSOR = auto()
    MODULE = auto()
    DICT = auto()
    SEQUENCE = auto()
    FROZEN = auto()
    OBJECT = auto()
    SCHEDULER = auto()
    OPTIMIZER = auto()
    FUNCTION = auto()
    CODE = auto()
    ARRAY = auto()
    GENERATOR = auto()
    STREAM = auto()


class Box:
    """One container, and what it held. `keys` limits it to some of its entries, as for a module's globals."""

    __slots__ = ("by_name", "held", "is_schedule", "keys", "owner", "path")

    def __init__(
        self, path: Path | None, owner: Any, *, keys: Collection[str] | None = None, by_name: bool = False
    ) -> None:
        self.path, self.owner, self.keys, self.by_name = path, owner, keys, by_name
        self.is_schedule = False
        self.held = self.read()

    def read(self) -> Any:
        """A dict, a list or an array of its contents now, or only their number."""
        owner, keys = self.owner, self.keys
        if isinstance(owner, dict):
            if keys is _OF_EVERY_MODULE:
                return {key: owner[key] for key in owner.keys() - keys}
            if keys is not None:
                return {key: owner[key] for key in keys if key in owner}
            return (
                dict(dict.items(owner) if type(owner) is dict else owner.items())
                if len(owner) <= MOST_ITEMS
                else len(owner)
            )
        if keys is not None:  # slots, a class's attributes, or a closure's cell
            return {key: value for key in keys if (value := _get(owner, key)) is not ABSENT}
        if isinstance(owner, list | deque | set):
            return list(owner) if len(owner) <= MOST_ITEMS else len(owner)
        return owner.copy()

    def path_of(self, key: Hashable) -> Path:
        if key == "cell_contents" and self.path is not None:
            return self.path
        return attribute(self.path, str(key)) if self.by_name else (self.path, key)


def _get(owner: object, name: str) -> object:
    try:
        return vars(owner).get(name, ABSENT) if isinstance(owner, type) else getattr(owner, name, ABSENT)
    except ValueError:  # an empty cell
        return ABSENT


class Reach:
    """What one walk found."""

    @eager
    def __init__(
        self,
        roots: Iterable[tuple[str, object]],
        last: Iterable[tuple[str, object]] = (),
        skip: Iterable[object] = (),
        known: Reach | None = None,
    ) -> None:
        """`last` are walked whatever the bound, under these names if they have no others.

        `known` is an earlier walk of the same call, whose list of layers spares going through the networks.
        """
        self._places: dict[int, Path] = {}
        self._parents: dict[int, tuple[nn.Module, str]] = {}
        self.boxes: list[Box] = []
        self.tensors: list[tuple[Path, Tensor]] = []
        """Those that aren't a module's parameters or buffers."""
        self.networks: list[tuple[Path, nn.Module]] = []
        self.layers: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.generators: list[Any] = []
        self.streams: list[tuple[Path, Any]] = []
        """Iterators, files and queues."""
        self._entered: list[tuple[Path, nn.Module]] = []
        self._seen = set(map(id, skip))
        self._todo: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots)
        self._home = _package_of(self._todo[0][1]) if self._todo else ""
        self._codes: set[int] = set()
        if known is not None:
            self._seen.update(map(id, known.layers))
            for path, layer in known._entered:
                self._add(Box(path, vars(layer), keys=_OF_EVERY_MODULE, by_name=True))
                self._code(type(layer))
        self._go()
        self.is_cut_short = bool(self._todo)
        for name, root in last:
            if id(root) not in self._seen:
                self._todo.appendleft(((name,), root))
                self._go(1)

    def _go(self, at_least: int = 0) -> None:
        todo, seen = self._todo, self._seen
        while todo and (at_least or len(seen) < MOST_OBJECTS + len(self.layers)):
            path, thing = todo.popleft()
            at_least = 0
            if id(thing) not in seen:
                seen.add(id(thing))
                cls: type = type(thing)
                if (kind := _kind(cls, self._home)) is not Kind.ATOM:
                    self._visit(path, thing, kind)

    def _visit(self, path: Path, thing: Any, kind: Kind) -> None:
        if kind is Kind.TENSOR:
            self.tensors.append((path, thing))
        elif kind is Kind.MODULE:
            self._network(path, thing)
        elif kind is Kind.DICT or kind is Kind.SEQUENCE:
            self._add(Box(path, thing))
        elif kind is Kind.FROZEN:
            self._enter(path, thing)
        elif kind is Kind.OBJECT or kind is Kind.SCHEDULER:
            self._object(path, thing, kind is Kind.SCHEDULER)
        elif kind is Kind.OPTIMIZER:
            self.optimizers.append(thing)
            self._places[id(thing)] = path
            for index, group in enumerate(thing.param_groups):
                if id(group) not in self._seen:
                    self._seen.add(id(group))
                    self.boxes.append(box := Box((attribute(path, "param_groups"), index), group))
                    box.is_schedule = True
                    self._todo.extend((box.path_of(k), v) for k, v in group.items() if isinstance(v, Tensor))
        elif kind is Kind.CODE:
            self._code(thing)
        elif kind is Kind.FUNCTION:
            self._function(path, thing)
        elif kind is Kind.ARRAY and thing.nbytes <= _LARGEST_ARRAY and thing.flags.writeable:
            self.boxes.append(Box(path, thing))
        elif kind is Kind.GENERATOR:
            self.generators.append(thing)
        elif kind is Kind.STREAM:
            self.streams.append((path, thing))

    def _add(self, box: Box) -> Box:
        self.boxes.append(box)
        held = box.held
        if type(held) is dict:
            if len(held) <= _MOST_ENTERED:
                self._todo.extend([(box.path_of(k), v) for k, v in held.items() if type(v) not in ATOMS])
        elif type(held) is list:
            self._enter(box.path, held)
        return box

    def _enter(self, path: Path | None, items: Collection[Any]) -> None:
        if len(items) <= _MOST_ENTERED:
            self._todo.extend([((path, i), item) for i, item in enumerate(items) if type(item) not in ATOMS])

    def _object(self, path: Path, thing: Any, is_schedule: bool) -> None:
        kind: type = type(thing)
        if kind.__dictoffset__:
            self._add(Box(path, vars(thing), by_name=True)).is_schedule = is_schedule
        if slots := _slots(kind):
            self._add(Box(path, thing, keys=slots, by_name=True))
        self._code(kind)

    def _network(self, path: Path, network: nn.Module) -> None:
        """torch's own layers keep no Python state that matters, so only the outermost and the user's are entered."""
        self.networks.append((path, network))
        seen, parents = self._seen, self._parents
        self._places[id(network)] = path
        todo = [network]
        for layer in (
            todo
        ):  # This is most of a call's cost, so a layer's path is only worked out when it is asked for.
            kind: type = type(layer)
            is_entered = layer is network or not _is_torchs(kind)
            # DDP's attributes say when it communicates. Putting them back on one rank would hang the others.
            if is_entered and not isinstance(layer, DistributedDataParallel):
                self._entered.append((place := self.place_of(layer), layer))
                self._add(Box(place, vars(layer), keys=_OF_EVERY_MODULE, by_name=True))
                self._code(type(layer))
            for name, child in layer._modules.items():
                if (key := id(child)) not in seen and child is not None:
                    seen.add(key)
                    parents[key] = layer, name
                    todo.append(child)
        self.layers += todo

    def place_of(self, thing: object) -> Path:
        """The path of a layer or an optimizer that was found."""
        if (path := self._places.get(id(thing))) is None:
            parent, name = self._parents[id(thing)]
            path = self._places[id(thing)] = attribute(self.place_of(parent), name)
        return path

    def _function(self, path: Path, thing: Any) -> None:
        if isinstance(thing, MethodType):
            self._todo.extendleft([(path, thing.__func__), (("self",), thing.__self__)])
        elif isinstance(thing, functools.partial):
            self._todo.extend((path, each) for each in (thing.func, *thing.args, *thing.keywords.values()))
        elif isinstance(thing, FunctionType) and _is_users(thing.__module__ or "", self._home):
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
                if id(cell) not in self._seen:
                    self._seen.add(id(cell))
                    self._add(Box((name,), cell, keys=("cell_contents",), by_name=True))
            self._enter(path, thing.__defaults__ or ())
            if vars(thing):
                self._add(Box(path, vars(thing), by_name=True))
            self._code(thing)
        elif (inner := getattr(thing, "__wrapped__", None)) is not None:
            self._todo.append((path, inner))

    def _code(self, code: FunctionType | type) -> None:
        if id(code) in self._codes or not _is_users(code.__module__ or "", self._home):
            return
        self._codes.add(id(code))
        if code not in _NAMED:
            _NAMED[code] = _globals_named(code, self._home)
        for path, space, names in _NAMED[code]:
            if (owner := space if isinstance(space, dict) else space()) is not None:
                self._add(Box(path, owner, keys=names, by_name=True))


_NAMED: weakref.WeakKeyDictionary[Any, list[tuple[Path | None, Any, tuple[str, ...]]]] = (
    weakref.WeakKeyDictionary()
)


def _globals_named(start: FunctionType | type, home: str) -> list[tuple[Path | None, Any, tuple[str, ...]]]:
    """The variables that this code names, or any of the user's code that it names: of modules, and of classes."""
    todo: list[Any] = [start]
    seen, names = {id(start)}, set[str]()
    spaces: dict[int, tuple[Path | None, Any, set[str] | None]] = {}
    for thing in todo:
        if isinstance(thing, FunctionType):
            named = set(_names_in(thing.__code__))
            names |= named
            spaces.setdefault(id(thing.__globals__), (None, thing.__globals__, set()))[2].update(named)  # type: ignore[union-attr]
            parts = [thing.__globals__.get(name) for name in named]
        elif isinstance(thing, ModuleType):
            spaces[id(thing)] = (thing.__name__,), vars(thing), None
            parts = [vars(thing).get(name) for name in names]
        else:
            spaces[id(thing)] = (thing.__name__,), thing, None
            parts = [*thing.__bases__, *(getattr(each, "__func__", each) for each in vars(thing).values())]
        for part in parts:
            part = inspect.unwrap(part) if isinstance(part, FunctionType) else part
            if isinstance(part, type | ModuleType | FunctionType) and id(part) not in seen:
                seen.add(id(part))
                if _is_users(part.__name__ if isinstance(part, ModuleType) else part.__module__ or "", home):
                    todo.append(part)
    found = []
    for path, owner, own in spaces.values():
        values = owner if isinstance(owner, dict) else vars(owner)
        keys = [
            name for name in (names if own is None else own) if name in values and not name.startswith("__")
        ]
        if keys := [
            name
            for name in keys
            if not _is_code(values[name]) and (own or not hasattr(values[name], "__get__"))
        ]:
            found.append(
                (path, owner if isinstance(owner, dict) else weakref.ref(owner), tuple(sorted(keys)))
            )
    return found


def _is_code(thing: object) -> bool:
    """Whether it has no state of its own to walk."""
    if isinstance(thing, FunctionType):
        return not (thing.__closure__ or thing.__defaults__ or vars(thing))
    return isinstance(thing, type | ModuleType)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _is_users(module: str, home: str) -> bool:
    """Whether this module isn't an installed library, or is in the package of the guarded function."""
    package = module.partition(".")[0]
    if package in ("torch", "safetrain") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package in (home, "__main__") or not file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> tuple[str, ...]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return tuple(
        name for name, value in members if inspect.ismemberdescriptor(value) and not name.startswith("__")
    )


@functools.lru_cache(maxsize=4096)
def _kind(kind: type, home: str) -> Kind:
    module = kind.__module__ or ""
    bases: tuple[tuple[Any, Kind], ...] = (
        (Tensor, Kind.TENSOR),
        (nn.Module, Kind.MODULE),
        (Optimizer, Kind.OPTIMIZER),
        (LRScheduler, Kind.SCHEDULER),
        (dict, Kind.DICT),
        (list | deque | set, Kind.SEQUENCE),
        (tuple | frozenset, Kind.FROZEN),
        (FunctionType | MethodType | functools.partial, Kind.FUNCTION),
        (SimpleNamespace | argparse.Namespace | UserList | UserDict | ChainMap, Kind.OBJECT),
        (torch.Generator | random.Random, Kind.GENERATOR),
        (type, Kind.CODE),
        (ModuleType | Enum | BaseException, Kind.ATOM),
        (Iterator | io.IOBase | queue.Queue | queue.SimpleQueue, Kind.STREAM),
    )
    if (found := next((found for base, found in bases if issubclass(kind, base)), None)) is not None:
        return Kind.ATOM if issubclass(kind, random.SystemRandom) else found
    if module.startswith("numpy"):
        return {"ndarray": Kind.ARRAY, "Generator": Kind.GENERATOR, "RandomState": Kind.GENERATOR}.get(
            kind.__name__, Kind.ATOM
        )
    if module == "safetrain._memory.oom_guard":
        return Kind.FUNCTION
    # An object that says that it has state, as libraries' EMAs and schedulers do, holds nothing else.
    has_state = (
        hasattr(kind, "load_state_dict") and not module.startswith(_NEVER) and "lightning" not in module
    )
    if not (has_state or _is_users(module, home)):
        return Kind.ATOM
    return Kind.SCHEDULER if "Scheduler" in kind.__name__ else Kind.OBJECT
