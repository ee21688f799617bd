"""`range_guard`."""

from __future__ import annotations

from contextlib import AbstractContextManager

from safetrain._guards.base import CallGuard
from safetrain._guards.calls import checking
from safetrain._guards.range_rules import RULES, range_faults

__all__ = ["RULES", "range_faults", "range_guard"]


class range_guard(CallGuard):
    """Raise `RangeError` before a scatter, gather, index, embedding, one-hot, class loss or BCE goes wrong.

    It is a context manager and a decorator. Each check waits for the device, so most runs check only some steps.
    It allows just what torch's CPU kernel allows. It doesn't see calls made through `torch.ops`, in TorchScript or in
    extensions, and can't read values while a CUDA graph is being captured.

    Example:
        On a GPU this label would end the process with a device-side assert::

            with range_guard():
                cross_entropy(torch.zeros(1, 10), torch.tensor([10]))  # RangeError: ... must be from 0 to 9 ...

    Args:
        first: Check only this many steps. A step is one outermost `with` or decorated call, so make the guard once,
            outside the loop.
        every: After those, check every so many.
    """

    def _checking(self) -> AbstractContextManager[object]:
        return checking("ranges")
