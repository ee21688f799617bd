"""`device_guard`."""

from __future__ import annotations

from contextlib import AbstractContextManager

from safetrain._guards.base import CallGuard
from safetrain._guards.calls import checking


class device_guard(CallGuard):
    """Raise `DeviceError` before any torch call whose operands are on different devices.

    It is a context manager and a decorator. It allows what torch allows, such as 0-dim CPU tensors, CPU indices and
    calls that move data, and leaves extensions and collectives to their own rules. Inside `gan_step` it looks only at
    your losses, and at the optimizer's state if its step fails. Under `torch.compile(fullgraph=True)`, a mismatch
    comes as the compiler's error.

    Example:
        A label that was left on the CPU::

            with device_guard():
                torch.cat([image.cuda(), label], 1)  # DeviceError: cat got tensors on different devices, at ...

    Args:
        first: Check only this many steps. A step is one outermost `with` or decorated call, so make the guard once,
            outside the loop.
        every: After those, check every so many.
    """

    def _checking(self) -> AbstractContextManager[object]:
        return checking("devices")
