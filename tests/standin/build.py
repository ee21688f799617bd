"""Compiles device.cpp against the installed torch, without importing it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def _torch_home():
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why the stand-in can't run here, or None."""
    if sys.platform != "linux":
        return "it needs Linux"
    if any((_torch_home() / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        return "this torch is a CUDA build, whose own CUDA can't be replaced"
    if shutil.which("g++") is None:
        return "g++ isn't installed"
    return None


def library():
    """The compiled file. It is kept in build/, and made again when the source or torch changes."""
    home = _torch_home()
    key = SOURCE.read_bytes() + SOURCE.with_name("cache.h").read_bytes()
    key += f"{home} {importlib.metadata.version('torch')}".encode()
    built = SOURCE.parents[2] / "build" / f"standin-{hashlib.sha256(key).hexdigest()[:12]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        unfinished = built.with_suffix(f".{os.getpid()}")  # another process may be building too
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include"]
        links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", SOURCE, "-o", unfinished, *flags, *links], check=True)
        unfinished.replace(built)
    return built
