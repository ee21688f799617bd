"""Points to `safetrain wrap` when a traceback runs through edge-connect or vid2vid."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FRAME = re.compile(rb'File "([^"\n]{1,1000}\.py)", line \d')
_LONGEST_LINE = 4096  # Of what is carried over to the next chunk. No frame is longer.
# By a file that only this project has, or by its folder's name. Many others were copied from the same ancestors.
_FILES = {
    "edge-connect": r"src/edge_connect|edge-connect(-master)?/(\./)?(main|src/\w+)",
    "vid2vid": r"models/vid2vid_model_[GD]|vid2vid(-master)?/(\./)?(options/base_options|util/visualizer|models/\w+"
    r"|data/custom_dataset_data_loader)",
    "safetrain": r"safetrain/_wrap/[\w/]+",
}
# What a photograph that is read as a map of labels can lead to, besides the errors whose own advice says so.
_AFTER_BAD_LABELS = (None, "library-failure", "illegal-access")


class Frame(NamedTuple):
    project: str
    line: int
    quote: str


def advice(project: str, error: str | None) -> str:
    """`error` is the id of the known error that ended the run."""
    text = (
        f"This is {project}'s code, which was written for the PyTorch of 2019. Run it unedited with "
        f"`safetrain wrap {project} PATH ARGS...`, where PATH holds its train.py and ARGS are your flags. That "
        "repairs its known faults, and checks your files and settings."
    )
    if project == "vid2vid" and error in _AFTER_BAD_LABELS:
        text += " If your inputs are pictures, and not maps of class numbers, pass `--label_nc 0`."
    return text


class ProjectFrames:
    """Notes each project's first frame in a log."""

    def __init__(self) -> None:
        self._seen: dict[str, Frame] = {}

    def noting(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass the chunks on, and read their frames."""
        rest, line = b"", 1
        for chunk in chunks:
            yield chunk
            text = rest + chunk
            if b"vid2vid" in text or b"connect" in text or b"_wrap" in text:
                self._read(text, line)
            line += text.count(b"\n")
            rest = text[-_LONGEST_LINE:].rpartition(b"\n")[2]

    def _read(self, text: bytes, first_line: int) -> None:
        for frame in _FRAME.finditer(text):
            path = frame[1].decode(errors="replace")
            for project, files in _FILES.items():
                if project not in self._seen and re.search(rf"(^|/)({files})\.py$", path.replace("\\", "/")):
                    line = first_line + text.count(b"\n", 0, frame.start())
                    self._seen[project] = Frame(project, line, f'File "{path}"')

    def first(self) -> Frame | None:
        """None also if the wrapper is in use already, by the log's frames or by this process's own."""
        if not self._seen or "safetrain" in self._seen:
            return None
        # An error that is explained on its way up has only the frames below the explainer.
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
        return (
            None
            if any(name.startswith("safetrain._wrap.") for name in modules)
            else next(iter(self._seen.values()))
        )
