"""Two real processes on gloo. Starting them is slow, so one pair runs every scenario."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.ranks.scenarios import SCENARIOS


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, "-m", "tests.ranks.scenarios", str(folder)]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath, env=environment)
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.wait(timeout=500)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, results):
    if "fsdp2" in name and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch's FSDP2 needs a GPU")
    failures = [result.get(name, "never finished") for result in results]
    assert not any(failures), "\n".join(failures)
