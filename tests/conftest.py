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
    """For tests that simulate running out of memory: no CPU limit, garbage collection or walk of pytest's frames."""
    monkeypatch.setattr("safetrain._memory.limit.Limit.enforced", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr("safetrain._memory.limit._collector.collect", lambda: None)
    monkeypatch.setattr("safetrain._memory.limit.trim", lambda: None)
    monkeypatch.setattr("safetrain._memory.failure._variables", list)


@pytest.fixture
def unwatched(monkeypatch):
    """Each call starts as one far into a run does, so a failure is answered by running the function again."""
    monkeypatch.setattr("safetrain._memory.guard_state.GuardState.should_watch", lambda *_: False)


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.sweep)])
def stride(request):
    """`stride(n)` is n in `make test`, and 1 in `make sweep`, which then tries every case."""
    return lambda sampled: sampled if request.param == "sample" else 1
