"""The example as people run it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from examples.common import images, saving
from examples.edgeconnect import data, evaluation, model, train
from safetrain import UsageError
from tests.examples.edgeconnect_support import flat, relative_error, run_out_of_memory

ROOT = Path(__file__).parents[2]
TINY = ["--size", 24, "--width", 4, "--blocks", 1, "--batch-size", 2, "--steps", 2, "--device", "cpu"]


@pytest.fixture(autouse=True)
def _brief_evaluation(monkeypatch):
    monkeypatch.setattr(evaluation, "SAMPLES", 4)


def run(out, *flags):
    train.main([str(word) for word in [*TINY, "--out", out, *flags]])
    return saving.read(out / "checkpoint.pt")


def start(*words):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def weights(saved, name):
    return flat(saved["state"][name].values())


def test_the_four_modes_build_on_each_other(tmp_path, capsys):
    # Other seeds, so that networks that weren't loaded would be far from these.
    edge = run(tmp_path / "edge", "--mode", "edge", "--seed", 1)
    inpaint = run(tmp_path / "inpaint", "--mode", "inpaint", "--seed", 2)
    both = run(tmp_path / "both", "--mode", "edge-inpaint", "--init", tmp_path / "edge", tmp_path / "inpaint")
    joint = run(tmp_path / "joint", "--init", tmp_path / "edge", tmp_path / "both" / "checkpoint.pt")
    assert torch.equal(weights(both, "edge_G"), weights(edge, "edge_G"))
    for later, earlier, name in [
        (both, inpaint, "inpaint_G"),
        (joint, both, "inpaint_G"),
        (joint, edge, "edge_G"),
    ]:
        assert 0 < relative_error(weights(later, name), weights(earlier, name)) < 0.1
    assert "generator is untrained" not in capsys.readouterr().out

    figures = {out.name: set(json.loads((out / "held-out.json").read_text())) for out in tmp_path.iterdir()}
    assert figures["edge"] == {
        "step",
        "precision",
        "recall",
        "f1",
        "f1_untrained",
        "f1_baseline",
        "f1_nearest",
    }
    assert figures["inpaint"] == {"step", "error", "error_untrained", "baseline", "error_nearest"}
    assert figures["both"] == figures["joint"] == figures["edge"] | figures["inpaint"]
    assert {Image.open(out / "held-out.png").size for out in tmp_path.iterdir()} == {(608, 730)}

    with pytest.raises(UsageError, match="Pass --width 4 --blocks 1 --no-standardise"):
        run(tmp_path / "wider", "--init", tmp_path / "edge", "--width", 8)
    with pytest.raises(UsageError, match="none of the networks"):
        run(tmp_path / "other", "--init", tmp_path / "edge", "--mode", "inpaint")


def test_only_trained_networks_are_evaluated(tmp_path):
    def evaluate(out, *flags):
        train.main([str(word) for word in [*TINY, "--steps", 0, "--out", tmp_path / out, *flags]])

    run(tmp_path / "edge", "--mode", "edge")
    init = "--init", tmp_path / "edge"
    for words in [("typo",), ("typo", *init), ("edge", "--mode", "edge", "--restart")]:
        with pytest.raises(UsageError, match="--steps 0 would evaluate untrained networks"):
            evaluate(*words)
    assert not (tmp_path / "typo").exists()
    evaluate("edge", "--mode", "edge")
    evaluate("new", "--mode", "edge", *init)
    assert (tmp_path / "new" / "held-out.json").exists()


def test_a_resumed_run_says_that_init_is_ignored(tmp_path, capsys):
    run(tmp_path / "a", "--mode", "edge")
    for flags, ignored in [((), False), (("--steps", 3), True), (("--restart",), False)]:
        run(tmp_path / "b", "--mode", "edge", "--init", tmp_path / "a", *flags)
        assert ("--init is ignored" in capsys.readouterr().out) == ignored


def test_one_image_trains_and_its_figures_are_not_called_held_out(tmp_path, capsys):
    Image.open(images.bundled("coins.png")).save(tmp_path / "only.JPEG")
    for steps in (1, 2):  # The second time, the folder also holds the run's own picture.
        run(tmp_path / "out", "--data", tmp_path, "--mode", "edge-inpaint", "--steps", steps)
    output = capsys.readouterr().out
    assert "on the training photograph" in output
    assert output.count("The edge generator is untrained") == 1


def test_other_images_get_the_command_that_uses_the_model(tmp_path):
    run(tmp_path / "my run", "--steps", 1)
    Image.open(images.bundled("coins.png")).save(tmp_path / "mine.png")
    with pytest.raises(UsageError, match=r"edgeconnect\.inpaint '.*my run' IMAGE.*\n.*--restart deletes"):
        run(tmp_path / "my run", "--data", tmp_path, "--steps", 0)
    with pytest.raises(UsageError, match="Pass --no-guided"):
        run(tmp_path / "new", "--guided", "--init", tmp_path / "my run")


def test_edges_are_scored_within_two_pixels():
    true, mask = torch.zeros(1, 1, 20, 20), torch.ones(1, 1, 20, 20)
    true[..., 5], mask[..., 15:] = 1, 0
    batch = data.Batch(None, None, true, mask)
    assert evaluation.edge_scores(true.roll(2, -1) + true.roll(12, -1), batch) == (1, 1, 1)
    assert evaluation.edge_scores(true.roll(3, -1), batch) == (0, 0, 0)
    assert evaluation.edge_scores(mask, batch) == pytest.approx((1 / 3, 1, 1 / 2))


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    process = start(
        "examples.edgeconnect", *TINY, "--out", tmp_path / "a", "--steps", 10**6, "--save-every", 1
    )
    try:
        while not (tmp_path / "a" / "held-out.png").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
    finally:
        process.kill()
        process.communicate()
    steps = saving.read(tmp_path / "a" / "checkpoint.pt")["step"] + 3
    resumed, unbroken = (run(tmp_path / name, "--steps", steps) for name in "ab")
    for name in ("edge_G", "edge_D", "inpaint_G", "inpaint_D"):
        assert torch.equal(weights(resumed, name), weights(unbroken, name))


def test_two_ranks_take_the_steps_of_one_process(tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    output = finish(start(*torchrun, "-m", "examples.edgeconnect", *TINY, "--out", tmp_path / "two"))
    assert output.count("with 2 ranks") == output.count("mean absolute error") == 1
    two, one = saving.read(tmp_path / "two" / "checkpoint.pt"), run(tmp_path / "one")
    for name in ("edge_G", "edge_D", "inpaint_G", "inpaint_D"):
        # With no momentum, Adam's first moment is the last step's gradient.
        found, expected = (
            flat(state["exp_avg"] for state in saved["state"][f"{name}_optimizer"]["state"].values())
            for saved in (two, one)
        )
        assert relative_error(found, expected) < 1e-2
        assert relative_error(weights(two, name), weights(one, name)) < 1e-4


def demo(out, *flags):
    train.main(
        [str(word) for word in ["--preset", "demo", "--minutes", 0, "--device", "cpu", "--out", out, *flags]]
    )
    return json.loads((out / "held-out.json").read_text())


def test_the_demo_learns_with_the_paper_s_generators(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(evaluation, "SAMPLES", 24)
    first, later = (demo(tmp_path, "--steps", steps) for steps in (1, 60))
    assert "guided" not in saving.read(tmp_path / "checkpoint.pt")["recipe"]
    assert first["error_untrained"] == pytest.approx(later["error_untrained"])
    assert later["error"] < later["baseline"] < later["error_untrained"]
    output = capsys.readouterr().out
    assert f"{later['error']:.4f}" in output and f"{later['error_untrained']:.4f}" in output
    assert "the batch may be split" in output and "cropped only if you pass --min-resolution" in output


@pytest.mark.sweep
def test_the_whole_demo_is_well_ahead_of_its_start_and_of_the_mean_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "SAMPLES", 96)
    figures = demo(tmp_path)
    assert figures["error"] < 0.7 * min(figures["error_untrained"], figures["baseline"])


def test_the_untrained_score_is_that_of_networks_that_learn_nothing(tmp_path):
    figures = demo(tmp_path, "--mode", "inpaint", "--lr", 0, "--steps", 1)
    assert figures["error"] == pytest.approx(figures["error_untrained"], rel=1e-4)


@pytest.mark.parametrize("generators", ["--guided", "--no-guided"])
def test_a_resumed_run_keeps_its_settings_unless_others_are_typed(tmp_path, capsys, generators):
    demo(tmp_path, generators, "--lr", 2e-3, "--size", 24, "--steps", 1)
    before = saving.read(tmp_path / "checkpoint.pt")["recipe"]
    assert "keeps its own" not in capsys.readouterr().out
    assert demo(tmp_path, "--steps", 2)["step"] == 2
    assert saving.read(tmp_path / "checkpoint.pt")["recipe"] == before
    assert "keeps its own settings: size=24, lr=0.002" in capsys.readouterr().out
    with pytest.raises(UsageError, match="size was 24 and is now 32"):
        demo(tmp_path, "--size", 32, "--steps", 3)
    demo(tmp_path, "--restart", "--steps", 1)
    assert saving.read(tmp_path / "checkpoint.pt")["recipe"]["size"] == 32


def test_a_run_recovers_from_its_memory_limit(tmp_path):
    # The whole batch needs about 110 MiB and half of it about 75, with the kernels that torch builds.
    sizes = ["--guided", "--size", 64, "--batch-size", 16, "--blocks", 2, "--memory-allowance", 90]
    flags = ["--preset", "demo", "--steps", 3, "--minutes", 0, "--device", "cpu", "--out", tmp_path]
    output = finish(start("examples.edgeconnect", *flags, *sizes))
    assert "ran out of memory" in output
    assert "samples at a time" in output
    figures = json.loads((tmp_path / "held-out.json").read_text())
    assert figures["error"] < 0.9 * figures["baseline"]
    assert figures["f1"] > 1.3 * figures["f1_baseline"]


def test_crops_are_used_only_if_allowed(tmp_path, monkeypatch, caplog, capsys):
    def cramped(*args, build=model.build_networks, **kwargs):
        networks = build(*args, **kwargs)
        run_out_of_memory(networks["inpaint_D"], samples=2, side=28)
        return networks

    monkeypatch.setattr(model, "build_networks", cramped)
    with pytest.raises(torch.OutOfMemoryError, match=r"To go on, allow .* --min-resolution PIXELS") as caught:
        run(tmp_path, "--size", 32)
    assert "min_resolution" not in str(caught.value)
    assert run(tmp_path, "--size", 32, "--min-resolution", 24)["step"] == 2
    assert "at 24x24" in caplog.text
    assert "may be cropped down to 24 pixels" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [("--size", 30), ("--size", 16), ("--min-resolution", 8), ("--beta1", 1)])
def test_impossible_settings_are_refused(tmp_path, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, *flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.gpu
def test_the_demo_trains_on_a_gpu(tmp_path):
    output = finish(start("examples.edgeconnect", "--preset", "demo", "--steps", 10, "--out", tmp_path))
    figures = json.loads((tmp_path / "held-out.json").read_text())
    assert "on cuda:0" in output
    assert figures["error"] < figures["error_untrained"]
