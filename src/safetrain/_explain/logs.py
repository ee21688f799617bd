"""Finds known errors in a log of any size and shape, in constant memory."""

from __future__ import annotations

import codecs
import re
import string
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import IO

from safetrain._explain.table import KNOWN, Depth, Known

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
TRACEBACK = b"Traceback (most recent call last)"
_NEAR = 400  # From an exception's message back to its last frame.
_FAR = 1 << 15  # Back to the top of a long traceback.
_EXCEPTION = re.compile(rb"(?:Error|Exception):")
_WARNING = re.compile(
    rb"(?i)warn(?:ing)?\b|\[W\d* |skipping|retrying|recover|trying (?:again|once more)|\); now "
)
_PROGRESS = re.compile(rb"(?i)\b(?:epoch|iter|iteration|step|batch|loss)[ :#\[]{1,3}\d|\dit/s")


@dataclass(frozen=True)
class Sighting:
    """Where a known error shows in a log."""

    known: Known
    offset: int
    line: int
    quote: str
    raised: bool  # It is the exception of a traceback.
    warned: bool  # It is in a warning, or a line that says how the run goes on.
    progress: int  # The offset of the last sign of training before it, or -1.


def is_raised(text: bytes, start: int, line: bytes) -> bool:
    return _EXCEPTION.search(line) is not None and TRACEBACK in text[max(start - _FAR, 0) : start]


def is_warned(text: bytes, start: int, line: bytes) -> bool:
    # A logger that takes standard error may put "WARNING" before each line of a traceback.
    return _WARNING.search(line) is not None and b'File "' not in text[max(start - _NEAR, 0) : start]


def last_progress(text: bytes, end: int, offset: int) -> int:
    """The offset of the last sign of training before `end`, in a text that starts at `offset`, or -1."""
    return max((offset + m.start() for m in _PROGRESS.finditer(text, max(end - _FAR, 0), end)), default=-1)


def is_lasting(sighting: Sighting) -> bool:
    """A bad label can be caught on a CPU. On a GPU it is a failed assertion, and kills the context."""
    return sighting.known.lasting or "assert" in sighting.quote.lower()


@dataclass(frozen=True)
class Log:
    sightings: Sequence[Sighting]
    traceback: int  # The offset of the last one, or -1.

    def survived(self, sighting: Sighting) -> bool:
        """Whether the run went on after this, and ended by something else."""
        if is_lasting(sighting):
            return False
        start = sighting.offset
        later = [other for other in self.sightings if other.line > sighting.line]
        if sighting.warned:
            return self.traceback > start or any(not other.warned for other in later)
        causes = [other for other in later if other.raised and other.known.depth is Depth.CAUSE]
        # Progress is also printed after a fatal error: from a buffer, or by another rank.
        return any(not sighting.raised or other.progress > start for other in causes)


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


def scan(chunks: Iterable[bytes]) -> Log:
    """The first and the last sighting of each known error, in the log's order."""
    found: dict[str, list[Sighting]] = {}
    tail, offset, line = b"", 0, 1
    traceback = -1
    for chunk in chunks:
        text = _uncoloured(tail + chunk.replace(b"\0", b""))
        letters = _letters(text, distinct_lines=len(text) >= CHUNK // 4)
        for known in KNOWN:
            seen = found.setdefault(known.id, [])
            if seen and is_lasting(seen[-1]):
                continue
            for match in _first_and_last(known, text, letters):
                if not seen or offset + match.start() > seen[-1].offset:
                    seen[1:] = [_sighting(known, match, offset, line)]
        if (start := text.rfind(TRACEBACK)) >= 0:
            traceback = offset + start
        done = max(len(text) - _OVERLAP, 0)
        tail, offset, line = text[done:], offset + done, line + text.count(b"\n", 0, done)
    return Log(sorted(chain(*found.values()), key=lambda sighting: sighting.offset), traceback)


def _sighting(known: Known, match: re.Match[bytes], offset: int, line: int) -> Sighting:
    """`offset` and `line` are those of the start of the text that was searched."""
    text, start = match.string, match.start()
    quote = _quote(text, *match.span())
    return Sighting(
        known,
        offset + start,
        line + text.count(b"\n", 0, start),
        quote,
        is_raised(text, start, quote.encode()),
        is_warned(text, start, quote.encode()),
        last_progress(text, start, offset),
    )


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


def _first_and_last(known: Known, text: bytes, letters: bytes) -> list[re.Match[bytes]]:
    needles = [needle for needle in map(_needle, known.phrases) if needle in letters]
    patterns = [b"(?i)" + rb"[^a-z]*+".join(bytes([letter]) for letter in needle) for needle in needles]
    if known.pattern:
        patterns.append(b"(?m)" + known.pattern.encode())
    ends: list[re.Match[bytes]] = []
    for pattern in patterns:
        matches = (match for match in re.finditer(pattern, text) if not _IN_SOURCE.match(text, match.end()))
        ends += [*islice(matches, 1), *deque(matches, maxlen=1)]
    ends.sort(key=lambda match: match.start())
    return ends[:1] + ends[1:][-1:]


def _quote(text: bytes, start: int, end: int) -> str:
    """The line around a match, cut to a readable length."""
    before = re.split(rb"[\r\n]", text[max(start - _QUOTE, 0) : start])[-1]
    after = re.split(rb"[\r\n]", text[end : end + _QUOTE])[0]
    words = (before + text[start:end][: 4 * _QUOTE] + after).decode(errors="replace").lstrip("\ufeff").split()
    return "..." * (len(before) == _QUOTE) + " ".join(words) + "..." * (len(after) == _QUOTE)
