"""The wrapper, on a miniature and, if EDGECONNECT_CHECKOUT names one, on a real checkout."""

import copy
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFilter

import safetrain
from benchmarks.allocations import Allocations
from safetrain._patch import Patch
from safetrain._wrap.edge_connect import main as wrap
from safetrain._wrap.edge_connect.data import read_mask
from safetrain._wrap.shared import vgg
from tests.examples.edgeconnect_support import gradient, relative_error, run_out_of_memory, stepped_gradients
from tests.wrap import support

REAL, needs_checkout, everywhere = support.real("EDGECONNECT_CHECKOUT")
# The real checkout uses what NumPy and torch have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader will create")


def miniature(folder, old="", new=""):
    return [support.edge_connect_miniature(folder, old, new)]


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


def hole(width, height, side=8):
    mask = Image.new("L", (width, height))
    mask.paste(255, (2, 2, 2 + side, 2 + side))
    return mask


@pytest.fixture
def configure(tmp_path):
    """Writes a config for four photographs, and returns the flags that name it."""
    for index in range(4):
        support.photograph((32, 32), 10 * index).save(tmp_path / f"image{index}.png")
        hole(32, 32, 6 + 5 * index).save(tmp_path / f"mask{index}.png")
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
            patches.enter_context(Patch.around(program, "cuda", judged))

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
    if mode == 3:
        wrap.main([*checkout, *configure(MODEL=1, MAX_ITERS=1)])
    spy.judge = True
    wrap.main([*checkout, *configure(MODEL=mode)])
    print("relative errors:", spy.errors)
    assert len(spy.errors) == 2
    assert max(spy.errors) < 1e-5
    counts = spy.program.edge_model.iteration, spy.program.inpaint_model.iteration
    assert counts == {1: (2, 0), 2: (0, 2), 3: (1, 2), 4: (2, 2)}[mode]


@everywhere
def test_splitting_keeps_the_gradients_and_the_count(checkout, configure, spy, caplog):
    def prepare(program):
        # Doubles, because rounding differs with the batch's size and deep networks magnify it.
        program.edge_model.double()
        program.inpaint_model.double()
        cramp(program, samples=1)

    spy.judge, spy.prepare = True, prepare
    with pytest.raises(safetrain.OutOfMemoryError, match="split with --min-batch 1"):
        wrap.main([*checkout, *configure()])
    wrap.main([*checkout, *configure(), "--min-batch", "1"])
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


def test_sampling_and_testing_are_guarded_and_train_nothing(tmp_path, checkout, configure, spy):
    spy.prepare = lambda program: run_out_of_memory(program.edge_model.generator, samples=1)
    wrap.main([*checkout, *configure(SAMPLE_INTERVAL=1), "--min-batch", "1"])
    assert [len(made) for made, _ in spy.program.results] == [2] * 4
    assert [int(state["step"]) for state in spy.program.edge_model.gen_optimizer.state.values()] == [2, 2]
    wrap.main([*checkout, *configure(), "--test"])
    assert len(list((tmp_path / "results").iterdir())) == 4
    assert not spy.program.edge_model.gen_optimizer.state


@everywhere
@pytest.mark.parametrize(("mode", "missing"), [(1, "EdgeModel"), (2, "InpaintingModel"), (3, "EdgeModel")])
def test_an_untrained_generator_is_not_tested(checkout, configure, mode, missing):
    with pytest.raises(safetrain.UsageError, match=rf"no .*{missing}_gen\.pth"):
        wrap.main([*checkout, *configure(MODEL=mode), "--test", "--model", str(mode)])


def test_only_the_generator_that_is_tested_needs_weights(tmp_path, checkout, configure):
    wrap.main([*checkout, *configure(MODEL=1)])
    wrap.main([*checkout, *configure(MODEL=1), "--test"])
    assert (tmp_path / "results/image0.png").exists()


def test_evaluation_logs_the_whole_batch_s_loss(tmp_path, configure, spy):
    checkout = miniature(tmp_path / "checkout", "program.train()", "program.eval()")
    losses = []
    for samples in (2, 1):
        torch.manual_seed(0)
        spy.prepare = lambda program, samples=samples: cramp(program, samples=samples)
        wrap.main([*checkout, *configure(), "--min-batch", "1"])
        losses.append(dict(spy.program.results[0][1])["l_g"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@needs_checkout
def test_its_own_samples_logs_checkpoints_and_test_script_work(tmp_path, configure, spy, vgg_file):
    every_step = {f"{name}_INTERVAL": 1 for name in ("SAMPLE", "SAVE", "LOG")}
    wrap.main([REAL, "--vgg", vgg_file, *configure(**every_step)])
    assert (tmp_path / "samples" / "joint" / "00001.png").exists()
    assert (tmp_path / "log_joint.dat").read_text().startswith("1 1 ")
    wrap.main([REAL, "--vgg", vgg_file, *configure(MAX_ITERS=4, EVAL_INTERVAL=3, LOG_INTERVAL=1)])
    assert (tmp_path / "log_joint.dat").read_text().splitlines()[1].startswith("1 3 ")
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
    ("changes", "advice", "cure"),
    [
        ({"TRAIN_FLIST": "./nowhere"}, "gives no images", {"TRAIN_FLIST": "{}/images"}),
        ({"BATCH_SIZE": 8}, "Set BATCH_SIZE: 4", {"BATCH_SIZE": 4}),
        ({"TRAIN_FLIST": "{}/one"}, "Set BATCH_SIZE: 1", {"BATCH_SIZE": 1}),
        ({"SAMPLE_INTERVAL": 5, "SAMPLE_SIZE": 12}, "Set SAMPLE_SIZE: 4", {"SAMPLE_SIZE": 4}),
        ({"INPUT_SIZE": 30}, "multiple of 4", {"INPUT_SIZE": 28}),
        ({"TRAIN_MASK_FLIST": "./nowhere"}, "set MASK: 1", {"MASK": 1}),
        ({"EDGE": 2}, "TRAIN_EDGE_FLIST .* or set EDGE: 1", {"EDGE": 1}),
        (
            {"EDGE": 2, "TRAIN_EDGE_FLIST": "{}/one"},
            "4 images but 1 edge maps: .*image1.png has no partner",
            {"TRAIN_EDGE_FLIST": "{}/images"},
        ),
        ({"MODEL": 3}, r"no .*EdgeModel_gen\.pth.* --model 1 first.* --model 4", {"MODEL": 4}),
        ({"MODEL": 5}, "MODEL .* one of 1, 2, 3, 4, not 5", {"MODEL": 1}),
        ({"GAN_LOSS": "wgan"}, "GAN_LOSS .* one of nsgan", {"GAN_LOSS": "nsgan"}),
        ({"BATCH_SIZE": 0}, "BATCH_SIZE .* a whole number from 1 up", {"BATCH_SIZE": 1}),
        ({"LR": "fast"}, "LR .* a number", {"LR": 1e-4}),
        ({"BETA2": 1}, "less than 1", {"BETA2": 0.99}),
        ({"GPU": 0}, r"must be a list, as in `GPU: \[0\]`", {"GPU": [0]}),
    ],
)
def test_settings_that_cannot_train_are_refused_and_the_advice_works(
    tmp_path, checkout, configure, capsys, changes, advice, cure
):
    def train(settings):
        paths = {name: value.format(tmp_path) for name, value in settings.items() if isinstance(value, str)}
        wrap.main([*checkout, *configure(**{"MODEL": 1, "MAX_ITERS": 1} | settings | paths)])

    with pytest.raises(safetrain.UsageError, match=advice):
        train(changes)
    train(changes | cure)
    assert (tmp_path / "EdgeModel_gen.pth").exists() and "warning" not in capsys.readouterr().err


@everywhere
@pytest.mark.parametrize("mode", ["RGBA", "LA", "CMYK"])
def test_images_and_masks_of_any_mode_train(tmp_path, checkout, configure, capsys, mode):
    for path in [tmp_path / "image1.png", *tmp_path.glob("mask?.png")]:
        Image.open(path).convert(mode).save(path, "TIFF" if mode == "CMYK" else "PNG")
    wrap.main([*checkout, *configure(MODEL=1)])
    assert "warning" not in capsys.readouterr().err
    assert (read_mask(tmp_path / "mask1.png") == np.asarray(hole(32, 32, 11))).all()


def test_nothing_stays_patched(checkout, configure):
    before = torch.mean, Path.cwd(), list(sys.path), dict(os.environ)
    wrap.main([*checkout, *configure()])
    assert (torch.mean, Path.cwd(), sys.path, dict(os.environ)) == before
    assert "src.edge_connect" not in sys.modules
    assert "str" not in vars(np)


@pytest.mark.parametrize(
    ("text", "problem"), [("", "must hold lines"), ("A:1", "must hold"), ("A: [", "Can't read")]
)
def test_a_config_that_is_no_yaml_is_named(tmp_path, checkout, text, problem):
    (tmp_path / "config.yml").write_text(text)
    with pytest.raises(safetrain.UsageError, match=problem):
        wrap.main([*checkout, "--checkpoints", str(tmp_path)])


def test_a_misspelled_setting_is_refused_and_a_fork_s_own_is_not(tmp_path, checkout, configure):
    with pytest.raises(safetrain.UsageError, match=r"SAVE_INTERVALL .* Write SAVE_INTERVAL, or remove it"):
        wrap.main([*checkout, *configure(SAVE_INTERVALL=1)])
    fork = miniature(
        tmp_path / "fork", "made, gen_loss, dis", "made, self.config.L2_LOSS_WEIGHT * gen_loss, dis"
    )
    wrap.main([*fork, *configure(SAVE_INTERVAL=1, L2_LOSS_WEIGHT=1, NOTE="mine", LR="1e-4")])
    assert (tmp_path / "EdgeModel_gen.pth").exists()


@everywhere
def test_the_last_iteration_is_saved(tmp_path, checkout, configure, spy, capsys):
    wrap.main([*checkout, *configure(MODEL=1, SAVE_INTERVAL=2)])
    saved = torch.load(tmp_path / "EdgeModel_gen.pth", weights_only=True)
    assert saved["iteration"] == 2
    torch.testing.assert_close(saved["generator"], spy.program.edge_model.generator.state_dict())
    assert "warning" not in capsys.readouterr().err
    (tmp_path / "EdgeModel_dis.pth").unlink()
    wrap.main([*checkout, *configure(MODEL=1)])
    said = capsys.readouterr().err
    assert "Raise MAX_ITERS" in said and "EdgeModel_dis.pth, so that network starts untrained" in said


@everywhere
@pytest.mark.parametrize("saved", [b"cut off", {"generator": {"other": torch.ones(1)}, "iteration": 1}])
def test_weights_that_do_not_load_are_named(tmp_path, checkout, configure, saved):
    path = tmp_path / "EdgeModel_gen.pth"
    path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path)
    with pytest.raises(safetrain.UsageError, match=r"Can't load .*EdgeModel_gen\.pth .* another network's"):
        wrap.main([*checkout, *configure(MODEL=1)])


def test_a_list_may_be_relative_and_from_windows_and_a_bad_file_is_left_out(
    tmp_path, checkout, configure, spy, capsys
):
    (tmp_path / "image0.png").rename(tmp_path / "my #1.png")
    (tmp_path / "image1.png").write_bytes(b"cut off")
    lines = "my #1.png\r\n\r\nimage1.png\r\nimage2.png\r\n"
    (tmp_path / "images").write_bytes(lines.encode("utf-16"))
    wrap.main([*checkout, *configure(TRAIN_FLIST="images")])
    assert [str(tmp_path / name) for name in ("my #1.png", "image2.png")] == spy.program.config.TRAIN_FLIST
    assert "image1.png: it isn't an image that Pillow knows. It is left out." in capsys.readouterr().err


@everywhere
def test_whole_images_train_at_any_size_but_the_smallest(tmp_path, checkout, configure, spy):
    flags = configure(MODEL=1, INPUT_SIZE=0, MAX_ITERS=1)
    for index in range(4):
        support.photograph((35, 26)).save(tmp_path / f"image{index}.png")
    wrap.main([*checkout, *flags])
    assert spy.program.edge_model.gen_optimizer.state
    for index in range(4):
        support.photograph((35, 20)).save(tmp_path / f"image{index}.png")
    with pytest.raises(safetrain.UsageError, match="is 35x20, but with INPUT_SIZE: 0"):
        wrap.main([*checkout, *flags])


@everywhere
def test_running_out_of_memory_advises_only_what_can_be_typed(checkout, configure, spy):
    spy.prepare = lambda program: cramp(program, samples=0)
    with pytest.raises(safetrain.OutOfMemoryError) as caught:
        wrap.main([*checkout, *configure(MODEL=1), "--memory-limit", "99GiB"])
    message = str(caught.value)
    assert "To go on, raise --memory-limit, or" in message and "--min-resolution PIXELS" in message
    assert "autocast" not in message and "min_batch" not in message


@everywhere
def test_by_default_running_out_of_memory_changes_nothing(tmp_path, checkout, configure, capsys):
    def train(budget):
        torch.manual_seed(0)
        random.seed(0)
        with Allocations(budget) as memory:
            wrap.main([*checkout, *configure(MODEL=1, BATCH_SIZE=4, INPUT_SIZE=64, SEED=0)])
        saved = tmp_path / "EdgeModel_gen.pth", tmp_path / "EdgeModel_dis.pth"
        weights = [torch.load(path, weights_only=True) for path in saved]
        for path in saved:
            path.unlink()
        return memory, weights

    ample, expected = train(None)
    tight, found = train(int(0.9 * ample.peak))
    assert tight.failures
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "The batch is split only with --min-batch" in capsys.readouterr().err


@pytest.fixture(scope="module")
def trained():
    """The weights of each kind of checkout, once a test has needed them."""
    return {}


@pytest.fixture
def inpaint(tmp_path, checkout, configure, monkeypatch, trained):
    """Runs --test from a folder of the user's, which holds in/a.png, in/b.png and their masks/."""
    folder = tmp_path / "mine"
    for name in ("in", "masks"):
        (folder / name).mkdir(parents=True)
    for index, name in enumerate("ab"):
        support.photograph((32, 32), 30 * index).save(folder / f"in/{name}.png")
        hole(32, 32, 8 + 8 * index).save(folder / f"masks/{name}.png")
    flags = configure(MODEL=3, MAX_ITERS=1)
    if (kind := REAL in checkout) not in trained:
        wrap.main([*checkout, *flags, "--model", "4"])
        trained[kind] = {path.name: path.read_bytes() for path in tmp_path.glob("*_gen.pth")}
    for name, saved in trained[kind].items():
        (tmp_path / name).write_bytes(saved)
    monkeypatch.chdir(folder)
    usual = "--test --input in --mask masks --output out"
    return lambda more="": wrap.main([checkout[0], *flags, *f"{usual} {more}".split()])


def changed(name):
    """Where a result differs from its input, beyond rounding."""
    result, given = (
        np.asarray(Image.open(f"{folder}/{name}").convert("RGB"), int) for folder in ("out", "in")
    )
    return np.abs(result - given).max(2) > 1


@everywhere
def test_paths_start_in_the_user_s_folder_and_masks_pair_by_name(inpaint):
    hole(32, 32, 2).save("masks/0 spare.png")
    inpaint()
    for name in ("a.png", "b.png"):
        holes = np.asarray(Image.open(f"masks/{name}")) > 0
        assert changed(name)[holes].mean() > 0.9 and not changed(name)[~holes].any()


@everywhere
def test_one_mask_serves_a_folder_of_any_sizes_depths_and_suffixes(inpaint, capsys):
    sizes = {"c.JPG": (67, 50), "d.jpeg": (9, 7), "e.PNG": (33, 30), "f.webp": (32, 32)}
    for name, size in sizes.items():
        support.photograph(size).save(f"in/{name}")
    grey = np.asarray(support.photograph((32, 32)).convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save("in/deep.png")
    Path("in/notes.txt").touch()
    inpaint("--mask masks/a.png")
    assert {name: Image.open(f"out/{name}").size for name in sizes} == sizes
    assert not any(changed(name)[16:].any() for name in ("a.png", "b.png", "e.PNG"))
    assert np.abs(np.asarray(Image.open("out/deep.png"), int)[16:, :, 0] - grey[16:]).max() <= 1
    assert "notes.txt: not images" in capsys.readouterr().err


@everywhere
def test_given_edges_are_used_whole(inpaint, configure):
    configure(NMS=0)
    support.photograph((64, 32)).save("wide.png")
    edges = Image.new("L", (64, 32))
    edges.paste(255, (60, 0, 61, 32))
    edges.save("edges.png")
    inpaint("--model 1 --input wide.png --mask masks/a.png --edge edges.png")
    assert (np.asarray(Image.open("out/wide.png"))[16:] == np.asarray(edges)[16:]).all()


@pytest.mark.parametrize(
    ("mistake", "flags", "message"),
    [
        (None, "--input nowhere", "--input nowhere is neither in .*mine nor in .*checkout"),
        (None, "--checkpoints typo", "There is no folder .*typo"),
        (None, "--output in", "would overwrite .*a.png"),
        (None, "--output in/a.png", "a.png is not a folder"),
        (lambda: os.mkdir("empty"), "--input empty", "--input gives no images: .*empty holds none"),
        (lambda: hole(8, 8).save("in/c.png"), "", "3 images but 2 masks: .*c.png has no partner"),
        (lambda: Path("in/b.png").write_text("cut off"), "", "Can't read .*b.png"),
        (lambda: Path("masks/b.png").write_text("cut off"), "", "Can't read .*masks.b.png"),
        (lambda: Path("list").write_text("in/a.png\nmasks/a.png"), "--input list", "would both be saved"),
    ],
)
def test_a_mistake_is_named_before_any_result_is_written(inpaint, mistake, flags, message):
    if mistake:
        mistake()
    before = support.contents(Path.cwd())
    with pytest.raises(safetrain.UsageError, match=message):
        inpaint(flags)
    assert support.contents(Path.cwd()) == before


def test_an_empty_mask_is_named(inpaint, capsys):
    Image.new("L", (32, 32)).save("masks/b.png")
    inpaint()
    assert "b.png is empty" in capsys.readouterr().err


def test_masks_are_read_as_people_draw_them(tmp_path):
    meant = np.asarray(hole(32, 32, 11))
    clear = np.zeros_like(meant)
    for name, pixels in {
        "ones.png": meant // 255,
        "deep.png": meant.astype(np.uint16),
        "lossy.jpg": meant,
        "red.png": np.dstack([meant, clear, clear]),
        "black on clear.png": np.dstack([clear, meant]),
        "white on clear.png": np.dstack([clear + 255, meant]),
    }.items():
        Image.fromarray(pixels).save(tmp_path / name)
        assert (read_mask(tmp_path / name) == meant).all(), name


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "JPEG saved again as PNG"])
def test_a_lossy_mask_gives_the_same_hole_under_any_name(tmp_path, kind):
    disc, path = Image.new("L", (64, 64)), tmp_path / "mask.png"
    ImageDraw.Draw(disc).ellipse((13, 13, 43, 43), fill=255)
    disc.save(path, kind.split()[0], **{"compression": "jpeg"} if kind == "TIFF" else {})
    if "again" in kind:
        Image.open(path).copy().save(path)
    assert (read_mask(path) == np.asarray(disc)).all()


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_a_lossless_mask_keeps_its_soft_edges_and_faint_regions(tmp_path, kind):
    mask = hole(64, 64, 20).filter(ImageFilter.GaussianBlur(1))
    mask.paste(1, (40, 40, 50, 50))
    mask.save(tmp_path / "mask.jpg", kind, lossless=True)
    assert ((read_mask(tmp_path / "mask.jpg") > 0) == (np.asarray(mask) > 0)).all()


@everywhere
@pytest.mark.parametrize(("encoding", "quote"), [("utf-16", '"'), ("utf-8-sig", "'"), ("cp1252", "")])
def test_the_config_and_lists_are_read_as_windows_saves_them(tmp_path, checkout, configure, encoding, quote):
    flags, config, images = configure(MODEL=1, MAX_ITERS=1), tmp_path / "config.yml", tmp_path / "images"
    config.write_text(f"# café\r\n{config.read_text()}", encoding=encoding)
    lines = images.read_text().splitlines()
    images.write_text("".join(f"{quote}{line}{quote}\r\n" for line in lines), encoding=encoding)
    wrap.main([*checkout, *flags])
    assert torch.load(tmp_path / "EdgeModel_gen.pth")["iteration"] == 1


@everywhere
def test_a_save_that_fails_at_its_last_file_changes_none(tmp_path, checkout, configure, monkeypatch):
    def save(weights, path, original=torch.save):
        original(weights, path)
        if Path(path).name == "InpaintingModel_dis.pth":
            raise OSError(28, "No space left on device")

    wrap.main([*checkout, *configure(MAX_ITERS=1)])
    flags, before = configure(MAX_ITERS=2), support.contents(tmp_path)
    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(safetrain.UsageError, match="No space left"):
        wrap.main([*checkout, *flags])
    assert support.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (
            "torch.nn.utils.clip_grad_norm_(self.parameters(), 1)",
            r"line \d+ is `torch.nn.utils.clip_grad_norm_",
        ),
        ("loss = loss * 2", r"line \d+ is `loss = loss \* 2"),
        ("if self.iteration == 2: break", r"it calls gen_loss.backward\(\) 0 times"),
    ],
)
def test_an_edit_to_backward_that_would_be_ignored_is_refused(tmp_path, configure, edit, named):
    checkout = miniature(tmp_path / "edited", "loss.backward()", f"{edit}\n            loss.backward()")
    with pytest.raises(safetrain.UnsupportedError, match=rf"backward` in .* has been edited: {named}"):
        wrap.main([*checkout, *configure(MODEL=1)])
    assert not list(tmp_path.glob("*.pth"))


def test_an_edit_that_is_moved_to_process_as_advised_is_used(tmp_path, configure, spy):
    spy.judge = True  # The oracle takes its losses from the edited `process`.
    edited = miniature(tmp_path / "edited", "return made, gen_loss,", "return made, 2 * gen_loss,")
    wrap.main([*edited, *configure()])
    assert max(spy.errors) < 1e-5


def test_an_edit_to_backward_that_leaves_the_update_alone_runs(tmp_path, configure, capsys):
    edit = "print('at', self.iteration); loss.backward(retain_graph=True)"
    wrap.main([*miniature(tmp_path / "edited", "loss.backward()", edit), *configure(MODEL=1)])
    assert "at 2" in capsys.readouterr().out
