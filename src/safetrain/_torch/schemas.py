"""Reads an operator's schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# BatchNorm's kernels write to these, and most of their schemas don't say so.
_UNDECLARED = ("running_mean", "running_var")


# Views by their schemas. In inference mode they arrive whole, before torch has decided whether to copy.
_MAY_COPY = ("to", "contiguous", "reshape", "flatten", "lift_fresh")


class Description(NamedTuple):
    call: Callable[..., Any]
    """The operator without its Python wrapper."""
    name: str
    is_view: bool
    writes: bool
    """Whether it makes no new tensor, and only writes to its arguments."""
    targets: list[tuple[int, str]]
    """The place and name of each argument that it writes to."""
    side: bool
    """Whether it may have changed them by the time that an allocation fails."""
    draws: bool


def describe(op: Any) -> Description:
    if not isinstance(op, torch._ops.OpOverload):  # a higher-order operator, whose inside isn't seen
        return Description(op, "", True, False, [], False, False)
    schema = op._schema
    name = schema.name.partition("::")[2]
    declared = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    allocates = any(each.alias_info is None and "Tensor" in str(each.type) for each in schema.returns)
    written = [*declared, *(_UNDECLARED if "backward" not in name else ())]
    targets = [(index, a.name) for index, a in enumerate(schema.arguments) if a.name in written]
    # torch's own in-place kernels allocate their scratch space before they write. Others' may not.
    writes_last = not allocates and op.namespace in ("aten", "c10d", "_c10d_functional")
    return Description(
        op._op,
        name,
        bool(op.is_view) and name not in _MAY_COPY,
        bool(declared) and not allocates,
        targets,
        bool(targets) and not writes_last,
        torch.Tag.nondeterministic_seeded in op.tags,
    )
