"""Each case has a process of its own, since it is about the shape of a fresh heap."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys
from safetrain._host import keep_heap

class Optimizer: ...

sbrk = ctypes.CDLL(None).sbrk
sbrk.restype = ctypes.c_void_p
owner, start = Optimizer(), sbrk(0)
for _ in range(10):
    activations = [bytearray(2**20) for _ in range(40)]
    if sys.argv[1] != "plain":
        keep_heap(owner)
    del activations
if sys.argv[1] == "released":
    del owner
print((sbrk(0) - start) // 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
@pytest.mark.parametrize(("case", "least", "most"), [("plain", 0, 5), ("kept", 39, 45), ("released", 0, 5)])
def test_the_heap_stays_for_as_long_as_its_owner(case, least, most):
    done = subprocess.run([sys.executable, "-c", PROGRAM, case], capture_output=True, text=True, check=True)
    assert least <= int(done.stdout) <= most
