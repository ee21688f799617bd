"""Errors from devices, drivers and compiled code."""

from safetrain._explain.known.entry import Depth, Known
from safetrain._shortage import BAD_ACCESS

ROWS = (
    Known(
        "device-mismatch",
        "Expected all tensors to be on the same device",
        (
            "Expected all tensors to be on the same device",
            "All input tensors must be on the same device",
            "Tensors of the same index must be on the same device",
            "is not on the expected device",
            "arguments are located on different GPUs",
            "to have the same device as tensor for argument",
            "module must have its parameters and buffers on device",
            "indices should be either on cpu or on the same device",
            "Expected object of backend CUDA but got backend CPU",
            "Expected object of backend CPU but got backend CUDA",
            "Expected object of device type cuda but got device type cpu",
            "Expected object of device type cpu but got device type cuda",
            "Expected a Tensor of type torch.cuda.FloatTensor but found a type torch.FloatTensor",
            "Expected a Tensor of type torch.FloatTensor but found a type torch.cuda.FloatTensor",
            "Expected object of type torch.cuda.FloatTensor but found type torch.FloatTensor",
            "Expected object of type torch.FloatTensor but found type torch.cuda.FloatTensor",
            "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor)",
            "Input type (torch.cuda.HalfTensor) and weight type (torch.FloatTensor)",
            "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor)",
            "Input type (MPSFloatType) and weight type (torch.FloatTensor)",
        ),
        cause="One operand is on another device. At a concat, it is usually labels or noise made on the CPU. "
        "In a layer, that layer sits in a plain list or dict, which `.to()` doesn't see. In "
        "`optimizer.step()`, the optimizer's state was loaded before the model moved.",
        fix="Create tensors with `device=x.device`. Keep layers in `nn.ModuleList` or `nn.ModuleDict`. Move "
        "the model first, then build the optimizer, then load its state.",
        prevent="`safetrain.check_devices(model, optimizer, batch)` and `safetrain.cat` name the stray "
        "tensor; `with safetrain.device_guard():` checks every call.",
    ),
    Known(
        "concat-shapes",
        "Sizes of tensors must match except in dimension 1",
        ("Sizes of tensors must match except in dimension", "Tensors must have same number of dimensions"),
        cause="The operands of a concat differ in shape. The usual causes are a short last batch beside "
        "noise or labels of a fixed size, and a skip connection on a side that doesn't halve evenly.",
        fix="Size noise and labels by `len(real)`, and crop or pad pictures to a multiple of the network's "
        "total stride.",
        prevent="`safetrain.cat` lists every operand's shape and marks the odd one.",
    ),
    Known(
        "illegal-access",
        "CUDA error: an illegal memory access was encountered",
        BAD_ACCESS,
        cause="A kernel touched memory that it doesn't own, and the cause can't be told from the log. CUDA "
        "reports errors late, so the line in the traceback, often a concat or a copy, is probably innocent. "
        "Candidates: a compiled extension given a tensor on another GPU or of an unexpected shape, an index "
        "out of range, a tensor of over 2**31 elements, broken copies between GPUs, and failing hardware.",
        fix="Run `safetrain check --sync train.py` to find the true line, and `safetrain doctor` to test "
        "copies between GPUs. Try one GPU, with `CUDA_VISIBLE_DEVICES=0`. Restart the process: the context "
        "is dead.",
        prevent="`safetrain.cat`, `safetrain.device_guard()` and `safetrain.range_guard()` each rule out "
        "one cause, and no more.",
        certain=False,
        lasting=True,
    ),
    Known(
        "no-kernel-image",
        "No kernel image is available for execution on the device",
        ("no kernel image is available", "invalid device function", "hipErrorNoBinaryForGpu"),
        cause="Some compiled code wasn't built for this GPU. If torch's own operations work, it is an "
        "extension, such as FlowNet2's correlation layer, whose `setup.py` lists older architectures.",
        fix="Rebuild the extension with this GPU in `TORCH_CUDA_ARCH_LIST`, after deleting its `build` "
        "folder and any `-gencode` flags in its `setup.py`. If torch itself lacks the GPU, install a build "
        "that has it.",
        prevent="`safetrain doctor` names the file, and prints the list to rebuild with.",
        lasting=True,
    ),
    Known(
        "torch-architecture",
        "GPU with CUDA capability sm_120 is not compatible with the current PyTorch installation",
        ("is not compatible with the current PyTorch installation", "PyTorch no longer supports this GPU"),
        cause="This build of torch has no code for this GPU.",
        fix="Install a build of torch whose `torch.cuda.get_arch_list()` covers the GPU.",
        prevent="`safetrain doctor` compares the two.",
        lasting=True,
    ),
    Known(
        "old-driver",
        "The NVIDIA driver on your system is too old",
        (
            "NVIDIA driver on your system is too old",
            "driver version is insufficient for CUDA runtime version",
            "PTX was compiled with an unsupported toolchain",
        ),
        cause="The driver is older than the CUDA toolkit that torch or an extension was built with.",
        fix="Update the driver, or use builds for a CUDA version no newer than `nvidia-smi` shows.",
        lasting=True,
    ),
    Known(
        "no-cuda",
        "Torch not compiled with CUDA enabled",
        (
            "Torch not compiled with CUDA enabled",
            "Found no NVIDIA driver on your system",
            "No CUDA GPUs are available",
            "Attempting to deserialize object on a CUDA device",
            "invalid device ordinal",
        ),
        cause="The program asks for a GPU that this process can't see: torch is a CPU build, there is no "
        "driver, or the GPU's number is too high. `CUDA_VISIBLE_DEVICES` renumbers GPUs from 0.",
        fix="Install a CUDA build of torch, or choose a device that exists. Load checkpoints with "
        "`map_location='cpu'`.",
        prevent="`safetrain doctor` shows the build and the GPUs that it sees.",
    ),
    Known(
        "library-failure",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        (
            *(
                f"{library}_STATUS_{status}"
                for library in ("CUDNN", "CUBLAS")
                for status in ("EXECUTION_FAILED", "INTERNAL_ERROR", "MAPPING_ERROR", "NOT_INITIALIZED")
            ),
            "CUDNN_STATUS_NOT_SUPPORTED",
            "Unable to find a valid cuDNN algorithm",
            "unable to find an engine to execute this computation",
        ),
        cause="cuDNN or cuBLAS failed, and the cause can't be told from this message. It is often only the "
        "first call after an earlier kernel died on a bad label. Other candidates are a nearly full GPU, and "
        "a build that doesn't suit the GPU or the driver.",
        fix="Run `safetrain check --sync train.py`, then `safetrain doctor`, then try half the batch.",
        depth=Depth.AFTERMATH,
        certain=False,
    ),
)
