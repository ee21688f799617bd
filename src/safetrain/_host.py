"""The host's memory: how much this process holds, how much more it can take, and what malloc gives back."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")
_NO_LIMIT = 2**60  # version 1 writes a huge number where version 2 writes "max"


class _Files(NamedTuple):
    limit: str
    usage: str
    page_cache: tuple[str, str]
    """Lines of memory.stat. Shared memory isn't on these lists, and can't be dropped."""


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"))


def host_room() -> int:
    """The bytes left on the machine and in each cgroup above this process, whichever is least."""
    rooms = (_room_in(folder, files) for folder, files in _cgroups(_PROC))
    return max(0, min([psutil.virtual_memory().available, *(room for room in rooms if room is not None)]))


def resident() -> int:
    """The process's resident memory in bytes."""
    return _process(os.getpid()).memory_info().rss


@functools.cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def _limits_in(folder: Path, files: _Files) -> list[str]:
    """Above `memory.high` the kernel slows the process to a crawl, so that counts as a limit too."""
    return [(folder / files.limit).read_text().strip(), *_lines(folder / "memory.high")]


def _room_in(folder: Path, files: _Files) -> int | None:
    try:
        limit = min(int(text) for text in _limits_in(folder, files) if text != "max")
        if limit >= _NO_LIMIT:
            return None
        usage = int((folder / files.usage).read_text())
    except (OSError, ValueError):
        return None
    counts = dict(line.partition(" ")[::2] for line in _lines(folder / "memory.stat"))
    return limit - usage + sum(int(counts.get(name, 0)) for name in files.page_cache)


@functools.cache
def _cgroups(proc: Path) -> list[tuple[Path, _Files]]:
    """The folders of the process's memory cgroup and its ancestors, where a scheduler may set the limit."""
    found = []
    for line in _lines(proc / "cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        files, group = (_V1 if controllers else _V2), PurePosixPath(name)
        for root, mount in _mounts(proc, files):
            # A container mounts only its own part of the tree.
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            folders = (mount / part for part in (below, *below.parents))
            found += [(folder, files) for folder in folders if (folder / files.limit).exists()]
    return found


def _mounts(proc: Path, files: _Files) -> Iterator[tuple[str, Path]]:
    """Which part of this version's tree is mounted, and where."""
    for line in _lines(proc / "mountinfo"):
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        holds_memory = system[0] == "cgroup" and "memory" in system[-1].split(",")
        if holds_memory if files is _V1 else system[0] == "cgroup2":
            yield place[3], Path(place[4].replace("\\040", " "))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Hand freed memory back to the system. glibc otherwise keeps it, and it still counts as resident."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(ctypes.c_size_t(0))
