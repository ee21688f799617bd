"""A conditional GAN trains under every guard, on the device and split between it and the host."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from tests.gpu.tools import CUDA

pytestmark = pytest.mark.gpu


@pytest.fixture
def G():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def train(G, D, g_device, d_device):
    torch.manual_seed(1)
    G, D = copy.deepcopy(G).to(g_device), copy.deepcopy(D).to(d_device)
    opt_g, opt_d = (torch.optim.Adam(m.parameters(), 0.01) for m in (G, D))
    for _ in range(3):
        real, labels = torch.randn(8, 4).to(d_device), torch.randint(2, (8,))
        with safetrain.mode_guard(G, D), safetrain.device_guard(), safetrain.range_guard():
            code = F.one_hot(labels, 2).float()
            fake = G(safetrain.cat([torch.randn(8, 2), code], 1, device=g_device))
            score = D(safetrain.cat([fake, code], 1, device=d_device)) * torch.tensor(2.0)
            d_loss = F.softplus(score).mean() + F.softplus(-D(torch.cat([real, code.to(real)], 1))).mean()
            safetrain.gan_step(D=(d_loss, opt_d), G=(F.softplus(-score).mean(), opt_g), clip_norm=0.1)
        safetrain.check_devices(G, D, opt_g, opt_d, real, devices=[g_device, d_device])
    return [p.detach().cpu() for p in (*G.parameters(), *D.parameters())]


@pytest.mark.parametrize(("g_device", "d_device"), [(CUDA, CUDA), ("cpu", CUDA), (CUDA, "cpu")])
def test_it_trains_as_on_the_host(G, g_device, d_device):
    D = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
    expected = train(G, D, "cpu", "cpu")
    assert not torch.equal(expected[0], G[0].weight)
    torch.testing.assert_close(train(G, D, g_device, d_device), expected, rtol=1e-4, atol=1e-5)


def test_optimizer_state_that_stayed_on_the_host(G):
    x, optimizer = torch.randn(8, 4), torch.optim.Adam(G.parameters())
    G(x).sum().backward()
    optimizer.step()
    G.to(CUDA)
    with pytest.raises(safetrain.DeviceError, match="state that isn't with"):
        safetrain.check_devices(G, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    safetrain.check_devices(G, optimizer, x.to(CUDA))


def test_a_batch_that_stayed_on_the_host(G):
    G, x = G.to(CUDA), torch.randn(8, 4)
    with safetrain.device_guard():
        for call in (
            lambda: G(x),
            lambda: torch.stack([x, x.to(CUDA)]),
            lambda: safetrain.cat([x, x.to(CUDA)]),
        ):
            with pytest.raises(safetrain.DeviceError, match="<- not on cuda:0"):
                call()
