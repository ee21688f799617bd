"""Where a moved storage waits: in host memory, or in a temporary file if the host's is the memory that is full."""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from torch import Tensor, UntypedStorage

from safetrain._host import host_room
from safetrain._out_of_memory import is_out_of_memory
from safetrain._text import format_size
from safetrain._torch.modes import without_dispatch
from safetrain._torch.storages import view_of

_HOST_RESERVE = 2**30  # left for data loaders and everyone else
_DISK_RESERVE = 2**28  # left for logs, and for the checkpoint that an error may trigger
_BETWEEN_LOOKS = 2**28  # bytes moved before the host's room is read again
_PINNED_SHARE = 4  # A quarter of the host's room may be pinned. The system can't page that out.


class Full(Exception):
    """A place has no room. The message says so in words for the user."""


class Copy(Protocol):
    size: int

    def read_into(self, flat: Tensor) -> None: ...

    def address(self) -> int:
        """Where the device can read and write these bytes directly. Raises `Full` if it can't."""


def shares_host_memory(device: torch.device) -> bool:
    """As a CPU does, Apple's GPUs, Jetson and DGX Spark."""
    if device.type == "cuda":
        return bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))
    return device.type in ("cpu", "mps")


class Places:
    """One guard's, and the order of its copies among the device's other work.

    On one stream, a copy waits its turn and the host needn't. Once the script has shown a second stream, there is no
    telling which one a tensor belongs to, so the guard waits for the whole device before and after its own work.
    """

    def __init__(self) -> None:
        self._places: dict[torch.device, Host | File] = {}
        self._streams: dict[torch.device, Any] = {}
        self._has_several: set[torch.device] = set()

    @property
    def names(self) -> str:
        return " and ".join(dict.fromkeys(place.name for place in self._places.values()))

    def note_stream(self, device: torch.device) -> None:
        with suppress(AttributeError):  # the backend has no streams
            stream = getattr(torch, device.type).current_stream(device)
            if device not in self._streams:
                self._streams[device] = stream
                wait_for(device)  # Nobody looked at the streams until now.
            elif stream != self._streams[device]:
                self._has_several.add(device)

    @contextmanager
    def ordered(self, device: torch.device) -> Iterator[None]:
        if device.type != "cpu":
            self.note_stream(device)
        if waits := device in self._has_several:
            wait_for(device)
        yield
        if waits:
            wait_for(device)

    def take(self, storage: UntypedStorage) -> Copy:
        if (device := storage.device) not in self._places:
            self._places[device] = File() if shares_host_memory(device) else Host(device)
        with self.ordered(device), without_dispatch():
            return self._places[device].take(view_of(storage))

    def bring(self, copy: Copy, storage: UntypedStorage) -> None:
        with self.ordered(storage.device), without_dispatch():
            copy.read_into(view_of(storage))


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


class Host:
    """Pinned buffers, which are used again and again. A copy into fresh or pageable memory is several times slower."""

    name = "the host"

    def __init__(self, device: torch.device) -> None:
        self._allowance = 0
        self._may_pin = host_room() // _PINNED_SHARE
        self.spare: dict[int, list[Tensor]] = defaultdict(list)
        self.device = device

    def take(self, flat: Tensor) -> Copy:
        rounded = 1 << (flat.nbytes - 1).bit_length()  # as torch rounds pinned memory anyway
        buffer = self.spare[rounded].pop() if self.spare[rounded] else self._pinned(rounded)
        copy = _OnHost(self._pageable(flat.nbytes), None) if buffer is None else _OnHost(buffer, self)
        copy.size = flat.nbytes
        copy.buffer[: copy.size].copy_(flat, non_blocking=buffer is not None)
        return copy

    def _pinned(self, size: int) -> Tensor | None:
        if size <= self._may_pin:
            try:
                self._reserve(size)
                with torch.inference_mode(False):  # Training will use it again.
                    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except (RuntimeError, Full):  # WSL allows only a gigabyte or two
                self._may_pin = 0
            else:
                self._may_pin -= size
                return buffer
        return None

    def _pageable(self, size: int) -> Tensor:
        self._reserve(size)
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise Full("The host has no room for more: it refused the memory.")

    def _reserve(self, size: int) -> None:
        if size > self._allowance:
            room = host_room()
            self._allowance = min(room - _HOST_RESERVE, max(size, _BETWEEN_LOOKS))
            if size > self._allowance:
                raise Full(
                    f"The host has no room for more: {format_size(room)} is left, and 1 GiB is kept free."
                )
        self._allowance -= size


class _OnHost:
    def __init__(self, buffer: Tensor, pool: Host | None) -> None:
        self.buffer, self._pool, self.size = buffer, pool, 0

    def read_into(self, flat: Tensor) -> None:
        flat.copy_(self.buffer[: self.size], non_blocking=self._pool is not None)

    def address(self) -> int:
        if self._pool is None:
            raise Full("The host has no more memory that may be pinned.")
        return self.buffer.untyped_storage().data_ptr()

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.spare[self.buffer.nbytes].append(self.buffer)


@functools.cache
def _is_in_memory(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _folder() -> Path:
    """Python's temporary folder. /tmp is often in memory, and then /var/tmp serves, unless the user chose."""
    usual = Path(tempfile.gettempdir()).resolve()
    for folder in (usual,) if "TMPDIR" in os.environ or usual != Path("/tmp") else (usual, Path("/var/tmp")):
        if folder.is_dir() and not _is_in_memory(folder):
            return folder
    raise Full(f"{tempfile.gettempdir()} is itself in memory. Set TMPDIR to a folder on a disk.")


class File:
    """One file for all. It has no name from the start, so no crash can leave it behind."""

    def __init__(self) -> None:
        self._folder = _folder()
        self.name = f"a temporary file in {self._folder}"
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._full(error.strerror) from None
        weakref.finalize(self, self._file.close).atexit = False
        self._lock = threading.Lock()
        self._end = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), in order
        self._map: mmap.mmap | None = None
        self.freed: list[tuple[int, int]] = []
        """Gaps not yet among the others. A finalizer adds them at any moment, so it mustn't need the lock."""

    def _full(self, reason: str | None) -> Full:
        return Full(
            f"{self._folder} can't take more ({reason}). Free some disk, or set TMPDIR to another folder."
        )

    def take(self, flat: Tensor) -> Copy:
        flat = flat.cpu()
        length = -(-flat.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            place = _InFile(self, self._reserve(length), flat.nbytes, length)
            try:
                self._transfer(self._file.write, place.start, flat)
            except OSError as error:
                raise self._full(error.strerror) from None
        return place

    def read(self, start: int, flat: Tensor) -> None:
        host = flat if flat.is_cpu else torch.empty_like(flat, device="cpu")
        with self._lock:
            self._transfer(self._file.readinto, start, host)
        if host is not flat:
            flat.copy_(host)

    def mapped(self, stop: int) -> mmap.mmap:
        """The file as memory, at least this far. Pages count as resident only once they are touched."""
        if self._map is None or len(self._map) < stop:
            try:
                self._file.truncate(2 * self._end)  # a hole, which takes no disk
                self._map = mmap.mmap(self._file.fileno(), 2 * self._end)
            except OSError as error:
                raise self._full(error.strerror) from None
        return self._map

    def _transfer(self, move: Callable[[memoryview], int | None], start: int, flat: Tensor) -> None:
        rest = memoryview((ctypes.c_char * flat.nbytes).from_address(flat.untyped_storage().data_ptr())).cast(
            "B"
        )
        self._file.seek(start)
        while rest:  # one call moves 2 GiB at most
            if not (moved := move(rest)):
                raise OSError(0, "the file is cut short")
            rest = rest[moved:]

    def _reserve(self, size: int) -> int:
        gaps = self._gaps
        while self.freed:
            start, stop = self.freed.pop()
            first = last = bisect.bisect(gaps, (start, stop))
            if last < len(gaps) and gaps[last][0] == stop:
                stop, last = gaps[last][1], last + 1
            if first and gaps[first - 1][1] == start:
                start, first = gaps[first - 1][0], first - 1
            gaps[first:last] = [(start, stop)]
        usable = (i for i, (start, stop) in enumerate(gaps) if stop - start >= size or stop == self._end)
        index = next(usable, len(gaps))
        start, stop = gaps[index] if index < len(gaps) else (self._end, self._end)
        if (growth := start + size - self._end) > 0:
            if (free := shutil.disk_usage(self._folder).free) < growth + _DISK_RESERVE:
                raise self._full(
                    f"{format_size(free)} is left, and {format_size(_DISK_RESERVE)} is kept free"
                )
            self._end += growth
        gaps[index : index + 1] = [(start + size, stop)] if start + size < stop else []
        return start


class _InFile:
    def __init__(self, file: File, start: int, size: int, length: int) -> None:
        self._file, self.start, self.size, self._length = file, start, size, length
        self._map: mmap.mmap | None = None

    def read_into(self, flat: Tensor) -> None:
        self._file.read(self.start, flat)

    def address(self) -> int:
        self._map = self._file.mapped(self.start + self._length)
        return ctypes.addressof(ctypes.c_char.from_buffer(self._map, self.start))

    def page_out(self) -> None:
        """The pages that have been touched stop counting as resident. The file keeps what they hold."""
        if self._map is not None and hasattr(self._map, "madvise"):
            self._map.madvise(mmap.MADV_DONTNEED, self.start, self._length)

    def __del__(self) -> None:
        self.page_out()
        self._file.freed.append((self.start, self.start + self._length))
