"""Lays out reports for a terminal."""

from __future__ import annotations

import re
import textwrap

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
