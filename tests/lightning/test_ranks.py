"""Two gloo ranks on loopback, against one process on the whole batch."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.lightning.support import Regressor, Rows, assert_same, batches, by_hand, loader, trainer, weights


def launch(kind, folder):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "tests.lightning.two_ranks", kind, str(folder)]
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            command, cwd=Path(__file__).parents[2], env=environment, stdout=log, stderr=log
        )
        try:
            status = process.wait(400)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            status = "timed out"
        finally:
            for each in [*process.children(recursive=True), process] if process.is_running() else ():
                each.kill()
    assert status == 0, (folder / "log").read_text()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch("ddp", folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


def agreed(ranks, name, warnings=()):
    """Rank 0's result, once both are seen to have finished with the same weights."""
    first, second = (rank[name] for rank in ranks)
    if "sharded" in name and "no attribute 'record_event'" in first.get("traceback", ""):
        pytest.skip("this torch can't run FSDP2 on a CPU")
    for result in (first, second):
        assert "error" not in result, result["traceback"]
        assert result["warnings"] == list(warnings)
    assert torch.equal(first["weights"], second["weights"])
    return first


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {}),
        ("options", {"alternate": True, "g_every": 2, "accumulate": 2, "clip": 0.05}),
        ("find_unused", {}),
        ("manual", {"alternate": True}),
        ("first_forward", {}),
        ("later_backward", {"alternate": True}),
        ("manual_backward", {"alternate": True}),
        ("fabric", {"alternate": True}),
        ("fabric_tight", {"alternate": True}),
        ("accelerate", {"alternate": True}),
        ("accelerate_tight", {"alternate": True}),
    ],
)
def test_two_ranks_match_one_process(ranks, name, options):
    if name.startswith("accelerate") and importlib.util.find_spec("accelerate") is None:
        pytest.skip("needs accelerate")
    assert_same(agreed(ranks, name)["weights"], by_hand(batches(), **options))
    if name.endswith("ward"):
        assert sorted(bool(rank[name]["failures"]) for rank in ranks) == [False, True]


def test_with_a_scaler(ranks):
    wanted = by_hand(batches(), alternate=True, cast=torch.float16)
    assert_same(agreed(ranks, "scaler")["weights"], wanted, 1e-3)


def test_one_ranks_nan_is_skipped_by_both(ranks):
    result, data = agreed(ranks, "nan", ["NonFiniteWarning"]), batches()
    assert_same(result["weights"], by_hand(data[:1] + data[2:]))
    assert result["steps"] == 3


@pytest.mark.parametrize("name", ["norm", "norm_guarded"])
def test_buffers_stay_equal(ranks, name):
    torch.testing.assert_close(agreed(ranks, name)["buffers"], ranks[1][name]["buffers"], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["resumed", "sharded"])
def test_resuming_with_a_window_open(ranks, name):
    assert_same(agreed(ranks, name)["weights"], by_hand(batches() * 3, accumulate=3))


@pytest.mark.parametrize("name", ["forward", "backward", "views", "hook", "sharded", "in_place"])
def test_automatic_optimization(ranks, name):
    plain, rows = Regressor(), Rows()
    trainer(logger=rows, accumulate_grad_batches=1 if name == "hook" else 2).fit(plain, loader(batches()))
    result = agreed(ranks, f"automatic_{name}")
    assert_same(result["weights"], weights(plain))
    assert result["losses"] == pytest.approx(rows.values("loss_step"), abs=1e-5)
    assert bool(ranks[1][f"automatic_{name}"]["failures"]) == (name not in ("hook", "sharded"))


def test_a_module_that_calls_backward_trains_as_written(ranks):
    assert_same(agreed(ranks, "classic")["weights"], by_hand(batches(), alternate=True))


def test_a_step_that_communicates_trains_as_written(ranks):
    assert_same(agreed(ranks, "gathering")["weights"], by_hand(batches()))


@pytest.mark.parametrize("name", ["gan_first", "gan_later", "automatic_first", "automatic_later"])
def test_when_one_gives_up_both_raise(ranks, name):
    assert [rank[f"give_up_{name}"].get("error") for rank in ranks] == ["RankError", "OutOfMemoryError"]


def test_ddp_spawn(tmp_path):
    launch("spawn", tmp_path)
    result = torch.load(tmp_path / "0.pt", weights_only=True)
    assert_same(result["weights"], by_hand(batches(), alternate=True))
    assert result["automatic"]
