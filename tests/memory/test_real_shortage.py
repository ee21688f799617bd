"""oom_guard against real allocators. The subprocess compares its weights with an unguarded run's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import safetrain

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and counters")


def run(kind, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "tests.memory.real_shortage", kind],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


@on_linux
def test_the_cpu_allocator_fails():
    facts, log = run("allocator", MALLOC_MMAP_THRESHOLD_="65536")
    assert facts["recompute"]
    assert "ran out of memory" in log


@on_linux
def test_resident_memory_stays_near_the_limit():
    facts, _ = run("resident")
    assert facts["recompute"]
    assert facts["peak"] < 1.15 * facts["limit"] < facts["unguarded peak"]


def test_the_cpu_allocator_never_has_room():
    step = safetrain.oom_guard(nn.Linear(2, 2), rungs=["split"])(
        lambda x: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(
        safetrain.OutOfMemoryError, match=r"(?s)no rung is left.*(allocate|enough|CPU out of) memory"
    ):
        step(torch.ones(2, 2))
