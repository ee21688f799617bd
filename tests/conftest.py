import gc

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


@pytest.fixture(autouse=True, scope="module")
def _frozen_garbage():
    """The guard collects garbage when memory runs out, which is quick if the collector leaves the imports alone."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.sweep)])
def stride(request):
    """`stride(n)` is n in `make test`, and 1 in `make sweep`, which then tries every case."""
    return lambda sampled: sampled if request.param == "sample" else 1
