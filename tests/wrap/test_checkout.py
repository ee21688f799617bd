import argparse
import fractions
import os
import re
import sys
import tomllib
import types
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image

from examples.common import images
from safetrain import _cli
from safetrain._patch import Patch
from safetrain._wrap import command, stand_ins
from safetrain._wrap import old_names as old
from safetrain._wrap import old_torchvision as vision
from safetrain._wrap.checkout import Project, inside, parse_command, parser_for, run_script
from safetrain._wrap.places import Places
from safetrain._wrap.shared.terminal import InputError
from tests.docs.pages import ROOT

PROJECT = Project("someone/toy", {"train.py": "toy_data", "toy_data/load.py": "def load"})


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my toy"
    (root / "toy_data").mkdir(parents=True)
    (root / "toy_data/load.py").write_bytes(b"\xef\xbb\xbfdef load():\r\n    return 7\r\n")
    (root / "train.py").write_text(
        "import os, sys\nfrom toy_data.load import load\n"
        "if __name__ == '__main__':\n    print(load(), os.path.basename(os.getcwd()), sys.argv[1:])\n"
        "    assert '--fail' not in sys.argv\n"
    )
    return root


def test_a_wrong_folder_is_explained(checkout, tmp_path):
    assert PROJECT.find(checkout) == checkout
    for wrong, why in [
        (tmp_path, "it has no train.py. Did you mean .*my toy"),
        (checkout / "train.py", "it is a file. Did you mean .*my toy"),
        (tmp_path / "a/b/c", "no such folder. Give the folder"),
    ]:
        with pytest.raises(InputError, match=f"not a checkout of someone/toy: .*{why}"):
            PROJECT.find(wrong)
    (checkout / "toy_data/load.py").write_text("pass")
    with pytest.raises(InputError, match="has no `def load`"):
        PROJECT.find(checkout)


def parse(*words):
    return parse_command(parser_for("toy", PROJECT), PROJECT, [str(word) for word in words])


def test_arguments_go_to_their_owner(checkout, capsys):
    options, root, rest = parse(checkout, "--memory", "3", "--gpu_ids", "-1", "--memory-limit", "1GiB", "-h")
    assert (options.memory_limit, root, rest) == (
        "1GiB",
        checkout,
        ["--memory", "3", "--gpu_ids", "-1", "-h"],
    )
    with pytest.raises(SystemExit) as stop:
        parse("--help")
    assert stop.value.code == 0 and "--memory-limit" in capsys.readouterr().out


def test_a_script_runs_as_from_its_folder_and_leaves_nothing(checkout, capsys, monkeypatch):
    mine = types.ModuleType("toy_data")
    monkeypatch.setitem(sys.modules, "toy_data", mine)
    before = os.getcwd(), list(sys.path), list(sys.argv), sorted(checkout.rglob("*"))
    with pytest.raises(AssertionError), inside(checkout):
        run_script(checkout / "train.py", ["--fail"])
    assert capsys.readouterr().out == "7 my toy ['--fail']\n"
    assert before == (os.getcwd(), sys.path, sys.argv, sorted(checkout.rglob("*")))
    assert sys.modules["toy_data"] is mine and "toy_data.load" not in sys.modules


def test_patches_are_undone():
    class Thing:
        def twice(self, x):
            return 2 * x

    thing = Thing()
    with (
        Patch.around(Thing, "twice", lambda original, self, x: original(self, x) + 1),
        Patch(Thing, "extra", 1),
    ):
        with Patch.around(thing, "twice", lambda original, x: -original(x)):
            assert (thing.twice(3), Thing.extra) == (-7, 1)
        assert not vars(thing)
    assert Thing().twice(3) == 6 and not hasattr(Thing, "extra")


def test_a_placeholder_imports_and_fails_when_used():
    with ExitStack() as patches:
        assert not patches.enter_context(stand_ins.placeholder("json", "json"))
        assert patches.enter_context(stand_ins.placeholder("absent_plots.draw", "absent-plots"))
        import absent_plots.draw as draw

        with pytest.raises(InputError, match="pip install absent-plots"):
            draw.show()
    assert "absent_plots" not in sys.modules


def test_old_names_come_and_go(tmp_path):
    Image.fromarray(np.eye(4, dtype=bool)).save(tmp_path / "mask.png")
    with ExitStack() as patches:
        old.restore_old_names(patches)
        import scipy.misc
        import yaml

        assert (np.float, np.str, fractions.gcd(4, 6)) == (float, str, 2)
        assert len(np.linspace(0, 1, 3.7)) == 3
        assert yaml.load("A: [1]") == {"A": [1]}
        assert (scipy.misc.imread(tmp_path / "mask.png") == 255 * np.eye(4)).all()
    assert "float" not in vars(np) and not hasattr(fractions, "gcd")


def test_imresize_stretches_everything_but_bytes():
    assert old.imresize(np.array([[0.2, 0.4]]), [2, 2]).tolist() == [[0, 255], [0, 255]]
    assert old.imresize(np.array([[2, 4]], np.uint8), 2.0, "nearest").tolist() == [[2, 2, 4, 4]] * 2
    assert old.imresize(np.zeros((4, 8, 3)), 50).shape == (2, 4, 3)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with ExitStack() as patches:
        vision.provide_torchvision(patches)
        yield


def test_the_stand_in_transforms(stand_in):
    import torchvision.transforms as transforms

    steps = [transforms.Scale([2, 4], 0), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    grey = Image.fromarray(np.array([[0, 255]], np.uint8))
    assert transforms.Compose(steps)(grey).tolist() == [[[-1, -1, 1, 1]] * 2]
    assert vision.to_tensor(Image.fromarray(np.array([[40000]], np.uint16))).item() == 40000
    labels = torch.arange(256, dtype=torch.uint8)[None]
    assert torch.equal(vision.to_tensor(labels.numpy())[0] * 255, labels.float())


def test_the_stand_in_never_makes_up_vgg_weights(stand_in):
    from torchvision import models

    with pytest.raises(InputError, match="VGG-19's weights"):
        models.vgg19(pretrained=True)


def test_a_cut_off_image_is_named_inside_a_checkout(tmp_path):
    whole, before = images.bundled("rocket.jpg"), Image.open
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:5000])
    with inside(tmp_path):
        assert Image.open(whole).convert("L").size == (640, 427)
        with pytest.raises(InputError, match=r"Can't read cut\.jpg: image file is truncated"):
            Image.open("cut.jpg").convert("L")
    assert Image.open is before


def test_samples_of_two_sizes_are_refused_in_words(tmp_path):
    with inside(tmp_path):
        alike, unlike = (
            torch.utils.data.DataLoader([{"x": torch.ones(n)} for n in (1, last)], 2) for last in (1, 2)
        )
    assert next(iter(alike))["x"].shape == (2, 1)
    with pytest.raises(InputError, match=r"shapes \(1,\) and \(2,\)"):
        next(iter(unlike))


@pytest.mark.parametrize(("data", "found"), [("ours", "mine"), ("toy_data", "my toy"), ("both", "mine")])
def test_where_paths_start(checkout, tmp_path, monkeypatch, capsys, data, found):
    for name in ("mine/ours", "mine/both", "my toy/both"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--dat={data}", "--out", "out"])
    parser = argparse.ArgumentParser()
    for name in ("data", "logs", "out"):
        parser.add_argument(f"--{name}", default=name)
    with ExitStack() as patches:
        places = Places(checkout)
        places.on_arguments(patches, lambda _: None, inputs=["data"], folders=["logs"], outputs=["out"])
        options = parser.parse_args()
    expected = {"data": str(tmp_path / found / data), "logs": "logs", "out": str(tmp_path / "mine/out")}
    assert vars(options) == expected
    assert ("could mean" in capsys.readouterr().err) == (data == "both")


@pytest.mark.parametrize("project", ["knazeri/edge-connect", "NVIDIA/vid2vid"])
def test_the_command_refuses_another_folder(tmp_path, monkeypatch, capsys, project):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        _cli.main(["wrap", project.partition("/")[2], "."])
    assert stop.value.code == 2
    assert capsys.readouterr().err.startswith(f"error: . is not a checkout of {project}: it has no train.py")


def test_a_missing_package_names_the_extra(monkeypatch, capsys):
    for name in ("cv2", "skimage"):
        monkeypatch.setitem(sys.modules, name, None)
    assert _cli.main(["wrap", "vid2vid", "anywhere"]) == 2
    said = capsys.readouterr().err
    assert "needs opencv-python-headless, scikit-image" in said and 'pip install "safetrain[wrap]"' in said
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["wrap"]
    assert {re.split("[<>=]", each)[0] for each in extra} == set(command.PACKAGES.values())
