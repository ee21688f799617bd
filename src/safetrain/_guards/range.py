"""`range_guard`."""

from __future__ import annotations

from contextlib import AbstractContextManager

from safetrain._guards.base import CallGuard
from safetrain._guards.calls import checking


class range_guard(CallGuard):
    """Raise `RangeError` before a scatter, gather, index, embedding, one-hot, class loss or BCE goes wrong.

    It is a context manager and a decorator. Each check waits for the device, so most runs check only some steps.
    It allows just what torch's CPU kernel allows. It doesn't see calls made through `torch.ops`, in TorchScript or in
    extensions, and can't read values while a CUDA graph is being captured.

    The calls, as functions, methods and in place, and the values that each allows:

    - `gather`, `scatter*`, `index_select`, `index_add`, `index_copy`, `index_reduce`: 0 to size - 1
    - `x[i]` and `x[i] = v`, `index_put`, `index_fill`, `take`, `put`: -size to size - 1
    - `take_along_dim`: what your version of torch allows
    - `embedding`, `embedding_bag`, `one_hot`: 0 to the number of rows or classes - 1
    - `cross_entropy`, `nll_loss`, `linear_cross_entropy`: 0 to classes - 1, or `ignore_index`
    - `multi_margin_loss`: 0 to classes - 1, and `multilabel_margin_loss` also -1
    - `binary_cross_entropy`: 0 to 1, for inputs and targets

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
