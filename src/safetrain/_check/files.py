"""Leaves the user's files as they were. Nothing here imports torch.

A script that is stopped after 20 steps may save those over a trained model. So each file is copied just before the
script first changes it, and is put back at the end. In between, the script reads what it wrote, as in a plain run.

On Linux, the kernel says when a file is about to change (see `supervisor`). Here is what Python itself can say.
"""

from __future__ import annotations

import filecmp
import functools
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetrain._check.report import Files
from safetrain._patch import Patch
from safetrain._program import after_import

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SHARED_MEMORY = Path("/dev/shm")


class Originals:
    """Copies of the files that the script changes. A copy that fails raises, so the change doesn't happen."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="safetrain-check-")).resolve()
        self._copies: dict[Path, Path] = {}
        self._new: set[Path] = set()
        self._began, self._has_failed = time.time(), False

    def before_open(self, path: Path, flags: int) -> None:
        if path.parent == _SHARED_MEMORY and flags & os.O_NOFOLLOW:
            self._new.add(path)  # That is `shm_open`. Another program may be using the memory.
        elif flags & WRITING and not (flags & os.O_EXCL and os.path.lexists(path)):
            self.before_change(Path(os.path.realpath(path)))

    def before_move(self, path: Path) -> None:
        self.before_change(path)
        if os.path.isdir(path) and not path.is_symlink():
            for inner in path.rglob("*"):
                self.before_change(inner)

    def before_change(self, path: Path) -> None:
        """A link is kept as a link: removing or replacing it doesn't touch what it points to."""
        path = Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))
        if path in self._copies or path.is_relative_to(self._folder) or _is_system_file(path):
            return
        if not os.path.lexists(path) or not self._new.isdisjoint([path, *path.parents]):
            self._new.add(path)
            return
        status = path.lstat()
        # Each rank has a check of its own, and the one that wrote first holds the original.
        if "LOCAL_RANK" in os.environ and self._began < status.st_mtime <= time.time():
            return
        copy = self._folder / path.as_posix().replace(":", "").lstrip("/")
        if stat.S_ISDIR(status.st_mode):
            copy.mkdir(parents=True, exist_ok=True)
        elif stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and not _is_output(status)):
            self._folder.mkdir(mode=0o700, exist_ok=True)  # `put_back` may have removed it.
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)
        else:
            return
        self._copies[path] = copy

    def put_back(self) -> Files:
        """Restore every original. The copies stay on the disk only if that fails for one of them."""
        files = Files()
        for path, copy in sorted(self._copies.items()):  # A folder comes before what it holds.
            try:
                if _restore(copy, path):
                    files.restored.append(str(path))
            except OSError as error:
                files.not_restored[str(path)] = f"{error.strerror or error}. The original is {copy}"
        folders = [path for path in self._new if os.path.isdir(path) and not path.is_symlink()]
        inside = [
            inner for folder in folders if folder.parent not in self._new for inner in folder.rglob("*")
        ]
        files.created += sorted({str(path) for path in (*self._new, *inside) if os.path.isfile(path)})
        self._copies, self._new = {}, set()
        self._has_failed |= bool(files.not_restored)
        if not self._has_failed:
            shutil.rmtree(self._folder, ignore_errors=True)
        return files


def _is_system_file(path: Path) -> bool:
    return "__pycache__" in path.parts or path.parts[:2] in (("/", "proc"), ("/", "sys"))


def _is_output(status: os.stat_result) -> bool:
    """Whether the user has sent this command's own output to the file."""
    with suppress(OSError):
        return any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))
    return False


def _kind(path: Path) -> int | None:
    return stat.S_IFMT(path.lstat().st_mode) if os.path.lexists(path) else None


def _restore(copy: Path, path: Path) -> bool:
    """Make `path` what `copy` is. Returns whether a file's content or a link's target had to change."""
    kind, now = _kind(copy), _kind(path)
    if now == kind == stat.S_IFLNK and path.readlink() == copy.readlink():
        return False
    if now == kind == stat.S_IFREG and filecmp.cmp(copy, path, shallow=False):
        with suppress(OSError):  # Only a file's owner may set its time.
            shutil.copystat(copy, path)
        return False
    if now == stat.S_IFDIR and kind != now:
        shutil.rmtree(path)
    elif now is not None and (now != kind or now == stat.S_IFLNK):
        path.unlink()
    if kind == stat.S_IFDIR:
        path.mkdir(parents=True, exist_ok=True)
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    if now == kind == stat.S_IFREG and not os.access(path, os.W_OK):
        path.unlink()
    shutil.copy2(copy, path, follow_symlinks=False)  # In place, so that its hard links are restored too.
    return True


# Python's audit events. For each path in one: its place among the arguments, and that of its folder's descriptor.
_EVENTS = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
    "os.rename": [(0, 2), (1, 3)],
}
# These write checkpoints from compiled code, which raises no event: the module, the function, and the path's place.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("torch.jit", "RecursiveScriptModule.save", 1),
    ("safetensors.torch", "serialize_file", 1),
)
_OTHER_EVENTS = ("open", "os.truncate", "os.chmod", "shutil.rmtree")
_LISTENING: list[PythonWrites] = []


@functools.cache
def _add_audit_hook() -> None:
    """Python can't remove an audit hook. So there is only one, which does nothing outside a check."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _LISTENING and (event in _EVENTS or event in _OTHER_EVENTS):
            _LISTENING[0].on_event(event, args)

    sys.addaudithook(hook)


class PythonWrites(ExitStack):
    """Until it is closed, keeps what this process changes through Python's own functions, or as a checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._originals, self._process = Originals(), os.getpid()
        self._lock, self._is_copying = threading.RLock(), False
        for module, name, place in _NATIVE_WRITERS:
            self.enter_context(after_import(module, functools.partial(self._patch, module, name, place)))
        _add_audit_hook()
        _LISTENING.append(self)
        self.callback(_LISTENING.remove, self)
        self.callback(self.put_back)

    def _patch(self, module: str, name: str, place: int) -> None:
        def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(args) > place and isinstance(args[place], str | os.PathLike):
                self.on_event("open", (args[place], "w", os.O_WRONLY))
            return original(*args, **kwargs)

        *owners, function = name.split(".")
        self.enter_context(
            Patch.around(functools.reduce(getattr, owners, sys.modules[module]), function, write)
        )

    @contextmanager
    def _copying(self) -> Iterator[None]:
        with self._lock:
            self._is_copying = True
            try:
                yield
            finally:
                self._is_copying = False

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        # A forked worker's copies would never be put back.
        if isinstance(args[0], int) or os.getpid() != self._process:
            return
        with self._lock:
            if not self._is_copying:  # Copying raises events too.
                with self._copying():
                    _tell(self._originals, event, args)

    def put_back(self) -> Files:
        if os.getpid() != self._process:
            return Files()
        with self._copying():
            return replace(self._originals.put_back(), saw_all=False)


def _tell(originals: Originals, event: str, args: tuple[Any, ...]) -> None:
    if event in ("open", "os.truncate", "os.chmod"):
        originals.before_open(Path(os.fsdecode(args[0])), args[2] if event == "open" else os.O_TRUNC)
    elif event == "shutil.rmtree":  # It goes on by descriptors, which don't say what folder they are.
        originals.before_move(Path(os.fsdecode(args[0])))
    for place, folder in _EVENTS.get(event, []):
        if args[folder] in (None, -1):
            tell = originals.before_move if event == "os.rename" else originals.before_change
            tell(Path(os.fsdecode(args[place])))
