"""Finds weights that differ between the ranks of a distributed run.

Each rank posts a few sums of its weights before every step, and reads those of the next rank. They go through the
process group's store: a collective of ours would hang if another rank isn't under check, or mix with the script's own.
"""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import suppress

import torch.distributed as dist
from torch import Tensor, nn

from safetrain._check.gradients import sample
from safetrain._check.recording import Recording, SeenOptimizer
from safetrain._check.report import Finding
from safetrain._torch.watching import rank_store

_WAIT_SECONDS = 10.0  # For the other rank, once. Ranks that exchange no gradients drift apart in time too.
_POLL_SECONDS = 0.02
_ROUNDING = 0.01  # Of the distance that the weights have moved. Different GPUs may round differently.
_CHECKS = itertools.count()  # A notebook may run several, and the store keeps what the earlier ones posted.

Sums = list[float | None]  # One for each parameter. None for a shard, which is meant to differ.


def _sum(parameter: Tensor) -> float | None:
    values = sample(parameter) if type(parameter) is nn.Parameter else None
    return None if values is None or values.is_complex() else float(values.cpu().double().sum())


def _distance(one: Sums, other: Sums) -> float:
    return sum(abs(a - b) for a, b in zip(one, other, strict=False) if a is not None and b is not None)


class RankComparison:
    def __init__(self, recording: Recording, waits_at: int) -> None:
        """Before its step number `waits_at`, an optimizer waits until the other rank has come as far."""
        self._recording, self._waits_at = recording, waits_at
        self._own: dict[SeenOptimizer, dict[int, Sums]] = {}
        self._other: dict[SeenOptimizer, list[Sums]] = {}
        self._is_alone = False
        self._peer = 0
        self._number = next(_CHECKS)

    def before_update(self, seen: SeenOptimizer) -> None:
        if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() < 2:
            return
        rank, store = dist.get_rank(), rank_store()
        self._peer = (rank + 1) % dist.get_world_size()
        prefix = f"safetrain/check/{self._number}/{list(self._recording.optimizers.values()).index(seen)}"
        own, other = self._own.setdefault(seen, {}), self._other.setdefault(seen, [])
        step = len(own)
        own[step] = [_sum(parameter) for parameter in seen.parameters()]
        waits = step + 1 == self._waits_at and not self._is_alone
        deadline = time.monotonic() + (_WAIT_SECONDS if waits else 0)
        with suppress(RuntimeError):  # The rank that hosts the store may have ended.
            store.set(f"{prefix}/{rank}/{step}", json.dumps(own[step]))
            while len(other) <= step:
                if store.check([key := f"{prefix}/{self._peer}/{len(other)}"]):
                    other.append(json.loads(store.get(key)))
                elif time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                else:
                    self._is_alone |= waits
                    break

    def judge(self) -> Iterator[tuple[Finding, bool]]:
        """Each finding, and whether it is sure."""
        recording = self._recording
        compared = {seen: other for seen, other in self._other.items() if len(other) > 1}
        if self._own and not compared:
            message = "The ranks' weights weren't compared, since the other ranks aren't under check."
            fix = "Start each with it: `torchrun --nproc-per-node 2 -m safetrain check train.py`."
            yield Finding.at(next(iter(self._own)).built, "ranks-differ", "", message, fix), False
        began_equal = {seen: _distance(self._own[seen][0], other[0]) == 0 for seen, other in compared.items()}
        for seen, other in compared.items():
            own = self._own[seen]
            # Weights that are equal again at some step are being averaged now and then.
            if any(
                _distance(own[step], sums) <= _ROUNDING * _distance(own[step], own[0])
                for step, sums in list(enumerate(other))[1:]
            ):
                continue
            last = len(other) - 1
            parameters = zip(seen.parameters(), own[last], other[last], strict=False)
            network = recording.describe(parameter for parameter, a, b in parameters if a != b)
            # If no network began equal, each rank may hold its own part of one model.
            is_sure = began_equal[seen] or (any(began_equal.values()) and len(own[0]) == len(other[0]))
            message = (
                f"The weights of {network} differ between this rank and rank {self._peer} after every step of "
                f"{recording.label(seen)}. Each rank trains a copy of its own, on its own share of the data."
            )
            fix = (
                "Wrap each network in its own `DistributedDataParallel`, and call the wrapper, not the module inside. "
                "With `safetrain.gan_step`, each update is averaged over the ranks."
            )
            yield Finding.at(seen.stepped or seen.built, "ranks-differ", network, message, fix), is_sure
