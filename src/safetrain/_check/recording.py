"""What has been seen of a run. None of it holds a graph.

The watchers (`forward`, `backward`, `gradients`) write this record, and the rules read it when the run has ended.

A set of parameters is an int with one bit for each parameter, called a *mask*. Every node of every graph gets one,
and `a & b` is much faster than the same on sets.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from types import CodeType, FrameType
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain._check.names import Names, listed
from safetrain._check.report import Finding, Line, Words
from safetrain._threads import frames
from safetrain._warn import is_library, user_line

_REMEMBERED = 2000  # Backward passes. It bounds the memory of a long wait.

REAL = 1
"""The one bit that is no parameter's. Among origins, it says that data was joined to generated samples."""

Stack = tuple[tuple[CodeType, int], ...]  # The script's running functions and their lines, innermost first.


def here() -> Line:
    return Line(*user_line())


def line_of(stack: Stack) -> Line:
    return Line(stack[0][0].co_filename, stack[0][1]) if stack else here()


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


@dataclass(eq=False)
class SeenOptimizer:
    """One of the script's optimizers, and what it has done so far."""

    optimizer: Optimizer
    built: Line
    mask: int = 0
    stepped: Line | None = None
    first_tick: int = -1  # Of its first step.
    last_tick: int = -1
    steps: int = 0
    steps_with_gradients: int = 0
    followed: bool = False  # Its gradients came from passes that were seen, or from gan_step.
    reuses: bool = False  # It has applied a gradient twice.
    zero_from: Line | None = None  # A pass since its last step that gave it nothing but zeros.
    is_switched_off: bool = False  # The last pass that reached it had a loss, or a factor, of zero.
    was_switched_off: bool = False  # It was so at one of its steps.
    zero_steps: int = 0  # How many of its last steps were like that.
    is_wrapped: bool = False  # It steps inside another optimizer's step.
    is_discarded: bool = False  # The script has let go of it.
    is_unrelated: bool = False  # It is another notebook cell's, for all that is known.

    def is_expected(self) -> bool:
        """Whether it has a part in the training, and so ought to step."""
        return self.steps > 0 or not (self.is_wrapped or self.is_discarded or self.is_unrelated)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


@dataclass(eq=False)
class Weight:
    """A parameter that some loss depends on."""

    parameter: Tensor
    line: Line  # Of the first such backward pass.
    had_gradient: bool = False  # One that isn't zero.
    non_finite: bool = False  # While it waits for its first step: its last gradient wasn't finite.
    stepped_at: int = -1  # The tick of the last step that moved it.
    filled_at: int = -1  # The tick of the last backward pass that reached it.
    missed: int = 0  # Its optimizer's last steps for which no pass reached it.
    missed_frozen: int = 0  # Likewise, with `requires_grad` off.
    changes: int = 0  # How often it changed with no optimizer's help.
    sample: Tensor | None = None


@dataclass(eq=False)
class SeenModule:
    """A module with parameters that ran with gradients on."""

    module: nn.Module
    line: Line
    in_train_mode: bool = False
    tick: int = 0  # Of its last run.


@dataclass(eq=False)
class NetworkOutput:
    """The result of one call of a *network*: an outermost module whose parameters have the same optimizers."""

    network: nn.Module
    mask: int
    stack: Stack
    line: Line
    tick: int
    in_train_mode: bool
    differentiated: bool = False


class Cut(NamedTuple):
    """Says of a tensor without a graph where it lost it, and which networks it came from."""

    line: Line
    after: int  # The number of the last backward pass before it.
    sources: int  # All the parameters that it was computed from.
    origins: int = 0  # Those of the last layers among them. See `Path.origins`.
    network: nn.Module | None = None  # One that ran on it afterwards, or under no_grad, and made no graph.
    is_gradient: bool = False  # It comes from `autograd.grad` without `create_graph`.

    def joined(self, other: Cut) -> Cut:
        """The cut of what is computed from both. It points to the one that has come further."""
        further = max(
            self, other, key=lambda cut: (cut.is_gradient, cut.network is not None, cut.sources.bit_count())
        )
        sources, origins = self.sources | other.sources, self.origins | other.origins
        return further._replace(after=min(self.after, other.after), sources=sources, origins=origins)


class OutputGradient(NamedTuple):
    """Some of the real-or-fake scores that a layer gave, and the gradients that came back for them."""

    scores: list[float] | None
    gradients: list[float]
    operations: frozenset[str]  # Those between the layer and the loss.


class TermGradient(NamedTuple):
    """The gradient that one loss term sends to scores that another term uses too."""

    weight: float  # The term's factor in the loss.
    gradient: OutputGradient


@dataclass(eq=False)
class Path:
    """One way from a loss into the networks. For `bce(D(G(z)), 1)` the head is D's last layer, and it reaches D and G.

    For `D(G(z).detach())` it reaches D alone, and its origins are G's last layer.
    """

    head: int  # The parameters of the layer that is nearest to the loss.
    reach: int  # All those that went into that layer's output, frozen ones included.
    frozen: int  # Those of them that were frozen.
    origins: int  # Those that made inputs which were then cut from their graph.
    output: NetworkOutput | None
    is_linear: bool  # The loss is a weighted sum of the layer's output, with no target.
    nears_target: bool = False  # The loss shrinks a distance that is made from all of the layer's output.
    gradient: OutputGradient | None = None
    term_gradients: dict[int, TermGradient] = field(default_factory=dict)


class Term(NamedTuple):
    """One of the summands of a loss."""

    reach: int
    paths: list[Path]
    operation: str
    is_per_sample: bool  # It was added sample by sample, before the mean.


class StaleUse(NamedTuple):
    """A network's output in a graph, although `stepper` has changed its weights since."""

    output: NetworkOutput
    reach: int
    stepper: SeenOptimizer
    stepped: Line | None


@dataclass(eq=False)
class Pass:
    """One `backward()`. Passes of one `kind` are the same statement in different iterations."""

    line: Line
    stack: Stack
    kind: Hashable
    tick: int
    number: int
    by_gan_step: bool  # That is told whose loss is whose, and judges leaks and dead terms itself.
    filled: int = 0  # The parameters whose `.grad` it added to.
    zero: int = 0  # Those of them whose `.grad` was still zero afterwards.
    applied: int = 0  # Those that an optimizer then stepped with what it added.
    cleared: int = 0  # Those from which it was removed unused.
    failed: bool = False
    updates: list[Update] = field(default_factory=list)
    stale: list[StaleUse] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    constants: list[Cut] = field(default_factory=list)  # Summands of the loss that have no graph.
    leaves: list[Cut] = field(default_factory=list)  # Summands whose graph was started anew.


class Update(NamedTuple):
    """One step of one optimizer, and the kinds of pass whose gradients it used."""

    optimizer: SeenOptimizer
    line: Line
    after: int  # The number of the last pass before it.
    kinds: frozenset[Hashable]


class Recording:
    def __init__(self, outside: FrameType | None, words: Words) -> None:
        """`outside` is the innermost frame that isn't the script's."""
        self._outside, self.words = outside, words
        self.names = Names()
        self.tick = 0  # Counts the steps of all optimizers.
        self.pass_count = 0
        self.optimizers: dict[int, SeenOptimizer] = {}
        self.holders: dict[int, tuple[SeenOptimizer, ...]] = {}  # Each parameter's optimizers, by its id.
        self.held = 0  # The parameters that are in an optimizer.
        self.weights: dict[int, Weight] = {}
        self.modules: dict[int, SeenModule] = {}
        self.called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.loaded: set[int] = set()  # The parameters that came from a checkpoint.
        self.unrelated: set[int] = set()  # A notebook's modules that the checked cell doesn't name.
        self.overwritten = 0  # Those whose gradients the script has replaced with other values.
        self.reversed = 0  # Those whose gradient has its sign flipped on the way, as by gradient reversal.
        self.gradients_read: set[Line] = set()  # Cuts that became leaves whose gradient the script reads.
        self.passes: deque[Pass] = deque(maxlen=_REMEMBERED)
        self.findings: dict[Hashable, Finding] = {}  # Those that are certain at once, by cause.
        self.notes: dict[Hashable, Finding] = {}
        self._bits: dict[int, tuple[int, Tensor]] = {}
        self._named = 0
        self._is_users: dict[str, bool] = {}  # By file. The frames are read at every call of a network.

    def frames(self) -> list[FrameType]:
        """The script's running frames, innermost first."""
        found, is_users = [], self._is_users
        for frame in frames():
            if frame is self._outside:
                break
            if (file := frame.f_code.co_filename) not in is_users:
                is_users[file] = not is_library(frame)
            if is_users[file]:
                found.append(frame)
        return found

    def stack(self) -> Stack:
        return tuple([(frame.f_code, frame.f_lineno) for frame in self.frames()])

    def bit(self, parameter: Tensor) -> int:
        if (known := self._bits.get(id(parameter))) is None:
            known = self._bits[id(parameter)] = 2 << len(self._bits), parameter
        return known[0]

    def mask(self, parameters: Iterable[Tensor]) -> int:
        return union(map(self.bit, parameters))

    def parameters(self, mask: int) -> list[Tensor]:
        return [parameter for bit, parameter in self._bits.values() if bit & mask]

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self.holders

    def seen(self, optimizer: Optimizer) -> SeenOptimizer:
        if id(optimizer) not in self.optimizers:
            self.optimizers[id(optimizer)] = SeenOptimizer(optimizer, here())
            self.read_optimizers()
        return self.optimizers[id(optimizer)]

    def read_optimizers(self) -> None:
        """Groups can be added or replaced at any time."""
        holders: dict[int, tuple[SeenOptimizer, ...]] = {}
        for seen in self.optimizers.values():
            parameters = seen.parameters()
            seen.mask = self.mask(parameters)
            for key in map(id, parameters):
                holders[key] = (*holders.get(key, ()), seen)
        self.holders, self.held = holders, union(seen.mask for seen in self.optimizers.values())

    def most_steps(self) -> int:
        return max((seen.steps for seen in self.optimizers.values()), default=0)

    def holding(self, mask: int) -> list[SeenOptimizer]:
        """The optimizers that hold any of these parameters."""
        return [seen for seen in self.optimizers.values() if seen.mask & mask]

    def by_kind(self) -> list[list[Pass]]:
        kinds: dict[Hashable, list[Pass]] = {}
        for record in self.passes:
            kinds.setdefault(record.kind, []).append(record)
        return list(kinds.values())

    def learn_names(self, *, again: bool = False) -> None:
        """Read the running frames, if anything has appeared since the last time."""
        if again or self._named != len(self.optimizers) + len(self.modules):
            self._named = len(self.optimizers) + len(self.modules)
            self.names.learn(reversed(self.frames()))

    def covering(self, keys: Collection[int]) -> Iterator[SeenModule]:
        """The largest modules whose trainable parameters are all among these."""
        left = set(keys)
        contents = [
            (seen, {id(p) for p in seen.module.parameters() if p.requires_grad or id(p) in self.holders})
            for seen in self.modules.values()
        ]
        for seen, own in sorted(
            contents, key=lambda pair: (-len(pair[1]), not self.names.get(pair[0].module))
        ):
            if own and own <= left:
                left -= own
                yield seen

    def describe(self, parameters: Iterable[Tensor]) -> str:
        """Names these parameters by their networks."""
        left = {id(parameter): parameter for parameter in parameters}
        networks = [seen.module for seen in self.covering(left)]
        # A network that is run by `net.forward(x)`, or whose weights a function reads, was never called.
        for _, thing in self.names.things():
            if isinstance(thing, nn.Module) and id(thing) not in self.called:
                own = set(map(id, thing.parameters()))
                if (
                    own
                    and own <= left.keys()
                    and not any(own <= set(map(id, n.parameters())) for n in networks)
                ):
                    networks = [n for n in networks if not own.issuperset(map(id, n.parameters()))] + [thing]
        for parameter in (parameter for network in networks for parameter in network.parameters()):
            left.pop(id(parameter), None)
        loose = [self.names.get(p) or f"a parameter of shape {list(p.shape)}" for p in left.values()]
        return listed([*map(self.names.of, networks), *loose])

    def trained_by(self, seen: SeenOptimizer) -> str:
        parameters = seen.parameters()
        return self.describe([p for p in parameters if id(p) in self.weights] or parameters)

    def label(self, seen: SeenOptimizer) -> str:
        kind = type(seen.optimizer).__name__
        return self.names.get(seen.optimizer) or f"the {kind} of {self.trained_by(seen)}"
