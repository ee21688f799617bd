"""Carries the function's state from one piece of a split batch to the next, and names what a split changes.

State is of two kinds. Some should move once a batch, whatever the samples: schedulers, counters, an EMA of the weights,
weights that are clipped, and spectral norm's vectors. Each piece starts with that as the batch did, so the last
piece's change is the one that stays. All other state goes on from piece to piece, as in a loop over smaller batches,
and is named in a warning.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import _trees
from safetrain._memory import python_state
from safetrain._memory.findings import Findings
from safetrain._memory.operations import Ahead
from safetrain._memory.python_state import WHOLE, Change
from safetrain._memory.reach import ABSENT, ATOMS, Path, Reach, name_of, prefixes
from safetrain._memory.snapshot import Copies, Snapshot
from safetrain._memory.tracked import TrackedState
from safetrain._step.optimizers import parameters_of
from safetrain._torch.shortcuts import viewed

# Power-iteration vectors, as both of torch's spectral norms and the common hand-written ones name them.
_SPECTRAL = re.compile(r"(^|_)(u|v|sv)\d*$")
_LAST = "holds the last piece's value, or moves once a piece"

Moved = tuple[Hashable, Path, nn.Module | None, Tensor]


class SplitState:
    """One round: every piece runs the function once."""

    def __init__(
        self, tracked: TrackedState, start: Reach, loose: Copies, findings: Findings, total: int
    ) -> None:
        self._tracked, self._start, self._loose = tracked, start, loose
        self._findings, self._total = findings, total
        self._known = tracked.known
        self._carried: tuple[Reach, Copies] | None = None
        self._earlier: dict[
            tuple[int | None, Path], list[Any]
        ] = {}  # what the piece before had, at each phase
        self._left: dict[Path, object] = {}  # the figures that it left to this one
        self._sums: dict[int | None, list[tuple[Path, Tensor, Tensor]]] = {}
        # A count in sampling code numbers the pictures, and must go on from piece to piece.
        self._trains = torch.is_grad_enabled()

    def carry(self) -> None:
        """The next piece is to go on from here."""
        self._carried = self._tracked.walk(), Copies(self._tracked.loose)

    def begin_next(self) -> None:
        if self._carried is not None:
            python_state.restore(self._carried[0])
            self._carried[1].restore(self._tracked.loose, self._tracked.first_value)
            self._carried = None
        self._left = {}
        for change in list(python_state.changes(self._start.boxes)):
            if change.box.is_schedule or change.path in self._known.once:
                python_state.assign(change.box, change.key, change.old)
            elif _is_figure(change.new):
                self._left[change.path] = change.new
        once = [tensor for tensor in self._tracked.loose if self._tracked.key_of(tensor) in self._known.once]
        self._loose.restore(once, self._tracked.first_value)

    def observe(self, phase: int | None, count: int, snapshot: Snapshot | None) -> None:
        """A piece of `count` samples has come to a phase's losses or, with None, to the end.

        The first piece's tensors are compared with `snapshot`.
        """
        changes = [c for c in python_state.changes(self._start.boxes) if not c.box.is_schedule]
        moved = list(self._moved_tensors(snapshot)) if snapshot is not None else []
        if snapshot is not None and self._findings.asks_for_noise and snapshot.random.has_moved():
            self._findings.noise()
        self._find_averages(changes, moved)
        for change in changes:
            if not is_derived(change):
                self._judge(phase, change, count)
        if snapshot is None:
            self._check_once(phase)
        for key, path, layer, tensor in moved:
            if key in self._known.once or self._is_once(name_of(path).rpartition(".")[2], tensor):
                self._known.once.add(key)
                if phase is not None:
                    self._sums.setdefault(phase, []).append((path, tensor, _sum(tensor)))
                continue
            self._known.by_piece.add(key)
            if layer is None or not hasattr(layer, "num_batches_tracked"):
                self._findings.state(name_of(path), "moves once a piece")
            else:
                *_, network = (each for each in prefixes(path) if each in dict(self._tracked.reach.networks))
                kind = getattr(layer, "original_name", type(layer).__name__)  # a scripted one's
                self._findings.mixing(f"{kind} in {name_of(network)}")

    def _check_once(self, phase: int | None) -> None:
        """What moves once a batch must move alike in every piece. ActNorm's weights, set from the data, don't."""
        for path, tensor, then in self._sums.pop(phase, ()):
            if not torch.equal(_sum(tensor), then):
                self._findings.state(
                    name_of(path), "is set differently by each piece, and the last one's stays"
                )

    def has_moved_since_carry(self, ahead: Ahead) -> bool:
        """Whether state that goes on to the next piece may have come from the weights that `ahead` follows."""
        assert self._carried is not None
        tracked, once = self._tracked, self._known.once
        tensors: list[tuple[Hashable, Tensor | None]] = [
            ((id(layer), name), now)
            for (layer, _, name), now in zip(tracked.slots, tracked.held(), strict=True)
        ]
        tensors += [(tracked.key_of(tensor), tensor) for tensor in tracked.loose]
        return (
            any(key not in once and tensor is not None and ahead.is_marked(tensor) for key, tensor in tensors)
            or any(
                not (c.box.is_schedule or c.path in once)
                for c in python_state.changes(self._carried[0].boxes)
            )
            or any(not type(thing).__module__.startswith("safetrain.") for thing in tracked.state)
        )

    def _judge(self, phase: int | None, change: Change, count: int) -> None:
        known, path, new = self._known, change.path, change.new
        name = partial(self._findings.state, name_of(path))
        leaves = _leaves(new) if change.key is not WHOLE or isinstance(new, list) else [new]
        if path not in known.once and any(_has_samples(leaf, count) for leaf in leaves):
            name("changes once a piece" if change.key is WHOLE else self._describe(new))
            return
        earlier = self._earlier.get((phase, path))
        # Without their graphs, which mustn't outlive the piece.
        self._earlier[phase, path] = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if earlier is None:
            if change.is_count and self._trains and path not in known.by_piece | known.once:
                known.once.add(path)
                if count == 1:
                    name("goes up by one a batch, though it may count samples")
            elif path not in known.once and type(new) is int and new == count:
                name(_LAST)
        elif len(leaves) != len(earlier) or not all(map(_is_alike, leaves, earlier)):
            if path not in known.once:
                name("changes once a piece" if change.key is WHOLE else _LAST)
            elif type(new) in ATOMS and phase is not None:
                known.once.discard(path)
                known.by_piece.add(path)
                name("holds the last piece's value")
        elif path not in known.once and self._is_kept(change):
            name("was set by the first piece alone")

    def _describe(self, new: object) -> str:
        return f"holds the last {{last}} of {self._total} samples" if isinstance(new, Tensor) else _LAST

    def _is_kept(self, change: Change) -> bool:
        """Whether it is a figure that the piece before had left, and that may have come from its samples."""
        was_unset = change.old is None or change.old is ABSENT
        return was_unset and self._left.get(change.path, ABSENT) is change.new

    def _moved_tensors(self, snapshot: Snapshot) -> Iterator[Moved]:
        """Those that this piece has changed, and that haven't been judged yet."""
        tracked, judged = self._tracked, self._known.once | self._known.by_piece
        for index, ((layer, _, name), now) in enumerate(zip(tracked.slots, tracked.held(), strict=True)):
            if (
                (key := (id(layer), name)) not in judged
                and now is not None
                and not _equal(snapshot.value_of(index), now)
            ):
                yield key, tracked.path_in(layer, name), layer, now
        for tensor in tracked.loose:
            path = tracked.path_of(tensor)
            if path not in judged and not _equal(self._loose.value_of(tensor, tracked.first_value), tensor):
                yield path, path, None, tensor

    def _is_once(self, name: str, tensor: Tensor) -> bool:
        is_spectral = bool(_SPECTRAL.search(name)) and tensor.is_floating_point()
        if is_spectral and not name.startswith("sv"):
            is_spectral = abs(float(torch.linalg.vector_norm(tensor.detach().float())) - 1) < 1e-2
        schedules = (box.held.values() for box in self._start.boxes if box.is_schedule)
        return (
            is_spectral
            or any(tensor is v for values in schedules for v in values)
            or id(tensor) in self._tracked.trained()
        )

    def _find_averages(self, changes: Sequence[Change], moved: Sequence[Moved]) -> None:
        tracked, known = self._tracked, self._known
        changed: list[Changed] = [(c.path, c.path, _trees.tensors(c.new)) for c in changes]
        changed += [(key, path, [tensor]) for key, path, _, tensor in moved]
        judged = known.once | known.by_piece
        if all(key in judged or not tensors for key, _, tensors in changed):
            return
        # A weight that didn't move leaves its average still.
        listed = {key for key, _, _ in changed}
        changed += [
            (key, tracked.path_of(t), [t])
            for t in tracked.written()
            if (key := tracked.key_of(t)) not in listed
        ]
        trained = tracked.trained()
        known.averages.update(
            averages_among((each for each in changed if trained.isdisjoint(map(id, each[2]))), tracked)
        )
        known.once |= known.averages


def _leaves(value: object) -> list[Any]:
    return [leaf if items is None else len(items) for leaf, items in _trees.walk(value)]


def _has_samples(leaf: object, count: int) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and leaf.shape[:1] == (count,)


def _is_figure(value: object) -> bool:
    return type(value) is float or (
        isinstance(value, Tensor) and value.is_floating_point() and not value.dim()
    )


def _is_alike(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and _equal(one, other)
    if type(one) in ATOMS or isinstance(one, torch.dtype | torch.device):
        return type(one) is type(other) and one == other
    return one is other or (callable(one) and type(one) is type(other))


def _sum(tensor: Tensor) -> Tensor:
    return tensor.detach().sum().nan_to_num()


def is_derived(change: Change) -> bool:
    """Whether it is the weight that weight norm or spectral norm computes afresh for each forward pass."""
    owner = change.box.owner
    parameters = owner.get("_parameters", ()) if change.box.by_name and isinstance(owner, dict) else ()
    return f"{change.key}_g" in parameters or f"{change.key}_orig" in parameters


def _equal(then: Tensor | None, now: Tensor) -> bool:
    if (
        then is None
        or then.layout is not torch.strided
        or (then.shape, then.device) != (now.shape, now.device)
    ):
        return then is None and nn.parameter.is_lazy(now)
    return torch.equal(then, now)


Shapes = Counter[torch.Size]
Changed = tuple[Hashable, Path, Sequence[Tensor]]


def averages_among(changed: Iterable[Changed], tracked: TrackedState) -> Iterator[Hashable]:
    """The keys of those of these variables that belong to an EMA."""
    groups: dict[Path, list[Changed]] = {}
    for each in changed:
        for prefix in prefixes(each[1]):
            groups.setdefault(prefix, []).append(each)
    shapes = {
        prefix: Counter(tensor.shape for *_, tensors in members for tensor in tensors)
        for prefix, members in groups.items()
    }
    for network in _trained_shapes(tracked):
        covering = [prefix for prefix in groups if network <= shapes[prefix]]
        for prefix in covering:
            if not any(prefix in prefixes(other) for other in covering if other != prefix):
                # An EMA's own object also has its buffers and its count. One that trains has much else too.
                is_own = not tracked.trains_under(prefix)
                yield from (
                    key
                    for key, _, tensors in groups[prefix]
                    if is_own or (tensors and all(tensor.shape in network for tensor in tensors))
                )


def _trained_shapes(tracked: TrackedState) -> list[Shapes]:
    """Those of each optimizer's weights, and of each network, or its part, that has some of them."""
    sets: list[Mapping[int, Tensor]] = [parameters_of(optimizer) for optimizer in tracked.optimizers()]
    trained = set().union(*sets)
    parts = [part for network in tracked.networks for part in (network, *network.children())]
    sets += [{id(p): p for p in part.parameters() if id(p) in trained} for part in parts]
    shapes = (Counter(p.shape for p in each.values() if p.requires_grad) for each in sets)
    # A lone tensor, or a norm layer's vectors, would be matched by chance.
    return [each for each in shapes if each.total() > 1 and any(len(shape) > 1 for shape in each)]


# ---- Keeps a piece of one sample clear of a fault in torch's InstanceNorm on the CPU.
#
# Given one sample and a channels_last gradient, its backward pass is silently wrong (torch 2.6 to 2.13). A model that
# is right on its whole batch must not meet that because the guard split it.


_NORMS = (nn.InstanceNorm2d, nn.InstanceNorm3d)


def _plainly_strided(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.clone(memory_format=torch.contiguous_format)


def _fix_gradient(_layer: nn.Module, _args: object, output: Tensor) -> None:
    if output.requires_grad and not torch.compiler.is_compiling():
        # An in-place ReLU on a view, which InstanceNorm returns, would bypass a hook on the view.
        viewed(output).register_hook(_plainly_strided)


@contextlib.contextmanager
def instance_norm_fixed(layers: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, _NORMS):
                hooks.enter_context(layer.register_forward_hook(_fix_gradient))
        yield
