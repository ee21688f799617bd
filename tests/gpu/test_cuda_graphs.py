"""A CUDA graph writes its results to the same memory on every replay. Whatever is held must be a copy."""

import copy

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step
from safetrain.lightning import OOMGuard
from tests.gpu.tools import CUDA, ConvGan, images
from tests.lightning.support import pl, trainer
from tests.memory.games import Tape, fits
from tests.step.tools import after_step, assert_weights, sgd

pytestmark = pytest.mark.gpu


class _Replay(torch.autograd.Function):
    """`x @ weight`, as torch.cuda.make_graphed_callables runs it: new tensors over fixed memory."""

    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.x, ctx.weight, ctx.pool = x.detach(), weight.detach().clone(), layer.gradient
        return layer.output[: len(x)].copy_(x @ weight).data

    @staticmethod
    def backward(ctx, seed):
        return seed @ ctx.weight.T, ctx.pool.copy_(ctx.x.T @ seed).detach(), None


class Graphed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, device=CUDA))
        # A real graph's memory is torch's own, and not the module's state.
        self.pool = Tape([torch.zeros(8, 4, device=CUDA), torch.zeros(4, 4, device=CUDA)])

    output, gradient = property(lambda self: self.pool[0]), property(lambda self: self.pool[1])

    def forward(self, x):
        return _Replay.apply(x, self.weight, self)


CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def x():
    return torch.randn(8, 4, device=CUDA)


def test_an_accumulation_window(x):
    net = Graphed()
    expected, optimizer = after_step((x @ net.weight).sin().mean(), net), sgd(net)
    for part in x.chunk(4):
        gan_step(net=(net(part).sin().mean(), optimizer), accumulate=4)
    assert_weights(expected, net, **CLOSE)


def test_two_losses_through_one_graph(x):
    G, D = nn.Linear(4, 4).to(CUDA), Graphed()
    score = G(x) @ D.weight
    expected = after_step(score.sin().mean(), G) + after_step(score.cos().mean(), D)
    score = D(G(x))
    gan_step(D=(score.cos().mean(), sgd(D)), G=(score.sin().mean(), sgd(G)))
    assert_weights(expected, G, D, **CLOSE)


def test_the_pieces_of_a_batch_and_their_results(x):
    net = Graphed()
    result = (x @ net.weight).detach()
    expected, optimizer = after_step((x @ net.weight).sin().mean(), net), sgd(net)

    @safetrain.oom_guard(net, rungs=["split"])
    def step(x):
        fits(2, x)
        output = net(x)
        gan_step(net=(output.sin().mean(), optimizer))
        return output

    torch.testing.assert_close(step(x), result, **CLOSE)
    assert_weights(expected, net, **CLOSE)


def test_the_pieces_under_automatic_optimization(x):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Graphed()

        def training_step(self, batch, batch_idx):
            fits(2, batch)
            return self.net(batch).sin().mean()

        def configure_optimizers(self):
            return sgd(self.net)

    module = Module()
    expected = after_step((x @ module.net.weight).sin().mean(), module)
    trainer(OOMGuard(rungs=["split"]), accelerator="cuda", devices=1, max_epochs=1).fit(
        module, torch.utils.data.DataLoader(x.cpu(), len(x))
    )
    assert_weights(expected, module.to(CUDA), **CLOSE)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({}, marks=pytest.mark.gpu(real="Triton")),
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.gpu(real="CUDA graphs")),
    ],
    ids=["aot_eager", "inductor", "reduce-overhead"],
)
def test_compiled_networks(options, accumulate):
    torch.compiler.reset()
    gan, (x, real) = ConvGan(depth=1, norm=nn.Identity), images()
    right = copy.deepcopy(gan)
    gan.G, gan.D = torch.compile(gan.G, **options), torch.compile(gan.D, **options)
    for _ in range(4):  # a graph is warmed up, recorded, and only then replayed
        fake = right.G(x)
        for network, loss in (right.D, right.d_loss(real, fake)), (right.G, right.g_loss(real, fake)):
            loss.backward(inputs=[*network.parameters()])
        for optimizer in right.opt_d, right.opt_g:
            optimizer.step()
            optimizer.zero_grad()
        for part, real_part in zip(x.chunk(accumulate), real.chunk(accumulate), strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            fake = gan.G(part)
            updates = {
                "D": (gan.d_loss(real_part, fake), gan.opt_d),
                "G": (gan.g_loss(real_part, fake), gan.opt_g),
            }
            gan_step(updates, accumulate=accumulate)
    torch.testing.assert_close(gan.weights(), right.weights(), **CLOSE)
    torch.compiler.reset()
