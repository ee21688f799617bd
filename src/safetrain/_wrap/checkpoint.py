"""Makes a checkout's save all or nothing, although one checkpoint is several files.

The checkouts write straight over their only checkpoint. Under the wrapper a save goes:

    write every file into .saving/, and flush it to the disk     if this fails, the old checkpoint is untouched
    rename .saving/ to .saved/                                   from here on, the new checkpoint counts
    move each file from .saved/ to its place                     if this is killed, the next run finishes it
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safetrain._patch import Patch
from safetrain._signals import HeldSignals
from safetrain._wrap.shared.terminal import InputError

_ASIDE = ".aside.json"  # It lists the files of an earlier run, and the subfolder that they move to.


class Checkpoint:
    """The files in one folder that belong together. Make it before any of them is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._writing, self._written = self.folder / ".saving", self.folder / ".saved"
        self._is_saving = False
        with self._naming_the_folder():
            self._move_into_place()

    def save(self, original: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Call one of the checkout's functions, and let all that it saves in the folder take effect together."""
        if self._is_saving:  # One of its saving functions calls another.
            original(*args, **kwargs)
            return
        shutil.rmtree(self._writing, ignore_errors=True)  # A run that was killed may have left it.
        try:
            with (
                Patch(self, "_is_saving", True),
                Patch.around(torch, "save", self._save_tensors),
                Patch.around(np, "savetxt", self._save_text),
            ):
                original(*args, **kwargs)
            if self._writing.exists():
                with self._naming_the_folder():
                    self._commit()
        finally:
            shutil.rmtree(self._writing, ignore_errors=True)

    def write(self, name: str, text: str) -> None:
        """Add a text file to the save that is running."""
        with self._naming_the_folder():
            self._staged(self.folder / name).write_text(text, encoding="utf-8")

    def set_aside(self, names: Sequence[str], subfolder: str) -> None:
        """Have the save that is running move these files out of its way."""
        self.write(_ASIDE, json.dumps({"names": names, "subfolder": subfolder}))

    def _save_tensors(
        self, original: Callable[..., None], obj: object, f: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._naming_the_folder():
            original(obj, self._staged(f), *args, **kwargs)

    def _save_text(self, original: Callable[..., None], fname: Any, *args: Any, **kwargs: Any) -> None:
        with self._naming_the_folder():
            original(self._staged(fname), *args, **kwargs)

    def _staged(self, file: Any) -> Any:
        """Where to write this file for now. One that is meant for another folder is written as it was asked for."""
        if not isinstance(file, str | os.PathLike) or Path(file).parent.resolve() != self.folder.resolve():
            return file
        self._writing.mkdir(exist_ok=True)
        return self._writing / Path(file).name

    def _commit(self) -> None:
        for path in self._writing.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        with HeldSignals():
            self._writing.rename(self._written)
            self._move_into_place()

    def _move_into_place(self) -> None:
        """Each move can be repeated, so this finishes the job from wherever it was stopped."""
        if not self._written.is_dir():
            return
        if (listing := self._written / _ASIDE).exists():
            aside = json.loads(listing.read_bytes())
            (subfolder := self.folder / aside["subfolder"]).mkdir(exist_ok=True)
            for name in aside["names"]:
                _move(self.folder / name, subfolder / name)
            listing.unlink(missing_ok=True)
        paths = list(self._written.glob("*"))
        with ExitStack() as old_files:
            # Deleting a large file takes milliseconds. While it is open that waits, so the moves take microseconds.
            for path in paths:
                if os.name == "posix" and (old := self.folder / path.name).is_file():
                    old_files.enter_context(old.open("rb"))
            for path in paths:
                _move(path, self.folder / path.name)
        with suppress(FileNotFoundError):
            self._written.rmdir()

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
            reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
            raise InputError(
                f"Can't save in {self.folder} ({reason}). The last complete checkpoint is still there. A save needs "
                "room for a second copy of it: check that the disk isn't full, and resume."
            ) from error


def _move(source: Path, target: Path) -> None:
    """A file that is gone has been moved already: before a kill, or by a `--test` that started meanwhile."""
    with suppress(FileNotFoundError):
        source.replace(target)
