"""What the tests of the EdgeConnect example and of its wrapper share."""

from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(loss, module):
    """The oracle: what autograd says, with no help from safetrain."""
    return flat(torch.autograd.grad(loss, list(module.parameters()), retain_graph=True))


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@contextmanager
def stepped_gradients(optimizers):
    """By name, the gradient that each optimizer steps with. Each may step once."""
    names = {id(optimizer): name for name, optimizer in optimizers.items()}
    found = {}

    def record(optimizer, *_):
        assert names[id(optimizer)] not in found
        found[names[id(optimizer)]] = flat(parameter.grad for parameter in parameters_of(optimizer))

    with register_optimizer_step_pre_hook(record):
        yield found


def run_out_of_memory(module, *, samples, side=float("inf")):
    """Make a module fail on more samples than this, or on larger ones."""

    def check(_, inputs):
        if len(inputs[0]) > samples or inputs[0].shape[-1] > side:
            raise torch.OutOfMemoryError("simulated")

    module.register_forward_pre_hook(check)
