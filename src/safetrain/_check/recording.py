"""What has been seen of a run. The watchers write it, and the rules read it. None of it holds a graph.

A set of optimizers is a bit mask, with one bit for each.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain._check.report import Finding, Line
from safetrain._warn import user_frames, user_line

_REMEMBERED = 2000

Slot = tuple[int, int]  # A module's id, and which of its outputs.


def here() -> Line:
    return Line(*user_line())


@dataclass(eq=False)
class SeenOptimizer:
    """One of the script's optimizers, and what it has done so far."""

    optimizer: Optimizer
    bit: int
    built: Line
    stepped: Line | None = None
    steps: int = 0
    had_gradients: bool = False
    followed: bool = False  # Its gradients came from passes that were seen, or from gan_step.
    reuses: bool = False
    wrapped: bool = False  # It steps inside another optimizer's step.

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


@dataclass(eq=False)
class Weight:
    """A parameter that some loss depends on."""

    parameter: Tensor
    line: Line  # Of the first such backward pass.
    pulled: bool = False  # It got a gradient that isn't zero.
    spoiled: bool = False  # While it waits for its first step: its last gradient wasn't finite.
    stepped_at: int = -1
    changes: int = 0  # How often it changed with no optimizer's help.
    sample: Tensor | None = None


@dataclass(eq=False)
class SeenModule:
    """A module that ran with gradients on."""

    module: nn.Module
    line: Line
    in_train_mode: bool = False


@dataclass(eq=False)
class ModuleOutput:
    """One output of one call of a module. A *network* is the outermost module whose optimizers are all the same."""

    module: nn.Module
    network: nn.Module
    owners: int
    line: Line
    tick: int
    slot: Slot
    position: int
    is_score: bool
    input_is_cut: bool
    cudnn_refuses: bool


class OutputGradient(NamedTuple):
    """The gradient that a backward pass sends to one output of a network."""

    call: ModuleOutput
    reaches: int
    up: float  # For scores, the shares of the samples that are pulled up and down.
    down: float
    direction: Tensor | None  # For other outputs, a unit vector of some of the gradient's values.

    @property
    def feeders(self) -> int:
        """The other optimizers, whose networks made this call's input."""
        return self.reaches & ~self.call.owners


@dataclass(eq=False)
class TermGradient:
    """The gradient that one loss term sends to D's output. Opposite signs suggest that two losses were added."""

    call: ModuleOutput
    feeders: int
    output: int  # Which result of the last node that the terms share.
    term: int
    weight: float = 0  # The term's factor in the loss.
    pull: float = 0  # The sum of its gradient, or 0 if the samples are pulled different ways.


class Term(NamedTuple):
    """One of the summands of a loss."""

    reaches: int
    unowned: frozenset[int]
    call: ModuleOutput | None
    operation: str


@dataclass(eq=False)
class Pass:
    """One `backward()`. Passes of one `kind` are the same statement in different iterations."""

    line: Line
    kind: Hashable
    tick: int
    reaches: int = 0
    used_by: int = 0
    failed: bool = False
    calls: list[tuple[ModuleOutput, int]] = field(
        default_factory=list
    )  # With the optimizers that each reaches.
    stale: list[tuple[ModuleOutput, int, SeenOptimizer]] = field(default_factory=list)
    pulls: list[OutputGradient] = field(default_factory=list)
    term_gradients: list[TermGradient] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)


class Update(NamedTuple):
    """One step of one optimizer, and the passes whose gradients it used."""

    owner: SeenOptimizer
    passes: list[Pass]


class Recording:
    def __init__(self) -> None:
        self.names = Names()
        self.tick = 0  # Counts the steps of all optimizers.
        self.owners: dict[int, SeenOptimizer] = {}
        self.masks: dict[int, int] = {}  # Each parameter's optimizers, by its id.
        self.weights: dict[int, Weight] = {}
        self.modules: dict[int, SeenModule] = {}
        self.loaded: set[int] = set()  # The parameters that came from a checkpoint.
        self.overwritten = 0  # The optimizers whose gradients the script has replaced with other values.
        self.passes: deque[Pass] = deque(maxlen=_REMEMBERED)
        self.updates: deque[Update] = deque(maxlen=_REMEMBERED)
        self.findings: dict[Hashable, Finding] = {}  # Those that are certain at once, by cause.
        self.notes: dict[Hashable, Finding] = {}
        self._named = 0

    def owner(self, optimizer: Optimizer) -> SeenOptimizer:
        if id(optimizer) not in self.owners:
            self.owners[id(optimizer)] = SeenOptimizer(optimizer, 1 << len(self.owners), here())
            self.read_optimizers()
        return self.owners[id(optimizer)]

    def read_optimizers(self) -> None:
        """Groups can be added or replaced at any time."""
        masks: dict[int, int] = {}
        for owner in self.owners.values():
            for parameter in owner.parameters():
                masks[id(parameter)] = masks.get(id(parameter), 0) | owner.bit
        self.masks = masks

    def most_steps(self) -> int:
        return max((owner.steps for owner in self.owners.values()), default=0)

    def among(self, mask: int) -> list[SeenOptimizer]:
        return [owner for owner in self.owners.values() if owner.bit & mask]

    def learn_names(self, *, again: bool = False) -> None:
        """Read the running frames, if anything has appeared since the last time."""
        if again or self._named != len(self.owners) + len(self.modules):
            self._named = len(self.owners) + len(self.modules)
            self.names.learn(reversed(list(user_frames())))

    def covering(self, keys: Collection[int]) -> Iterator[SeenModule]:
        """The largest modules whose trainable parameters are all among these."""
        left = set(keys)
        contents = [
            (
                seen_module,
                {id(p) for p in seen_module.module.parameters() if p.requires_grad or id(p) in self.masks},
            )
            for seen_module in self.modules.values()
        ]
        for seen_module, own in sorted(
            contents, key=lambda pair: (-len(pair[1]), not self.names.get(pair[0].module))
        ):
            if own and own <= left:
                left -= own
                yield seen_module

    def describe(self, parameters: Iterable[Tensor]) -> str:
        """Names these parameters by their networks."""
        left = {id(parameter): parameter for parameter in parameters}
        networks = [seen_module.module for seen_module in self.covering(left)]
        for parameter in (parameter for network in networks for parameter in network.parameters()):
            left.pop(id(parameter), None)
        loose = [self.names.get(p) or f"a parameter of shape {list(p.shape)}" for p in left.values()]
        return listed([*map(self.names.of, networks), *loose])

    def trained_by(self, owner: SeenOptimizer) -> str:
        parameters = owner.parameters()
        return self.describe([p for p in parameters if id(p) in self.weights] or parameters)

    def label(self, owner: SeenOptimizer) -> str:
        kind = type(owner.optimizer).__name__
        return self.names.get(owner.optimizer) or f"the {kind} of {self.trained_by(owner)}"


_MOST_OBJECTS = 50_000
_MOST_ITEMS = 64
_DEEPEST = 4  # Not counting steps from a module to its children.
_OPAQUE = (str, bytes, int, float, type, ModuleType, FunctionType, MethodType, Tensor, Optimizer)
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.", "accelerate.")


def variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, object]]:
    """Whatever these frames reach, by path: frame by frame, and in each the shortest path first."""
    seen: dict[int, object] = {}
    frames = list(frames)
    # On another thread than the main one, no frame has the script's globals as its own.
    script = [frame.f_globals for frame in frames if frame.f_globals.get("__name__") == "__main__"]
    for scope in (*script[:1], *(frame.f_locals for frame in frames)):
        queue = deque((name, value, 0) for name, value in list(scope.items()) if name[:2] != "__")
        while queue and len(seen) < _MOST_OBJECTS:
            path, value, depth = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield path, value
            if issubclass(type(value), nn.Module):
                queue.extend((path + step, part, depth) for step, part in _parts(value))
            if depth < _DEEPEST:
                queue.extend((path + step, part, depth + 1) for step, part in _contents(value))


def _parts(module: nn.Module) -> Iterator[tuple[str, object]]:
    for name, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        yield (f"[{name}]" if name.isdigit() else f".{name}"), part


def _contents(value: Any) -> list[tuple[str, object]]:
    # Only types are asked, and only plain containers read: a proxy or a lazy mapping would run the user's code.
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return []
    if issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
        return [(f"[{place}]", item) for place, item in zip(range(_MOST_ITEMS), items, strict=False)]
    if issubclass(kind, dict):
        pairs = itertools.islice(dict.items(value), _MOST_ITEMS)
        return [(f"[{key!r}]", item) for key, item in pairs if type(key) in (str, int)]
    if str(kind.__module__).startswith(_FRAMEWORKS) and not issubclass(kind, nn.Module):
        return []
    try:
        attributes: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{name}", item) for name, item in list(attributes.items()) if not str(name).startswith("_")]


class Names:
    """The first name found for a thing stays. Outer frames come first: inner ones say `self` and `model`."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[object], str]] = {}

    def learn(self, outermost_first: Iterable[FrameType]) -> None:
        for path, value in variables(outermost_first):
            if issubclass(type(value), Optimizer):  # Lightning and Accelerate hand out wrappers.
                value = vars(value).get("_optimizer") or vars(value).get("optimizer") or value
            if issubclass(type(value), nn.Module | nn.Parameter | Optimizer) and self.get(value) is None:
                self._known[id(value)] = weakref.ref(value), path.replace("._orig_mod", "")

    def get(self, thing: object) -> str | None:
        reference, name = self._known.get(id(thing), (None, None))
        return name if reference is not None and reference() is thing else None

    def of(self, thing: object) -> str:
        """Its name, or else its class's."""
        return self.get(thing) or type(thing).__name__


def listed(names: Iterable[str], most: int = 3) -> str:
    """'a', 'a and b', 'a, b, c and 4 more'. Many parts of one network are 'net.{a, b, c and 4 more}'."""
    shown = list(dict.fromkeys(names))
    alike = itertools.takewhile(
        lambda parts: len(set(parts)) == 1, zip(*(n.split(".")[:-1] for n in shown), strict=False)
    )
    if len(shown) > 2 and (home := "".join(f"{parts[0]}." for parts in alike)):
        return f"{home}{{{listed((name.removeprefix(home) for name in shown), most)}}}"
    if len(shown) > most + 1:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
