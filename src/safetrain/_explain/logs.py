"""Finds known errors in a log of any size and shape, in constant memory.

A log is read in chunks, and cleaned of colours and escapes. A phrase is looked for by its letters alone, so that
it is found however the text was wrapped, numbered or boxed. Each find is then checked against its surroundings.
"""

from __future__ import annotations

import codecs
import re
import string
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, takewhile
from typing import IO

from safetrain._explain.known import Known
from safetrain._explain.lines import AFTER, BEFORE, Context
from safetrain._explain.table import KNOWN

CHUNK = 1 << 20
# Finds that are checked for one error, from each end of a chunk. It bounds the time for any log.
_TRIES = 100
_QUOTE = 160  # Characters that are shown on each side of a phrase.
_LAST_FRAME = 400  # Bytes from an exception's message back to its last frame.

_LOWER = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
_NOISE = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\r\n"))
_NO_OPERATORS = bytes(set(range(256)) - set(b"<>=&"))
# Colour codes as sent, and as a notebook, a pager or a paste spells them.
_COLOUR = re.compile(rb"(?:\x1b|\\u001[bB]|\\x1b|\\033|\^\[|\xef\xbf\xbd|\xe2\x86\x90)?\[[0-9;]{1,24}m(?!s)")
_TERMINAL_CODE = re.compile(rb"\x1b\[[0-9;?]{0,24}[A-Za-z]")
# A line of JSON, as in a saved notebook or a cluster's log. Other lines keep their backslashes: torch\nn is a path.
_JSON_LINE = re.compile(rb'(?m)^[^\n]*?(?:\\"|\\u001|\\n")[^\n]*')
# An escaped line break becomes a carriage return, which ends a line without changing the lines' numbers.
# They are replaced in this order. A zero byte holds the place of an escaped backslash meanwhile.
_JSON_ESCAPES = {
    b"\\\\": b"\0",
    b"\\n": b"\r",
    b"\\r": b"\r",
    b"\\t": b"\t",
    b'\\"': b'"',
    b"\\u001b": b"\x1b",
    b"\0": b"\\",
}
_HTML_ESCAPES = {b"&gt;": b">", b"&lt;": b"<", b"&quot;": b'"', b"&#39;": b"'", b"&amp;": b"&"}

_TRACEBACK = b"Traceback (most recent call last)"
_WARNING = re.compile(r"(?i)warn(?:ing)?\b|\[W\d* |skipping|retrying|recover|trying again|\); now ")
_PROGRESS = re.compile(rb"(?i)\b(?:epoch|iter|iteration|step|batch|loss)[ :#\[]{1,3}\d|\dit/s")


@dataclass(frozen=True)
class Sighting:
    """Where a known error shows in a log. `known` has the advice for the cause that its surroundings point to."""

    known: Known
    offset: int
    line: int
    quote: str
    raised: bool  # It is the exception of a traceback.
    warned: bool  # It is in a warning, or a line that says how the run goes on.
    progress: int  # The offset of the last sign of training before it, or -1.

    @property
    def is_assertion(self) -> bool:
        return re.search(r"(?i)\bassertion\b", self.quote) is not None

    @property
    def lasting(self) -> bool:
        """Whether it leaves the process broken. A bad label does so only on a GPU, where it fails an assertion."""
        return self.known.lasting or self.is_assertion


@dataclass(frozen=True)
class Log:
    sightings: list[Sighting]  # The first and the last of each known error, in the log's order.
    traceback: int  # The offset of the last traceback, or -1.
    progress: int  # The offset of the last sign of training before that traceback, or -1.


def read(stream: IO[bytes]) -> Iterator[bytes]:
    """A stream's content as UTF-8, in chunks."""
    head = stream.read(CHUNK)
    chunks = chain([head], iter(partial(stream.read, CHUNK), b""))
    encoding = _wide_encoding(head)
    if encoding is None:
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))


def _wide_encoding(head: bytes) -> str | None:
    # Wide text without a mark, or appended to narrow text, is read by dropping its zero bytes in `_cleaned`.
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def scan(chunks: Iterable[bytes]) -> Log:
    """Find the known errors in a log that comes in chunks of UTF-8."""
    found: dict[str, list[Sighting]] = {known.id: [] for known in KNOWN}
    traceback = progress = -1
    for window in _windows(chunks):
        letters = _letters(window.text, distinct_lines=len(window.text) >= BEFORE)
        for known in KNOWN:
            seen = found[known.id]
            if seen and seen[-1].lasting:
                continue
            for context in _first_and_last(known, window, letters):
                seen[1:] = [_sighting(known, context, window)]
        if (start := window.text.rfind(_TRACEBACK, window.start, window.stop + len(_TRACEBACK) - 1)) >= 0:
            traceback, progress = window.offset + start, _last_progress(window, start)
    return Log(sorted(chain(*found.values()), key=lambda sighting: sighting.offset), traceback, progress)


@dataclass(frozen=True)
class _Window:
    """`text[start:stop]` is to be searched, and the rest is its surroundings."""

    text: bytes
    start: int
    stop: int
    offset: int  # Of text[0] in the log.
    line: int


def _windows(chunks: Iterable[bytes]) -> Iterator[_Window]:
    text, unfinished, start, offset, line = b"", b"", 0, 0, 1
    for chunk in chunks:
        # Whole lines are cleaned, so that no escape is cut in two. A line longer than a chunk can't wait.
        unfinished += chunk
        cut = unfinished.rfind(b"\n") + 1
        if not cut and len(unfinished) >= CHUNK:
            cut = len(unfinished)
        text, unfinished = text + _cleaned(unfinished[:cut]), unfinished[cut:]
        if len(text) > BEFORE + 2 * AFTER:
            stop = len(text) - AFTER
            yield _Window(text, start, stop, offset, line)
            done = stop - BEFORE
            text, start, offset, line = text[done:], BEFORE, offset + done, line + text.count(b"\n", 0, done)
    text += _cleaned(unfinished)
    yield _Window(text, start, len(text), offset, line)


def _cleaned(text: bytes) -> bytes:
    text = text.replace(b"\0", b"")
    if b"\\" in text and (b'\\"' in text or b"\\u001" in text or b'\\n"' in text):
        text = _JSON_LINE.sub(lambda line: _unescaped(line[0], _JSON_ESCAPES), text)
    if b"&" in text:
        text = _unescaped(text, _HTML_ESCAPES)
    if b"\x1b" in text:
        text = _TERMINAL_CODE.sub(b"", text)
    if b"\xc2" in text:
        text = text.replace("\xa0".encode(), b" ")
    return _COLOUR.sub(b"", text) if b"[0m" in text or b"[39m" in text or b"[0;" in text else text


def _unescaped(text: bytes, escapes: dict[bytes, bytes]) -> bytes:
    for escape, meaning in escapes.items():
        text = text.replace(escape, meaning)
    return text


def _letters(text: bytes, *, distinct_lines: bool = False) -> bytes:
    lines = text.translate(_LOWER, _NOISE).split(b"\n")
    # Without their numbers, most lines of a long log are the same few. Dropping the repeats leaves
    # little to search, and keeps the halves of a wrapped message together.
    return b"".join(dict.fromkeys(lines) if distinct_lines else lines)


@cache
def _needles(phrase: str) -> list[bytes]:
    """The letters of each part of a phrase, between its "..."."""
    return [_letters(part.encode()) for part in phrase.split("...")]


def _ends(pattern: bytes, window: _Window) -> list[re.Match[bytes]]:
    """The first and the last few matches that start in the window."""
    matches = re.compile(pattern).finditer(window.text, window.start)
    inside = takewhile(lambda match: match.start() < window.stop, matches)
    return [*islice(inside, _TRIES), *deque(inside, maxlen=_TRIES)]


def _find(phrase: str, window: _Window) -> Iterator[re.Match[bytes]]:
    parts = (rb"[^a-z]*+".join(bytes([letter]) for letter in needle) for needle in _needles(phrase))
    # Letters alone would take `net(input1, input2)` for "input >= 0. && input <= 1.", and a folder named
    # cuda_out_of_memory for the error. So a phrase's operators must be there too, and some of its spaces.
    inner = re.sub(r"^[^A-Za-z]+|[^A-Za-z]+$", "", phrase).encode()
    operators = inner.translate(None, _NO_OPERATORS)
    for match in _ends(b"(?is)" + rb".{0,120}?".join(parts), window):
        present = iter(match[0].translate(None, _NO_OPERATORS))
        if all(symbol in present for symbol in operators) and (
            b" " not in inner or len(match[0].split()) > 1
        ):
            yield match


def _first_and_last(known: Known, window: _Window, letters: bytes) -> list[Context]:
    matches = [match for pattern in known.patterns for match in _ends(b"(?m)" + pattern.encode(), window)]
    for phrase in known.phrases:
        if all(map(letters.__contains__, _needles(phrase))):
            matches += _find(phrase, window)
    if not matches:
        return []
    ordered = sorted({match.span() for match in matches})

    def first_real(candidates: list[tuple[int, int]]) -> list[Context]:
        for span in candidates:
            context = Context(window.text, *span)
            if (known.when is None or known.when(context)) and not context.is_source():
                return [context]
        return []

    first, last = first_real(ordered), first_real(ordered[::-1])
    return first if first == last else first + last


def _sighting(known: Known, context: Context, window: _Window) -> Sighting:
    before = context.before()
    quote = _quote(known, context)
    return Sighting(
        known.narrowed(context),
        window.offset + context.start,
        window.line + window.text.count(b"\n", 0, context.start),
        quote,
        raised=bool(re.search("(?:Error|Exception):", quote)) and _TRACEBACK.decode() in before,
        # A logger that takes standard error may put "WARNING" before each line of a traceback.
        warned=bool(_WARNING.search(quote)) and 'File "' not in before[-_LAST_FRAME:],
        progress=_last_progress(window, context.start),
    )


def _last_progress(window: _Window, end: int) -> int:
    """The offset in the log of the last sign of training before `window.text[end]`, or -1."""
    for match in reversed(deque(_PROGRESS.finditer(window.text, max(end - BEFORE, 0), end), maxlen=_TRIES)):
        if not Context(window.text, *match.span()).is_source():  # such as `batch[0]` in a frame
            return window.offset + match.start()
    return -1


def _quote(known: Known, context: Context) -> str:
    """The line around a phrase, cut to a readable length. safetrain's own messages hold the fix, so they stay whole."""
    if known.own:
        # What follows a warning is more of the log, while an error's fix may be on a line of its own.
        return " ".join(context.line.split()) if known.id.endswith("Warning") else context.message
    lead, rest = context.lead[-_QUOTE:], context.rest[:_QUOTE]
    words = " ".join((lead + context.words[: 4 * _QUOTE] + rest).lstrip("\ufeff").split())
    start, end = "" if lead == context.lead else "...", "" if rest == context.rest else "..."
    return start + words + end
