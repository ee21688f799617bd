"""The wrapper, on a miniature and, if EDGECONNECT_CHECKOUT names one, on a real checkout."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import safetrain
from examples.common import images, vgg
from examples.edgeconnect import masks, wrap
from tests.examples.edgeconnect_support import gradient, relative_error, run_out_of_memory, stepped_gradients

REAL = os.environ.get("EDGECONNECT_CHECKOUT")
needs_checkout = pytest.mark.skipif(not REAL, reason="set EDGECONNECT_CHECKOUT to a checkout of edge-connect")
everywhere = pytest.mark.parametrize(
    "checkout", ["miniature", pytest.param("real", marks=needs_checkout)], indirect=True
)
# The real checkout uses what NumPy and torch have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def miniature(folder, old="", new=""):
    source = Path(__file__).with_name("edgeconnect_miniature.py").read_text()
    assert old in source
    files = {
        "train.py": "from src.edge_connect import main\nmain(1)",
        "test.py": "from src.edge_connect import main\nmain(2)",
        "src/__init__.py": "",
        "src/edge_connect.py": source.replace(old, new),
        "src/models.py": "# class InpaintingModel is in edge_connect.py",
        "src/dataset.py": "from .edge_connect import Dataset  # with its def load_flist",
    }
    (folder / "src").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return [str(folder)]


@pytest.fixture(scope="module")
def vgg_file(tmp_path_factory):
    features = vgg.layers()
    for layer in features:
        if isinstance(layer, torch.nn.Conv2d):  # Torch's own scale would leave the deep layers silent.
            torch.nn.init.kaiming_normal_(layer.weight)
    path = tmp_path_factory.mktemp("vgg") / "vgg.pth"
    torch.save(features.state_dict(), path)
    return str(path)


@pytest.fixture
def checkout(request, tmp_path):
    """The start of a command line."""
    if getattr(request, "param", "miniature") == "real":
        return [REAL, "--vgg", request.getfixturevalue("vgg_file")]
    return miniature(tmp_path / "checkout")


@pytest.fixture
def configure(tmp_path):
    """Writes a config for four photographs, and returns the flags that name it."""
    for index, name in enumerate(["coffee.png", "chelsea.png", "coins.png", "astronaut.png"]):
        Image.open(images.bundled(name)).resize((32, 32)).save(tmp_path / f"image{index}.png")
        Image.fromarray(masks.irregular(32, np.random.default_rng(index))).save(tmp_path / f"mask{index}.png")
    for kind in ("image", "mask"):
        (tmp_path / f"{kind}s").write_text("".join(f"{tmp_path}/{kind}{index}.png\n" for index in range(4)))
    (tmp_path / "one").write_text(f"{tmp_path}/image0.png\n")

    def write(**changes):
        config = {"MODEL": 4, "MASK": 3, "BETA1": 0, "BETA2": 0.9, "BATCH_SIZE": 2, "INPUT_SIZE": 32}
        config |= {"MAX_ITERS": 2, "SAMPLE_INTERVAL": 0, "SAMPLE_SIZE": 2, "EVAL_INTERVAL": 0, "GPU": []}
        for part in ("TRAIN", "VAL", "TEST"):
            config |= {f"{part}_FLIST": f"{tmp_path}/images", f"{part}_MASK_FLIST": f"{tmp_path}/masks"}
        (tmp_path / "config.yml").write_text(json.dumps(config | changes))
        return ["--checkpoints", str(tmp_path)]

    return write


def oracle(mode, edge, inpaint, colour, grey, lines, holes):
    """Each optimizer's gradient, from the checkout's own losses on the whole batch."""
    expected, edge_loss = {}, 0
    if mode in (1, 4):
        drawn, edge_loss, dis_loss, _ = edge.process(grey, lines, holes)
        expected["edge_D"] = gradient(dis_loss, edge.discriminator)
    if mode == 3:
        drawn = edge(grey, lines, holes)
    if mode != 1:
        _, loss, dis_loss, _ = inpaint.process(
            colour, lines if mode == 2 else drawn.where(holes > 0, lines), holes
        )
        expected["inpaint_D"] = gradient(dis_loss, inpaint.discriminator)
        expected["inpaint_G"] = gradient(loss, inpaint.generator)
        edge_loss = edge_loss + loss
    if mode in (1, 4):
        expected["edge_G"] = gradient(edge_loss, edge.generator)
    return expected


@pytest.fixture
def spy(monkeypatch):
    """Keeps the wrapped `program`, calls `prepare` on it, and with `judge`, lists each step's `errors`."""
    seen = SimpleNamespace(errors=[], prepare=lambda program: None, judge=False)

    def take_over(program, options, patches, original=wrap.take_over):
        seen.program = program
        models = {"edge": program.edge_model, "inpaint": program.inpaint_model}
        twins = copy.deepcopy(models, {id(program.config): program.config})
        optimizers = {f"{name}_G": model.gen_optimizer for name, model in models.items()}
        optimizers |= {f"{name}_D": model.dis_optimizer for name, model in models.items()}

        def judged(step, *batch):
            dtype = next(program.edge_model.parameters()).dtype
            batch = [tensor.to(dtype) for tensor in batch]
            for name, twin in twins.items():
                twin.to(dtype).load_state_dict(models[name].state_dict())
            expected = oracle(program.config.MODEL, *twins.values(), *batch)
            with stepped_gradients(optimizers) as found:
                result = step(*batch)
            assert found.keys() == expected.keys()
            seen.errors.append(max(relative_error(found[name], expected[name]) for name in expected))
            return result

        seen.prepare(program)
        original(program, options, patches)
        if seen.judge:
            patches.wrap(program, "cuda", judged)

    monkeypatch.setattr(wrap, "take_over", take_over)
    return seen


def cramp(program, **room):
    for model in (program.edge_model, program.inpaint_model):
        run_out_of_memory(model.discriminator, **room)


@everywhere
def test_the_checkout_fails_by_itself(checkout, configure, monkeypatch):
    monkeypatch.setattr(wrap, "take_over", lambda *_: None)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        wrap.main([*checkout, *configure()])


@everywhere
@pytest.mark.parametrize("mode", [1, 2, 3, 4])
def test_each_mode_steps_with_the_oracle_s_gradients(checkout, configure, spy, mode):
    spy.judge = True
    wrap.main([*checkout, *configure(MODEL=mode)])
    print("relative errors:", spy.errors)
    assert len(spy.errors) == 2
    assert max(spy.errors) < 1e-5
    counts = spy.program.edge_model.iteration, spy.program.inpaint_model.iteration
    assert counts == {1: (2, 0), 2: (0, 2), 3: (0, 2), 4: (2, 2)}[mode]


@everywhere
def test_splitting_keeps_the_gradients_and_the_count(checkout, configure, spy, caplog):
    def prepare(program):
        # Doubles, because rounding differs with the batch's size and deep networks magnify it.
        program.edge_model.double()
        program.inpaint_model.double()
        cramp(program, samples=1)

    spy.judge, spy.prepare = True, prepare
    wrap.main([*checkout, *configure()])
    print("relative errors:", spy.errors)
    assert "1 sample at a time" in caplog.text
    assert max(spy.errors) < 1e-9
    assert spy.program.edge_model.iteration == spy.program.inpaint_model.iteration == 2


@everywhere
def test_the_loop_goes_on_with_crops(checkout, configure, spy, caplog):
    spy.prepare = lambda program: cramp(program, samples=2, side=28)
    wrap.main([*checkout, *configure(), "--min-resolution", "24"])
    assert "at 24x24" in caplog.text
    assert spy.program.inpaint_model.iteration == 2


def test_sampling_and_testing_are_guarded_and_train_nothing(checkout, configure, spy):
    spy.prepare = lambda program: run_out_of_memory(program.edge_model.generator, samples=1)
    wrap.main([*checkout, *configure(SAMPLE_INTERVAL=1)])
    assert [len(made) for made, _ in spy.program.results] == [2] * 4
    assert [int(state["step"]) for state in spy.program.edge_model.gen_optimizer.state.values()] == [2, 2]
    for model in (spy.program.edge_model, spy.program.inpaint_model):
        model.gen_weights_path.touch()
    wrap.main([*checkout, *configure(), "--test"])
    assert len(spy.program.results) == 1
    assert not spy.program.edge_model.gen_optimizer.state


@everywhere
@pytest.mark.parametrize(("mode", "missing"), [(1, "EdgeModel"), (2, "InpaintingModel"), (3, "EdgeModel")])
def test_an_untrained_generator_is_not_tested(checkout, configure, mode, missing):
    with pytest.raises(safetrain.UsageError, match=rf"no .*{missing}_gen\.pth"):
        wrap.main([*checkout, *configure(MODEL=mode), "--test", "--model", str(mode)])


def test_only_the_generator_that_is_tested_needs_weights(tmp_path, checkout, configure):
    (tmp_path / "EdgeModel_gen.pth").touch()
    wrap.main([*checkout, *configure(MODEL=1), "--test"])


def test_evaluation_logs_the_whole_batch_s_loss(tmp_path, configure, spy):
    checkout = miniature(tmp_path / "checkout", "program.test()", "program.eval()")
    losses = []
    for samples in (2, 1):
        torch.manual_seed(0)
        spy.prepare = lambda program, samples=samples: cramp(program, samples=samples)
        wrap.main([*checkout, *configure(), "--test"])
        losses.append(dict(spy.program.results[0][1])["l_g"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@needs_checkout
def test_its_own_samples_logs_checkpoints_and_test_script_work(tmp_path, configure, spy, vgg_file):
    every_step = {f"{name}_INTERVAL": 1 for name in ("SAMPLE", "SAVE", "LOG")}
    wrap.main([REAL, "--vgg", vgg_file, *configure(**every_step)])
    assert (tmp_path / "samples" / "joint" / "00001.png").exists()
    assert (tmp_path / "log_joint.dat").read_text().startswith("1 1 ")
    wrap.main([REAL, "--vgg", vgg_file, *configure(MAX_ITERS=3, EVAL_INTERVAL=2, LOG_INTERVAL=1)])
    assert (tmp_path / "log_joint.dat").read_text().splitlines()[1].startswith("1 2 ")
    wrap.main([REAL, "--test", *configure(), "--model", "3"])
    assert len(list((tmp_path / "results").iterdir())) == 4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.backward(*losses)", "model.backward(2 * losses[0], losses[1])"),
        ("model.backward(*losses)", "model.backward(losses[0].add_(1), losses[1])"),
        ("torch.where(masks > 0, made, lines)", "made"),
    ],
)
def test_a_loop_that_asks_for_another_update_is_refused(tmp_path, configure, old, new):
    with pytest.raises(safetrain.UnsupportedError, match="isn't the published one"):
        wrap.main([*miniature(tmp_path / "checkout", old, new), *configure()])


@everywhere
@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"TRAIN_FLIST": "./nowhere"}, "gives no images"),
        ({"BATCH_SIZE": 8}, "Set BATCH_SIZE: 4"),
        ({"TRAIN_FLIST": "{}/one"}, "Set BATCH_SIZE: 1"),
        ({"SAMPLE_INTERVAL": 5, "SAMPLE_SIZE": 12}, "Set SAMPLE_SIZE: 4"),
        ({"INPUT_SIZE": 30}, "multiple of 4"),
        ({"TRAIN_MASK_FLIST": "./nowhere"}, "set MASK: 1"),
    ],
)
def test_settings_that_cannot_train_are_refused(tmp_path, checkout, configure, changes, remedy):
    changes = {
        name: value.format(tmp_path) if isinstance(value, str) else value for name, value in changes.items()
    }
    with pytest.raises(safetrain.UsageError, match=remedy):
        wrap.main([*checkout, *configure(**changes)])


@everywhere
@pytest.mark.parametrize("mode", ["RGBA", "LA", "CMYK"])
def test_images_and_masks_of_any_mode_train(tmp_path, checkout, configure, spy, capsys, mode):
    def read(program):
        import scipy.misc

        assert scipy.misc.imread(tmp_path / "image1.png").shape == (32, 32, 3)
        assert REAL in checkout or program.train_dataset.load_mask(tmp_path / "mask1.png").shape == (32, 32)

    for path in [tmp_path / "image1.png", *tmp_path.glob("mask?.png")]:
        Image.open(path).convert(mode).save(path, "TIFF" if mode == "CMYK" else "PNG")
    spy.prepare = read
    wrap.main([*checkout, *configure(MODEL=1)])
    assert "loading error" not in capsys.readouterr().out


def test_nothing_stays_patched(checkout, configure):
    before = torch.mean, Path.cwd(), list(sys.path), dict(os.environ)
    wrap.main([*checkout, *configure()])
    assert (torch.mean, Path.cwd(), sys.path, dict(os.environ)) == before
    assert "src.edge_connect" not in sys.modules
    assert "str" not in vars(np)


def test_as_a_script_it_refuses_another_folder(tmp_path):
    done = subprocess.run([sys.executable, wrap.__file__, "."], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: . is not a checkout of knazeri/edge-connect: it has no train.py")
