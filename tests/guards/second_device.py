"""Trains on a device written in Python, under the guards. A process can't unregister one, so this runs alone.

The device computes with whatever it is given, CPU tensors included: only safetrain can object.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import safetrain

aten = torch.ops.aten
FAR = "far:0"


class Far(torch.Tensor):
    """Says that it is on the device, and keeps its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=FAR
        )
        self.values_on_cpu = values
        return self

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaving = kwargs.get("device") == torch.device("cpu")
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        inner_args, inner_kwargs = tree_map(lambda x: getattr(x, "values_on_cpu", x), (args, kwargs))
        result = func(*inner_args, **inner_kwargs)
        written = func._schema.arguments[0].alias_info
        if written is not None and written.is_write:
            return args[0]
        return result if leaving else tree_map(lambda x: Far(x) if isinstance(x, torch.Tensor) else x, result)


def install():
    _setup_privateuseone_for_python_backend("far")
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")

    def empty(size, dtype=None, **_):
        return Far(torch.empty(size, dtype=dtype))

    def empty_strided(size, stride, dtype=None, **_):
        return Far(torch.empty_strided(size, stride, dtype=dtype))

    def copy_from(source, target, non_blocking=False):
        getattr(target, "values_on_cpu", target).copy_(getattr(source, "values_on_cpu", source))
        return target

    for name, kernel in (
        ("empty.memory_format", empty),
        ("empty_strided", empty_strided),
        ("_copy_from", copy_from),
    ):
        library.impl(name, kernel, "PrivateUse1")
    return library


def train(G, D, g_device, d_device):
    """A conditional GAN under every guard. Returns the weights, on the CPU."""
    torch.manual_seed(1)
    G, D = copy.deepcopy(G).to(g_device), copy.deepcopy(D).to(d_device)
    opt_g, opt_d = (torch.optim.Adam(m.parameters(), 0.01, foreach=False) for m in (G, D))
    for _ in range(3):
        real, labels = torch.randn(8, 4).to(d_device), torch.randint(2, (8,))
        with safetrain.mode_guard(G, D), safetrain.device_guard(), safetrain.range_guard():
            code = F.one_hot(labels, 2).float()
            fake = G(safetrain.cat([torch.randn(8, 2), code], 1, device=g_device))
            score = D(safetrain.cat([fake, code], 1, device=d_device)) * torch.tensor(2.0)
            d_loss = F.softplus(score).mean() + F.softplus(-D(torch.cat([real, code.to(real)], 1))).mean()
            safetrain.gan_step(D=(d_loss, opt_d), G=(F.softplus(-score).mean(), opt_g))
        safetrain.check_devices(G, D, opt_g, opt_d, real, devices=[g_device, d_device])
    return [p.detach().cpu() for p in (*G.parameters(), *D.parameters())]


def faults(G):
    x = torch.randn(8, 4)
    optimizer = torch.optim.Adam(G.parameters(), foreach=False)
    G(x).sum().backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    G.zero_grad()
    G.to(FAR)
    with pytest.raises(safetrain.DeviceError, match=r"in none of these modules|state that isn't with"):
        safetrain.check_devices(G, optimizer)
    optimizer = torch.optim.Adam(G.parameters(), foreach=False)
    optimizer.load_state_dict(saved)
    safetrain.check_devices(G, optimizer, x.to(FAR))

    G(x)  # The device itself doesn't mind.
    with safetrain.device_guard():
        for call in lambda: G(x), lambda: torch.stack([x, x.to(FAR)]), lambda: safetrain.cat([x, x.to(FAR)]):
            with pytest.raises(safetrain.DeviceError, match=f"<- not on {FAR}"):
                call()
    with safetrain.range_guard(), pytest.raises(safetrain.RangeError, match="The first is 4"):
        F.cross_entropy(G(x.to(FAR)), torch.arange(8).to(FAR))


def main():
    torch.manual_seed(0)
    G, D = (
        nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
        nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1)),
    )
    expected = train(G, D, "cpu", "cpu")
    assert not torch.equal(expected[0], G[0].weight)
    torch.testing.assert_close(train(G, D, FAR, FAR), expected)
    print("trained")
    torch.testing.assert_close(train(G, D, "cpu", FAR), expected)  # G's gradient comes back through cat.
    print("split")
    faults(G)
    print("caught")


if __name__ == "__main__":
    kernels = install()
    main()
