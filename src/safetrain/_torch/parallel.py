"""Finds the DDP and FSDP wrappers around parameters, and stops DDP from reducing on its own."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

_census: tuple[object, list[weakref.ref[Any]]] = (None, [])


def _family(kind: Any) -> list[type]:
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))]


def wrappers() -> list[Any]:
    """Every live DDP and FSDP1 wrapper.

    Parameters don't know their wrapper, so the garbage collector is asked. That is slow, so it is asked again
    only when a wrapper has died or its class has gained a reference, as it does from each new instance.
    """
    global _census
    kinds = _family(DistributedDataParallel)
    if old_fsdp := sys.modules.get("torch.distributed.fsdp.fully_sharded_data_parallel"):
        kinds += _family(old_fsdp.FullyShardedDataParallel)
    counts = list(map(sys.getrefcount, kinds))
    found = [reference() for reference in _census[1]]
    if counts == _census[0] and None not in found:
        return found
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()  # a discarded wrapper must not count
    found = [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]
    if frozen:
        gc.freeze()
    _census = (list(map(sys.getrefcount, kinds)), list(map(weakref.ref, found)))
    return found


def parameters_of(wrapper: Any) -> Iterable[Tensor]:
    """The parameters that a wrapper keeps equal across ranks."""
    if isinstance(wrapper, DistributedDataParallel):
        # One whose constructor failed has none.
        return wrapper._module_parameters if hasattr(wrapper, "reducer") else ()
    return wrapper.parameters()


def obstacle(wrapper: Any) -> str | None:
    """What in this wrapper would fight with another's averaging."""
    if not isinstance(wrapper, DistributedDataParallel):
        return "FullyShardedDataParallel; use torch.distributed.fsdp.fully_shard (FSDP2) instead"
    options = {
        "static_graph=True": wrapper.static_graph,
        "mixed_precision": wrapper.mixed_precision is not None,
        "a communication hook": wrapper._comm_hooks,
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
        "the compiler's Python reducer": wrapper._use_python_reducer,
        "Join for uneven inputs": wrapper._join_config.enable,
    }
    return next((f"DDP with {name}; wrap the network without it" for name, on in options.items() if on), None)


def disarm(wrapper: Any) -> None:
    """Make the reducer ignore the coming backward pass, whatever forward passes there were."""
    wrapper.reducer._reset_state()


@contextlib.contextmanager
def local_forward() -> Iterator[None]:
    """Stop DDP from broadcasting buffers in forward, which one rank can then repeat, or fail in, alone."""
    syncing = [w for w in wrappers() if isinstance(w, DistributedDataParallel) and w.broadcast_buffers]
    try:
        for wrapper in syncing:
            wrapper.broadcast_buffers = False
        yield
    finally:
        for wrapper in syncing:
            wrapper.broadcast_buffers = True


def broadcast_buffers(wrapper: Any) -> None:
    """Give every rank the first rank's buffers, as the wrapper's forward does."""
    if wrapper.broadcast_buffers and wrapper.modules_buffers:
        wrapper._sync_buffers()


def collectives() -> int:
    """How many this process has started, in all its groups."""
    count = 0
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a backend that doesn't count
            count += group._get_sequence_number_for_group()
    return count


class Shard:
    """A parameter under FSDP2. Optimizers hold `sharded`, and graphs hold `whole`."""

    __slots__ = ("mesh", "reduces", "sharded", "whole")

    def __init__(self, group: Any, parameter: Any) -> None:
        self.sharded: Tensor = parameter.sharded_param
        self.whole: Tensor | None = getattr(parameter, "_unsharded_param", None)
        self.mesh = parameter.sharded_param.device_mesh
        self.reduces: bool = group.reduce_grads and group.all_reduce_grads

    @property
    def device(self) -> torch.device:
        """Where its collectives run."""
        return torch.device(self.mesh.device_type)

    @property
    def copies(self) -> int:
        """How many ranks hold this same shard."""
        placements = enumerate(self.sharded.placements)  # type: ignore[attr-defined]
        return math.prod(self.mesh.size(dim) for dim, placement in placements if placement.is_replicate())


def shards() -> list[Shard]:
    """Every parameter under FSDP2."""
    registry = sys.modules.get("torch.distributed._composable_state")
    found: dict[int, Shard] = {}
    for entry in list(registry._module_state_mapping.values()) if registry else ():
        state = entry() if isinstance(entry, weakref.ref) else entry
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            found.update((id(parameter), Shard(group, parameter)) for parameter in group.fsdp_params)
    return list(found.values())
