"""Where a process trains: its device and, under `torchrun`, its place among the ranks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain import UsageError


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes files."""
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.leads:
            print(text, flush=True)

    def replicate(self, network: nn.Module) -> nn.Module:
        """Move a network to the device. With several ranks, return a DDP wrapper around it.

        Train through the result. Save and evaluate `network` itself, which needs no other rank.
        """
        network.to(self.device)
        return DistributedDataParallel(network) if self.size > 1 else network

    def share(self, batch_size: int) -> range:
        """This rank's samples of a batch, so that the number of ranks doesn't change the experiment."""
        each, rest = divmod(batch_size, self.size)
        if rest:
            raise UsageError(
                f"A batch of {batch_size} doesn't divide among {self.size} ranks. "
                f"Pass --batch-size {(each + 1) * self.size}."
            )
        return range(self.rank * each, (self.rank + 1) * each)

    def highest(self, value: int) -> int:
        """The largest of the ranks' values. Every rank must call it."""
        if self.size == 1:
            return value
        shared = torch.tensor(value, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or a GPU if there is one. Under `torchrun`, each rank takes its own."""
    if name == "auto":
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        name = accelerator.type if accelerator else "cpu"
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # What torch raises depends on its build.
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"Can't run on {name!r}: {reason}. Pass --device cpu to use the CPU.") from error
    return device


@contextmanager
def join(device_name: str = "auto") -> Iterator[World]:
    """Choose the device and, if `torchrun` started several processes, join them."""
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    dist.init_process_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"))
    try:
        yield World(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
