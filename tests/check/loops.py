"""Small training scripts, faulty and correct, and a way to check one in this process."""

import textwrap

from safetrain._check.run import check
from safetrain._program import Program

SETUP = """\
import copy
import torch
import torch.nn.functional as F
from torch import nn

import safetrain

torch.manual_seed(0)


def mlp(inputs, outputs, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def adam(*networks, **options):
    return torch.optim.Adam([p for network in networks for p in network.parameters()], 1e-3, **options)


def bce(score, label):
    return F.binary_cross_entropy_with_logits(score, torch.full_like(score, label))


def update(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def reassign(network):
    flat = torch.cat([p.grad.flatten() for p in network.parameters()]) / 3
    for p, piece in zip(network.parameters(), flat.split([p.numel() for p in network.parameters()])):
        p.grad = piece.reshape(p.shape)


def d_loss(real, fake):
    return bce(D(real), 1) + bce(D(fake), 0)


G, D = mlp(4, 6), mlp(6, 1)
"""
OPTIMIZERS = "opt_g, opt_d = adam(G), adam(D)"
TWO_HEADS = """
class Heads(nn.ModuleList):
    def forward(self, x):
        features = self[0](x)
        return self[1](features), self[2](features)
D = Heads([mlp(6, 8), nn.Linear(8, 1), nn.Linear(8, 4)])
"""


def script(body, setup=OPTIMIZERS):
    """`body` is one iteration, given `step`, `z` and `real`."""
    loop = "for step in range(30):\n    z, real = torch.randn(8, 4), torch.randn(8, 6) + 1\n"
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return f"{SETUP}{textwrap.dedent(setup).strip()}\n{loop}{body}\n"


def checked(folder, source, *arguments, steps=8, wait=60):
    path = folder / "train.py"
    path.write_text(source, encoding="utf-8")
    reports = []
    status = check(Program.script([str(path), *arguments]), reports.append, steps=steps, wait=wait)
    (report,) = reports
    assert status == report.status
    return report


def found(items):
    return [(item.kind, item.network, item.line) for item in items]


def marked_lines(source):
    """The lines that end in `# <-`."""
    return [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# <-")]
