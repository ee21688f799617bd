"""The host's memory: how much this process holds, how much more it can take, and what malloc gives back."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import weakref
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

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


# ---- Keeps glibc from handing the heap back to the system between two steps on a CPU.
#
# gan_step leaves no gradient behind, so the top of the heap is free when it ends. glibc returns that to the system,
# and the next step pays a page fault for every 4 KiB of its activations: a fifth of a conv GAN's time. The usual loop
# escapes by luck, since its leftover gradients sit high in the heap. So one small block is kept there on purpose, for
# as long as the optimizer lives. No setting of malloc's changes, and `trim` still gives the free pages back.


_BLOCK = 120 * 1024  # just under 128 KiB, from where malloc may leave the heap and map a block of its own
_MOST_BLOCKS = 2048  # tried in one search, which is 240 MiB of holes and 2 ms
_FIRST_CALLS = (
    8  # malloc maps large tensors at first, and only moves them to the heap once some have been freed
)


@functools.cache
def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.malloc.restype = library.sbrk.restype = ctypes.c_void_p
    library.malloc.argtypes, library.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    library.sbrk.argtypes = [ctypes.c_ssize_t]
    return library


def trim() -> None:
    """Hand freed memory back to the system. glibc otherwise keeps it, and it still counts as resident."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(ctypes.c_size_t(0))


class _Pin:
    def __init__(self) -> None:
        self.calls = 0
        self.release: Any = int

    def move_to_top(self, libc: Any) -> None:
        """malloc fills holes first, so take blocks until the heap has to grow, and keep the last."""
        end, blocks = libc.sbrk(0), list[int]()
        try:
            while len(blocks) < _MOST_BLOCKS and (block := libc.malloc(_BLOCK)):
                blocks.append(block)
                if libc.sbrk(0) != end:
                    self.release()
                    self.release = weakref.finalize(self, libc.free, blocks.pop())
                    self.release.atexit = False
                    return
                if block > end:  # another thread's heap, or another malloc altogether
                    return
        finally:
            for block in blocks:
                libc.free(block)


_PINS: weakref.WeakKeyDictionary[object, _Pin] = weakref.WeakKeyDictionary()


def keep_heap(owner: object) -> None:
    """Call this while a step's activations are alive. It acts in the first calls, and ever more rarely after them."""
    pin = _PINS.get(owner) or _PINS.setdefault(owner, _Pin())
    pin.calls += 1
    if (pin.calls <= _FIRST_CALLS or pin.calls.bit_count() == 1) and (libc := _glibc()) is not None:
        pin.move_to_top(libc)
