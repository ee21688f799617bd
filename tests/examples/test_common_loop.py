"""The shared loop and flags, on a job whose result depends on every random generator."""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import safetrain
from examples.common import cli, loop, saving, world
from examples.common.borrowed import memory_limit
from safetrain import UsageError

ROOT = Path(__file__).parents[2]
HERE = world.World(torch.device("cpu"))
PRESETS = {"full": {"steps": 6, "out": None}, "quick": {"steps": 2, "seed": 5}}


def parse(*flags):
    return cli.parse(argparse.ArgumentParser(), list(map(str, flags)), PRESETS)


def make_batch(step):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(step))


def train(out, *flags, during=lambda batch: None, recipe=None, preview=None, batch=make_batch, here=HERE):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
    optimizer = torch.optim.Adam(network.parameters(), 0.1)

    def step(batch):
        during(batch)
        loss = (network(batch) - random.random() - np.random.rand()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss": loss.detach()}

    job = loop.Job(recipe or {"lr": 0.1}, {"net": network, "opt": optimizer}, batch, step, preview)
    return loop.train(job, parse("--out", out, *flags), here), network[1].weight


def at_step(number, action):
    return lambda batch: torch.equal(batch, make_batch(number - 1)) and action()


def saved_step(out):
    return saving.read(out / loop.CHECKPOINT)["step"]


@pytest.fixture
def hangup():
    """SIGHUP as it is without nohup, but harmless."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_crashed_run_resumes_to_the_same_weights(tmp_path, capsys):
    _, unbroken = train(tmp_path / "a")
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "b", "--save-every", 2, during=at_step(4, lambda: 1 / 0))
    done, resumed = train(tmp_path / "b", "--workers", 1)
    assert "Resuming from step 2" in capsys.readouterr().out
    assert done == 6
    assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_step_and_saves(tmp_path, number, hangup):
    before = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, during=at_step(3, lambda: signal.raise_signal(number)))
    assert saved_step(tmp_path) == 3
    assert signal.getsignal(number) is before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_workers_too_saves_and_leaves_none(tmp_path, number, hangup):
    workers, others = [], set(multiprocessing.active_children())

    def signal_all():
        workers.extend(set(multiprocessing.active_children()) - others)
        for pid in (*(worker.pid for worker in workers), os.getpid()):
            os.kill(pid, number)
        time.sleep(0.3)
        assert all(worker.is_alive() for worker in workers)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, "--workers", 1, "--steps", 99, during=at_step(3, signal_all))
    assert saved_step(tmp_path) == 3
    assert [worker.is_alive() for worker in workers] == [False]


def test_a_repeated_hangup_still_saves(tmp_path, hangup):
    signal.signal(signal.SIGHUP, lambda *_: pytest.fail("the second ended the run"))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, during=lambda _: [signal.raise_signal(signal.SIGHUP) for _ in range(2)])
    assert saved_step(tmp_path) == 1


def test_under_nohup_a_hangup_changes_nothing(tmp_path, hangup):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert train(tmp_path, during=lambda _: signal.raise_signal(signal.SIGHUP))[0] == 6


def test_a_busy_worker_ends_with_a_killed_run():
    script = (
        "import os, time; from examples.common import stopping\n"
        "for _ in stopping.batches(time.sleep, range(0, 200, 100), 1): os._exit(0)"
    )
    # The output ends only when the worker has gone too.
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=80, check=True)


def bad_fourth_batch(step):
    if step == 3:
        raise UsageError("bad file")
    return make_batch(step)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_file_saves_the_steps_before_it(tmp_path, workers):
    with pytest.raises(UsageError, match="bad file"):
        train(tmp_path / "a", "--workers", workers, batch=bad_fourth_batch)
    assert saved_step(tmp_path / "a") == 3
    assert torch.equal(train(tmp_path / "a")[1], train(tmp_path / "b")[1])


def test_one_rank_s_bad_file_saves_and_stops_both(tmp_path):
    script = (
        "import sys; from tests.examples.test_common_loop import *\n"
        "with world.join('cpu') as here, pytest.raises(UsageError, match=['Another rank', 'bad file'][here.rank]):\n"
        "    train(sys.argv[1], '--workers', 1, batch=[make_batch, bad_fourth_batch][here.rank], here=here)"
    )
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
    command = [sys.executable, *torchrun.split(), sys.executable, "-c", script, tmp_path]
    subprocess.run(command, cwd=ROOT, timeout=200, check=True)
    assert saved_step(tmp_path) == 3


def test_the_clock_stops_a_run(tmp_path, capsys):
    assert train(tmp_path, "--minutes", 1e-6)[0] == saved_step(tmp_path) == 1
    assert "Stopped at the limit" in capsys.readouterr().out


def test_a_finished_run_is_kept_unless_restarted(tmp_path, capsys):
    _, weights = train(tmp_path)
    assert torch.equal(train(tmp_path, "--steps", 3)[1], weights)
    assert "already at step 6" in capsys.readouterr().out
    train(tmp_path, "--steps", 3, "--restart")
    assert saved_step(tmp_path) == 3


def test_previews_follow_the_saves(tmp_path):
    seen = []
    train(tmp_path, "--save-every", 2, preview=lambda: seen.append(saved_step(tmp_path)))
    assert seen == [2, 4]


def test_another_run_s_checkpoint_is_refused_and_kept(tmp_path):
    train(tmp_path, "--steps", 2)
    with pytest.raises(UsageError, match=r"lr was 0\.1 and is now 0\.2.*--restart"):
        train(tmp_path, recipe={"lr": 0.2})
    assert saved_step(tmp_path) == 2


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: torch.save({"model": {}}, path), "wasn't written by"),
        (lambda path: torch.save(saving.read(path) | {"format": 2}, path), "has format 2"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, write, reason):
    train(tmp_path, "--steps", 1)
    write(tmp_path / loop.CHECKPOINT)
    with pytest.raises(UsageError, match=reason):
        train(tmp_path)


def test_an_unusable_folder_is_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Can't write"):
        train(tmp_path / "file", during=lambda batch: pytest.fail("it trained"))


def test_the_guard_s_messages_show_with_their_step(tmp_path, capsys):
    logger = logging.getLogger("safetrain")
    handlers = list(logger.handlers)
    train(tmp_path, during=at_step(2, lambda: logger.warning("splitting")))
    assert "[step 2] splitting" in capsys.readouterr().err
    assert logger.handlers == handlers


def test_flags_override_a_preset_which_overrides_the_first():
    assert (parse().steps, parse().seed) == (6, 0)
    options = parse("--steps", 9, "--preset", "quick")
    assert (options.steps, options.seed) == (9, 5)


@pytest.mark.parametrize(
    "flags",
    [("--steps", -1), ("--minutes", "nan"), ("--save-every", 0), ("--preset", "x"), ("--memory-limit", "11")],
)
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(*flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err


def test_a_mistake_ends_with_one_plain_line(capsys):
    def main():
        raise UsageError("no \x1b[2Jé.png")

    with pytest.raises(SystemExit, match="2"):
        cli.run(main)
    assert capsys.readouterr().err == "error: no \\x1b[2Jé.png\n"


def test_a_refused_step_ends_with_its_message_and_notes(capsys):
    def main():
        error = safetrain.NonFiniteError("stalled")
        error.add_note("in G")
        raise error

    with pytest.raises(SystemExit, match="1"):
        cli.run(main)
    assert capsys.readouterr().err == "error: stalled\nin G\n"


def test_the_allowance_counts_from_the_memory_in_use():
    state = torch.get_rng_state()
    limit = memory_limit(parse("--memory-allowance", 500), HERE.device)
    assert (limit - psutil.Process().memory_info().rss) / 2**20 == pytest.approx(500, abs=20)
    assert torch.equal(torch.get_rng_state(), state)
    assert memory_limit(parse("--memory-allowance", 500, "--memory-limit", "2GiB"), HERE.device) == "2GiB"
    assert memory_limit(parse(), HERE.device) is None


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(UsageError, match="Pass --device cpu"):
        world.choose_device(name)


@pytest.mark.gpu
def test_a_gpu_is_used_when_there_is_one():
    assert world.choose_device() == torch.device("cuda", 0)


def test_ranks_share_a_batch_evenly():
    second = world.World(HERE.device, rank=1, size=2)
    assert second.share(8) == range(4, 8)
    with pytest.raises(UsageError, match="--batch-size 8"):
        second.share(7)
