"""Files that are either whole or absent, and the checkpoint."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch

from safetrain import UsageError

FORMAT = 1


class Stateful(Protocol):
    """A network, an optimizer or an `oom_guard`."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that what a killed run left is overwritten by the next.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, step: int, recipe: Mapping[str, object], state: Mapping[str, Stateful]) -> None:
    """Write the checkpoint of a run that has taken `step` steps."""
    contents = {name: part.state_dict() for name, part in state.items()}
    with atomic(path) as file:
        torch.save({"format": FORMAT, "step": step, "recipe": dict(recipe), "state": contents}, file)


def read(path: Path) -> dict[str, Any]:
    """A checkpoint's `step`, `recipe` and `state`, on the CPU."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror or error}.") from error
    except Exception as error:  # The unpickler has no one type for a damaged file.
        raise UsageError(f"{path} is damaged, or isn't a checkpoint.") from error
    if not isinstance(saved, dict) or not {"format", "step", "recipe", "state"} <= saved.keys():
        raise UsageError(f"{path} wasn't written by one of these examples.")
    if saved["format"] != FORMAT:
        raise UsageError(f"{path} has format {saved['format']!r}, and this version reads format {FORMAT}.")
    if not all(
        isinstance(saved[name], kind) for name, kind in (("step", int), ("recipe", dict), ("state", dict))
    ):
        raise UsageError(f"{path} is damaged.")
    return saved


def resume(path: Path, recipe: Mapping[str, object], state: Mapping[str, Stateful], advice: str = "") -> int:
    """Load the checkpoint, and return the number of steps taken. `advice` is for one of another run."""
    try:
        saved = read(path)
    except UsageError as error:
        raise UsageError(f"{error} Choose another --out, or pass --restart to replace it.") from error
    before = saved["recipe"]
    changes = [
        f"{name} was {before.get(name)!r} and is now {recipe.get(name)!r}"
        for name in {**before, **recipe}
        if before.get(name) != recipe.get(name)
    ]
    if changes:
        raise UsageError(f"{path} belongs to a different run: {'; '.join(changes)}.{advice}")
    _load_all(path, saved["state"], state)
    return saved["step"]


def _load_all(path: Path, saved: Mapping[str, Any], state: Mapping[str, Stateful]) -> None:
    """Load every part or none. torch loads what fits into a network before it raises for the rest."""
    before = {name: copy.deepcopy(part.state_dict()) for name, part in state.items()}
    for name, part in state.items():
        try:
            part.load_state_dict(saved[name])
        except Exception as error:  # Each kind of part has its own errors for a state that doesn't fit.
            for each, earlier in before.items():
                state[each].load_state_dict(earlier)
            reason = " ".join(str(error).split())[:200]
            raise UsageError(
                f"{path} is damaged: its {name!r} doesn't load ({type(error).__name__}: {reason}). Choose another "
                "--out, or pass --restart to replace it."
            ) from error
