"""Where a moved activation waits: in host memory, or in a temporary file if that is the one that is full."""

from __future__ import annotations

import bisect
import ctypes
import functools
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import psutil
import torch
from torch import Tensor

from safetrain._host import host_room
from safetrain._out_of_memory import is_out_of_memory
from safetrain._text import format_size

_HOST_RESERVE = 2**30  # left for data loaders and everyone else
_DISK_RESERVE = 2**28  # left for logs, and for the checkpoint that an error may trigger
_BETWEEN_LOOKS = 2**28  # bytes moved before the host's room is read again


class Full(Exception):
    """A place has no room. The message says so in words for the user."""


class Copy(Protocol):
    def read_into(self, flat: Tensor) -> None: ...


def shares_host_memory(device: torch.device) -> bool:
    """As a CPU does, Apple's GPUs, Jetson and DGX Spark."""
    if device.type == "cuda":
        return bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))
    return device.type in ("cpu", "mps")


class Host:
    name = "the host"

    def __init__(self) -> None:
        self._allowance = 0

    def take(self, flat: Tensor) -> Copy:
        """Pinned memory would be faster, but it is rounded up and never returned."""
        if flat.nbytes > self._allowance:
            room = host_room()
            self._allowance = min(room - _HOST_RESERVE, max(flat.nbytes, _BETWEEN_LOOKS))
            if flat.nbytes > self._allowance:
                raise Full(
                    f"The host has no room for more: {format_size(room)} is left, and 1 GiB is kept free."
                )
        self._allowance -= flat.nbytes
        try:
            return _OnHost(flat.to("cpu", copy=True))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise Full("The host has no room for more: it refused the memory.")


class _OnHost:
    def __init__(self, flat: Tensor) -> None:
        self._flat = flat

    def read_into(self, flat: Tensor) -> None:
        flat.copy_(self._flat)


@functools.cache
def _is_in_memory(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _folder() -> Path:
    """Python's temporary folder, unless that is itself in memory, as /tmp often is."""
    for folder in Path(tempfile.gettempdir()).resolve(), Path("/var/tmp"):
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
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._end = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), in order
        self.freed: list[tuple[int, int]] = []
        """Gaps not yet among the others. A finalizer adds them at any moment, so it mustn't need the lock."""

    def _full(self, reason: str | None) -> Full:
        return Full(
            f"{self._folder} can't take more ({reason}). Free some disk, or set TMPDIR to another folder."
        )

    def take(self, flat: Tensor) -> Copy:
        flat = flat.cpu()
        with self._lock:
            place = _InFile(self, self._reserve(flat.nbytes), flat.nbytes)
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

    def _transfer(self, move: Callable[[memoryview], int | None], start: int, flat: Tensor) -> None:
        rest = memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")
        self._file.seek(start)
        while rest:  # one call moves 2 GiB at most
            if not (moved := move(rest)):
                raise OSError(0, "the file is cut short")
            rest = rest[moved:]

    def _reserve(self, size: int) -> int:
        while self.freed:
            bisect.insort(self._gaps, self.freed.pop())
        joined: list[tuple[int, int]] = []
        for start, stop in self._gaps:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
        self._gaps = joined
        usable = (i for i, (start, stop) in enumerate(joined) if stop - start >= size or stop == self._end)
        index = next(usable, len(joined))
        start, stop = joined[index] if index < len(joined) else (self._end, self._end)
        if (growth := start + size - self._end) > 0:
            if (free := shutil.disk_usage(self._folder).free) < growth + _DISK_RESERVE:
                raise self._full(
                    f"{format_size(free)} is left, and {format_size(_DISK_RESERVE)} is kept free"
                )
            self._end += growth
        joined[index : index + 1] = [(start + size, stop)] if start + size < stop else []
        return start


class _InFile:
    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self.start, self._size = file, start, size

    def read_into(self, flat: Tensor) -> None:
        self._file.read(self.start, flat)

    def __del__(self) -> None:
        self._file.freed.append((self.start, self.start + self._size))
