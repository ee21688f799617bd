"""A stand-in for cuDNN's rule about RNNs, and a way to see that guards leave nothing behind."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from safetrain._torch.guard_hooks import never_compile_alone

REFUSAL = "cudnn RNN backward can only be called in training mode"


def _refuse(gradients):
    raise RuntimeError(REFUSAL)


class LikeCudnn(TorchFunctionMode):
    """Refuses the backward pass of an RNN kernel that was called with train=False. Enter it first."""

    @never_compile_alone
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu):
            packed = isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
            if not args[7 if packed else 6] and result[0].requires_grad:
                result[0].grad_fn.register_prehook(_refuse)
        return result


def footprint(*modules):
    """All that a guard could leave on these modules or in torch."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    tables = (
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks",
        "_forward_hooks_always_called",
    )
    return (
        [
            (m.training, sorted(vars(m)), [(list(vars(m)[t]), dict(vars(vars(m)[t]))) for t in tables])
            for module in modules
            for m in module.modules()
        ],
        [len(p._backward_hooks or ()) for module in modules for p in module.parameters()],
        nn.Module.train,
        torch.autograd._engine_run_backward,
        nn.DataParallel.parallel_apply,
        len(_global_optimizer_pre_hooks),
        torch._C._len_torch_function_stack(),
        torch.is_grad_enabled(),
    )


def net(middle=None, outputs=4):
    middle = nn.BatchNorm1d(4) if middle is None else middle
    return nn.Sequential(nn.Linear(4, 4), middle, nn.ReLU(inplace=True), nn.Linear(4, outputs))


def batch():
    return torch.randn(8, 4)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
