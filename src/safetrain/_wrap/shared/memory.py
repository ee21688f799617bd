"""The memory flags: the cap that they set, and the advice that names them when memory runs out."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch
from torch import nn

import safetrain
from safetrain._text import parse_size
from safetrain._wrap.shared.terminal import at_least

MIB = 2**20


def add_limit_flags(parser: ArgumentParser) -> None:
    """The flags that `limit` reads."""
    add = parser.add_argument
    add("--memory-limit", type=_size, metavar="SIZE", help="cap on the device's memory, such as 11GiB")
    add(
        "--memory-allowance",
        type=at_least(0),
        default=0,
        metavar="MIB",
        help="without --memory-limit: cap memory this far above its use at start-up; 0 for no cap",
    )


def add_memory_flags(parser: ArgumentParser) -> None:
    """The flags of a command that trains."""
    add_limit_flags(parser)
    parser.add_argument(
        "--min-resolution",
        type=at_least(1),
        metavar="PIXELS",
        help="if nothing else fits, allow training on crops down to this size",
    )


def _size(text: str) -> str:
    """A bad size is refused now, and not once the networks are built."""
    try:
        parse_size(text)
    except safetrain.UsageError:
        raise ArgumentTypeError(f"must be a size with a unit, such as 11GiB or 500MB, not {text}") from None
    return text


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


@contextmanager
def advising(options: Namespace, ways: Sequence[str]) -> Iterator[None]:
    """When memory runs out, advise the cap's flag and `ways`. The guard's own advice is for the author of a loop."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if options.memory_limit or options.memory_allowance:
            ways = ["raise --memory-limit" if options.memory_limit else "raise --memory-allowance", *ways]
        diagnosis = getattr(error, "diagnosis", "") or error  # Outside a step, the error is torch's own.
        error.args = (f"{diagnosis}\nTo go on, {', or '.join(ways)}.",)
        raise


def ways_to_crop(options: Namespace, smallest: int) -> list[str]:
    """The advice on `--min-resolution`, unless it is as low as it goes."""
    if options.min_resolution is None:
        return [f"allow training on crops with --min-resolution PIXELS ({smallest} or more)"]
    return ["lower --min-resolution"] if options.min_resolution > smallest else []


def _warm_up(device: torch.device) -> None:
    """Make torch load its kernels, whose size depends on its build and shouldn't eat the allowance."""
    with torch.random.fork_rng(devices=[]):
        network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ConvTranspose2d(8, 8, 4, 2))
    network.to(device)
    optimizer = torch.optim.Adam(network.parameters())
    images = network(torch.ones(2, 8, 32, 32, device=device))
    (images @ images).mean().backward()
    optimizer.step()
