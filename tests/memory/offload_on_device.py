"""Offloads from a device written in Python. A process can't unregister one, so this runs alone."""

import gc
import weakref
from contextlib import ExitStack

import torch
from torch import nn

from safetrain._memory.activations.offload import can_offload, offloading
from safetrain._memory.activations.recompute import recomputing
from tests.guards.second_device import FAR, Far, install

DEVICE_TENSORS = weakref.WeakValueDictionary()


def note_device_tensors():
    """The device has no allocator to ask, so its memory is counted by the storages that its tensors wrap."""
    create = Far.__new__

    def counted(cls, values):
        DEVICE_TENSORS[id(values.untyped_storage())] = values.untyped_storage()
        return create(cls, values)

    Far.__new__ = counted


def device_bytes():
    return sum(storage.nbytes() for storage in DEVICE_TENSORS.values())


def train(*rungs):
    """The weights after a few steps, and the bytes that a forward pass left on the device."""
    torch.manual_seed(0)
    layers = (part for _ in range(12) for part in (nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.1)))
    model = nn.Sequential(*layers).to(FAR)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(2):
        x = torch.randn(512, 8).to(FAR)
        before = device_bytes()
        with ExitStack() as stack:
            if "offload" in rungs:
                stack.enter_context(offloading(torch.device(FAR)))
            if "recompute" in rungs:
                stack.enter_context(recomputing([model]))
            loss = model(x).square().mean()
            held = device_bytes() - before
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()], held / x.nbytes


def main():
    assert can_offload(torch.device(FAR))
    expected, plain = train()
    held = {}
    for rungs in (("offload",), ("recompute",), ("offload", "recompute")):
        weights, held[rungs] = train(*rungs)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert held["offload",] < 1 and held["offload", "recompute"] < 1, held
    assert 1 < held["recompute",] < plain / 4, (held, plain)
    print("offloaded")


if __name__ == "__main__":
    kernels = install()
    note_device_tensors()
    gc.disable()
    main()
