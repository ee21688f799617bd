"""Has Linux pause a process before it changes a file, and tell another process which. See `man seccomp_unotify`.

Python's own hooks miss whatever compiled code or a child process writes, and `torch.save`, safetensors, HDF5 and `cp`
all do that. The kernel misses none of them. This needs no privileges.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import re
import select
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetrain._check.files import WRITING, Originals


class _Call(NamedTuple):
    """A system call that can change a file. Places count among its arguments."""

    numbers: tuple[int, int | None]  # On x86-64, and on ARM64, which lacks the older calls.
    paths: tuple[int, ...]
    has_folders: bool = False  # Before each path stands the descriptor of the folder that it starts from.
    flags: int | None = None


_CALLS = {
    "open": _Call((2, None), (0,), flags=1),
    "openat": _Call((257, 56), (1,), True, flags=2),
    "openat2": _Call((437, 437), (1,), True),
    "creat": _Call((85, None), (0,)),
    "truncate": _Call((76, 45), (0,)),
    "chmod": _Call((90, None), (0,)),
    "fchmodat": _Call((268, 53), (1,), True),
    "rename": _Call((82, None), (0, 1)),
    "renameat": _Call((264, 38), (1, 3), True),
    "renameat2": _Call((316, 276), (1, 3), True),
    "unlink": _Call((87, None), (0,)),
    "unlinkat": _Call((263, 35), (1,), True),
    "rmdir": _Call((84, None), (0,)),
    "mkdir": _Call((83, None), (0,)),
    "mkdirat": _Call((258, 34), (1,), True),
    "link": _Call((86, None), (0, 1)),
    "linkat": _Call((265, 37), (1, 3), True),
    "symlink": _Call((88, None), (1,)),
    "symlinkat": _Call((266, 36), (2,), True),
}
# For each processor: its place in `numbers`, its name in a filter, and the number of `seccomp` itself.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

# The values of <linux/seccomp.h>, <linux/bpf_common.h> and <linux/prctl.h>.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_PDEATHSIG, _SET_NO_NEW_PRIVS = 1, 38
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PATH_MAX = -100, 4096


def is_available() -> bool:
    """A paused call can be told to go on since Linux 5.5."""
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and platform.machine() in _MACHINES and release >= (5, 5)


def _libc(function: str, *args: int | bytes) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    return getattr(ctypes.CDLL(None), function)(*words)


def on_parent_death(signal: int) -> None:
    _libc("prctl", _SET_PDEATHSIG, signal, 0, 0, 0)


def install() -> int | None:
    """From now on this process and its children wait for the returned descriptor's reader. None if that is refused."""
    column, architecture, seccomp = _MACHINES[platform.machine()]
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    # An instruction is its operation, how many to skip if it holds, how many if it doesn't, and its operand.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for call in _CALLS.values():
        body = [notify]
        if call.flags is not None:  # Opening a file to read it costs nothing.
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_IF_ANY_BIT, 0, 1, WRITING), notify, allow]
        if (number := call.numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _libc("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    for extra in (_WAIT_KILLABLE, 0):  # Since Linux 5.19, a signal needn't interrupt the paused call.
        listener = _libc("syscall", seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _SPEC_ALLOW | extra, header)
        if listener >= 0:
            return listener
    return None


def answer_next(listener: int, originals: Originals, seconds: float) -> bool:
    """Keep the originals for one paused call, if one comes in time, and let it go on. False once no process is left."""
    import fcntl  # Windows has none.

    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    events = waiting.poll(seconds * 1000)
    if not events or not events[0][1] & select.POLLIN:
        return not events
    with suppress(OSError):  # The caller may be killed at any time.
        key, process, _, number, _, _, *args = _NOTICE.unpack(
            fcntl.ioctl(listener, _RECEIVE, bytes(_NOTICE.size))
        )
        answer = _ANSWER.pack(key, 0, 0, _CONTINUE)
        try:
            _tell(originals, process, number, args)
        except OSError as error:  # No copy could be made, so the script's call fails with this error.
            answer = _ANSWER.pack(key, 0, -(error.errno or errno.EIO), 0)
        fcntl.ioctl(listener, _SEND, answer)
    return True


def _tell(originals: Originals, process: int, number: int, args: Sequence[int]) -> None:
    column = _MACHINES[platform.machine()][0]
    name, call = next(item for item in _CALLS.items() if item[1].numbers[column] == number)
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        texts = [os.pread(memory.fileno(), _PATH_MAX, args[place]) for place in call.paths]
        flags = os.O_TRUNC if call.flags is None else args[call.flags]
        if name == "openat2":
            (flags,) = struct.unpack("Q", os.pread(memory.fileno(), 8, args[2]))
    for place, text in zip(call.paths, texts, strict=True):
        folder = ctypes.c_int(args[place - 1]).value if call.has_folders else _AT_FDCWD
        start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
        given = os.fsdecode(text.partition(b"\0")[0])
        # In this process, "self" and its descriptors would be the wrong ones.
        given = re.sub(r"^/(?:proc/self|dev(?=/fd/))", f"/proc/{process}", given)
        path = Path(f"/proc/{process}/{start}", given)
        if name.startswith(("open", "creat", "truncate", "chmod", "fchmod")):
            originals.before_open(path, flags)
        elif name.startswith("rename"):
            originals.before_move(path)
        else:
            originals.before_change(path)
