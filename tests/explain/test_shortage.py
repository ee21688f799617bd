import pytest
import torch

from safetrain._out_of_memory import is_out_of_memory


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 10.75 GiB",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported."
        "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "CUDA driver error: out of memory",
        "cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "Triton Error [CUDA]: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "HIP out of memory. Tried to allocate 2.00 GiB",
        "HIP error: out of memory",
        "miopenStatusAllocFailed",
        "XPU out of memory. Tried to allocate 1.00 GiB",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
        "MPS backend out of memory (MPS allocated: 8.1 GB, other allocations: 1 GB, max allowed: 9.07 GB)",
        "Invalid buffer size: 12.00 GiB",
        "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you tried",
        "std::bad_alloc",
    ],
)
def test_each_backend_s_wording(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))


def test_real_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)
    assert is_out_of_memory(torch.OutOfMemoryError("worded in a new way"))
    assert is_out_of_memory(MemoryError())


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA out of memory, after CUDA error: device-side assert triggered"),
        torch.OutOfMemoryError("CUDA error: an illegal memory access was encountered"),
        torch.OutOfMemoryError("CUDA error: unspecified launch failure"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed"),
        RuntimeError("DataLoader worker is killed by signal: Bus error. It is out of shared memory."),
        KeyboardInterrupt(),
    ],
)
def test_what_a_retry_cannot_cure(error):
    assert not is_out_of_memory(error)
