"""The memory flags, warnings, and errors that end a program without a traceback."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from tqdm import tqdm

import safetrain
from safetrain._errors import UsageError
from safetrain._text import printable

Number = TypeVar("Number", int, float)

_MEMORY_FLAGS = {
    "memory_limit=": "--memory-limit ",
    "memory_limit": "--memory-limit",
    "min_resolution=": "--min-resolution PIXELS",
}


class InputError(UsageError):
    """A bad file, folder or flag. The command line prints it without a traceback."""


def at_least(lowest: Number) -> Callable[[str], Number]:
    """An argparse type for finite numbers of `lowest`'s type, from `lowest` up."""

    def number(text: str) -> Number:
        value = type(lowest)(text)
        if not lowest <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return value

    return number


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `memory.limit` and `memory.rungs` read."""
    add = parser.add_argument_group("memory").add_argument
    add("--memory-limit", metavar="SIZE", help="cap on the device's memory, such as 11GiB")
    add(
        "--memory-allowance",
        type=at_least(0),
        default=0,
        metavar="MIB",
        help="without --memory-limit: cap memory this far above its use at start-up; 0 for no cap",
    )
    add(
        "--min-resolution",
        type=at_least(1),
        metavar="PIXELS",
        help="if nothing else fits, allow training on crops down to this size",
    )


def run(main: Callable[[], object]) -> None:
    """Call `main`, and end with a message instead of a traceback where the user can mend the cause."""
    try:
        main()
    except (safetrain.SafeTrainError, torch.OutOfMemoryError) as error:
        # A DataLoader puts its worker's traceback before the message.
        message = str(error).rpartition(f".{type(error).__name__}: ")[2].rstrip()
        if isinstance(error, safetrain.SafeTrainError):
            message = reworded("\n".join([message, *getattr(error, "__notes__", ())]), _MEMORY_FLAGS)
        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, safetrain.UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def reworded(message: object, flags: Mapping[str, str]) -> str:
    """One of safetrain's messages, with flags in place of the arguments that it names."""
    text = str(message)
    for argument, flag in flags.items():
        text = text.replace(argument, flag)
    return text


def warn(message: str) -> None:
    """Print a line that leaves the progress bar whole."""
    tqdm.write(f"warning: {printable(message)}", file=sys.stderr)
