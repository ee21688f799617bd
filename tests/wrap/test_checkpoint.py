"""Wherever a save is stopped, the folder ends with all of the old checkpoint or all of the new."""

import itertools
import os
import signal
import sys

import numpy as np
import pytest
import torch

from safetrain._wrap import checkpoint as module
from safetrain._wrap.checkpoint import Checkpoint

NAMES = ["G.pth", "D.pth"]


def write(folder, number, names=NAMES):
    for name in names:
        torch.save(number, folder / name)
    np.savetxt(folder / "iter.txt", [number], fmt="%d")


def read(folder):
    numbers = {path.name: torch.load(path) for path in folder.glob("*.pth")}
    return numbers | {path.name: int(path.read_text()) for path in folder.glob("*.txt")}


def is_killed_at(line, save):
    """Runs `save` in a child, which gets SIGKILL before the given line, counting those of the module that run."""
    if not (child := os.fork()):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename != module.__file__:
                return None
            if event == "line" and next(lines) == line:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        try:
            sys.settrace(trace)
            save()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("sets_aside", [False, True])
def test_a_kill_at_any_line_leaves_a_matching_set(tmp_path, sets_aside, stride):
    old, new = (dict.fromkeys([*NAMES, "iter.txt"], number) for number in (1, 2))
    old |= {"7_G.pth": 1} if sets_aside else {}
    outcomes = set()
    for line in itertools.count(0, stride(3)):
        (folder := tmp_path / str(line)).mkdir()
        write(folder, 1, [name for name in old if name != "iter.txt"])
        checkpoint = Checkpoint(folder)

        def save(checkpoint=checkpoint):
            if sets_aside:
                checkpoint.set_aside(list(old), "earlier_1")
            write(checkpoint.folder, 2)

        was_killed = is_killed_at(line, lambda checkpoint=checkpoint: checkpoint.save(save))
        read(folder)  # No file is ever cut short.
        resumed = Checkpoint(folder)
        assert read(folder) in (old, new)
        assert read(folder / "earlier_1") == (old if sets_aside and read(folder) == new else {})
        outcomes.add(read(folder)["G.pth"])
        resumed.save(write, folder, 3)
        assert not list(folder.glob(".*"))
        if not was_killed:
            break
    assert outcomes == {1, 2}
