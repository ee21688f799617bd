import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """gan_step asks the garbage collector for each new network, which takes a tenth of a second with torch loaded."""
    gc.freeze()
    yield
    gc.unfreeze()
