"""An ordinary GAN script, which knows nothing of safetrain. It saves its weights to the file that it is given."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def network(outputs: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in [3, *[16] * depth]:
        layers += [nn.Conv2d(channels, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.GELU()]
    return nn.Sequential(*layers, nn.Conv2d(16, outputs, 3, padding=1))


torch.manual_seed(0)
G, D = network(3, depth=12), network(1, depth=2)
opt_g, opt_d = (torch.optim.SGD(each.parameters(), 0.01, momentum=0.5) for each in (G, D))
loader = [(real + 0.3 * torch.randn_like(real), real) for real in torch.rand(3, 16, 3, 128, 128)]


def train_step(x: Tensor, real: Tensor) -> float:
    fake = G(x)
    opt_d.zero_grad()
    (F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean()).backward()
    opt_d.step()
    opt_g.zero_grad()
    loss = F.softplus(-D(fake)).mean() + F.mse_loss(fake, real)
    loss.backward()
    opt_g.step()
    return loss.item()


if __name__ == "__main__":
    for step, (x, real) in enumerate(loader, 1):
        print(f"step {step}: loss {train_step(x, real):.4f}", flush=True)
    torch.save([*G.parameters(), *D.parameters()], sys.argv[1])
