"""A stand-in for a GPU: it makes `device="cuda"` work in torch's CPU build.

    python -m tests.standin -m pytest -m gpu        # any Python command, and the processes that it starts
    python -m tests.standin --cpu -m pytest tests/step   # CPU tensors, but backward on the device thread

To torch its tensors are plain CUDA tensors. So backward runs on autograd's device thread, and CUDA's autocast,
GradScaler and foreach defaults apply. Its allocator can be capped, and with `stats.caching` it fragments as CUDA's
does. It counts waits for the device, and `stats.picoseconds` is a clock on paper.

It is not a GPU. Memory and kernels are the CPU's, and its real timings mean nothing. It has no cuDNN, NCCL, CUDA
graphs, sparse tensors or asynchrony. Collectives on its tensors go through gloo.
"""

import os

VARIABLE = "SAFETRAIN_STANDIN"


def is_installed():
    """Whether backward runs on the stand-in's thread, be it for "cuda" or for CPU tensors."""
    return VARIABLE in os.environ


def is_active():
    """Whether "cuda" in this process is the stand-in."""
    return os.environ.get(VARIABLE) == "cuda"
