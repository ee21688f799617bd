"""The wrapper on the real NVIDIA/vid2vid. Set VID2VID_CHECKOUT to a checkout of it."""

import json
import random
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import safetrain
from benchmarks.allocations import Allocations
from safetrain._patch import Patch
from safetrain._wrap.checkout import inside, run_script
from safetrain._wrap.old_names import restore_old_names
from safetrain._wrap.old_torchvision import provide_torchvision
from safetrain._wrap.shared import vgg
from safetrain._wrap.shared.terminal import InputError
from safetrain._wrap.vid2vid import loop, repairs
from safetrain._wrap.vid2vid import main as wrap
from tests.wrap.support import real, weights, write_videos

REAL, pytestmark, _ = real("VID2VID_CHECKOUT")
CHECKOUT = Path(REAL or "")

SMALL = (
    "--ngf 4 --ndf 2 --n_blocks 2 --n_blocks_local 1 --n_downsample_G 2 --n_layers_D 2 --loadSize 64 "
    "--nThreads 0 --niter 1 --niter_decay 0 --print_freq 1 --display_freq 1 --gpu_ids -1 --n_frames_total 7"
)
LABELS = "--no_vgg --label_nc 4"


@pytest.fixture
def root(tmp_path):
    write_videos(tmp_path)
    return tmp_path


def arguments(root, name, flags):
    return [*f"{SMALL} {flags}".split(), "--name", name, f"--dataroot={root}", f"--checkpoints_dir={root}"]


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def wrapped(root, flags=LABELS, name="wrapped"):
    seed()
    wrap.main([str(CHECKOUT), *arguments(root, name, flags)])
    return weights(root / name)


def repair(patches, words):
    restore_old_names(patches)
    provide_torchvision(patches)
    words = repairs.choose_device(patches, words)
    repairs.repair_torch(patches)
    repairs.repair_checkout(patches)
    return words


def upstream(root, flags=LABELS):
    """Its own loop, with its own zero_grad, backward and step, and only what it needs to start."""
    seed()
    with inside(CHECKOUT) as patches:
        run_script(CHECKOUT / "train.py", repair(patches, arguments(root, "upstream", flags)))
    return weights(root / "upstream")


class Plain(torch.optim.SGD):
    """In place of Adam, which would magnify rounding errors."""

    rate = 1e-6

    def __init__(self, parameters, **_):
        super().__init__(parameters, self.rate)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--use_instance --fg --fg_labels 1 --max_frames_per_gpu 2 --n_frames_total 8 --n_scales_spatial 2",
        "--sparse_D --no_first_img --TTUR --no_ganFeat",
        "--batchSize 2 --no_flow --resize_or_crop resize_and_crop --loadSize 72 --fineSize 64",
        "--max_frames_per_gpu 2 --max_frames_backpropagate 2 --n_frames_total 4 --niter_step 1 --niter 2",
    ],
)
def test_updates_equal_upstreams_own(tmp_path, flags):
    write_videos(tmp_path, sequences=2 if "batchSize" in flags else 1)
    result = wrapped(tmp_path, f"{LABELS} {flags}")
    assert_same(result, upstream(tmp_path, f"{LABELS} {flags}"))
    assert result.keys() >= {"G0", "D", "D_T0", "D_T1"}


def test_every_network_learns_and_training_resumes(root):
    first = wrapped(root)
    second = wrapped(root, f"{LABELS} --continue_train --niter 2")
    assert_same(weights(root / "wrapped", 1), first)
    for name, state in first.items():
        layer = next(key for key in state if key.endswith("weight"))
        assert 0 < (state[layer] - second[name][layer]).abs().max() < 0.005, name


def test_niter_fix_global_frees_the_coarse_generator(root):
    flags = f"{LABELS} --n_scales_spatial 2 --niter_fix_global 1 --niter 2 --n_frames_total 2"
    layer = "model_down_seg.1.weight"
    moved = {}
    for name, run in {"upstream": upstream, "wrapped": wrapped}.items():
        moved[name] = not torch.equal(run(root, flags)["G0"][layer], weights(root / name, 1)["G0"][layer])
    assert moved == {"upstream": False, "wrapped": True}
    assert_same(weights(root / "upstream", 1), weights(root / "wrapped", 1))


def test_its_warp_by_no_flow_changes_nothing_and_its_cat_is_checked():
    image, grid_sample = torch.rand(1, 3, 16, 16), torch.nn.functional.grid_sample
    with inside(CHECKOUT) as patches:
        repair(patches, ["--gpu_ids", "-1"])
        model = import_module("models.base_model").BaseModel()
        model.opt = SimpleNamespace(fp16=False)
        torch.testing.assert_close(model.resample(image, torch.zeros(1, 2, 16, 16)), image)
        with pytest.raises(safetrain.DeviceError, match="meta"):
            model.concat([image, image.to("meta")])
        patches.enter_context(Patch(torch.nn.functional, "grid_sample", grid_sample))
        with pytest.warns(UserWarning, match="align_corners"):
            assert (model.resample(image, torch.zeros(1, 2, 16, 16)) - image).abs().mean() > 0.05


def test_running_out_of_memory_changes_nothing(root):
    flags = f"{LABELS} --sparse_D --n_frames_total 4 --ngf 8 --n_blocks 4 --ndf 4"
    with Allocations() as ample:
        expected = wrapped(root, flags, "ample")
    with Allocations(budget=int(0.8 * ample.peak)) as tight:
        assert_same(wrapped(root, flags), expected)
    assert tight.failures


def test_a_split_batch_keeps_each_samples_history(tmp_path, monkeypatch):
    write_videos(tmp_path, sequences=2)
    # Its history then holds lists of length 2, like the batch, that aren't lists of samples.
    flags = f"{LABELS} --batchSize 2 --norm instance --n_scales_spatial 2 --sparse_D --n_frames_total 3"
    step = loop.Loop.train_chunk

    def one_at_a_time(self, inputs, history):
        if len(inputs["input_A"]) > 1:
            raise torch.OutOfMemoryError("simulated")
        return step(self, inputs, history)

    monkeypatch.setattr(torch.optim, "Adam", Plain)
    whole = wrapped(tmp_path, flags, "whole")
    monkeypatch.setattr(loop.Loop, "train_chunk", one_at_a_time)
    with pytest.warns(safetrain.SplitWarning, match="running_mean` is updated by each piece"):
        split = wrapped(tmp_path, f"{flags} --min-batch 1")
    for name, state in whole.items():
        learned = [key for key in state if key.endswith(("weight", "bias"))]
        torch.testing.assert_close([split[name][key] for key in learned], [state[key] for key in learned])


def test_a_lower_resolution_is_the_last_resort(tmp_path):
    write_videos(tmp_path, size=192)
    flags = f"{LABELS} --loadSize 192 --n_scales_spatial 2 --n_frames_total 3"
    with Allocations(budget=9_000_000), pytest.raises(torch.OutOfMemoryError, match="--min-resolution"):
        wrapped(tmp_path, flags)
    with Allocations(budget=9_000_000):
        wrapped(tmp_path, f"{flags} --min-resolution 64")
    assert Image.open(tmp_path / "wrapped/web/images/epoch001_fake_image.jpg").width in (64, 128)


def test_labels_from_any_loader_are_checked_before_the_one_hot_step():
    with inside(CHECKOUT) as patches:
        repair(patches, ["--gpu_ids", "-1"])
        model = import_module("models.vid2vid_model_G").Vid2VidModelG()
        model.opt = SimpleNamespace(label_nc=4, use_instance=False, dataset_mode="temporal")
        assert model.encode_input(torch.full((1, 3, 1, 8, 8), 3.0), None)[0][:, :, 3].all()
        with pytest.raises(safetrain.RangeError, match="128"):
            model.encode_input(torch.full((1, 3, 1, 8, 8), 128.0), None)


def test_the_pose_loader_with_vgg_and_a_face_discriminator(tmp_path):
    write_videos(tmp_path, size=128)
    (tmp_path / "train_B").rename(tmp_path / "train_img")
    rng = np.random.default_rng(0)
    counts = {"pose": 25, "face": 70, "hand_left": 21, "hand_right": 21}
    for time in range(10):
        person = {f"{part}_keypoints_2d": rng.uniform(40, 90, 3 * n).tolist() for part, n in counts.items()}
        for kind in ("openpose", "densepose"):
            (tmp_path / f"train_{kind}/0").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"train_openpose/0/{time}.json").write_text(json.dumps({"people": [person]}))
        Image.new("RGB", (128, 128), (0, 0, 24)).save(tmp_path / f"train_densepose/0/{time}.png")
    torch.save(vgg.layers().state_dict(), tmp_path / "vgg.pth")
    flags = "--dataset_mode pose --input_nc 6 --loadSize 128 --fineSize 128 --add_face_disc"
    assert "D_f" in wrapped(
        tmp_path, f"{flags} --max_dataset_size 1 --n_frames_total 1 --vgg {tmp_path}/vgg.pth"
    )
    assert "G_VGG" in (tmp_path / "wrapped/loss_log.txt").read_text()


def test_the_face_loader(tmp_path):
    write_videos(tmp_path, size=128)
    (tmp_path / "train_B").rename(tmp_path / "train_img")
    (tmp_path / "train_keypoints/0").mkdir(parents=True)
    points = np.random.default_rng(0).integers(44, 84, (68, 2))
    for time in range(10):
        np.savetxt(tmp_path / f"train_keypoints/0/{time}.txt", points, fmt="%d", delimiter=",")
    flags = "--no_vgg --dataset_mode face --n_frames_total 1"
    for wrong, channels in {"": 15, "--input_nc 5": 15, "--input_nc 15 --no_dist_map": 1}.items():
        with pytest.raises(InputError, match=f"Pass --input_nc {channels}\\."):
            wrapped(tmp_path, f"{flags} {wrong}")
    for path in tmp_path.glob("train_img/0/*"):
        Image.open(path).convert("L").save(path)
    assert "G0" in wrapped(tmp_path, f"{flags} --input_nc 15")
    flags = (
        "--test --use_real_img --phase train --name wrapped --dataset_mode face --input_nc 15 --gpu_ids -1"
    )
    shape = "--ngf 4 --n_blocks 2 --n_downsample_G 2 --loadSize 64"
    places = [f"--{name}={tmp_path}" for name in ("dataroot", "checkpoints_dir", "results_dir")]
    wrap.main([str(CHECKOUT), *f"{flags} {shape}".split(), *places])
    assert len(list(tmp_path.glob("wrapped/train_latest/0/fake_B_*.jpg"))) == 8


def test_one_command_trains_and_another_tests_and_the_checkout_is_untouched(root):
    before = sorted(CHECKOUT.rglob("*"))
    words = arguments(root, "run", f"{LABELS} --nThreads 1 --n_frames_total 2")
    subprocess.run(
        [sys.executable, "-m", "safetrain", "wrap", "vid2vid", CHECKOUT, *words], cwd=root, check=True
    )
    flags = "--test --ngf 4 --n_blocks 2 --n_downsample_G 2 --loadSize 64 --label_nc 4 --gpu_ids -1"
    places = [f"--{name}={root}" for name in ("dataroot", "checkpoints_dir", "results_dir")]
    wrap.main([str(CHECKOUT), *f"{flags} --use_real_img --phase train --name run".split(), *places])
    assert len(list(root.glob("run/train_latest/0/fake_B_*.jpg"))) == 8
    for wrong, missing in {"--name typo": "G0", "--name run --n_scales_spatial 2": "G1"}.items():
        with pytest.raises(InputError, match=rf"no .*latest_net_{missing}\.pth"):
            wrap.main([str(CHECKOUT), *f"{flags} --use_real_img --phase train {wrong}".split(), *places])
    assert sorted(CHECKOUT.rglob("*")) == before


@pytest.mark.gpu
def test_it_trains_on_a_gpu(root):
    result = wrapped(root, f"{LABELS} --gpu_ids 0 --use_instance")
    assert all(tensor.isfinite().all() for state in result.values() for tensor in state.values())


@pytest.mark.gpu(standin="give two devices")
@pytest.mark.parametrize("flags", ["", "--batchSize 2", "--n_gpus_gen 1", "--n_gpus_gen 1 --batchSize 2"])
def test_on_two_gpus_the_updates_equal_upstreams_own(tmp_path, flags, monkeypatch):
    # Backward has a thread for each device, so the order in which gradients are added changes from run to run.
    monkeypatch.setattr(torch.optim, "Adam", Plain)
    monkeypatch.setattr(Plain, "rate", 1e-3)
    write_videos(tmp_path, sequences=2 if "batchSize" in flags else 1)
    flags = f"{LABELS} --use_instance --n_frames_total 3 --gpu_ids 0,1 {flags}"
    torch.testing.assert_close(wrapped(tmp_path, flags), upstream(tmp_path, flags), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu(standin="give two devices")
def test_a_split_is_refused_on_two_gpus(root):
    with pytest.raises(InputError, match="--min-batch works on one GPU only"):
        wrapped(root, f"{LABELS} --gpu_ids 0,1 --min-batch 1")
