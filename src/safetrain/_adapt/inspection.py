"""Looks on while a function runs again, and names what that changes. It only reports, so it needn't see every batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import _trees
from safetrain._adapt.findings import Findings
from safetrain._adapt.journal import Journal, key_of
from safetrain._adapt.scope import Scope
from safetrain._adapt.snapshot import Snapshot
from safetrain._memory.once import takes_batch_statistics
from safetrain._memory.operators import Args, Kwargs, Operator
from safetrain._step.report import StepReport
from safetrain._torch import modes, storages
from safetrain._torch.calls import eager

_LINEAR = frozenset("add add_ sub sub_ rsub neg mul mul_ div div_ clone _to_copy".split())  # noqa: SIM905
_PAIRWISE = frozenset({"mm", "addmm", "_cdist_forward", "_euclidean_dist"})
_LOOK_UPS = frozenset({"index", "index_select", "embedding"})


class Inspection:
    """One batch's."""

    def __init__(
        self, scope: Scope, journal: Journal, findings: Findings, arguments: list[str | None]
    ) -> None:
        """`arguments` are their names, with None for each that the user has said how to cut."""
        self._scope, self._journal, self._findings, self._arguments = scope, journal, findings, arguments
        self._contents = scope.contents()
        self._count = self._total = 0
        self._reductions: dict[object, str] = {}
        """How each single number came from the samples: by a "mean", a "sum", or "" for any other way."""
        self.stacked: set[int] = set()
        """The lengths of the vectors that the function builds from single numbers."""
        self._in_norms: set[int | None] = set()
        self._selected: set[int | None] = (
            set()
        )  # what a mask from the batch has picked, and what came of that
        self._sums: dict[object, dict[int | None, tuple[Tensor, Tensor]]] = {}

    @contextmanager
    def piece(self, count: int, total: int) -> Iterator[None]:
        self._count, self._total, self._journal.listener = count, total, self._after
        with ExitStack() as hooks:
            hooks.callback(setattr, self._journal, "listener", None)
            for layer in self._scope.layers:
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    hooks.enter_context(layer.register_forward_pre_hook(self._before_batch_norm))
            yield

    @eager
    def _before_batch_norm(self, layer: nn.Module, _: object) -> None:
        if takes_batch_statistics(layer):
            self._findings.mixing(f"{type(layer).__name__} in {self._scope.network_of(layer)}")
            self._in_norms.update(map(key_of, (*layer.buffers(), *layer.parameters())))

    def _after(
        self, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], result: Any
    ) -> None:
        origin = self._journal.origin
        is_count = operator.name == "add_" and type(args[1]) is int and args[1] == self._count > 1
        if is_count and key_of(args[0]) in self._journal.once:
            self._findings.tensor(self._scope.name_of(args[0]), "counts only one piece's samples")
        if storages.backward_number() != -1 or not (fed := [t for t in tensors if origin(t)]):
            return
        if operator.name == "stack" and not fed[0].dim():
            self.stacked.add(len(tensors))
        if operator.name == "_local_scalar_dense":
            self._reductions["number", result] = self._reductions.get(key_of(fed[0]), "")
            return
        if not self._journal.in_step and (how := self._weighs_unevenly(operator, args, kwargs, fed, result)):
            self._findings.mixing(how)
        result = result[0] if type(result) is tuple and result else result
        if not isinstance(result, Tensor) or result.is_nested:
            return
        if not self._journal.in_step and self._scales_by_the_batch(operator, args, fed):
            self._findings.mixing("a detached number that comes from the batch, and multiplies or divides")
        if result.numel() == 1:
            self._reductions[key_of(result)] = self._reduction(operator, args, kwargs, fed)
        if operator.is_batch_norm and len(args[0]) > 1:  # InstanceNorm calls it with one long sample
            is_named = not self._in_norms.isdisjoint(map(key_of, tensors))
            if operator.argument("training", args, kwargs) and not is_named:
                self._findings.mixing("a call of batch_norm")
        elif (
            len(fed) > 1 and not self._journal.in_step and not (operator.name == "index" and len(tensors) > 2)
        ):
            self._check_pairs(operator, fed, result)

    def _weighs_unevenly(
        self, operator: Operator, args: Args, kwargs: Kwargs, fed: list[Tensor], result: Any
    ) -> str:
        """How an operation makes a sample's share of a mean depend on the other samples, if it does."""
        name, first = operator.name, fed[0]
        if not first.requires_grad:
            return ""
        is_mean = self._reduction(operator, args, kwargs, fed) == "mean"
        if is_mean and name.startswith("nll_loss") and type(result) is tuple and result[1] != args[1].numel():
            return "a cross-entropy with ignore_index or class weights"
        if name in ("topk", "kthvalue") and first.dim() == 1 and args[1] < len(first):
            return f"a call of {name} over the batch"
        is_selected = key_of(first) in self._selected
        if is_selected and is_mean:
            return "a mean over the values that a mask selects"
        has_mask = name in ("index", "masked_select") and any(each.dtype is torch.bool for each in fed[1:])
        if isinstance(result, Tensor) and (has_mask or (is_selected and result.shape == first.shape)):
            self._selected.add(key_of(result))
        return ""

    def _scales_by_the_batch(self, operator: Operator, args: Args, fed: list[Tensor]) -> bool:
        """As an adaptive weight from `.item()` or `.detach()` does, which leaves no trace in the loss's graph."""
        if not operator.name.startswith(("mul", "div")) or not any(t.requires_grad for t in fed):
            return False
        return any(
            not each.is_integer() and ("number", each) in self._reductions
            if isinstance(each, float)
            else any(each is t for t in fed) and not each.dim() and not each.requires_grad
            for each in args[:2]
        )

    def _reduction(self, operator: Operator, args: Args, kwargs: Kwargs, fed: list[Tensor]) -> str:
        name = operator.name
        if "reduction" in operator.schema.arguments:
            return {None: "mean", 1: "mean", 2: "sum"}.get(operator.argument("reduction", args, kwargs), "")
        if name in ("mean", "sum"):
            return name
        kinds = {self._reductions.get(key_of(t), "") for t in fed}
        is_product = name.startswith(("mul", "div")) and (
            len(fed) > 1 or (name[0] == "d" and fed[0] is not args[0])
        )
        if name not in _LINEAR or is_product or len(kinds) > 1:
            return ""
        is_by_count = name.startswith("div") and isinstance(args[1], Integral) and args[1] % self._count == 0
        return "mean" if is_by_count and kinds == {"sum"} else kinds.pop()

    def _check_pairs(self, operator: Operator, fed: list[Tensor], result: Tensor) -> None:
        """An operation that sets each row of one tensor against every row of another mixes samples."""
        one, other = fed[-2:]
        if operator.name in _PAIRWISE:
            meets = self._count in one.shape and self._count in other.shape
        elif operator.name in _LOOK_UPS:
            meets = fed[0].dim() > 0 and len(fed[0]) == self._count and other.dtype != torch.bool
            meets = meets and self._journal.origin(fed[0]) & self._journal.origin(other) == 0
        else:
            is_square = result.shape[:2] == (self._count, self._count) and self._count > 1
            meets = is_square and {one.shape[:2], other.shape[:2]} == {(self._count, 1), (1, self._count)}
        if not meets:
            return
        origins = [self._journal.origin(each) >> 1 for each in (one, other)]
        names = [
            name
            for index, name in enumerate(self._arguments)
            if name and (origins[0] ^ origins[1]) >> index & 1
        ]
        if all(origins) and names:
            self._findings.say(
                "table",
                f"To fit in memory, oom_guard cuts {' and '.join(names)} into pieces, but the function sets all rows "
                "of one argument against those of another, so the result changes. If one is a table and no batch, "
                f"pass it whole: batch_dim={{{names[-1]!r}: None}}.",
            )
        else:
            self._findings.mixing(
                f"a call of {operator.name.lstrip('_')} that sets samples against each other"
            )

    def look(self, start: Snapshot, place: object, *, is_split: bool) -> None:
        """A run has come to a phase's losses or to its end, which `place` tells apart."""
        scope, journal, findings = self._scope, self._journal, self._findings
        for name, value in scope.unlisted(self._contents.changes()):
            if not isinstance(value, Tensor):
                findings.python_state(name, "changes in every run")
            elif is_split and value.shape[:1] == (self._count,):
                findings.python_state(name, f"holds the last {findings.sizes[-1]} of {self._total} samples")
            elif is_split and journal.origin(value):
                findings.python_state(name, "holds the last piece's value, or changes in every run")
            elif not is_split or value.numel() == 1:
                findings.python_state(name, "is set in every run")
        for name in scope.iterators:
            findings.python_state(name, "is an iterator, which moves on in every run that takes from it")
        if not is_split:
            return
        findings.draws |= journal.has_drawn
        expected = journal.arguments | self._in_norms | set(map(key_of, scope.listed_tensors()))
        for tensor in (*journal.carried.values(), *filter(journal.origin, start.rebound())):
            if key_of(tensor) not in expected:
                findings.tensor(scope.name_of(tensor), "is updated by each piece, and not once a batch")
        self._check_once(place)

    def _check_once(self, place: object) -> None:
        """What is written once a batch must be written alike by every piece. A number from `.item()` may not be."""
        with modes.without_dispatch(), torch.no_grad():
            if place not in self._sums:
                self._sums[place] = {
                    key: (tensor, tensor.sum()) for key, tensor in self._journal.once.items()
                }
                return
            for key, (tensor, then) in self._sums[place].items():
                if key in self._journal.once and not torch.equal(tensor.sum(), then):
                    self._findings.tensor(self._scope.name_of(tensor), "gets only the last piece's update")

    def doubtful(self, result: Any, reduction: str) -> list[str]:
        """The names of the single numbers in a piece's result that don't add up to the whole batch's."""
        names = []
        for name, leaf in _trees.named_leaves(_without_reports(result), "the result"):
            if (
                isinstance(leaf, Tensor)
                and not leaf.dim()
                and self._journal.origin(leaf)
                and leaf.dtype != torch.bool
            ):
                wanted = reduction if leaf.is_floating_point() else "sum"
                if self._reductions.get(key_of(leaf)) != wanted:
                    names.append(name)
            elif isinstance(leaf, float) and self._reductions.get(("number", leaf)) != reduction:
                names.append(name)
        return names


def _without_reports(value: Any) -> Any:
    if isinstance(value, StepReport):
        return None
    items = _trees.children(value)
    return (
        _trees.replace(value, {key: _without_reports(item) for key, item in items.items()})
        if items
        else value
    )
