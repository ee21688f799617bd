"""Runs Python on the stand-in. Where that can't be built it says why, which is a failure only if CI is set."""

import os
import sys
from pathlib import Path

from tests.standin import VARIABLE, build


def environment(mode="cuda"):
    """The variables under which every Python process starts with the stand-in installed."""
    here = Path(__file__).resolve().parent
    paths = [here / "startup", here.parents[1], os.environ.get("PYTHONPATH")]
    return {**os.environ, VARIABLE: mode, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def main(arguments):
    if (obstacle := build.obstacle()) is not None:
        if os.environ.get("CI"):
            sys.exit(f"CI must run the GPU stand-in, but {obstacle}.")
        print(f"Skipped on the GPU stand-in, because {obstacle}: python {' '.join(arguments)}")
        return
    build.library()
    mode, arguments = ("cpu", arguments[1:]) if arguments[:1] == ["--cpu"] else ("cuda", arguments)
    os.execve(sys.executable, [sys.executable, *arguments], environment(mode))


if __name__ == "__main__":
    main(sys.argv[1:])
