import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain._memory import limit
from safetrain._text import parse_size
from safetrain._torch.modes import current_mode
from tests.gpu.tools import limit_for

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("11GiB", 11 * GIB),
        (" 1.5 gib ", 3 * GIB // 2),
        ("500MB", 500 * 10**6),
        ("8G", 8 * GIB),
        ("512Mi", 512 * MIB),
        ("4096", 4096),
        ("4096 B", 4096),
        (4096, 4096),
        (8e9, 8 * 10**9),
    ],
)
def test_sizes(value, size):
    assert parse_size(value) == size


@pytest.mark.parametrize(
    "value",
    [
        "",
        "GiB",
        "-1GiB",
        "0GB",
        "1,5GB",
        "11 gigs",
        "80%",
        "11",
        11,
        0.8,
        -5,
        True,
        None,
        float("nan"),
        1e999,
    ],
)
def test_nonsense_sizes(value):
    with pytest.raises(safetrain.UsageError, match="11GiB"):
        parse_size(value)


@pytest.fixture
def memory(monkeypatch):
    """Stands tensor memory in for resident memory, on a host of `memory.total` bytes."""
    with Allocations() as memory:
        memory.total = 64 * GIB
        monkeypatch.setattr(limit, "resident", lambda: memory.live)
        monkeypatch.setattr(limit, "host_room", lambda: memory.total - memory.live)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        yield memory


def limited(size):
    """The limit alone, with nothing that may be moved."""
    return safetrain.oom_guard(memory_limit=size, rungs=[])


def network(depth=6):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Conv2d(4, 4, 1), nn.Tanh())))


def images(mebibytes=1):
    return torch.ones(mebibytes, 4, 256, 256)


def test_a_forward_pass_is_stopped_before_the_limit(memory):
    model, x = network(20), images()
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"of the 10\.0 MiB"),
        limited(10 * MIB),
    ):
        model(x)
    assert memory.peak <= 10 * MIB
    with limited(30 * MIB):
        model(x).mean().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "expand",
    [
        nn.Conv2d(4, 128, 1),
        nn.ConvTranspose2d(4, 4, 8, 8),
        nn.Upsample(scale_factor=8),
        nn.Linear(256, 8192),
        lambda x: x.flatten(0, 2) @ x.flatten(0, 2).repeat(16, 1).T,
        lambda x: torch.randn(64, *x.shape),
        lambda x: torch.cat([x + 1] * 32),
    ],
)
def test_one_huge_result_is_foreseen(memory, expand, mode):
    with pytest.raises(torch.OutOfMemoryError), limited(20 * MIB), mode():
        expand(images())
    assert memory.peak <= 20 * MIB


def test_indexing_a_large_data_set_is_no_alarm(memory):
    data = images(16)
    with limited(20 * MIB):
        assert data[torch.tensor([3])].sum() == 4 * 256 * 256


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
def test_a_backward_pass_is_stopped_before_the_limit(memory, backward):
    loss = network()(images()).mean()
    limit, memory.peak = memory.live + 2 * MIB, 0
    with pytest.raises(torch.OutOfMemoryError), limited(limit):
        backward(loss, retain_graph=True)
    assert memory.peak <= limit
    loss.backward()  # outside the block, nothing is refused


def test_steps_and_what_lies_between_them_are_never_stopped(memory, monkeypatch):
    layers = [nn.Linear(1024, 1024) for _ in range(2)]
    x = torch.ones(512, 1024)
    with limited(None), monkeypatch.context() as patch:
        sum(layer(x).sum() for layer in layers).backward()
        patch.setattr(limit, "resident", lambda: memory.total)
        patch.setattr(limit, "host_room", lambda: 0)
        for layer in layers:
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            torch.optim.Adam(layer.parameters()).step()
            torch.zeros(1024, 1024)
            with torch.no_grad():
                layer.weight.copy_(0.5 * layer.weight + 0.5 * layer.weight)
        with pytest.raises(torch.OutOfMemoryError):
            layers[0](x)


def test_autograd_still_notices_changes_in_place():
    with limited(None), pytest.raises(RuntimeError, match="inplace operation"):
        torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()


def test_the_watch_changes_no_number():
    def run(limit):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.LazyLinear(2))
        with limit:
            model(torch.randn(1, 4, 128, 128)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(run(limited(None)), run(torch.enable_grad()), rtol=0, atol=0)


def test_the_default_is_what_the_host_has_left(memory):
    model, x = network(20), images()
    memory.total = 16 * MIB
    with pytest.raises(torch.OutOfMemoryError), limited(None):
        model(x)
    with safetrain.oom_guard():
        model(x).mean().backward()
    assert memory.peak < memory.total


@pytest.fixture
def host(monkeypatch):
    """A host with `host.room` bytes free."""
    host = SimpleNamespace(room=64 * GIB)
    monkeypatch.setattr(limit, "resident", lambda: 0)
    monkeypatch.setattr(limit, "host_room", lambda: host.room)
    return host


def watching(calls, **options):
    step = safetrain.oom_guard(**options)(lambda: current_mode() is not None)
    return step, [step() for _ in range(calls)]


def test_near_a_limit_it_always_watches(host):
    assert all(watching(6, memory_limit=400 * MIB)[1])


@pytest.mark.parametrize("size", [None, 8 * GIB])
def test_far_from_a_limit_it_watches_now_and_then(host, size):
    assert sum(watching(250, memory_limit=size)[1][3:]) == 2


def test_it_watches_again_when_the_host_fills_up(host, monkeypatch):
    step, watched = watching(4)
    assert not watched[-1]
    host.room = 100 * MIB
    later = limit.time.monotonic() + 2
    monkeypatch.setattr(limit, "time", SimpleNamespace(monotonic=lambda: later))
    assert step()


def test_compiled_code_with_graph_breaks_is_undisturbed():
    def function(x):
        x = model(x)
        torch._dynamo.graph_break()
        values, kind = x.tolist(), (x.device, x.dtype)
        x.sum().backward()
        optimizer.step()
        return values, kind, model.weight.clone()

    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with limited(1000 * GIB):
            results.append(
                repr(torch.compile(function, backend="eager", disable=not compiled)(torch.ones(2)))
            )
    assert results[0] == results[1]


@pytest.mark.parametrize("aged", [False, True])
def test_garbage_is_collected_before_anything_is_given_up(aged):
    with Allocations(budget=1500), limited(None):
        for _ in range(3):
            cycle = [torch.ones(256)]
            cycle.append(cycle)
            tensor = weakref.ref(cycle[0])
            if aged:
                gc.collect(1)
            del cycle
            torch.ones(256)
            assert tensor() is None


@pytest.mark.gpu
def test_the_cuda_cap_is_set_and_restored():
    with (
        pytest.raises(safetrain.OutOfMemoryError, match=r"(?s)tensors hold.*The limit is"),
        limited(limit_for(64 * MIB)),
    ):
        torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.get_per_process_memory_fraction() == 1
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [None, 10_000 * GIB])
def test_the_scripts_own_lower_cap_stays(size):
    torch.cuda.set_per_process_memory_fraction(0.5)
    try:
        with limited(size):
            torch.ones(1, device="cuda")
            assert torch.cuda.get_per_process_memory_fraction() == 0.5
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
