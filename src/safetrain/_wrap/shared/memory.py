"""Turns the memory flags into `oom_guard`'s arguments."""

from __future__ import annotations

from argparse import Namespace
from typing import Literal

import psutil
import torch
from torch import nn

MIB = 2**20

Rung = Literal["split", "recompute", "offload", "resolution"]


def limit(options: Namespace, device: torch.device) -> str | int | None:
    """`--memory-limit` as given, or what is in use now plus `--memory-allowance`.

    Call it once the networks are built and the data is loaded.
    """
    if options.memory_limit is not None or not options.memory_allowance:
        return options.memory_limit
    _warm_up(device)
    if device.type == "cpu":
        used = psutil.Process().memory_info().rss
    elif device.type == "cuda":
        used = torch.cuda.memory_reserved(device)
    else:
        return None  # oom_guard can cap no other device.
    return used + options.memory_allowance * MIB


def rungs(options: Namespace) -> tuple[Rung, ...]:
    """The ladder for a step that splits exactly.

    Splitting then comes first, since it repeats no work. Naming it tells the guard not to warn of it.
    """
    exact: tuple[Rung, ...] = ("split", "recompute", "offload")
    return (*exact, "resolution") if options.min_resolution else exact


def _warm_up(device: torch.device) -> None:
    """Make torch load its kernels, whose size depends on its build and shouldn't eat the allowance."""
    with torch.random.fork_rng(devices=[]):
        network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ConvTranspose2d(8, 8, 4, 2))
    network.to(device)
    optimizer = torch.optim.Adam(network.parameters())
    images = network(torch.ones(2, 8, 32, 32, device=device))
    (images @ images).mean().backward()
    optimizer.step()
