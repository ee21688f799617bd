"""Reading images, folders and VGG-19's weights, and writing files whole."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from examples.common import images, saving, vgg
from safetrain import UsageError

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([GREY, GREY[::-1], 255 - GREY], -1)
GREY_AS_RGB = np.stack([GREY] * 3, -1)


@pytest.fixture(autouse=True)
def _none_named_yet(monkeypatch):
    monkeypatch.setattr("safetrain._wrap.shared.images._named_as_dark", set())


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgb.PNG", Image.fromarray(RGB), RGB),
        ("grey.png", Image.fromarray(GREY), GREY_AS_RGB),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY_AS_RGB),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("palette.gif", Image.fromarray(RGB).quantize(), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("sixteen-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY_AS_RGB),
        ("int32.tif", Image.fromarray(GREY.astype(np.int32)), GREY_AS_RGB),
        (
            "overshoot.tif",
            Image.fromarray(GREY / np.float32(225)),
            (GREY_AS_RGB / 225 * 255).round().clip(0, 255),
        ),
        ("black.png", Image.new("I;16", (6, 4)), np.zeros((4, 6, 3))),
        ("one-bit.png", Image.fromarray(GREY > 100), (GREY_AS_RGB > 100) * 255),
        ("clear.png", Image.new("RGBA", (6, 4), (9, 200, 9, 0)), np.full((4, 6, 3), 255)),
    ],
)
def test_every_kind_of_image_reads_as_rgb(tmp_path, capsys, name, image, expected):
    image.save(tmp_path / name)
    pixels = images.read_rgb(tmp_path / name)
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, expected)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("pixels", [GREY * np.uint16(17), GREY // np.uint16(9), RGB // 16])
def test_an_almost_black_image_is_named_once(tmp_path, capsys, pixels):
    for number in [0, *range(12)]:
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        images.read_rgb(tmp_path / f"{number}.png")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 10 and lines[-1].endswith("No more will be named.")
    assert all(f"{number}.png reads as almost black" in line for number, line in enumerate(lines))


def test_a_rotated_photograph_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(images.read_rgb(tmp_path / "turned.png"), RGB)
    assert images.open_image(tmp_path / "turned.png").size == (6, 4)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_pillow_shows_it(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(images.read_rgb(tmp_path / name), ImageOps.exif_transpose(image))


def test_a_malformed_exif_tag_does_no_harm(tmp_path):
    turned, text_for_a_fraction = b"\x01\x12\0\x03\0\0\0\x01\0\x06\0\0", b"\x01\x1a\0\x02\0\0\0\x03ab\0\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + turned + text_for_a_fraction + bytes(4)
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    assert images.read_rgb(tmp_path / "a.jpg").shape == (6, 4, 3)


def test_a_decoder_s_error_of_any_type_names_the_file(monkeypatch):
    monkeypatch.setattr(Image, "open", lambda _: 1 / 0)
    with pytest.raises(UsageError, match=r"Can't read .*coins\.png"):
        images.read_rgb(images.bundled("coins.png"))


def test_large_images_shrink_and_small_ones_stay(tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "a.jpg")
    assert images.read_rgb(tmp_path / "a.jpg", short_side=20).shape == (20, 40, 3)
    assert images.read_rgb(tmp_path / "a.jpg", short_side=500).shape == (400, 800, 3)


@pytest.mark.parametrize("keep", [0, 10, 5000])
def test_a_cut_off_file_is_named(tmp_path, keep):
    (tmp_path / "cut.jpg").write_bytes(images.bundled("rocket.jpg").read_bytes()[:keep])
    with pytest.raises(UsageError, match=r"Can't read .*cut\.jpg"):
        images.read_rgb(tmp_path / "cut.jpg")


def test_a_folder_lists_in_natural_order_without_strays(tmp_path):
    for name in ["10.png", "2.JPG", "._2.JPG", "Thumbs.db", "notes.txt", "sub/1.webp", ".cache/3.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "back").symlink_to(tmp_path)
    assert [path.name for path in images.list_images(tmp_path)] == ["2.JPG", "10.png"]
    assert [path.name for path in images.list_images(tmp_path, recursive=True)] == [
        "2.JPG",
        "10.png",
        "1.webp",
    ]


def test_a_folder_without_images_is_an_error(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path, reason in [("", "holds no images"), ("notes.txt", "not a folder"), ("gone", "does not exist")]:
        with pytest.raises(UsageError, match=reason):
            images.list_images(tmp_path / path)


def test_a_sheet_places_each_cell():
    picture = images.sheet([[torch.zeros(1, 4, 6), images.to_tensor(RGB)]] * 3, gap=2)
    assert picture.size == (14, 16)
    assert np.array_equal(np.array(picture)[12:, 8:], RGB)
    assert not np.array(picture)[:4, :6].any()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), saving.atomic(tmp_path / "file") as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


@pytest.fixture(scope="module")
def vgg_weights():
    return {f"features.{name}": value.half() for name, value in vgg.layers().state_dict().items()}


@pytest.mark.parametrize("source", ["vgg.pth", "vgg.safetensors", "someone/vgg19"])
def test_vgg_loads_from_a_file_or_a_hub_name(tmp_path, monkeypatch, vgg_weights, source):
    monkeypatch.chdir(tmp_path)
    if source.endswith(".pth"):
        torch.save({**vgg_weights, "classifier.0.bias": torch.zeros(3)}, source)
    else:
        save_file(vgg_weights, "vgg.safetensors")
    hub = {("someone/vgg19", "model.safetensors"): "vgg.safetensors"}
    monkeypatch.setattr("safetrain._wrap.shared.vgg.hf_hub_download", lambda *name: hub[name])
    features = vgg.load(source)
    assert torch.equal(features[34].weight, vgg_weights["features.34.weight"].float())
    assert not any(parameter.requires_grad for parameter in features.parameters())
    shapes = [tuple(layer.shape[1:3]) for layer in vgg.Activations(features)(torch.rand(1, 3, 16, 16))]
    assert shapes == [(64, 16), (128, 8), (256, 4), (512, 2), (512, 1)]


def test_other_weights_are_refused(tmp_path, monkeypatch):
    def unreachable(*_):
        raise OSError("no connection")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("safetrain._wrap.shared.vgg.hf_hub_download", unreachable)
    torch.save(torch.nn.Linear(2, 2).state_dict(), "linear.pth")
    (tmp_path / "page.pth").write_text("<html>")
    reasons = {
        "linear.pth": "doesn't hold VGG-19",
        "page.pth": "damaged",
        "weights/gone.pth": "neither a file nor a hub name",
        "someone/vgg19": "the hub didn't supply it: no connection",
    }
    for source, reason in reasons.items():
        with pytest.raises(UsageError, match=reason):
            vgg.load(source)
