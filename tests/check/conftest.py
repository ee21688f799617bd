import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """check and oom_guard collect garbage, which takes half a second once torch and Lightning are loaded."""
    gc.freeze()
    yield
    gc.unfreeze()
