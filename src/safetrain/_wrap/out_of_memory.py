"""Puts `oom_guard`'s last error in terms of what someone who runs a wrapper can change."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import safetrain

_ADVICE = re.compile(r"To go on, .*?\.(?=\s|$)")
_HOST = re.compile(r"(?m)^(The process holds .* of host memory), and .* is left\.$")


@contextmanager
def advising(options: Namespace, ways: Sequence[str]) -> Iterator[None]:
    """Replace the guard's advice, which is for the author of a loop, by the memory flags and `ways`."""
    try:
        yield
    except safetrain.OutOfMemoryError as error:
        message, advice = str(error), list(ways)
        if options.memory_limit or options.memory_allowance:
            flag = "--memory-limit" if options.memory_limit else "--memory-allowance"
            cap = options.memory_limit or options.memory_allowance
            advice.insert(0, f"raise {flag}")
            # Under a cap, what the machine has free is of no use.
            message = _HOST.sub(lambda found: f"{found[1]}, under {flag} {cap}.", message)
        error.args = (_ADVICE.sub(lambda _: f"To go on, {', or '.join(advice)}.", message),)
        raise


def crops(options: Namespace, smallest: int) -> list[str]:
    """The advice on `--min-resolution`, unless it is as low as it goes."""
    if options.min_resolution is None:
        return [f"allow training on crops with --min-resolution PIXELS ({smallest} or more)"]
    return ["lower --min-resolution"] * (options.min_resolution > smallest)
