"""Text for a terminal, and sizes in bytes to and from text. Nothing here imports torch."""

from __future__ import annotations

import math
import numbers
import re
import textwrap

from safetrain._errors import UsageError

_WIDTH = 100


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a log or a file's name can't drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def paragraph(text: str, label: str = "", indent: int = 2) -> str:
    """`text` wrapped under a hanging label. Its own line breaks stay, and `code` isn't broken."""
    first = " " * indent + label
    rest = " " * len(first)
    lines: list[str] = []
    for line in printable(text).splitlines():
        # `printable` has spelled out every zero byte, so it is free to stand for a space that must not break.
        glued = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), line)
        lines += textwrap.wrap(
            glued,
            _WIDTH,
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines).replace("\0", " ")


def count(number: int, noun: str) -> str:
    """'1 step', '2 steps'."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.ASCII | re.IGNORECASE)


def parse_size(value: str | int) -> int:
    """Bytes, from a number of them or from text. "1GiB" and "1G" are 2**30, and "1GB" is 10**9."""
    size = 0.0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary, unit = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1000 if unit and not binary else 1024) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1024 <= size < math.inf:  # whoever writes 11 means gigabytes
        raise UsageError(
            f'memory_limit={value!r} isn\'t a usable size. Give a unit, as in "11GiB" or "500MB", '
            "or a number of bytes from 1024 up."
        )
    return int(size)


def format_size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"
