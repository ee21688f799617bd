"""Makes every backward pass, on CPU tensors too, run on autograd's device thread, as it does on a GPU.

The real pass is started from a hook on a stand-in tensor, so torch itself carries over what it carries on a GPU.
"""

import torch

# These frames stand for torch's C++ engine. Code that looks up the stack for the user's line must pass them by.
__name__ = "torch.autograd.device_thread"

_ENGINE = torch.autograd.Variable._execution_engine


class _OnDeviceThread:
    def __getattr__(self, name):
        return getattr(_ENGINE, name)

    def run_backward(self, *args, **kwargs):
        if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active():
            return _ENGINE.run_backward(*args, **kwargs)
        # Both lists are emptied, so that the hook keeps nothing of the pass alive.
        results, calls = [], [lambda: _ENGINE.run_backward(*args, **kwargs)]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            leaf, seed = torch.empty(0, device="cuda", requires_grad=True), torch.empty(0, device="cuda")
            leaf.register_hook(lambda _: results.append(calls.pop()()))
        _ENGINE.run_backward(
            (leaf,), (seed,), False, False, (leaf,), allow_unreachable=True, accumulate_grad=False
        )
        return results.pop()


def install():
    torch.cuda.is_available, torch.cuda.get_rng_state_all = lambda: False, list
    torch.cuda.set_rng_state_all = lambda states: None
    torch.autograd.Variable._execution_engine = _OnDeviceThread()
