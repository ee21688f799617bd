"""Tells a log's error lines from the source code that it quotes, and gives what stands around an error.

A traceback shows source, and source can hold any message: `raise ValueError("...")`, `if "..." in str(e)`.
Python indents it under a `File "..."` line, while notebooks and rich number it and mark one line with an arrow.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

BEFORE = 1 << 15  # Bytes that are read before a message: enough for a traceback through Lightning and DDP.
AFTER = 1 << 12  # And after it: enough for a long message, or the next few dozen lines of losses.
_NEAR = 1500  # Bytes that hold the dozen lines of one frame, or the sizes and shapes of one message.
_HEADLESS = 12  # Lines that are taken for frames when a paste has lost the traceback's first line.

_BREAK = re.compile(r"\r\n|[\r\n]")
_TRACEBACK = re.compile(r"Traceback (?:\(most recent call last\)|of forward call)")
_FRAME = re.compile(r'File "[^"]*", line \d+')
_NUMBERED = re.compile(r"[\s│|>]*+(-+>|❱)?[\s│|]*+\d+(?:\s|$)")
_EXCEPTION = re.compile(r"\w(?:Error|Exception): ")
_MESSAGE_START = re.compile(r"\w(?:Error|Exception|Warning):\s+\S|\bAssertion\b")
_NAMES_A_CLASS = re.compile(r"\b(?:except|import|class) [\w.(, ]*$")
# Before the words: a `raise`, or a string that is passed or assigned. The repr of an
# exception, RuntimeError('...'), is no code: loggers print errors that way.
_CODE_BEFORE = re.compile(
    r"\braise[ (]|(?:\w(?<!Error)(?<!Exception)\([^)]*?| ==? .*?|\bassert .*?)"
    r"""(?<![\w"'])[rfb]*(?:"[^"]*|'[^']*)$"""
)
_CODE_AFTER = re.compile(r"""[^"'\r\n]{0,80}["'] (?:not )?in (?:str|repr|e\b|err|exc|msg|message|log|line)""")
_MESSAGE_END = re.compile(
    r'Traceback \(most|File "|safetrain knows|\n\s*\n|\n.*\w(?:Error|Exception|Warning): '
)
_NOTEBOOK_KEY = re.compile(rb'"(source|outputs|cell_type)": ')


@dataclass(frozen=True)
class Context:
    """The surroundings of the words at `text[start:end]`. Each part is worked out when it is first read."""

    text: bytes
    start: int
    end: int

    def before(self, size: int = BEFORE) -> str:
        return self.text[max(self.start - size, 0) : self.start].decode(errors="replace")

    def after(self, size: int = AFTER) -> str:
        return self.text[self.end : self.end + size].decode(errors="replace")

    @cached_property
    def words(self) -> str:
        return self.text[self.start : self.end].decode(errors="replace")

    @cached_property
    def lead(self) -> str:
        """What precedes the words on their line."""
        return self.before(_NEAR).rpartition("\n")[2].rpartition("\r")[2]

    @cached_property
    def rest(self) -> str:
        """What follows the words on their line."""
        return self.after(_NEAR).partition("\n")[0].partition("\r")[0]

    @property
    def line(self) -> str:
        return self.lead + self.words + self.rest

    @cached_property
    def message(self) -> str:
        """The line and those after it, up to an empty line, another error or our own note, joined into one line."""
        more = _MESSAGE_END.split(self.after(_NEAR), maxsplit=1)[0]
        return " ".join((self.lead + self.words + more).split())

    @cached_property
    def frames(self) -> str:
        """This error's traceback: its files and the lines that ran, without a notebook's neighbouring lines."""
        *earlier, own = _TRACEBACK.split(self.before())
        *lines, lead = _BREAK.split(own)
        if not earlier:
            lines = lines[-_HEADLESS:]
        # An exception's line ends a traceback, so what is above it belongs to another error.
        lines = list(takewhile(lambda line: not _EXCEPTION.search(line), reversed(lines)))[::-1]
        ran = [line for line in lines if not (numbered := _NUMBERED.match(line)) or numbered[1]]
        # In a log that was joined into one line, the frames are on the error's own line.
        return "\n".join([*ran, lead] if _FRAME.search(lead) else ran)

    @property
    def last_call(self) -> str:
        """The innermost line of source in the traceback."""
        return next((line for line in reversed(self.frames.split("\n")) if re.search(r"\w[(\[]", line)), "")

    def is_source(self) -> bool:
        """Whether the words are code or a file's name, and not something that the program printed."""
        above = _BREAK.split(self.before(_NEAR))[-2::-1]
        if self._is_numbered_source(above) or self._is_in_rich_box() or self._is_notebook_cell():
            return True
        if self._is_under_frame(above) or (" " not in self.words and _NAMES_A_CLASS.search(self.lead)):
            return True
        lead = _FRAME.split(self.lead)[-1]
        head = lead + self.words + self.rest[:3]
        if any(head.count('"', 0, found.start()) % 2 == 0 for found in _MESSAGE_START.finditer(head)):
            return False
        if 'File "' in self.lead or _CODE_BEFORE.search(lead) or _CODE_AFTER.match(self.rest):
            return True
        # A paste may have lost its indentation.
        return bool(above and _FRAME.search(above[0]) and re.search(r"[(=#]", lead))

    def _is_numbered_source(self, above: list[str]) -> bool:
        if not _NUMBERED.match(self.line):
            return False
        below = _BREAK.split(self.after(_NEAR))[1:]
        block = [self.line, *takewhile(_NUMBERED.match, above), *takewhile(_NUMBERED.match, below)]
        return any(numbered[1] for numbered in map(_NUMBERED.match, block) if numbered)

    def _is_under_frame(self, above: list[str]) -> bool:
        # Columns are compared, since a launcher may put a rank or a time before every line.
        for count, line in enumerate(above):
            if frame := _FRAME.search(line):
                column, source = frame.start(), [self.line, *above[:count]]
                if re.match(r"\s*[\w.]+(?:Error|Exception): ", self.line[column:]):
                    return False
                return (
                    all(not text[column : column + 2].strip() for text in source) and len(self.lead) > column
                )
        return False

    def _is_in_rich_box(self) -> bool:
        """rich draws a box around the frames, with their local variables, and prints the error below it."""
        if "│" not in self.lead:
            return False
        _, top, box = self.before().rpartition("─ Traceback (most")
        return bool(top) and box.count("╰") <= box.count("╭")

    def _is_notebook_cell(self) -> bool:
        """Whether this is a cell's own text in a saved .ipynb file."""
        if not self.lead.lstrip().startswith('"'):
            return False
        return _NOTEBOOK_KEY.findall(self.text, max(self.start - BEFORE, 0), self.start)[-1:] == [b"source"]
