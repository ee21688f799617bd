"""Running a trained generator on the user's own clip."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from examples.common import images, saving
from examples.vid2vid import camera, clips, generate
from examples.vid2vid.batches import find_edges
from examples.vid2vid.networks import Generator, continue_video
from safetrain import UsageError

FRAMES = camera.load_scenes(24)[1][0].shoot(np.random.default_rng(0), 6)[0]


def save_run(folder, classes=0):
    generator = Generator(classes or 1, 2, 2, 1)
    recipe = {"classes": classes, "size": 24, "width": 2, "levels": 2, "blocks": 1}
    saving.save(Path(folder, "checkpoint.pt"), 1, recipe, {"networks": torch.nn.ModuleDict({"G": generator})})
    return generator


def save(folder, pictures, size=(24, 24)):
    Path(folder).mkdir(parents=True)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).resize(size).save(f"{folder}/{number + 8}.png")


def run(words):
    generate.main([*words.split(), "--device", "cpu"])


def read(folder):
    return np.stack([images.read_rgb(path) for path in images.list_images(Path(folder))])


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_frames_are_those_that_training_would_make(capsys):
    generator = save_run("run")
    save("in", FRAMES)
    run("run in")
    sources = torch.tensor(np.stack([*map(find_edges, FRAMES)]))[None, :, None] / 255
    expected = continue_video(generator, sources, images.to_tensor(FRAMES[:2])[None]).image[0]
    found = read("run/generated")
    assert (found[:2] == FRAMES[:2]).all()
    torch.testing.assert_close(images.to_tensor(found[2:]), expected, atol=1 / 255, rtol=0)
    assert "frame 6 of 6" in capsys.readouterr().err
    run("run in --reset-every 3 --out again")
    assert [(a == b).all() for a, b in zip(read("again"), FRAMES, strict=True)] == [1, 1, 0, 1, 1, 0]


def test_results_have_the_size_and_rate_of_the_input():
    save_run("run")
    save("in/odd", FRAMES, (67, 51))
    writer = cv2.VideoWriter("in/my clip.MOV", cv2.VideoWriter_fourcc(*"mp4v"), 12, (70, 40))
    for frame in FRAMES:
        writer.write(cv2.resize(frame, (70, 40))[..., ::-1].copy())
    writer.release()
    for _ in range(2):  # The second time, the results lie among the clips.
        run("run in --out in/out")
    assert sorted(path.name for path in Path("in/out").iterdir()) == ["my clip.mp4", "odd"]
    assert read("in/out/odd").shape == (6, 51, 67, 3)
    made = np.stack([*clips.decode(Path("in/out/my clip.mp4"))])
    assert made.shape == (6, 40, 70, 3) and clips.describe(Path("in/out/my clip.mp4"))[1] == 12
    assert np.allclose(made[0].mean((0, 1)), FRAMES[0].mean((0, 1)), atol=10)
    run("run in/odd --out odd.mp4")
    assert np.shape([*clips.decode(Path("odd.avi"))]) == (6, 51, 67, 3)


def test_label_maps_need_only_two_frames():
    save_run("run", classes=4)
    save("labels", FRAMES[..., 1] // 64)
    save("all", FRAMES)
    save("two", FRAMES[:2])
    for name in ("all", "two"):
        run(f"run {name} --labels labels --out out/{name}")
    assert (read("out/all") == read("out/two")).all()


def test_mistakes_are_named():
    save_run("run")
    save_run("labelled", classes=4)
    saving.save(Path("other/checkpoint.pt"), 1, {"mode": "edge"}, {})
    save("in", FRAMES)
    save("two", FRAMES[:2])
    save("few", FRAMES[:4, ..., 0])
    save("mixed", FRAMES)
    Image.new("RGB", (30, 24)).save("mixed/11.png")
    Path("text.mp4").write_text("not a video")
    for words, message in {
        "other in": "isn't a run of vid2vid",
        "labelled in": "Pass them as --labels",
        "run in --labels few": "Leave out --labels",
        "run in --edges few": "has 6 frames, but few has 4 edge maps",
        "run two": "too short",
        "run in/8.png": "too short",
        "run mixed": "Frame 4 of mixed differs in size",
        "run text.mp4": "Can't read text.mp4",
        "run typo": "does not exist",
        "run in --out in": "would replace your input",
        "run in --out a.webm": "--out must be",
    }.items():
        with pytest.raises(UsageError, match=message):
            run(words)
    assert (read("in") == FRAMES).all()
