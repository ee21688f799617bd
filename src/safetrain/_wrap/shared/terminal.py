"""Warnings, and errors that end a program without a traceback."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from tqdm import tqdm

import safetrain
from safetrain._errors import UsageError
from safetrain._text import printable

Number = TypeVar("Number", int, float)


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


def run(main: Callable[[], object]) -> None:
    """Call `main`, and end with a message instead of a traceback where the user can mend the cause."""
    try:
        main()
    except (safetrain.SafeTrainError, torch.OutOfMemoryError) as error:
        # A DataLoader puts its worker's traceback before the message.
        message = str(error).rpartition(f".{type(error).__name__}: ")[2].rstrip()
        message = "\n".join([message, *getattr(error, "__notes__", ())])
        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, safetrain.UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def tell(message: str) -> None:
    """Say what a wrapper does for the user, where that is no cause for worry."""
    tqdm.write(f"safetrain: {printable(message)}", file=sys.stderr)


def warn(message: str) -> None:
    """Print a line that leaves the progress bar whole."""
    tqdm.write(f"warning: {printable(message)}", file=sys.stderr)
