"""oom_guard against CUDA's allocator."""

import pytest
import torch
from torch import nn

import safetrain
from tests import standin
from tests.gpu.tools import CUDA, ConvGan, images, limit_for, peak_of

pytestmark = pytest.mark.gpu

NO_ALGORITHM = [
    "GET was unable to find an engine to execute this computation",
    "FIND was unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm to run convolution",
]


@pytest.mark.parametrize("rung", ["recompute", "split", "offload"])
def test_a_conv_gan_with_adam_under_a_cap(rung):
    # A real allocator reserves 20 MiB at a time, so there the activations must be far larger than that.
    x, real = images(8, 16) if standin.is_active() else images(32, 256)
    right, gan = ConvGan(depth=24), ConvGan(depth=24)
    # A split adds in another order, and Adam would magnify float32's rounding by an amount that depends on the CPU.
    x, real = x.double(), real.double()
    for network in right.G, right.D, gan.G, gan.D:
        network.double()
    peak = peak_of(lambda: right.by_hand(x, real))
    right.by_hand(x, real)
    limit = limit_for(0.5 * peak)
    step = safetrain.oom_guard(gan.G, gan.D, rungs=[rung], memory_limit=limit)(gan.step)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        assert step(x, real).stepped == ("D", "G")
    assert torch.cuda.max_memory_reserved() <= limit
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert getattr(step.plan, "micro_batch" if rung == "split" else rung)
    torch.testing.assert_close(gan.weights(), right.weights())


class LikeCudnn(torch.autograd.Function):
    """Asks for a workspace in one of its passes, catches the allocator's error, and raises another."""

    @staticmethod
    def forward(ctx, x, where, message, bytes_a_sample):
        def ask():
            try:
                torch.empty(len(x) * bytes_a_sample, dtype=torch.uint8, device=CUDA)
            except torch.OutOfMemoryError:
                pass
            else:
                return
            raise RuntimeError(message)

        ctx.ask = ask if where == "backward" else ask()
        return x.clone()

    @staticmethod
    def backward(ctx, seed):
        if ctx.ask is not None:
            ctx.ask()
        return seed, None, None, None


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("message", NO_ALGORITHM)
def test_a_refusal_that_cudnn_disguises_is_recovered(message, where):
    conv, x = nn.Conv2d(3, 3, 1).to(CUDA), images()[0]
    expected = torch.autograd.grad(conv(x).sin().mean(), conv.weight)[0]

    @safetrain.oom_guard(conv, rungs=["split"], memory_limit=limit_for(160 * 2**20))
    def step(x):
        LikeCudnn.apply(conv(x), where, message, 32 * 2**20).sin().mean().backward()

    step(x)
    assert step.plan.micro_batch in (2, 4)  # after a failure in forward, the first guess is a small one
    torch.testing.assert_close(conv.weight.grad, expected)


@pytest.mark.parametrize(
    ("message", "refused"),
    [
        *((message, "earlier") for message in NO_ALGORITHM),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", "now"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "now"),
        (f"{NO_ALGORITHM[0]}. CUDA error: an illegal memory access was encountered", "now"),
    ],
)
def test_its_other_failures_are_not_retried(message, refused):
    def be_refused():
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**50, dtype=torch.uint8, device=CUDA)

    runs = []

    @safetrain.oom_guard(nn.Conv2d(3, 3, 1).to(CUDA))
    def step(x):
        runs.append(len(x))
        if len(runs) > 1:
            if refused == "now":
                be_refused()
            raise RuntimeError(message)

    step(images()[0])
    be_refused()
    with pytest.raises(RuntimeError, match=message) as caught:
        step(images()[0])
    assert runs == [8, 8] and type(caught.value) is RuntimeError
