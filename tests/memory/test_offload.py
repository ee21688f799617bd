"""Moving activations away and back: from a CPU to a file, and from a GPU to the host."""

import errno
import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import safetrain
from benchmarks.allocations import Allocations
from safetrain._memory import offload
from tests.gpu.tools import limit_for
from tests.memory.habits import squeeze, starved


@pytest.mark.parametrize("rows", [1, 64])
def test_a_change_in_place_raises_even_after_the_tensor_has_gone(rows):
    with starved("offload"):
        loss = torch.ones(rows, 64, requires_grad=True).exp().add_(1).neg().exp().sum()
    with pytest.raises(safetrain.StaleGraphError, match=rf"\[{rows}, 64\].*inplace operation"):
        loss.backward()


def test_the_file_reuses_its_gaps():
    file, dice, held = offload.File(), random.Random(0), []
    for _ in range(500):
        data = torch.randint(256, (dice.randint(1, 100_000),), dtype=torch.uint8)
        held.append((file.take(data), data))
        if len(held) > 10:
            copy, data = held.pop(dice.randrange(10))
            copy.read_into(found := torch.empty_like(data))
            assert torch.equal(found, data)
    assert file._end < 2_000_000


def starve(device, room):
    """A chain that needs to move most of its activations. `room` is a context that allows about five."""
    x = torch.ones(2**21, device=device, requires_grad=True)
    with room(5 * x.nbytes):
        y = x
        for _ in range(12):
            y = y.tanh()


@contextmanager
def simulated(size):
    with Allocations(size), safetrain.oom_guard(rungs=["offload"]):
        yield


@pytest.mark.parametrize("fault", ["nearly full", "fills up", "read-only", "tmpfs"])
def test_a_disk_without_room_gives_a_clear_error_and_leaves_no_file(fault, tmp_path, monkeypatch):
    def refuse(code):
        def call(*_, **__):
            raise OSError(code, errno.errorcode[code])

        return call

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(offload, "_is_in_memory", lambda _: fault == "tmpfs")
    if fault == "nearly full":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    elif fault == "fills up":
        monkeypatch.setattr(offload.File, "_transfer", refuse(errno.ENOSPC))
    elif fault == "read-only":
        monkeypatch.setattr("tempfile.TemporaryFile", refuse(errno.EROFS))
    with pytest.raises(safetrain.OutOfMemoryError, match=rf"{tmp_path}.*TMPDIR"):
        starve("cpu", simulated)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_host_without_room_gives_a_clear_error(monkeypatch):
    def capped(size):
        return safetrain.oom_guard(rungs=["offload"], memory_limit=limit_for(size))

    starve("cuda", capped)
    monkeypatch.setattr(offload, "host_room", lambda: 2**30)
    with pytest.raises(safetrain.OutOfMemoryError, match="The host has no room for more"):
        starve("cuda", capped)


@pytest.mark.gpu
def test_buffers_that_validation_pinned_serve_training_too():
    x = torch.ones(4096, device="cuda", requires_grad=True)
    with safetrain.oom_guard(rungs=["offload"]):
        for mode in torch.inference_mode, torch.enable_grad:
            loss = x.exp().sum()
            with mode():
                squeeze("cuda")
            torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.exp())
