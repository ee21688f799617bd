import torch
from torch.autograd import grad
from torch.overrides import TorchFunctionMode

from safetrain._threads import intercepting_engine
from safetrain._torch import watching


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def test_both_ways_to_differentiate_are_intercepted_and_then_left_alone():
    x, calls = torch.tensor(3.0, requires_grad=True), []

    def handler(call):
        calls.append((len(call.outputs), len(call.inputs), call.create_graph, call.accumulates))
        return call.run()

    with intercepting_engine(handler):
        (slope,) = grad(x**3, x, create_graph=True)
        slope.backward()
    (2 * x).backward()
    assert calls == [(1, 1, True, False), (1, 0, False, True)]
    assert x.grad == 18 + 2


def test_unobserved_calls_are_hidden_from_modes():
    x = torch.ones(2)
    with Counting() as mode:
        assert watching.function_modes() == [mode]
        with watching.unobserved():
            x.sum()
        assert mode.calls == 0
        x.sum()
        assert mode.calls == 1
