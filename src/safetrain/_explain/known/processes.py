"""Errors from memory, DataLoader workers and distributed ranks."""

from safetrain._explain.known.entry import Depth, Known
from safetrain._shortage import DEVICE_SHORTAGE, HOST_SHORTAGE

_LESS_MEMORY = (
    "If it fails in the first steps, lower the batch or the resolution, or checkpoint activations. If it "
    "fails later, something keeps graphs: store `loss.item()` rather than `loss`, drop `retain_graph=True`, "
    "and validate under `torch.no_grad()`."
)
_OOM_GUARD = (
    "`@safetrain.oom_guard(G, D)` on the training step recomputes activations or splits the batch, and "
    "goes on. `safetrain check train.py` finds graphs that are kept."
)

ROWS = (
    Known(
        "device-memory",
        "CUDA out of memory",
        (*DEVICE_SHORTAGE, "torch.OutOfMemoryError", "torch.cuda.OutOfMemoryError"),
        cause="The device has no room for the next tensor. The line that failed is only the last straw.",
        fix=f"{_LESS_MEMORY} `nvidia-smi` shows whether another process holds the memory.",
        prevent=_OOM_GUARD,
    ),
    Known(
        "host-memory",
        "DefaultCPUAllocator: can't allocate memory",
        (*HOST_SHORTAGE, "[Errno 12] Cannot allocate memory", "The paging file is too small"),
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
