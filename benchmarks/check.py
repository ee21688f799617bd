"""What `safetrain check` costs on a DCGAN and on tiny networks, and how quickly `safetrain explain` answers."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.timing import race, table, verdict
from safetrain._check.run import check
from safetrain._program import Program

STEPS = 20

# The usual 64-pixel DCGAN with the tutorial's loop, on noise. Its arguments are the width and the batch.
DCGAN = f"""
import sys
import torch
from torch import nn

width, batch = map(int, sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = [width, 2 * width, 4 * width, 8 * width]
up, down = [nn.ConvTranspose2d(100, sizes[-1], 4)], [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
for narrow, wide in zip(sizes, sizes[1:]):
    down += [nn.Conv2d(narrow, wide, 4, 2, 1), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2)]
for wide, narrow in zip(sizes[::-1], [*sizes[-2::-1], 3]):
    up += [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)]
G = nn.Sequential(*up, nn.Tanh()).to(device)
D = nn.Sequential(*down, nn.Conv2d(sizes[-1], 1, 4), nn.Sigmoid(), nn.Flatten(0)).to(device)
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (G, D))
bce, ones = nn.BCELoss(), torch.ones(batch, device=device)

for _ in range({STEPS}):
    fake = G(torch.randn(batch, 100, 1, 1, device=device))
    D.zero_grad()
    bce(D(torch.rand_like(fake) * 2 - 1), ones).backward()
    bce(D(fake.detach()), 1 - ones).backward()
    opt_d.step()
    G.zero_grad()
    bce(D(fake), ones).backward()
    opt_g.step()
"""

# The worst case: the networks are so small that a step is all Python.
TINY = f"""
import torch
from torch import nn
from torch.nn.functional import softplus

G, D = (nn.Sequential(nn.Linear(a, 32), nn.ReLU(), nn.Linear(32, b)) for a, b in ((8, 2), (2, 1)))
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 2e-4) for net in (G, D))
for _ in range({STEPS}):
    fake = G(torch.randn(64, 8))
    opt_d.zero_grad()
    (softplus(-D(torch.randn(64, 2))) + softplus(D(fake.detach()))).mean().backward()
    opt_d.step()
    opt_g.zero_grad()
    softplus(-D(fake)).mean().backward()
    opt_g.step()
"""


def _python(*words: str) -> None:
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)


def _watched(program: Program) -> None:
    if check(program, lambda report: None, steps=STEPS) != 0:
        raise RuntimeError("check raised an alarm on a correct loop")


def _check_rows(script: Path) -> list[list[str]]:
    rows = []
    cases = ("DCGAN, width 32, batch 16", DCGAN, ("32", "16")), ("Two-layer MLPs", TINY, ())
    for (title, source, arguments), whole in product(cases, (True, False)):
        script.write_text(source)
        words, program = (str(script), *arguments), Program(str(script), arguments)
        if whole:
            plain, watched = partial(_python, *words), partial(_python, "-m", "safetrain", "check", *words)
        else:
            plain, watched = partial(program.run), partial(_watched, program)
        times = race({"plain": plain, "check": watched}, rounds=3)
        ratio = times.ratio("check", "plain")
        case = f"{title}, {'whole command' if whole else 'without start-up'}"
        seconds = [f"{times.seconds(name):.2f} s" for name in ("plain", "check")]
        rows.append([case, *seconds, f"{ratio:.2f}", verdict(ratio, 1.5)])
    return rows


def _explain_rows(log: Path) -> list[list[str]]:
    lines = "".join(f"epoch 3 step {step} loss_d {step / 9973:.4f} loss_g 1.2345\n" for step in range(25_000))
    rows = []
    for blocks in (0, 1, 250):
        with log.open("w") as file:
            file.writelines([*[lines] * blocks, "torch.OutOfMemoryError: CUDA out of memory.\n"])
        seconds = race(
            {"explain": partial(_python, "-m", "safetrain", "explain", str(log))}, rounds=3
        ).seconds("explain")
        size = f"{log.stat().st_size / 1e6:.0f} MB" if blocks else "one line"
        rows.append([size, f"{seconds:.2f} s", verdict(seconds, 0.5) if blocks <= 1 else ""])
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        header = [f"`check`, {STEPS} steps", "Plain", "Checked", "Ratio", "Target"]
        print(table(header, _check_rows(Path(folder, "dcgan.py"))), end="\n\n")
        print(
            table(["`explain`, log of", "Whole command", "Target"], _explain_rows(Path(folder, "train.log")))
        )


if __name__ == "__main__":
    main()
