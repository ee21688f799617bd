"""What counts as running out of memory. Nothing here imports torch."""

from __future__ import annotations

import re

OUT_OF_MEMORY = re.compile(
    r"(?:CUDA|HIP|XPU|MTIA|MPS backend) out of memory"
    r"|(?:CUDA|HIP)(?: driver)? error: out of memory"
    r"|(?:CUBLAS|HIPBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_(?:DEVICE|HOST)_ALLOCATION_FAILED|miopenStatusAllocFailed"
    r"|OUT_OF_(?:DEVICE|HOST)_MEMORY|Invalid buffer size: "
    r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc|bad allocation"
)

# These kill the device's context. Whatever else the message says, a retry can only fail again.
_FATAL = re.compile(r"illegal memory access|device-side assert triggered|illegal instruction|launch failure")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller attempt might succeed."""
    if isinstance(error, MemoryError):
        return True
    if not isinstance(error, RuntimeError) or _FATAL.search(str(error)):
        return False
    named = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return named or OUT_OF_MEMORY.search(str(error)) is not None
