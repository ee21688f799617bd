"""Points to `safetrain wrap` when a traceback runs through edge-connect or vid2vid."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

E = TypeVar("E")
Explain = Callable[[Iterable[bytes]], E | None]

_FRAME = re.compile(rb'File "([^"\n]{1,1000}\.py)", line \d')
_LONGEST_LINE = 4096  # Of what is carried over to the next chunk. No frame is longer.
# By a file that only this project has, or by its folder's name. Many others were copied from the same ancestors.
_FILES = {
    "edge-connect": r"src/edge_connect|edge-connect(-master)?/(\./)?(main|src/\w+)",
    "vid2vid": r"models/vid2vid_model_[GD]|vid2vid(-master)?/(\./)?(options/base_options|util/visualizer|models/\w+"
    r"|data/custom_dataset_data_loader)",
    "": r"safetrain/_wrap/[\w/]+",  # The wrapper was running already.
}


def pointing_to_wrappers(explanation: Callable[..., E]) -> Callable[[Explain[E]], Explain[E]]:
    """Decorates `explain_log`. `explanation` is the class of its result, which is made here if the error is unknown."""

    def decorate(explain_log: Explain[E]) -> Explain[E]:
        @functools.wraps(explain_log)
        def explain(chunks: Iterable[bytes]) -> E | None:
            seen: dict[str, tuple[int, str]] = {}
            found: Any = explain_log(_noting_projects(chunks, seen))
            if not seen or "" in seen:
                return found
            project, (line, quote) = next(iter(seen.items()))
            advice = (
                f"This is {project}'s code, which was written for the PyTorch of 2019. Run it unedited with "
                f"`safetrain wrap {project} PATH ARGS...`, where PATH holds its train.py and ARGS are your flags. That "
                "repairs its known faults, and checks your files and settings."
            )
            if found is not None:
                return dataclasses.replace(found, fix=f"{found.fix}\n{advice}")
            symptom, cause = (
                f"An error in {project}",
                f"{project} fails in several ways with today's libraries.",
            )
            return explanation("old-project", symptom, cause, advice, "", False, line, quote, ())

        return explain

    return decorate


def _noting_projects(chunks: Iterable[bytes], seen: dict[str, tuple[int, str]]) -> Iterator[bytes]:
    """Pass the chunks on, and note the line and text of each project's first frame."""
    rest, line = b"", 1
    for chunk in chunks:
        yield chunk
        text = rest + chunk
        if b"vid2vid" in text or b"connect" in text or b"_wrap" in text:
            for frame in _FRAME.finditer(text):
                path = frame[1].decode(errors="replace")
                for project, files in _FILES.items():
                    if project not in seen and re.search(rf"(^|/)({files})\.py$", path.replace("\\", "/")):
                        seen[project] = line + text.count(b"\n", 0, frame.start()), f'File "{path}"'
        line += text.count(b"\n")
        rest = text[-_LONGEST_LINE:].rpartition(b"\n")[2]
