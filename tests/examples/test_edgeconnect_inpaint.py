"""Filling holes in the user's own photographs."""

import numpy as np
import pytest
import torch
from PIL import Image

from examples.common import images, saving
from examples.edgeconnect import inpaint, model
from examples.edgeconnect.masks import read_mask
from safetrain import UsageError
from tests.examples.edgeconnect_support import run_out_of_memory

PHOTO = images.read_rgb(images.bundled("chelsea.png"))[100:150, 150:217]
HOLES = np.zeros((50, 67), bool)
HOLES[20:24, 10:60] = True


def save_run(folder, mode="joint", **changes):
    recipe = {"mode": mode, "size": 24, "width": 2, "blocks": 1, "standardise": True, "sigma": 1.5} | changes
    networks = model.networks_of(recipe)
    saving.save(folder / "checkpoint.pt", 1, recipe, networks)
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_run(tmp_path / "run", guided=True)
    Image.fromarray(PHOTO).save("cat.png")
    Image.fromarray(HOLES).save("mask.png")
    return tmp_path


def run(words):
    inpaint.main([*words.split(), "--device", "cpu"])


def read(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize("flags", ["", "--scale 0.5"])
def test_only_the_holes_change_and_nothing_in_them_is_seen(here, capsys, guided, flags):
    before = (save_run(here / "run", guided=guided) / "checkpoint.pt").read_bytes()
    Image.fromarray(np.where(HOLES[..., None], 255, PHOTO).astype(np.uint8)).save("torn.png")
    for name in ("cat", "torn"):
        run(f"run {name}.png --mask mask.png {flags}")
    result = read("run/inpainted/cat.png")
    assert (result[~HOLES] == PHOTO[~HOLES]).all() and (result[HOLES] != PHOTO[HOLES]).any()
    assert (result == read("run/inpainted/torn.png")).all()
    if guided:
        error, flat = (
            np.abs(PHOTO[HOLES] - guess).mean() for guess in (result[HOLES] * 1.0, PHOTO.mean((0, 1)))
        )
        assert error < 0.7 * flat
    assert (here / "run/checkpoint.pt").read_bytes() == before
    assert "image 1 of 1" in capsys.readouterr().err


def test_an_image_that_does_not_fit_is_painted_in_tiles(here, monkeypatch, capsys):
    def cramped(recipe, build=model.networks_of):
        networks = build(recipe)
        run_out_of_memory(networks["inpaint_G"], samples=1, side=50)
        return networks

    run("run cat.png --mask mask.png --out whole.png")
    monkeypatch.setattr(model, "networks_of", cramped)
    monkeypatch.setattr("examples.common.using._LOG_EVERY", 0)
    run("run cat.png --mask mask.png --out tiled.png")
    output = capsys.readouterr().err
    assert "tile 2 of" in output and output.count("They are blended") == 1
    assert np.abs(read("tiled.png") * 1.0 - read("whole.png"))[HOLES].mean() < 3


def test_a_folder_as_people_keep_it(here, capsys):
    (here / "in/masks/trip").mkdir(parents=True)
    (here / "in/trip").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(PHOTO).transpose(Image.Transpose.ROTATE_90).save(
        "in/a.JPG", exif=turned, icc_profile=b"P3"
    )
    Image.fromarray(PHOTO).convert("RGBA").save("in/a.png")
    Image.fromarray(PHOTO[..., 0].astype(np.uint16) * 257).save("in/trip/deep.tif")
    Image.new("L", (5, 4), 90).save("in/tiny.png")
    (here / "in/broken.jpg").write_text("<html>")
    for name in ("a.png", "trip/DEEP_mask.bmp", "broken.png"):
        Image.fromarray(HOLES).save(here / "in/masks" / name)
    Image.fromarray(np.arange(20).reshape(4, 5) == 7).save("in/masks/tiny.png")
    for _ in range(2):  # The second time, the results lie among the photographs.
        with pytest.raises(UsageError, match="1 of 5 images were skipped"):
            run("run in --mask in/masks --out in/out")
    assert "broken.jpg" in capsys.readouterr().err
    sizes = {
        p.relative_to(here / "in/out").as_posix(): read(p).shape for p in (here / "in/out").rglob("*.png")
    }
    assert sizes == dict.fromkeys(["a.JPG.png", "a.png.png", "trip/deep.png"], PHOTO.shape) | {
        "tiny.png": (4, 5, 3)
    }
    assert (read("in/out/trip/deep.png")[~HOLES] == PHOTO[~HOLES][:, :1]).all()
    assert Image.open("in/out/a.JPG.png").info["icc_profile"] == b"P3"


def test_one_mask_serves_a_folder_or_each_lies_beside_its_photograph(here):
    Image.fromarray(255 - PHOTO).save("dog.png")
    run("run . --mask mask.png")
    for name in ("cat", "dog"):
        Image.fromarray(HOLES).save(f"{name}_mask.png")
    (here / "mask.png").unlink()
    run("run . --mask . --out again")
    for out in (here / "run/inpainted", here / "again"):
        assert sorted(path.name for path in out.iterdir()) == ["cat.png", "dog.png"]
        assert (read(out / "dog.png")[~HOLES] == 255 - PHOTO[~HOLES]).all()


def layer(colour, opaque):
    return Image.fromarray(np.dstack([np.broadcast_to(colour, PHOTO.shape), opaque * 255]).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("ones.png", Image.fromarray(HOLES.astype(np.uint8))),
        ("deep.png", Image.fromarray(HOLES.astype(np.uint16) * 65535)),
        ("lossy.jpg", Image.fromarray(HOLES).convert("L")),
        ("red.png", Image.fromarray((HOLES[..., None] * [255, 0, 0]).astype(np.uint8))),
        ("opaque.png", Image.fromarray(HOLES).convert("RGBA")),
        ("white strokes.png", layer(255, HOLES)),
        ("black strokes.png", layer(0, HOLES)),
        ("erased.png", layer(PHOTO, ~HOLES)),
        ("larger.png", Image.fromarray(HOLES).resize((134, 100))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masks_read_alike_however_saved(tmp_path, name, image):
    image.save(tmp_path / name)
    assert (read_mask(tmp_path / name, 50, 67) == HOLES).all()


def test_an_inverted_mask_is_named(tmp_path, capsys):
    Image.fromarray(~HOLES).save(tmp_path / "mask.png")
    read_mask(tmp_path / "mask.png", 50, 67)
    assert "Is it inverted?" in capsys.readouterr().err


def test_mistakes_are_named(here):
    save_run(here / "edge", "edge")
    save_run(here / "paint", "inpaint")
    saving.save(here / "video/checkpoint.pt", 1, {}, {"networks": torch.nn.Identity()})
    (here / "masks").mkdir()
    Image.fromarray(HOLES.T).save("masks/turned.png")
    Image.new("L", (67, 50)).save("masks/empty.png")
    for words, message in {
        "typo cat.png --mask mask.png": "There is no typo",
        "cat.png run --mask mask.png": "isn't a checkpoint",
        "video cat.png --mask mask.png": "isn't a run of EdgeConnect",
        "edge cat.png --mask mask.png": "no inpainting generator",
        "paint cat.png --mask mask.png": "no edge generator.*--edge-run",
        "run typo.png --mask mask.png": "typo.png does not exist",
        "run cat.png --mask typo.png": "typo.png does not exist",
        "run cat.png --mask masks": "cat.png has no mask",
        "run cat.png --mask masks/turned.png": "is 50x67",
        "run cat.png --mask masks/empty.png": "marks no pixel",
        "run cat.png --mask mask.png --out .": "would replace your input",
        "run cat.png --mask mask.png --out a.heic": "--out must be",
    }.items():
        with pytest.raises(UsageError, match=message):
            run(words)
    assert (read("cat.png") == PHOTO).all()
    run("paint cat.png --mask mask.png --edge-run edge --out a.jpg")
    assert read("a.jpg").shape == PHOTO.shape
