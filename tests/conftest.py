import contextlib

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_guard(monkeypatch):
    """For tests whose shortages are simulated: no watching of resident memory, and no garbage collection."""
    monkeypatch.setattr("safetrain._memory.limits.cap.Limit.enforced", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr("safetrain._memory.call.free_memory", lambda _: None)
