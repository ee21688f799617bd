"""The table of known errors. It feeds `explain`, the notes on exceptions and docs/troubleshooting.md."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from safetrain._out_of_memory import BAD_ACCESS, DEVICE_ASSERT, DEVICE_OUT_OF_MEMORY, HOST_OUT_OF_MEMORY


class Depth(IntEnum):
    """How near a message is to what went wrong. A nearer one wins, wherever it stands in a log."""

    CAUSE = 0
    SYMPTOM = 1
    AFTERMATH = 2


@dataclass(frozen=True)
class Known:
    """An error, and what to tell whoever meets it.

    `phrases` are compared by their letters alone, so numbers, punctuation, case and line breaks in a log
    don't matter. `pattern` is a regular expression, for a message too short to be known by its letters.
    A `lasting` error leaves the process broken, so it explains what follows even if it was caught.
    The texts must not quote any row's phrases: they end up in logs, as notes on exceptions.
    """

    id: str
    symptom: str
    phrases: tuple[str, ...]
    cause: str
    fix: str
    prevent: str = ""
    depth: Depth = Depth.CAUSE
    certain: bool = True
    pattern: str = ""
    lasting: bool = False


_GRAPHS = (
    Known(
        "freed-graph",
        "Trying to backward through the graph a second time",
        ("backward through the graph a second time", "backward through the graph second time"),
        cause="Two losses share part of a graph, and the first `backward()` freed it. Usually the "
        "discriminator's loss was built on an undetached fake, one generator feeds another, or a tensor is "
        "carried over from the last iteration.",
        fix="Detach what the first loss shouldn't train (`D(fake.detach())`) and whatever is carried between "
        "iterations. If both losses should train the shared part, add them and call `backward()` once. "
        "`retain_graph=True` only hides the fault: it keeps the activations, and lets one loss leak into the "
        "other's network.",
        prevent="`safetrain.gan_step(D=(loss_d, opt_d), G=(loss_g, opt_g))` keeps a graph just as long as "
        "it is needed.",
    ),
    Known(
        "freed-index-graph",
        "ntensor >= 3 ASSERT FAILED",
        ("ntensor >= 3 ASSERT FAILED", "ntensor >= 3 INTERNAL ASSERT FAILED", "N <= iter.ntensors()"),
        cause="On torch 1.1 and its neighbours, this is how a second backward pass through a freed graph "
        "fails when the graph holds advanced indexing (`x[indices]`). A missing `detach` reproduces it; the "
        "assertion may have other causes.",
        fix="Detach the tensor that both losses share, or that is carried between iterations. A current "
        "torch names the fault properly.",
        prevent="`safetrain.gan_step` needs no `detach`.",
        certain=False,
    ),
    Known(
        "stale-graph",
        "One of the variables needed for gradient computation has been modified by an inplace operation",
        ("modified by an inplace operation",),
        cause="A tensor changed between the forward pass and its backward pass. If the message gives the "
        "shape of a weight, an optimizer stepped in between: typically the discriminator's, before the "
        "generator's `backward()`. Before torch 1.5 such a loop ran, with wrong gradients. If it gives the "
        "shape of an activation, an in-place operation (`+=`, `inplace=True`) overwrote it.",
        fix="For a weight, run the discriminator on the fake again after it has stepped. Don't just move "
        "both `step()` calls to the end: the generator's loss then leaks into the discriminator's update. "
        "For an activation, write the operation out of place; "
        "`torch.autograd.set_detect_anomaly(True)` shows which.",
        prevent="`safetrain.gan_step` differentiates every loss before any optimizer steps, and "
        "`safetrain check train.py` names the step that came between.",
    ),
    Known(
        "no-graph",
        "Element 0 of tensors does not require grad and does not have a grad_fn",
        ("does not require grad and does not have a grad_fn", "differentiated Tensors does not require grad"),
        cause="What is differentiated has no graph. It was computed under `no_grad`, from detached tensors, "
        "through `.item()` or NumPy, or by a network that is still frozen.",
        fix="Remove the `detach` or `no_grad` on the way to the loss, or unfreeze the network. A gradient "
        "penalty needs `requires_grad_()` on its input and `create_graph=True`. Don't call "
        "`requires_grad_()` on the loss: that runs, and trains nothing.",
        prevent="`safetrain.gan_step` needs no freezing, and names the loss that has no graph.",
    ),
    Known(
        "not-scalar",
        "Grad can be implicitly created only for scalar outputs",
        ("implicitly created only for scalar outputs",),
        cause="The loss has several elements: `reduction='none'`, or one value for each GPU from "
        "`DataParallel`.",
        fix="Call `loss.mean().backward()`.",
        prevent="`safetrain.gan_step` names the loss and its shape.",
    ),
    Known(
        "donated-buffer",
        "This backward function was compiled with non-empty donated buffers",
        ("compiled with non-empty donated buffers",),
        cause="A compiled module's backward pass was built to run once, and is now asked to keep its graph.",
        fix="Set `torch._functorch.config.donated_buffer = False` before the first forward pass.",
    ),
    Known(
        "rnn-eval",
        "cudnn RNN backward can only be called in training mode",
        (
            "RNN backward can only be called in training mode",
            "backward_input can only be called in training mode",
            "backward_weight can only be called in training mode",
        ),
        cause="An RNN ran its forward pass in eval mode, and a gradient now has to pass through it. The "
        "mode at forward time counts, so calling `train()` before `backward()` is too late. A frozen RNN "
        "fails too; a CPU never does.",
        fix="Call `rnn.train()` before the forward pass. With `rnn.dropout = 0` that gives the numbers of "
        "eval mode.",
        prevent="`with safetrain.mode_guard(model):` makes an RNN in eval mode differentiable, and "
        "`safetrain.evaluating(model)` restores the mode after sampling.",
    ),
    Known(
        "scaler-order",
        "unscale_() has already been called on this optimizer since the last update()",
        (
            "has already been called on this optimizer since the last update",
            "step() has already been called since the last update",
            "unscale_() is being called after step",
        ),
        cause="An iteration left the `GradScaler` half way: it skipped `scaler.update()`, often by a "
        "`continue` after a NaN, or it steps one optimizer twice.",
        fix="Call `scaler.update()` once after each round of `scaler.step()` calls, also when you skip one.",
        prevent="`safetrain.gan_step(..., scaler=scaler)` skips a step and keeps the scaler in order.",
    ),
    Known(
        "scaler-no-gradients",
        "No inf checks were recorded for this optimizer",
        ("No inf checks were recorded",),
        cause="The optimizer has no gradients. The loss doesn't reach its parameters, they are frozen or "
        "were replaced, or `zero_grad()` came after `backward()`.",
        fix="Build the optimizer from the parameters that the forward pass uses, and step it only after a "
        "`backward()` that reaches them.",
        prevent="`safetrain.check_devices(model, optimizer)` finds replaced parameters.",
    ),
    Known(
        "lightning-optimizers",
        "Training with multiple optimizers is only supported with manual optimization",
        (
            "multiple optimizers is only supported with manual optimization",
            "Automatic gradient clipping is not supported for manual optimization",
            "Automatic gradient accumulation is not supported for manual optimization",
        ),
        cause="Lightning steps only one optimizer by itself. With two, the loop is manual, and the Trainer's "
        "`gradient_clip_val` and `accumulate_grad_batches` no longer apply.",
        fix="Set `self.automatic_optimization = False`, remove those Trainer arguments, and clip and "
        "accumulate in `training_step`.",
        prevent="The callback `safetrain.lightning.GANStep(G=0, D=1, clip_norm=1.0, accumulate=4)` does all "
        "of it.",
    ),
)


_RANGE_GUARD = "`with safetrain.range_guard():` stops at the call, and names the values."

_VALUES = (
    Known(
        "index-range",
        "Assertion `indexValue >= 0 && indexValue < tensor.sizes[dim]` failed",
        (
            "indexValue >= 0 && indexValue <",
            "idx_dim >= 0 && idx_dim < index_size",
            "ind >= 0 && ind < ind_dim_size",
            "srcIndex < srcSelectDimSize",
            "dstIndex < dstAddDimSize",
            "index >= -sizes[i] && index < sizes[i]",
            "-sizes[i] <= index && index < sizes[i]",
            "index 0 is out of bounds for dimension",
            "index out of range in self",
            "Invalid index in scatter",
            "Invalid index in gather",
            "Class values must be smaller than num_classes",
            "Class values must be non-negative",
        ),
        cause="A label or index is outside the table that it selects from, in a scatter, gather, one-hot or "
        "embedding. With label maps, the usual causes are RGB or grey values (0 to 255) read as class "
        "numbers, a resize that interpolates, and too low a number of classes. On a GPU this kills the "
        "context, so any CUDA, cuBLAS or cuDNN error after it is only a consequence.",
        fix="Print `labels.min(), labels.max()`: they must lie from 0 to the number of classes less one. "
        "Store one class number a pixel, and resize by nearest neighbour. If vid2vid's or pix2pixHD's inputs "
        "are pictures, pass `--label_nc 0`.",
        prevent=f"{_RANGE_GUARD} `safetrain.check_labels(labels, num_classes)` checks one tensor.",
    ),
    Known(
        "class-range",
        "Assertion `t >= 0 && t < n_classes` failed",
        ("t >= 0 && t < n_classes", "cur_target >= 0 && cur_target < n_classes", "Target 0 is out of bounds"),
        cause="A class loss got a target that is negative, or not below the number of scores. Often the "
        "classes count from 1, or 255 marks unlabelled pixels.",
        fix="Number the classes from 0, give the last layer one output for each, and pass "
        "`ignore_index=255` for unlabelled pixels.",
        prevent=_RANGE_GUARD,
    ),
    Known(
        "probability-range",
        "Assertion `input_val >= zero && input_val <= one` failed",
        (
            "input_val >= zero && input_val <= one",
            "target_val >= zero && target_val <= one",
            "input >= 0. && input <= 1.",
            "all elements of input should be between 0 and 1",
            "all elements of target should be between 0 and 1",
            "input value should be between 0~1",
        ),
        cause="`BCELoss` got a value that isn't a probability: raw scores without a sigmoid, a target "
        "outside 0 to 1, or NaN from a network that has diverged.",
        fix="Use `BCEWithLogitsLoss` on raw scores. If it fails only after many steps, look for NaN.",
        prevent=_RANGE_GUARD,
    ),
    Known(
        "non-finite",
        "Function 'SomeBackward0' returned nan values in its 0th output",
        (
            "returned nan values in its",
            "is non-finite, so it cannot be clipped",
            "probability tensor contains either `inf`, `nan`",
        ),
        cause="A value or gradient became NaN or infinite. The log doesn't say why. Common sources are "
        "`log`, `sqrt` or a division at zero, float16 overflow, a bad sample, and too high a learning rate.",
        fix="Take losses from logits, add a small constant under `sqrt` and `log`, and resume from a "
        "checkpoint whose weights are finite.",
        prevent="`safetrain.gan_step` skips such a step, so the weights survive it.",
        certain=False,
    ),
    Known(
        "device-assert",
        "CUDA error: device-side assert triggered",
        (DEVICE_ASSERT,),
        cause="A kernel met a value out of range: a label, an index, or a probability for BCE. The line "
        "that says which is printed separately, and isn't in this text. CUDA reports errors late, so the "
        "traceback may point at an innocent line.",
        fix="Look further up for a line with `Assertion`, or run `safetrain check --sync train.py`. Restart "
        "the process: the context is dead.",
        prevent=_RANGE_GUARD,
        depth=Depth.SYMPTOM,
        certain=False,
        lasting=True,
    ),
)


_DEVICES = (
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


_LESS_MEMORY = (
    "If it fails in the first steps, lower the batch or the resolution, or checkpoint activations. If it "
    "fails later, something keeps graphs: store `loss.item()` rather than `loss`, drop `retain_graph=True`, "
    "and validate under `torch.no_grad()`."
)
_OOM_GUARD = (
    "`@safetrain.oom_guard(G, D)` on the training step recomputes activations or splits the batch, and "
    "goes on. `safetrain check train.py` finds graphs that are kept."
)

_PROCESSES = (
    Known(
        "device-memory",
        "CUDA out of memory",
        (*DEVICE_OUT_OF_MEMORY, "torch.OutOfMemoryError", "torch.cuda.OutOfMemoryError"),
        cause="The device has no room for the next tensor. The line that failed is only the last straw.",
        fix=f"{_LESS_MEMORY} `nvidia-smi` shows whether another process holds the memory.",
        prevent=_OOM_GUARD,
    ),
    Known(
        "host-memory",
        "DefaultCPUAllocator: can't allocate memory",
        (*HOST_OUT_OF_MEMORY, "[Errno 12] Cannot allocate memory", "The paging file is too small"),
        cause="The host has no room for the next allocation. If the size asked for is absurd, a shape is "
        "wrong, often by broadcasting.",
        fix=_LESS_MEMORY,
        prevent=_OOM_GUARD,
        pattern=r"MemoryError(?<!OutOfMemoryError)(?=:|\s*$)",
    ),
    Known(
        "worker-killed",
        "DataLoader worker is killed by signal: Killed",
        ("is killed by signal: Killed",),
        cause="Something outside Python ended a DataLoader worker. Nearly always it is the kernel or the "
        "job scheduler, because the host's memory ran out.",
        fix="Lower `num_workers` and `prefetch_factor`. Keep a dataset's index in NumPy arrays: each worker "
        "slowly copies Python lists and dicts. `dmesg` confirms the cause.",
        prevent="`safetrain doctor` shows the memory that the process may use.",
        certain=False,
        lasting=True,
    ),
    Known(
        "shared-memory",
        "DataLoader worker is killed by signal: Bus error",
        (
            "is killed by signal: Bus error",
            "Unexpected bus error encountered in worker",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
        ),
        cause="Workers hand over batches through `/dev/shm`, and it is full. Docker's default is 64 MB.",
        fix="Start the container with `--shm-size=8g` or `--ipc=host`, or set `num_workers=0`.",
        prevent="`safetrain doctor` shows the size of `/dev/shm`.",
        lasting=True,
    ),
    Known(
        "worker-files",
        "Received 0 items of ancdata",
        ("received 0 items of ancdata", "Too many open files"),
        cause="The process ran out of file descriptors. Each tensor from a DataLoader worker holds one for "
        "as long as it is kept.",
        fix="Keep `tensor.clone()` rather than a batch's own tensors, close files that the dataset opens, "
        "or raise `ulimit -n`.",
    ),
    Known(
        "worker-start",
        "An attempt has been made to start a new process before the current process has finished",
        ("start a new process before the current process has finished",),
        cause="Each worker imports the script again, and the script starts training when it is imported.",
        fix='Put the training under `if __name__ == "__main__":`.',
    ),
    Known(
        "worker-cuda",
        "Cannot re-initialize CUDA in forked subprocess",
        ("Cannot re-initialize CUDA in forked subprocess",),
        cause="A forked worker used the GPU, usually in the dataset's `__getitem__`.",
        fix="Return CPU tensors from the dataset, and move them in the training loop.",
    ),
    Known(
        "worker-exit",
        "DataLoader worker (pid(s) 1234) exited unexpectedly",
        (
            "DataLoader worker (pid(s) 0) exited unexpectedly",
            "DataLoader worker (pid 0) exited unexpectedly",
            "is killed by signal: Segmentation fault",
            "is killed by signal: Aborted",
            "is killed by signal: Terminated",
        ),
        cause="A DataLoader worker died, and this text doesn't say why. Candidates are the host's memory, a "
        "full `/dev/shm`, and a crash in an image or video decoder.",
        fix="Run once with `num_workers=0`, which shows the real error.",
        depth=Depth.SYMPTOM,
        certain=False,
    ),
    Known(
        "process-killed",
        "Killed",
        (
            "Signal 9 (SIGKILL) received",
            "terminated with signal SIGKILL",
            "oom-kill event",
            "OOMKilled",
            "Out of memory: Killed process",
        ),
        cause="The process was ended from outside, with no exception. Most often the host's or the "
        "container's memory ran out; a scheduler's time limit looks the same.",
        fix=f"`dmesg` or the scheduler's log confirms the cause. {_LESS_MEMORY}",
        prevent="On a CPU, `@safetrain.oom_guard(G, D)` acts before the kernel does.",
        depth=Depth.SYMPTOM,
        certain=False,
        pattern=r"Killed(?<![A-Za-z]Killed)(?<![A-Za-z:] Killed)(?=\s*$|\s+(?:python|torchrun))",
        lasting=True,
    ),
    Known(
        "ddp-unused",
        "Expected to have finished reduction in the prior iteration before starting a new one",
        (
            "Expected to have finished reduction in the prior iteration",
            "has parameters that were not used in producing the loss",
        ),
        cause="DDP waits for a gradient for every parameter that it wraps, and some got none. In a GAN, one "
        "wrapper usually holds both networks, while each backward pass trains only one.",
        fix="Wrap each network in its own `DistributedDataParallel`, or pass `find_unused_parameters=True` "
        "(in Lightning, `strategy='ddp_find_unused_parameters_true'`).",
        prevent="`safetrain.gan_step` and the callback `safetrain.lightning.GANStep` average the gradients "
        "themselves.",
    ),
    Known(
        "ddp-twice",
        "Expected to mark a variable ready only once",
        ("Expected to mark a variable ready only once", "has been marked as ready twice"),
        cause="A parameter got two gradients in one of DDP's iterations: from two `backward()` calls for one "
        "forward pass, from reentrant checkpointing, or from a use outside the wrapper's `forward`.",
        fix="Add the losses and call `backward()` once, and checkpoint with `use_reentrant=False`.",
        prevent="`safetrain.gan_step` averages the gradients once a phase.",
    ),
    Known(
        "ddp-models-differ",
        "DDP expects same model across all ranks",
        ("DDP expects same model across all ranks", "appears not to match sizes of the same param"),
        cause="The ranks built different models, or one rank died before it had built its own.",
        fix="Build the model from the same settings on every rank, and read each rank's log.",
        depth=Depth.SYMPTOM,
        certain=False,
    ),
    Known(
        "ddp-port",
        "The server socket has failed to listen: address already in use",
        ("server socket has failed to listen", "RuntimeError: Address already in use", "EADDRINUSE"),
        cause="Another job, or what is left of the last one, holds the port where the ranks meet.",
        fix="End that job, or choose another port: `torchrun --master-port 29501`.",
    ),
    Known(
        "ddp-no-group",
        "Default process group has not been initialized",
        ("Default process group has not been initialized", "environment variable RANK expected, but not set"),
        cause="Distributed code, such as DDP or `SyncBatchNorm`, ran in a process that belongs to no group.",
        fix="Start the script with `torchrun`, and call `torch.distributed.init_process_group()` first.",
    ),
    Known(
        "ddp-same-gpu",
        "Duplicate GPU detected",
        ("Duplicate GPU detected",),
        cause="Two ranks use one GPU.",
        fix="Call `torch.cuda.set_device(int(os.environ['LOCAL_RANK']))` first, and start no more ranks "
        "than there are GPUs.",
    ),
    Known(
        "ddp-timeout",
        "Watchdog caught collective operation timeout",
        (
            "Watchdog caught collective operation timeout",
            "Timed out waiting 0ms for recv operation",
            "Timed out waiting 0ms for send operation",
            "Detected mismatch between collectives on ranks",
        ),
        cause="The ranks stopped making the same collective calls, and this text doesn't say why. Usually "
        "one rank skipped a batch (after a NaN, or short of memory), had fewer batches, or spent a long time "
        "validating or saving alone.",
        fix="Make every rank skip or none: reduce a flag first. Give all ranks the same number of batches. "
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL` shows where they part.",
        prevent="With `safetrain.gan_step` and `safetrain.oom_guard`, ranks skip and give up together.",
        depth=Depth.SYMPTOM,
        certain=False,
    ),
    Known(
        "ddp-other-rank",
        "ChildFailedError, or connection closed by peer",
        (
            "ChildFailedError",
            "ProcessExitedException",
            "Connection closed by peer",
            "ncclRemoteError",
            "ncclSystemError",
            "ncclInternalError",
            "ncclUnhandledCudaError",
        ),
        cause="A rank failed, or the link to it did. This is only the report of the launcher or of another "
        "rank.",
        fix="Find the first traceback, in the log of the rank that failed first; `torchrun --tee 3` labels "
        "each rank's lines. If there is none, run again with `NCCL_DEBUG=INFO`.",
        depth=Depth.AFTERMATH,
        certain=False,
    ),
)

SECTIONS = {
    "Graphs and gradients": _GRAPHS,
    "Labels and values": _VALUES,
    "Devices and builds": _DEVICES,
    "Memory, workers and ranks": _PROCESSES,
}
KNOWN = tuple(row for rows in SECTIONS.values() for row in rows)
