"""Finds known errors in a log of any size and shape, in constant memory."""

from __future__ import annotations

import codecs
import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import IO

from safetrain._diagnose.known import KNOWN
from safetrain._diagnose.known.entry import Known

CHUNK = 1 << 20
_OVERLAP = 4096  # Longer than any phrase, however it is wrapped and coloured.
_QUOTE = 160

_LOWER = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
_NOISE = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\r\n"))
# Colour codes as sent, and as a notebook, a pager or a paste spells them.
_COLOUR = re.compile(rb"(?:\x1b|\\u001[bB]|\\x1b|\\033|\^\[|\xef\xbf\xbd|\xe2\x86\x90)?\[[0-9;]{1,24}m(?!s)")
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,24}[A-Za-z]")
# A traceback may show code that tests for a message: `if "CUDA out of memory" in str(e)`.
_IN_SOURCE = re.compile(rb"""[.:]?["'] (?:not )?in \w""")


@dataclass(frozen=True)
class Sighting:
    """Where a known error first shows in a log."""

    known: Known
    offset: int
    line: int
    quote: str


def read(stream: IO[bytes]) -> Iterator[bytes]:
    """A stream's content as UTF-8, in chunks."""
    head = stream.read(CHUNK)
    chunks = chain([head], iter(partial(stream.read, CHUNK), b""))
    encoding = _wide_encoding(head)
    if encoding is None:
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))


def _wide_encoding(head: bytes) -> str | None:
    # Wide text without a mark, or appended to narrow text, is read by dropping its zero bytes in `scan`.
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def scan(chunks: Iterable[bytes]) -> list[Sighting]:
    """The first sighting of each known error, in the log's order."""
    found: dict[str, Sighting] = {}
    tail, offset, line = b"", 0, 1
    for chunk in chunks:
        text = _uncoloured(tail + chunk.replace(b"\0", b""))
        letters = _letters(text, distinct_lines=len(text) >= CHUNK // 4)
        for known in KNOWN:
            if known.id not in found and (match := _first_match(known, text, letters)):
                start = match.start()
                number = line + text.count(b"\n", 0, start)
                found[known.id] = Sighting(known, offset + start, number, _quote(text, *match.span()))
        done = max(len(text) - _OVERLAP, 0)
        tail, offset, line = text[done:], offset + done, line + text.count(b"\n", 0, done)
    return sorted(found.values(), key=lambda sighting: sighting.offset)


def _uncoloured(text: bytes) -> bytes:
    if b"\x1b" in text:
        text = _ESCAPE.sub(b"", text)
    return _COLOUR.sub(b"", text) if b"[0m" in text or b"[39m" in text or b"[0;" in text else text


def _letters(text: bytes, *, distinct_lines: bool = False) -> bytes:
    lines = text.translate(_LOWER, _NOISE).split(b"\n")
    # Without their numbers, most lines of a long log are the same few. Dropping the repeats leaves
    # little to search, and keeps the halves of a wrapped message together.
    return b"".join(dict.fromkeys(lines) if distinct_lines else lines)


@cache
def _needle(phrase: str) -> bytes:
    return _letters(phrase.encode())


def _first_match(known: Known, text: bytes, letters: bytes) -> re.Match[bytes] | None:
    needles = [needle for needle in map(_needle, known.phrases) if needle in letters]
    patterns = [b"(?i)" + rb"[^a-z]*+".join(bytes([letter]) for letter in needle) for needle in needles]
    if known.pattern:
        patterns.append(b"(?m)" + known.pattern.encode())
    firsts = (
        next((match for match in re.finditer(pattern, text) if not _IN_SOURCE.match(text, match.end())), None)
        for pattern in patterns
    )
    return min(filter(None, firsts), key=lambda match: match.start(), default=None)


def _quote(text: bytes, start: int, end: int) -> str:
    """The line around a match, cut to a readable length."""
    before = re.split(rb"[\r\n]", text[max(start - _QUOTE, 0) : start])[-1]
    after = re.split(rb"[\r\n]", text[end : end + _QUOTE])[0]
    words = (before + text[start:end][: 4 * _QUOTE] + after).decode(errors="replace").lstrip("\ufeff").split()
    return "..." * (len(before) == _QUOTE) + " ".join(words) + "..." * (len(after) == _QUOTE)
