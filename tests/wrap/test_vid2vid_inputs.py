"""Mistakes in vid2vid's data, flags and weights: on a miniature and, with VID2VID_CHECKOUT, on the real thing."""

import random
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.allocations import Allocations
from safetrain._wrap.shared.terminal import InputError
from safetrain._wrap.vid2vid import frames
from safetrain._wrap.vid2vid import main as wrap
from tests.wrap import support

REAL, needs_checkout, everywhere = support.real("VID2VID_CHECKOUT")
BOTH = "--dataroot clips --checkpoints_dir runs --name run --phase train --gpu_ids -1 --loadSize 64 --ngf 4 "
BOTH += "--n_blocks 2 --n_blocks_local 1 --n_downsample_G 2 --nThreads 0"
TRAIN = f"{BOTH} --ndf 2 --n_layers_D 2 --no_vgg --niter 1 --niter_decay 0 --n_frames_total 1"
TEST = f"{BOTH} --test --results_dir out"
RUN = Path("runs/run")


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    return support.vid2vid_miniature(tmp_path_factory.mktemp("miniature"))


@pytest.fixture
def checkout(request, miniature):
    return REAL if getattr(request, "param", "") == "real" else miniature


@pytest.fixture
def run(checkout, tmp_path, monkeypatch, capsys):
    """Runs a command from a folder with one video of five frames, and returns its warnings."""
    support.write_videos(tmp_path / "clips", length=5)
    shutil.copytree(tmp_path / "clips/train_B", tmp_path / "clips/train_A", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(flags=TRAIN):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        capsys.readouterr()
        wrap.main([checkout, *flags.split()])
        return "\n".join(line for line in capsys.readouterr().err.splitlines() if line.startswith("warning"))

    return run


def assert_same(a, b):
    torch.testing.assert_close(support.weights(Path(a)), support.weights(Path(b)), rtol=0, atol=0)


def resave(pattern, change):
    for path in Path("clips").glob(pattern):
        change(Image.open(path)).save(path)


@everywhere
def test_grey_transparent_and_deep_frames_train_as_rgb_does(run):
    resave("train_[AB]/0/*", lambda image: image.convert("L").convert("RGB"))
    assert run() == ""
    for time, mode in enumerate(["L", "RGBA", "LA"]):
        resave(f"train_[AB]/0/{time}.png", lambda image, mode=mode: image.convert(mode))
    resave(
        "train_[AB]/0/3.png", lambda image: Image.fromarray(np.uint16(257) * np.asarray(image.convert("L")))
    )
    assert run(f"{TRAIN} --name mixed") == ""
    assert_same(RUN, "runs/mixed")


@everywhere
def test_maps_of_one_channel_may_be_saved_in_colour(run):
    flags = f"{TRAIN} --input_nc 1 --use_instance"
    resave("train_A/0/*", lambda image: image.convert("L"))
    run(flags)
    resave("train_[Ai]*/0/*", lambda image: image.convert("RGB"))
    run(f"{flags} --name colour")
    assert_same(RUN, "runs/colour")


@everywhere
def test_stray_files_are_named_and_left_out(run):
    run()
    strays = ["train_A/0/notes.txt", "train_B/0/cover.jpg", "train_B/poster.png"]
    for name in [*strays, "train_B/0/._1.png"]:
        shutil.copy("clips/train_B/0/4.png", f"clips/{name}")
    Path("clips/train_B/0/2.png").rename("clips/train_B/0/2.Png")
    said = run(f"{TRAIN} --name strays")
    assert all(str(Path(name)) in said for name in strays) and "._1" not in said
    assert_same(RUN, "runs/strays")


def shorten():
    for path in Path("clips").glob("*/0/[234].png"):
        path.unlink()


@everywhere
@pytest.mark.parametrize(
    ("mistake", "flags", "message"),
    [
        (
            lambda: Path("clips/train_A/0/4.png").unlink(),
            "",
            r"train_A.0 holds 4 files, but .*train_B.0 holds 5: .*train_B.0.4\.png has no partner",
        ),
        (lambda: shutil.copytree("clips/train_B/0", "clips/train_B/1"), "", "2: .*train_B.1 has no partner"),
        (lambda: Path("clips/train_B/0/4.png").write_text("cut off"), "", r"Can't read .*4\.png"),
        (shorten, "", "too short: it has 2 frames"),
        (None, "--dataroot clips/train_A", r"no frames in .*train_A. Set --dataroot"),
        (None, "--dataroot nowhere", "--dataroot nowhere is neither in"),
        (None, "--input_nc 6", "doesn't have the 6 channels"),
        (None, "--loadSize 32", "is 32x32 once scaled, .* at least 64"),
        (None, "--label_nc 4 --fg", "--fg_labels 26 must list class numbers below 4"),
        (None, "--batchSize 0", "--batchSize must be at least 1"),
        (None, "--fp16", "needs apex"),
        (None, "--continue_train", r"no .*latest_net_G0\.pth"),
        (None, "--checkpoints_dir clips/train_A/0/0.png", "is not a folder"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(run, monkeypatch, mistake, flags, message):
    monkeypatch.setattr("safetrain.gan_step", lambda _: pytest.fail("It trained."))
    if mistake:
        mistake()
    with pytest.raises(InputError, match=message):
        run(f"{TRAIN} {flags}")


@everywhere
@pytest.mark.parametrize(
    ("mistake", "advice", "cure"),
    [
        ("--dataroot clips/train_A", "Set --dataroot to the folder that holds train_A", "--dataroot clips"),
        ("--input_nc 6", "pass --input_nc 3", "--input_nc 3"),
        ("--loadSize 32", "at least 64. Change --loadSize", "--loadSize 64"),
        (
            "--n_frames_total 4 --max_frames_per_gpu 4",
            "--max_frames_per_gpu needs 6",
            "--max_frames_per_gpu 1",
        ),
        ("--output_nc 1", "must be 3", "--output_nc 3"),
        ("--batchSize 0", "must be at least 1", "--batchSize 1"),
        ("--niter 0", "add up to no epochs", "--niter 1"),
        (
            "--checkpoints_dir clips/train_A/0/0.png",
            "Choose another --checkpoints_dir",
            "--checkpoints_dir b",
        ),
        ("--fp16", "Drop it", ""),
        ("--fg", "leave out --fg", ""),
    ],
)
def test_the_advice_on_a_flag_works(run, mistake, advice, cure):
    with pytest.raises(InputError, match=advice):
        run(f"{TRAIN} {mistake}")
    assert run(f"{TRAIN} {mistake} {cure}" if cure else TRAIN) == ""


@everywhere
@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((64, 64, 3), (128, 64, 128), np.uint8), "4.png is an RGB image"),
        (np.full((64, 64), 4, np.uint8), "4.png doesn't fit 4 classes"),
        (np.full((64, 64), 255, np.uint8), "If 255 marks .* a class of their own"),
        (np.ones((64, 64), np.uint16), "4.png has more than 8 bits"),
    ],
)
def test_bad_labels_are_named(run, pixels, message):
    support.write_videos(Path("clips"), length=5)
    Image.fromarray(pixels).save("clips/train_A/0/4.png")
    with pytest.raises(InputError, match=message):
        run(f"{TRAIN} --label_nc 4")


@everywhere
def test_other_flags_neither_load_nor_overwrite_a_checkpoint(run):
    run()
    before = support.contents(RUN)
    for flags, cure in {
        "--ngf 8": "pass --ngf 4",
        "--n_blocks 4": "pass --n_blocks 2",
        "--input_nc 1": "pass --input_nc 3",
        "--n_scales_spatial 2": "Pass --n_scales_spatial 1",
    }.items():
        for command in (f"{TRAIN} --continue_train --niter 2", f"{TEST} --use_real_img"):
            with pytest.raises(InputError, match=cure):
                run(f"{command} {flags}")
        assert run(f"{TEST} --use_real_img {flags} {cure.partition(' ')[2]}") == ""
    with pytest.raises(InputError, match=r"latest_net_D\.pth doesn't fit .* pass --ndf 2"):
        run(f"{TRAIN} --continue_train --niter 2 --ndf 4")
    assert "raise --niter" in run(f"{TRAIN} --continue_train")
    assert {**support.contents(RUN), RUN / "loss_log.txt": b""} == {**before, RUN / "loss_log.txt": b""}
    assert run(f"{TRAIN} --continue_train --niter 2") == ""
    assert "niter: 2" in (RUN / "opt.txt").read_text()
    (RUN / "latest_net_G0.pth").write_text("cut off")
    with pytest.raises(InputError, match=r"G0\.pth is damaged"):
        run(f"{TEST} --use_real_img")


@everywhere
def test_a_run_may_start_from_another_and_then_resumes_from_its_own(run):
    run()
    finer = f"{TRAIN} --name finer --n_scales_spatial 2"
    with pytest.raises(InputError, match="pass --ngf 4"):
        run(f"{finer} --load_pretrain runs/run --ngf 8")
    assert "start untrained" in run(f"{finer} --name edges --load_pretrain runs/run --input_nc 1")
    assert run(f"{finer} --load_pretrain runs/run") == ""
    shutil.copytree("runs/finer", "runs/twin")
    run(f"{finer} --continue_train --niter 2 --load_pretrain runs/run")
    run(f"{finer} --continue_train --niter 2 --name twin")
    assert_same("runs/finer", "runs/twin")
    with pytest.raises(InputError, match="Pass --n_scales_spatial 2"):
        run(f"{TEST} --use_real_img --name finer")


@everywhere
def test_the_last_epoch_is_saved_and_a_new_start_keeps_the_old_weights(run):
    run(f"{TRAIN} --save_epoch_freq 5")
    shutil.copytree(RUN, "first")
    assert "add --continue_train" in run(f"{TRAIN} --ngf 8")
    assert_same(RUN / "earlier_1", "first")
    assert "ngf: 4" in (RUN / "earlier_1/opt.txt").read_text() and "ngf: 8" in (RUN / "opt.txt").read_text()


@everywhere
def test_testing_needs_first_frames_and_says_what_it_leaves_out(run):
    run()
    with pytest.raises(InputError, match=r"Add --use_real_img .* or --no_first_img"):
        run(TEST)
    assert "pass --how_many 3" in run(f"{TEST} --use_real_img --how_many 2")
    assert run(f"{TEST} --use_real_img") == ""
    assert len(list(Path("out").rglob("fake_B_*"))) == 3
    with (
        Allocations(60_000),
        pytest.raises(torch.OutOfMemoryError, match="raise --memory-limit, or lower --loadSize"),
    ):
        run(f"{TEST} --use_real_img --memory-limit 99GiB")


def test_a_sample_with_other_channels_than_the_flags_is_refused():
    opt = Namespace(isTrain=True, dataset_mode="face", label_nc=0, input_nc=3, output_nc=3)
    vars(opt).update(n_downsample_G=2, n_scales_spatial=1)
    item = {"A": torch.empty(4 * 15, 64, 64), "B": torch.empty(4 * 3, 64, 64)}
    with pytest.raises(InputError, match=r"face gives 15 channels for each frame\. Pass --input_nc 15"):
        frames.Frames(opt).checked_item(lambda *_: item, None, 0)
    opt.input_nc = 15
    assert frames.Frames(opt).checked_item(lambda *_: item, None, 0) is item


def test_frames_and_sequences_are_put_in_natural_order_and_keypoints_are_read(tmp_path):
    root = tmp_path / "train_keypoints"
    meant = [[root / f"seq{clip}/{frame}.txt" for frame in range(12)] for clip in (1, 2, 10)]
    for path in (path for paths in meant for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1,2\n" * 68)
    lister = frames.Frames(Namespace(isTrain=False, n_frames_G=3))
    assert sorted(lister.sequences(str(root))) == [list(map(str, paths)) for paths in meant]
    meant[1][5].write_text("1,2\n" * 5)
    with pytest.raises(InputError, match=r"seq2.5\.txt must have 68 lines"):
        lister.sequences(str(root))


@pytest.mark.parametrize(
    ("name", "text", "bad"),
    [
        *[
            ("openpose/0.json", '{"people": [{"pose_keypoints_2d": [%s, 2, 1]}]}', x)
            for x in ("NaN", "null", '"1"')
        ],
        ("keypoints/0.txt", "1,2\n" * 67 + "%s,2\n", "nan"),
    ],
    ids=lambda value: value[:9],
)
def test_a_keypoint_that_is_no_number_is_named(tmp_path, name, text, bad):
    (path := tmp_path / f"train_{name}").parent.mkdir()
    lister = frames.Frames(Namespace(isTrain=False, n_frames_G=1))
    path.write_text(text % bad)
    with pytest.raises(InputError, match=path.name):
        lister.sequences(str(path.parent))
    path.write_text(text % 0)
    assert lister.sequences(str(path.parent)) == [[str(path)]]


def test_a_gap_in_one_folder_is_refused():
    pictures, labels = ([[f"{number}.png" for number in numbers]] for numbers in ("0123", "0134"))
    frames.check_partners(labels, labels)
    with pytest.raises(InputError, match=r"2\.png is paired with 3\.png"):
        frames.check_partners(pictures, labels)


@everywhere
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_pictures_that_are_given_as_labels_are_told_of_label_nc_0(run, mode):
    resave("train_A/0/*", lambda image: image.convert(mode))
    with pytest.raises(InputError, match="pass --label_nc 0"):
        run(f"{TRAIN} --label_nc 35")
    assert run(f"{TRAIN} --label_nc 0") == ""


@everywhere
@pytest.mark.parametrize("again", ["--continue_train --niter 2", "--ngf 2"])
def test_a_save_that_fails_halfway_changes_no_file(run, monkeypatch, again):
    def saved():
        return {path: data for path, data in support.contents(RUN).items() if path.name != "loss_log.txt"}

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    run()
    before = saved()
    monkeypatch.setattr(np, "savetxt", full_disk)  # iter.txt comes after the weights.
    with pytest.raises(InputError, match=r"No space left.*last complete checkpoint is still there"):
        run(f"{TRAIN} {again}")
    assert saved() == before


@everywhere
def test_progress_that_was_typed_in_powershell_is_read(run):
    run()
    (RUN / "iter.txt").write_text("2\r\n0\r\n\r\n", encoding="utf-16")
    assert run(f"{TRAIN} --continue_train --niter 2") == ""
    assert (RUN / "iter.txt").read_text().split() == ["3", "0"]
