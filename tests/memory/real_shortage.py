"""Trains with too little memory, for real. Each limit lasts for the life of a process, so this runs alone."""

import json
import logging
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch import nn

import safetrain

MIB = 2**20


def game():
    """Cheap layers with large activations: 16 samples keep about 200 MiB."""
    torch.manual_seed(0)

    def network():
        layers = (part for _ in range(4) for part in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()))
        return nn.Sequential(*layers)

    G, D = network(), network()
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 0.1) for net in (G, D))

    def step(real):
        score = D(G(real.flip(1)))
        d_loss = score.square().mean() + (1 - D(real)).square().mean()
        return safetrain.gan_step(D=(d_loss, opt_d), G=((1 - score).square().mean(), opt_g))

    step(torch.ones(1, 64, 8))  # loads the kernels
    return G, D, step


@contextmanager
def address_space(allowance):
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + allowance, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def resident_peak():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main(kind):
    logging.basicConfig(stream=sys.stderr)
    torch.backends.mkldnn.enabled = False  # it doesn't recover from a refused allocation
    G, D, step = game()
    real, facts = torch.randn(16, 10_000, 8), {}
    guard = safetrain.oom_guard  # imported before memory is measured
    if kind == "allocator":
        guarded = guard(G, D, rungs=["recompute", "split"])(step)
        with address_space(40 * MIB):
            guarded(real)
    else:
        facts["limit"] = psutil.Process().memory_info().rss + 40 * MIB
        guarded = guard(G, D, rungs=["recompute", "split"], memory_limit=facts["limit"])(step)
        guarded(real)
        facts["peak"] = resident_peak()

    *expected, plain = game()
    plain(real)
    facts["unguarded peak"] = resident_peak()
    torch.testing.assert_close([G.state_dict(), D.state_dict()], [net.state_dict() for net in expected])
    print(json.dumps(facts | {"recompute": guarded.plan.recompute, "micro_batch": guarded.plan.micro_batch}))


if __name__ == "__main__":
    main(sys.argv[1])
