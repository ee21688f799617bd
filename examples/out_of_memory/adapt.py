"""The same training with `gan_step`, under a guard that may split the batch. It takes a file and a memory limit."""

import sys

import torch
from torch import Tensor
from torch.nn import functional as F

import safetrain
from examples.out_of_memory.train import D, G, loader, opt_d, opt_g


def train_step(x: Tensor, real: Tensor) -> safetrain.StepReport:
    fake = G(x)
    return safetrain.gan_step(
        D=(F.softplus(-D(real)).mean() + F.softplus(D(fake)).mean(), opt_d),
        G=(lambda: F.softplus(-D(fake)).mean() + F.mse_loss(fake, real), opt_g),
    )


if __name__ == "__main__":
    guarded = safetrain.oom_guard(min_batch=1, memory_limit=sys.argv[2])(train_step)
    for step, (x, real) in enumerate(loader, 1):
        print(f"step {step}: loss {guarded(x, real).losses['G']:.4f}", flush=True)
    torch.save([*G.parameters(), *D.parameters()], sys.argv[1])
