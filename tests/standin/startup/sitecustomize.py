"""Python runs this as it starts, so the stand-in is there before torch, in child processes too."""

from tests.standin import cuda, device_thread, is_active

cuda.install()
if not is_active():
    device_thread.install()
