"""`range_guard`'s rules: the range that each torch call allows its values, which is what torch's CPU kernel allows.

A rule reads only shapes and dtypes, so torch.compile can trace it. A call that is malformed in some other way
gets no limits, and torch's own error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from safetrain._errors import RangeError
from safetrain._guards.base import at_user_line
from safetrain._guards.labels import account, label_advice, offenders
from safetrain._torch.calls import constant
from safetrain._torch.guard_hooks import (
    never_compile_alone,
    outside_transforms,
    readable,
    with_tensor_replaced,
)

_UNBOUNDED = 2**63 - 1
_INTEGERS = (torch.int64, torch.int32)


class Bounds(NamedTuple):
    """The values of one argument must lie from `low` to `high` inclusive, or equal `ignore`."""

    values: Any
    role: str
    low: int
    high: int
    ignore: int | None = None
    dim: int | None = None


class CallArguments(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return default

    def source(self) -> Any:
        return self.get(0, "input", "self", "x", "a")


Rule = Callable[[CallArguments], list[Bounds]]


def _is_index(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided


def _along(source: Any, dim: Any, index: Any, role: str, wraps: bool) -> list[Bounds]:
    if not _is_dense(source) or not _is_index(index) or not isinstance(dim, int):
        return []
    rank = max(source.dim(), 1)
    if not -rank <= dim < rank:
        return []
    size = source.shape[dim] if source.dim() else 1
    return [Bounds(index, role, -size if wraps else 0, size - 1, None, dim % rank)]


def _select(call: CallArguments) -> list[Bounds]:
    return _along(call.source(), call.get(1, "dim", "axis"), call.get(2, "index"), "index", wraps=False)


def _scatter(call: CallArguments) -> list[Bounds]:
    # Scattering is how most code builds one-hot label maps.
    return _along(call.source(), call.get(1, "dim", "axis"), call.get(2, "index"), "slot", wraps=False)


def _fill(call: CallArguments) -> list[Bounds]:
    return _along(call.source(), call.get(1, "dim", "axis"), call.get(2, "index"), "index", wraps=True)


def _flat(call: CallArguments) -> list[Bounds]:
    source, index = call.source(), call.get(1, "index")
    if not _is_dense(source) or not _is_index(index):
        return []
    return [Bounds(index, "index", -source.numel(), source.numel() - 1)]


@constant
def _take_along_dim_wraps(index: int) -> bool:
    """Versions of torch differ on which indices wrap around here, so ask the kernel."""
    try:
        torch.take_along_dim(torch.zeros(1, device="cpu"), torch.tensor([index], device="cpu"), 0)
    except (RuntimeError, IndexError):
        return False
    return True


def _take_along_dim(call: CallArguments) -> list[Bounds]:
    source, index, dim = call.source(), call.get(1, "indices"), call.get(2, "dim", "axis")
    if dim is None:
        return [limit._replace(low=0) for limit in _flat(CallArguments((source, index), {}))]
    return [] if _take_along_dim_wraps(1) else _along(source, dim, index, "index", _take_along_dim_wraps(-1))


def _subscript(call: CallArguments) -> list[Bounds]:
    """`x[key]`, `x[key] = value` and `index_put`. torch checks plain integers itself, on the host."""
    source, key = call.source(), call.get(1, "indices")
    if isinstance(key, (int, slice)) or not _is_dense(source):
        return []
    # torch reads a short list as a tuple, unless it is a flat list of numbers.
    spread = isinstance(key, list) and len(key) < 32 and not all(isinstance(item, int) for item in key)
    items = [_as_index(item) for item in (key if spread or isinstance(key, tuple) else [key])]
    spare = source.dim() - sum([_dims_taken(item) for item in items])
    if spare < 0 or sum([item is Ellipsis for item in items]) > 1:
        return []
    limits, dim, selects_nothing = [], 0, False
    for item in items:
        if _is_index(item):
            limits += _along(source, dim, item, "index", wraps=True)
            selects_nothing = selects_nothing or item.numel() == 0
        dim += spare if item is Ellipsis else _dims_taken(item)
    return [limit for limit in limits if limit.values.dim() == 0 or not selects_nothing]


def _as_index(item: Any) -> Any:
    """Lists and arrays reach the device as tensors, unchecked."""
    if item is None or item is Ellipsis or isinstance(item, (Tensor, int, slice)):
        return item
    if torch.compiler.is_compiling():
        return item
    try:
        tensor = torch.tensor(item, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return item
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()


def _dims_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def _rows(weight: Any, index: Any) -> list[Bounds]:
    if not _is_dense(weight) or weight.dim() != 2 or not _is_index(index):
        return []
    return [Bounds(index, "row", 0, weight.shape[0] - 1)]


def _embedding(call: CallArguments) -> list[Bounds]:
    return _rows(call.get(1, "weight"), call.get(0, "input"))


def _embedding_weight_first(call: CallArguments) -> list[Bounds]:
    return _rows(call.get(0, "weight"), call.get(1, "indices"))


def _one_hot(call: CallArguments) -> list[Bounds]:
    labels, count = call.get(0, "input", "tensor"), call.get(1, "num_classes", default=-1)
    if not _is_index(labels) or not isinstance(count, int):
        return []
    return [Bounds(labels, "label", 0, _UNBOUNDED if count == -1 else count - 1)]


def _classes(call: CallArguments, low: int, ignore: Any) -> list[Bounds]:
    scores, target = call.source(), call.get(1, "target")
    if not _is_dense(scores) or scores.dim() == 0 or not isinstance(target, Tensor):
        return []
    # Float targets are probabilities, which torch takes as given.
    if target.dtype not in (torch.int64, torch.uint8):
        return []
    return [Bounds(target, "target", low, scores.shape[min(scores.dim() - 1, 1)] - 1, ignore)]


def _class_loss(call: CallArguments) -> list[Bounds]:
    return _classes(call, 0, call.get(4, "ignore_index", default=-100))


def _linear_class_loss(call: CallArguments) -> list[Bounds]:
    weight, target, ignore = (
        call.get(1, "linear_weight"),
        call.get(2, "target"),
        call.kwargs.get("ignore_index"),
    )
    if not _is_dense(weight) or weight.dim() < 2 or not _is_index(target):
        return []
    return [Bounds(target, "target", 0, weight.shape[0] - 1, -100 if ignore is None else ignore)]


def _margin_loss(call: CallArguments) -> list[Bounds]:
    return _classes(call, 0, None)


def _multilabel_margin_loss(call: CallArguments) -> list[Bounds]:
    return _classes(call, -1, None)


def _bce(call: CallArguments) -> list[Bounds]:
    pairs = (call.source(), "probability"), (call.get(1, "target"), "soft target")
    return [
        Bounds(values, role, 0, 1)
        for values, role in pairs
        if _is_dense(values) and values.is_floating_point()
    ]


def _table() -> dict[object, tuple[str, Rule]]:
    by_name: dict[str, Rule] = {
        **dict.fromkeys(["gather", "index_select", "index_add", "index_copy", "index_reduce"], _select),
        **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _scatter),
        **dict.fromkeys(["take", "put"], _flat),
        **dict.fromkeys(["__getitem__", "__setitem__", "index_put"], _subscript),
        **dict.fromkeys(["embedding", "embedding_bag"], _embedding),
        **dict.fromkeys(["cross_entropy", "nll_loss"], _class_loss),
        "index_fill": _fill,
        "take_along_dim": _take_along_dim,
        "one_hot": _one_hot,
        "linear_cross_entropy": _linear_class_loss,
        "multi_margin_loss": _margin_loss,
        "multilabel_margin_loss": _multilabel_margin_loss,
        "binary_cross_entropy": _bce,
    }
    table: dict[object, tuple[str, Rule]] = {
        getattr(owner, name): ("indexing" if name.startswith("__") else name, rule)
        for stem, rule in by_name.items()
        for name in (stem, stem + "_")
        for owner in (torch, Tensor, functional)
        if hasattr(owner, name)
    }
    for func in torch.embedding, torch.embedding_bag:
        table[func] = (func.__name__, _embedding_weight_first)
    return table


RULES = _table()

# For each role: what to call the values, what the limit comes from, and the advice when there is no better guess.
_WORDS = {
    "index": ("indices", "{size} elements{dim}", "Correct the indices, or the size of what they index."),
    "slot": ("indices", "{size} elements{dim}", "Correct the indices, or the size of what they fill."),
    "row": ("indices", "a table of {size} rows", "Correct the indices, or raise num_embeddings."),
    "label": ("labels", "{size} classes", "Correct the labels, or num_classes."),
    "target": (
        "targets",
        "{size} classes",
        "Correct the targets, or give the scores one column for each class.",
    ),
    "probability": (
        "inputs",
        "probabilities",
        "They look like raw scores. Use binary_cross_entropy_with_logits (nn.BCEWithLogitsLoss), "
        "or end the network with a sigmoid.",
    ),
    "soft target": (
        "targets",
        "probabilities",
        "Scale the targets to [0, 1], and after adding noise to them, .clamp(0, 1).",
    ),
}


def limit_fault(name: str, limit: Bounds) -> RangeError | None:
    """The finding for values that break their limit in the call `name`. This waits for the device."""
    with outside_transforms():
        values = readable(limit.values)
        ignored = [] if limit.ignore is None else [limit.ignore]
        if values is None or (bad := offenders(values, limit.low, limit.high, ignored, whole=False)) is None:
            return None
        return RangeError._with_fix(*_message(name, limit, values, bad))


def _message(name: str, limit: Bounds, values: Tensor, bad: Tensor) -> tuple[str, str]:
    noun, reason, advice = _WORDS[limit.role]
    found = account(values, bad)
    if values.isnan().any():
        return (
            f"{name} got NaN in its {noun}, {at_user_line()}. They must be numbers from 0 to 1, but {found}.",
            "The NaN arose earlier: look for NaN in the batch and the weights, then for a log, sqrt or division.",
        )
    reason = reason.format(size=limit.high + 1, dim="" if limit.dim is None else f" along dim {limit.dim}")
    allowed = f"For {reason} they must be from {limit.low} to {limit.high}"
    if limit.high == _UNBOUNDED:
        allowed = "They must be 0 or more"
    elif limit.role in ("slot", "row", "label", "target"):
        keyword = "" if limit.ignore is None else "ignore_index"
        advice = label_advice(values, bad, limit.high + 1, keyword) or advice
    if limit.ignore is not None:
        allowed += f" or {limit.ignore}"
    return f"{name} got {noun} out of range, {at_user_line()}. {allowed}, but {found}.", advice


def range_faults(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[RangeError]:
    """The findings for one torch call."""
    if func not in RULES:
        return []
    name, rule = RULES[func]
    return [
        fault
        for limit in rule(CallArguments(args, kwargs))
        if (fault := limit_fault(name, limit)) is not None
    ]


@torch.library.custom_op("safetrain::in_range", mutates_args=())
def _in_range(
    values: Tensor, name: str, role: str, low: int, high: int, ignore: int | None, dim: int | None
) -> Tensor:
    """The check as an operator in a compiled graph. The guarded call takes its result, and so runs after it."""
    if (finding := limit_fault(name, Bounds(values, role, low, high, ignore, dim))) is not None:
        raise finding
    return values.clone()


_in_range.register_fake(lambda values, *limit: torch.empty_like(values))
_in_range.register_autograd(lambda context, gradient: (gradient, *[None] * 6))
_in_range.register_vmap(lambda info, dims, *args: (_in_range(*args), dims[0]))


@never_compile_alone
def with_checks_in_the_graph(func: object, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """For torch.compile to trace: the call's arguments, with those that have a range passed through `_in_range`."""
    name, rule = RULES[func]
    for values, role, low, high, ignore, dim in rule(CallArguments(args, kwargs)):
        checked = _in_range(values, name, role, low, high, ignore, dim)
        args, kwargs = with_tensor_replaced((args, kwargs), values, checked)
    return args, kwargs
