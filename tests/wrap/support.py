"""Checkouts to wrap: the miniatures, and the real ones if EDGECONNECT_CHECKOUT and VID2VID_CHECKOUT name them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from examples.common import images

HERE = Path(__file__).parent


def real(variable):
    """The checkout that an environment variable names, a mark that skips without it, and one that tries both kinds."""
    path = os.environ.get(variable) and str(Path(os.environ[variable]).resolve())
    needed = pytest.mark.skipif(not path, reason=f"{variable} isn't set")
    kinds = ["miniature", pytest.param("real", marks=needed)]
    return path, needed, pytest.mark.parametrize("checkout", kinds, indirect=True)


def _write(folder, source, modules, scripts):
    """Each of `modules` is another name for the miniature, and holds the words by which a checkout is known."""
    alias = "import sys, miniature\nsys.modules[__name__] = miniature\n# "
    files = {f"{name}.py": alias + words for name, words in modules.items()}
    for name, text in (files | scripts | {"miniature.py": source}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if "/" in name:
            (folder / name).with_name("__init__.py").touch()
    return str(folder)


def edge_connect_miniature(folder, old="", new=""):
    source = (HERE / "edgeconnect_miniature.py").read_text()
    assert old in source
    modules = {"src/edge_connect": "class EdgeConnect", "src/models": "class InpaintingModel"}
    modules |= {"src/dataset": "def load_flist", "src/config": "class Config"}
    scripts = {
        "train.py": "from miniature import main\nmain(1)",
        "test.py": "from miniature import main\nmain(2)",
    }
    return _write(folder, source.replace(old, new), modules, scripts)


def vid2vid_miniature(folder):
    source = (HERE / "vid2vid_miniature.py").read_text()
    loop = source[source.index("def train") : source.index("def generate")]
    names = "options/base_options util/html data/image_folder data/custom_dataset_data_loader models/models"
    modules = dict.fromkeys([*names.split(), "models/base_model", "models/networks"], "")
    modules |= {f"models/vid2vid_model_{x}": f"class Vid2VidModel{x}" for x in "GD"}
    modules |= {"models/flownet": "class FlowNet", "data/base_dataset": "def prepare_data"}
    # Imported once the wrapper has patched it, as the real one's datasets are.
    loop = loop.replace("CreateDataset(opt)", "miniature.CreateDataset(opt)")
    scripts = {"train.py": f"import miniature\nfrom miniature import *\n{loop}train()"}
    return _write(folder, source, modules, scripts | {"test.py": "import miniature\nminiature.generate()"})


def photograph(size, shift=0):
    """A (width, height) view of a coffee cup, which moves with `shift`."""
    if not _CUP:
        _CUP.append(Image.open(images.bundled("coffee.png")).reduce(4))
    return _CUP[0].resize(size, box=(shift, 0, shift + 100, 100))


_CUP = []


def write_videos(root, sequences=1, size=64, length=10):
    """Frames in train_B, with their labels in train_A and instances in train_inst."""
    for sequence in range(sequences):
        for time in range(length):
            frame = np.asarray(photograph((size, size), 2 * time + 20 * sequence))
            for folder, pixels in {
                "A": frame[..., 1] // 64,
                "B": frame,
                "inst": frame[..., 0] // 128,
            }.items():
                path = root / f"train_{folder}/{sequence}/{time}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path, compress_level=0)


def weights(folder, epoch="latest"):
    files = sorted(folder.glob(f"{epoch}_net_*.pth"))
    assert files
    return {file.stem.partition("_net_")[2]: torch.load(file, weights_only=True) for file in files}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
