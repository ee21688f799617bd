import contextlib

import pytest
import torch

from tests import standin


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, or the stand-in")
        if standin.is_active() and (lacking := mark.kwargs.get("real")):
            pytest.skip(f"the stand-in has no {lacking}")
        if not standin.is_active() and (control := mark.kwargs.get("standin")):
            pytest.skip(f"only the stand-in can {control}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_guard(monkeypatch):
    """For tests whose shortages are simulated: no watching of resident memory, and no garbage collection."""
    monkeypatch.setattr("safetrain._memory.limits.cap.Limit.enforced", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr("safetrain._memory.call.free_memory", lambda _: None)
