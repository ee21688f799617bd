"""Loads device.cpp. torch looks for its CUDA hooks only once, so this must come before torch is imported."""

import ctypes
import sys

from tests.standin import build

assert "torch" not in sys.modules, "Start Python through `python -m tests.standin`."


class Stats(ctypes.Structure):
    """The struct of the same name in device.cpp, which explains the fields."""

    FIELDS = ("used", "peak", "cap", "fail_in", "allocations", "refusals", "launches", "waits", "wait_mode")
    FIELDS += ("picoseconds", "crossed", "caching")
    _fields_ = tuple((name, ctypes.c_int64) for name in FIELDS)


library = ctypes.CDLL(str(build.library()), ctypes.RTLD_GLOBAL)
library.standin_stats.restype = ctypes.POINTER(Stats)
library.standin_reserved.restype = library.standin_flushes.restype = ctypes.c_int64
stats = library.standin_stats().contents
