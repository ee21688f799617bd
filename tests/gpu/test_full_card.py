"""A card that is really full, a cache in fragments, and compiled code."""

from contextlib import nullcontext

import pytest
import torch

from safetrain import oom_guard
from tests import standin
from tests.gpu.tools import CUDA, ConvGan, free_memory, images, limit_for, peak_of
from tests.memory.habits import assert_identical

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _repeatable():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


def batch():
    # A real allocator reserves 20 MiB at a time, so there the activations must be far larger than that.
    return images(8, 16) if standin.is_active() else images(32, 256)


def trained(gan, data, guard, after_step=int):
    with guard:
        for _ in range(4):
            gan.by_hand(*data)
            after_step()
    return gan.weights()


@pytest.fixture
def small_card(monkeypatch):
    """The stand-in's memory is the host's, so it shouldn't be filled at its usual size."""
    if standin.is_active():
        from tests.standin import cuda, native

        total = native.stats.used + 2**26
        monkeypatch.setattr(cuda, "TOTAL", total)
        monkeypatch.setattr(cuda.CARD, "total_memory", total)
        monkeypatch.setattr(native.stats, "cap", total)


def test_a_card_that_is_full_of_ballast(small_card):
    data, right, gan, expected = batch(), ConvGan(depth=24), ConvGan(depth=24), []
    peak = peak_of(lambda: expected.extend(trained(right, data, nullcontext())))
    free_memory()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - peak // 2, dtype=torch.uint8, device=CUDA)
    with pytest.raises(RuntimeError):
        trained(ConvGan(depth=24), data, nullcontext())
    assert_identical(trained(gan, data, oom_guard()), expected)
    del ballast


def test_a_script_that_only_just_fits_still_does(small_card):
    """The room that the guard leaves for the driver is given up before the script fails."""
    free_memory()
    size = torch.cuda.mem_get_info()[0] - (2**20 if standin.is_active() else 2**27)
    with oom_guard():
        assert torch.empty(size, dtype=torch.uint8, device=CUDA).numel() == size


@pytest.mark.sweep
@pytest.mark.gpu(standin="count the flushes of its cache")
def test_a_settled_step_never_flushes_a_cache_in_fragments(monkeypatch, request):
    from tests.standin.native import library, stats

    data, expected, flushes = images(16, 96), [], []
    right, gan = ConvGan(depth=24), ConvGan(depth=24)
    peak = peak_of(lambda: expected.extend(trained(right, data, nullcontext())))
    request.addfinalizer(free_memory)
    monkeypatch.setattr(stats, "caching", 1)
    guard = oom_guard(memory_limit=limit_for(peak / 4))
    assert_identical(trained(gan, data, guard, lambda: flushes.append(library.standin_flushes())), expected)
    assert flushes[-1] == flushes[-2], flushes


def test_a_compiled_network_finishes_in_half_its_peak():
    def compiled():
        gan = ConvGan(depth=8)
        gan.G.compile(backend="aot_eager" if standin.is_active() else "inductor")
        return gan

    torch.compiler.reset()
    data, right, gan, expected = batch(), compiled(), compiled(), []
    peak = peak_of(lambda: expected.extend(trained(right, data, nullcontext())))
    assert_identical(trained(gan, data, oom_guard(memory_limit=limit_for(peak / 2))), expected)
