"""Reads from an operator's schema what it writes, and whether it draws random numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Kernels write to these arguments, and their schemas don't say so.
_STATISTICS = ("running_mean", "running_var")
_RNN_BACKWARD = ("_cudnn_rnn_backward", "miopen_rnn_backward")  # they overwrite `reserve`

# Views by their schemas. In inference mode they arrive whole, before torch has decided whether to copy.
_MAY_COPY = ("to", "contiguous", "reshape", "flatten", "lift_fresh")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_CHANGE_THE_STORAGE = ("resize_", "resize_as_", "set_")


class Schema(NamedTuple):
    call: Callable[..., Any]
    """The operator without its Python wrapper."""
    namespace: str = ""
    name: str = ""
    arguments: tuple[str, ...] = ()
    is_view: bool = True
    targets: tuple[str, ...] = ()
    """The arguments that it may write to."""
    in_place: bool = False
    """Whether it makes no new tensor, and only writes to its arguments."""
    draws: bool = False
    is_pointwise: bool = False


def read(op: Any) -> Schema:
    if not isinstance(op, torch._ops.OpOverload):  # a higher-order operator, whose inside isn't seen
        return Schema(op)
    schema, name = op._schema, op._schema.name.partition("::")[2]
    declared = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    undeclared = ("reserve",) if name in _RNN_BACKWARD else () if "backward" in name else _STATISTICS
    allocates = any(each.alias_info is None and "Tensor" in str(each.type) for each in schema.returns)
    reshapes = torch.Tag.inplace_view in op.tags and name not in _CHANGE_THE_STORAGE
    return Schema(
        op._op,
        op.namespace,
        name,
        tuple(a.name for a in schema.arguments),
        (bool(op.is_view) and name not in _MAY_COPY) or name in _UNDECLARED_VIEWS or reshapes,
        tuple(a.name for a in schema.arguments if a.name in declared or a.name in undeclared),
        bool(declared) and not allocates,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.pointwise in op.tags,
    )
