"""The flags that every example takes, and presets."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from examples.common.borrowed import add_memory_flags, at_least, run, warn

__all__ = ["at_least", "parse", "run", "warn"]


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
    add("--restart", action="store_true", help="delete the model in --out, and train from the start")
    add("--steps", type=at_least(0), help="train until this step")
    add("--minutes", type=at_least(0.0), default=0.0, help="stop this long after launch; 0 for never")
    add("--save-every", type=at_least(1), default=1000, metavar="STEPS", help="steps between checkpoints")
    add("--seed", type=at_least(0), default=0, help="decides the first weights and every batch")
    add("--device", default="auto", help="cpu, cuda, cuda:1, mps...; auto takes a GPU if there is one")
    add("--workers", type=at_least(0), default=0, help="processes that prepare batches")
    add_memory_flags(parser)
