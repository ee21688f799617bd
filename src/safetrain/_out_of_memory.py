"""What counts as running out of memory. Nothing here imports torch."""

from __future__ import annotations

DEVICE_OUT_OF_MEMORY = (
    *(f"{backend} out of memory" for backend in ("CUDA", "HIP", "XPU", "MTIA", "MPS backend")),
    *(
        f"{api}: out of memory"
        for api in ("CUDA error", "CUDA driver error", "HIP error", "HIP driver error")
    ),
    *(
        f"{library}_STATUS_ALLOC_FAILED"
        for library in ("CUBLAS", "CUDNN", "CUSOLVER", "CUSPARSE", "HIPBLAS", "HIPSOLVER", "HIPSPARSE")
    ),
    "cuda runtime error (2) : out of memory",
    "Triton Error [CUDA]: out of memory",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CURAND_STATUS_ALLOCATION_FAILED",
    "HIPRAND_STATUS_ALLOCATION_FAILED",
    "CUFFT_ALLOC_FAILED",
    "HIPFFT_ALLOC_FAILED",
    "miopenStatusAllocFailed",
    "OUT_OF_DEVICE_MEMORY",  # SYCL and Level Zero, under XPU
    "Invalid buffer size: ",  # MPS: one tensor over the largest buffer
)
HOST_OUT_OF_MEMORY = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "bad allocation",  # std::bad_alloc on Windows
    "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    "OUT_OF_HOST_MEMORY",
)

# cuDNN catches the allocator's error, tries its other algorithms, and ends with one of these. It also does so for a
# convolution that it can't compute at all, so the words alone prove nothing.
NO_ALGORITHM = ("was unable to find an engine", "Unable to find a valid cuDNN algorithm")
# A library that can't make its handle on a full card says one of these, and so does one that is broken.
_NO_HANDLE = ("CUBLAS_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_INTERNAL_ERROR")

# These kill the device's context. Whatever else the message says, a retry can only fail again.
BAD_ACCESS = (
    "an illegal memory access was encountered",
    "an illegal instruction was encountered",
    "unspecified launch failure",
    "error: misaligned address",
)
DEVICE_ASSERT = "device-side assert triggered"
_FATAL = (*BAD_ACCESS, DEVICE_ASSERT, "illegal memory access", "uncorrectable ECC error")


def is_fatal(error: BaseException) -> bool:
    return any(phrase in str(error) for phrase in _FATAL)


def may_be_a_full_card(error: BaseException) -> bool:
    """Whether the words fit a full card as well as another fault. Only the card's state can tell them apart."""
    return not is_fatal(error) and any(phrase in str(error) for phrase in NO_ALGORITHM + _NO_HANDLE)


def is_out_of_memory(error: BaseException, *, refused: bool = False) -> bool:
    """Whether a smaller attempt might succeed. `refused` says that the allocator has just turned a request down."""
    if isinstance(error, MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error)
    if is_fatal(error):
        return False
    named = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return named or any(
        phrase in message for phrase in DEVICE_OUT_OF_MEMORY + HOST_OUT_OF_MEMORY + NO_ALGORITHM * refused
    )
