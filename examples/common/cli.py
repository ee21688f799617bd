"""The flags that every example takes, presets, and how a program ends."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

import safetrain
from examples.common.errors import InputError

Number = TypeVar("Number", int, float)

_MEMORY_FLAGS = {
    "memory_limit=": "--memory-limit ",
    "memory_limit": "--memory-limit",
    "min_resolution=": "--min-resolution PIXELS",
}


def at_least(lowest: Number) -> Callable[[str], Number]:
    """An argparse type for finite numbers of `lowest`'s type, from `lowest` up."""

    def number(text: str) -> Number:
        value = type(lowest)(text)
        if not lowest <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return value

    return number


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, presets: Mapping[str, Mapping[str, object]]
) -> argparse.Namespace:
    """Add the shared flags to an example's own, and parse them.

    A preset is a set of defaults, which flags override. The first is the default preset, and the others
    list only what they change. The first must give `steps` and `out`.
    """
    base = next(iter(presets))
    _add_shared_flags(parser)
    parser.add_argument("--preset", choices=list(presets), default=base, help="a set of defaults")
    parser.set_defaults(**presets[base])
    # Read before the rest, so that `--preset demo --help` shows that preset's defaults.
    first = argparse.ArgumentParser(add_help=False, prog=parser.prog)
    first.add_argument("--preset")
    parser.set_defaults(**presets.get(first.parse_known_args(argv)[0].preset, {}))
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    return parser.parse_args(argv)


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, metavar="FOLDER", help="holds the checkpoint and the pictures")
    add("--restart", action="store_true", help="replace the checkpoint in --out instead of resuming it")
    add("--steps", type=at_least(0), help="train until this step")
    add("--minutes", type=at_least(0.0), default=0.0, help="stop this long after launch; 0 for never")
    add("--save-every", type=at_least(1), default=1000, metavar="STEPS", help="steps between checkpoints")
    add("--seed", type=at_least(0), default=0, help="decides the first weights and every batch")
    add("--device", default="auto", help="cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one")
    add("--workers", type=at_least(0), default=0, help="processes that prepare batches")
    add_memory_flags(parser)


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
    except (InputError, safetrain.SafeTrainError, torch.OutOfMemoryError) as error:
        # A DataLoader puts its worker's traceback before the message.
        message = str(error).rpartition(f".{type(error).__name__}: ")[2].rstrip()
        if isinstance(error, safetrain.SafeTrainError):
            message = reworded("\n".join([message, *getattr(error, "__notes__", ())]), _MEMORY_FLAGS)
        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | safetrain.UsageError) else 1)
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


def printable(message: object) -> str:
    """The text with control characters spelled out, since file names may hold them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(message))
