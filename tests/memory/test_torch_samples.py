"""Importing torch's tables of samples changes its settings, so they run in a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_torchs_own_samples_keep_their_bits(stride):
    command = [sys.executable, "-m", "tests.memory.torch_samples", str(stride(23))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
