import pytest
import torch


@pytest.fixture(autouse=True)
def _full_precision():
    """cuDNN's default, TensorFloat-32, rounds differently for each algorithm that it picks."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
