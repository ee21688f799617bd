"""`safetrain run`, on scripts that know nothing of safetrain."""

import os
import subprocess
import sys

import pytest

from safetrain._cli import main

TRAIN = """
import hashlib, sys, psutil, torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(*(part for _ in range(12) for part in (nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1))))
optimizer = torch.optim.Adam(net.parameters())
for rows in 8, 2**17, 2**17:
    net(torch.randn(rows, 8)).square().mean().backward()
    optimizer.step()
    if rows == 8:
        print(psutil.Process().memory_info().rss)
print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024)
print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in net.parameters())).hexdigest())
sys.exit(int(sys.argv[1]))
"""


def python(*words, folder):
    command = [sys.executable, *map(str, words)]
    environment = os.environ | {"TMPDIR": str(folder / "tmp")}
    (folder / "tmp").mkdir(exist_ok=True)
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counters")
def test_a_script_finishes_in_half_its_memory_with_the_same_weights(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    start, peak, weights = python("train.py", 0, folder=tmp_path).stdout.split()
    limit = (int(start) + int(peak)) // 2
    done = python("-m", "safetrain", "run", "--memory-limit", limit, "-m", "train", 7, folder=tmp_path)
    _, guarded_peak, guarded_weights = done.stdout.split()
    assert (done.returncode, guarded_weights) == (7, weights)
    assert int(guarded_peak) < 1.03 * limit
    assert done.stderr.count("ran out of memory") == 1
    assert done.stderr.splitlines()[-1].startswith("safetrain run: ") and "Making room took" in done.stderr
    assert not [path for path in (tmp_path / "tmp").rglob("*") if path.is_file()]


SPAWN = """
import torch

def work(rank):
    torch.nn.Linear(64, 64)(torch.ones(2**40, 1).expand(-1, 64))

if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""


def test_ranks_that_the_script_spawns_are_guarded(tmp_path):
    (tmp_path / "train.py").write_text(SPAWN)
    done = python("-m", "safetrain", "run", "train.py", folder=tmp_path)
    assert done.returncode == 1 and "The script ran out of memory at" in done.stderr


@pytest.fixture
def run(tmp_path, capfd):
    def run(text, *flags):
        (tmp_path / "train.py").write_text(f"import torch\nfrom torch import nn\n{text}\n")
        return main(["run", *flags, str(tmp_path / "train.py")]), capfd.readouterr().err

    return run


def test_a_crash_is_followed_by_what_explain_knows(run):
    status, said = run("y = torch.ones(1, requires_grad=True).exp()\ny.backward()\ny.backward()")
    assert status == 1 and 'train.py", line 5' in said
    assert said.index("Traceback") < said.index("safetrain knows this error") and "gan_step" in said


def test_a_limit_that_cannot_be_met(run):
    status, said = run("nn.Linear(8, 8)(torch.ones(2**16, 8))", "--memory-limit", "1MiB")
    assert status == 1 and "The script ran out of memory at" in said and "raise the memory limit" in said


STEP = "torch.optim.SGD([nn.Parameter(torch.ones(1))]).step"


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("for _ in 1, 2: torch.compile(torch.sin, backend='eager')(torch.ones(1))", None),
        (f"import threading\nt = threading.Thread(target={STEP})\nt.start()\nt.join()", "other threads"),
        (f"{STEP}()", None),
    ],
)
def test_it_says_what_goes_unguarded(run, caplog, text, notice):
    assert run(text)[0] == 0
    assert [notice in r.getMessage() for r in caplog.records if r.name == "safetrain"] == [True] * bool(
        notice
    )


def test_bad_arguments(capsys):
    assert main(["run", "no-such.py"]) == 2
    assert "safetrain run train.py" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["run", "--memory-limit", "11", "train.py"])
    assert "11GiB" in capsys.readouterr().err
