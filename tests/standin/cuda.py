"""The Python half of the stand-in: what `torch.cuda` would get from a CUDA build."""

from tests.standin.native import library, stats  # isort: skip

import contextlib
import ctypes
from types import SimpleNamespace

import torch

TOTAL = 16 * 2**30
CARD = SimpleNamespace(
    name="Stand-in", major=8, minor=6, total_memory=TOTAL, multi_processor_count=1, is_integrated=False
)
CARD.gcnArchName = CARD.name  # Inductor takes a build without a CUDA version for ROCm
WAIT_MODES = ("default", "warn", "error")


class Stream(torch.Stream):
    """Every kernel has finished when its call returns, so there is one stream, with nothing to wait for."""

    def __new__(cls, *_, **__):
        cuda = int(torch._C._autograd.DeviceType.CUDA)
        return super().__new__(cls, stream_id=0, device_index=_current_device(), device_type=cuda)


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


def _current_device():
    return library.standin_device(-1)


def _exchange_device(index):
    before = _current_device()
    library.standin_device(index)
    return before


def _get_rng_state(device="cuda"):
    state = torch.get_rng_state()
    library.standin_rng(ctypes.c_void_p(state.data_ptr()), False)
    return state


def _set_rng_state(state, device="cuda"):
    library.standin_rng(ctypes.c_void_p(state.data_ptr()), True)


def _manual_seed(seed):
    _set_rng_state(torch.Generator().manual_seed(int(seed) + 1).get_state())  # not the host's sequence


def _set_sync_debug_mode(mode):
    stats.wait_mode = WAIT_MODES.index(mode) if isinstance(mode, str) else mode


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    """For `deepcopy`. A CPU build can't make a CUDA storage directly."""
    return _bytes_of(storage).clone().untyped_storage() if storage.is_cuda else original(storage)


def _move_storage(storage, *, device, non_blocking=False, original=torch.UntypedStorage.to):
    """For `torch.load`."""
    if torch.device(device).type != "cuda":
        return original(storage, device=device, non_blocking=non_blocking)
    return _bytes_of(storage).to(device).untyped_storage()


def _resize_storage(storage, size, original=torch.UntypedStorage.resize_):
    """FSDP2 gathers and frees weights this way."""
    if not storage.is_cuda:
        return original(storage, size)
    if not library.standin_resize(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size)):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes. GPU 0 is full.")
    return storage


def _scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(device) for part, device in zip(parts, devices, strict=False)]


def _gather(tensors, dim, device):
    return torch.cat([tensor.to("cpu" if device == -1 else device) for tensor in tensors], dim)


def _broadcast(tensors, devices, _buffer_size):
    return [[tensor.to(device).detach() for tensor in tensors] for device in devices]


def _legacy_type(dtype):
    """`torch.cuda.FloatTensor(2, 3)` and its kin, with which vid2vid makes empty tensors on the current device."""
    return lambda *size: torch.empty(*size, dtype=dtype, device=torch.device("cuda", _current_device()))


def install():
    library.standin_install()
    stats.cap = TOTAL
    torch.UntypedStorage.clone = _clone_storage
    torch.UntypedStorage.to = _move_storage
    torch.UntypedStorage.resize_ = _resize_storage
    vars(torch._C).update(
        _scatter=_scatter, _gather=_gather, _broadcast_coalesced=_broadcast
    )  # DataParallel's
    torch.nn.parallel._functions._get_stream = lambda device: (
        Stream()
    )  # It scatters a batch on a second stream.
    vars(torch.cuda).update(
        FloatTensor=_legacy_type(torch.float32),
        ByteTensor=_legacy_type(torch.uint8),
        # Devices. torch.compile wants a function of its own under each name.
        _lazy_init=lambda: None,
        _initialized=True,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: library.standin_devices(),
        current_device=_current_device,
        set_device=lambda device: _exchange_device(torch.cuda._get_device_index(device, optional=True)),
        get_device_properties=lambda device=None: CARD,
        # Streams
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: Stream(),
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: Stream().synchronize(),
        set_sync_debug_mode=_set_sync_debug_mode,
        # Random numbers
        manual_seed=_manual_seed,
        manual_seed_all=lambda seed: _manual_seed(seed),
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        get_rng_state_all=lambda: [_get_rng_state()],
        set_rng_state_all=lambda states: _set_rng_state(states[0]),
        # Memory
        empty_cache=lambda: library.standin_empty_cache(),
        mem_get_info=lambda device=None: (TOTAL - library.standin_reserved(), TOTAL),
        memory_stats=lambda device=None: {
            "num_ooms": stats.refusals,
            "num_alloc_retries": library.standin_flushes(),
        },
        memory_allocated=lambda device=None: stats.used,
        memory_reserved=lambda device=None: library.standin_reserved(),
        max_memory_allocated=lambda device=None: stats.peak,
        max_memory_reserved=lambda device=None: stats.peak,
        reset_peak_memory_stats=lambda device=None: setattr(stats, "peak", stats.used),
        get_per_process_memory_fraction=lambda device=None: stats.cap / TOTAL,
        set_per_process_memory_fraction=lambda part, device=None: setattr(stats, "cap", int(part * TOTAL)),
    )
