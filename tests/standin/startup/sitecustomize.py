"""Python runs this as it starts, so the stand-in is there before torch, in child processes too."""

import atexit
import time

from tests.standin import cuda, device_thread, is_active

cuda.install()
if not is_active():
    device_thread.install()
# The device thread lets go of a backward pass after that has returned. If Python is shutting down by then, it aborts.
atexit.register(time.sleep, 0.1)
