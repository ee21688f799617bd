import re
import struct

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from examples.vid2vid import camera
from examples.vid2vid.batches import Batches
from examples.vid2vid.footage import Maps, fingerprint, load_clips
from examples.vid2vid.options import parse
from safetrain import UsageError
from safetrain._wrap.shared import flow

LABELS = np.repeat(np.arange(48, dtype=np.uint8)[None] // 16, 32, axis=0)


def write_clip(root, name="", count=12):
    """Frame n has the colour (20 n, 0, 200)."""
    for kind in ("frames", "labels"):
        (root / kind / name).mkdir(parents=True)
    for n in range(count):
        Image.new("RGB", (48, 32), (20 * n, 0, 200)).save(root / "frames" / name / f"{n}.PNG")
        Image.fromarray(LABELS).save(root / "labels" / name / f"{n}.png")


def write_video(path, count=12):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 10, (48, 32))
    for n in range(count):
        writer.write(np.full((32, 48, 3), (200, 0, 20 * n % 256), np.uint8))
    writer.release()


def load(root, data="frames", **maps):
    return load_clips(root / data, Maps(root / "labels", **{"classes": 3} | maps), size=16, length=5)


@pytest.mark.parametrize("data", ["frames", "my clip %d.MP4"])
def test_one_clip_is_read_in_order_and_its_end_is_held_out(tmp_path, data):
    write_clip(tmp_path)
    write_video(tmp_path / "clip.mp4")
    (tmp_path / "clip.mp4").rename(tmp_path / "my clip %d.MP4")
    for stray in ("._0.png", "Thumbs.db"):
        (tmp_path / "frames" / stray).write_text("junk")
    (training,), (held_out,) = load(tmp_path, data)
    for clip, numbers in ((training, range(7)), (held_out, range(7, 12))):
        frames, labels = clip.read()
        assert np.allclose(frames[:, 8, 8], [(20 * n, 0, 200) for n in numbers], atol=8)
        assert frames.shape[1:] == (16, 24, 3) and (labels == LABELS[::2, ::2]).all()


def test_small_pictures_are_scaled_up(tmp_path):
    write_clip(tmp_path)
    clips = load_clips(tmp_path / "frames", Maps(tmp_path / "labels", 3), size=256, length=5)[0]
    for footage in clips + camera.load_scenes(256)[1]:
        assert footage.shoot(np.random.default_rng(0), 2)[0].shape == (2, 256, 256, 3)


def test_several_clips_hold_out_the_last(tmp_path):
    for name in ("clip2", "clip10", "clip1"):
        write_clip(tmp_path, name, 5)
    training, held_out = load(tmp_path)
    assert [[clip.path.name for clip in x] for x in (training, held_out)] == [["clip1", "clip2"], ["clip10"]]
    (tmp_path / "videos").mkdir()
    for name in ("clip1", "clip2"):
        write_video(tmp_path / f"videos/{name}.mp4", 5)
    assert load(tmp_path, "videos")[1][0].map_files[0].parent.name == "clip2"


def names(root):
    training, held_out = load_clips(root, None, size=16, length=5)
    return {clip.path.relative_to(root).as_posix(): len(clip.frames) for clip in training + held_out}


def test_a_video_beside_folders_is_one_more_clip(tmp_path, capsys):
    for name in ("a", "c"):
        write_clip(tmp_path, name, 6)
    write_video(tmp_path / "frames/b.mp4")
    assert list(names(tmp_path / "frames").items()) == [("a", 6), ("b.mp4", 12), ("c", 6)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("stray", ["cover.jpg", "a/cover.jpg", "a/IMG_2041.JPG", "art/cover.jpg", "b.jpg"])
def test_a_stray_image_is_named_and_passed_over(tmp_path, capsys, stray):
    write_clip(tmp_path, "a", 6)
    write_video(tmp_path / "frames/b.mp4")
    (tmp_path / "frames/art").mkdir()
    Image.new("RGB", (48, 32)).save(tmp_path / "frames" / stray)
    assert names(tmp_path / "frames") == {"a": 6, "b.mp4": 12}
    assert f"passed over: {tmp_path / 'frames' / stray}." in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["a", ""])
def test_a_video_and_its_own_frames_are_one_clip(tmp_path, capsys, folder):
    write_clip(tmp_path, folder)
    write_video(tmp_path / "frames/a.mp4")
    assert list(names(tmp_path / "frames")) == ["a.mp4"]
    assert "seem to be the frames of a.mp4" in capsys.readouterr().err


def test_a_short_folder_of_frames_is_no_stray(tmp_path):
    write_clip(tmp_path, "a")
    write_clip(tmp_path, "b", 3)
    with pytest.raises(UsageError, match="b is too short"):
        names(tmp_path / "frames")


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_label_maps_read_alike_however_saved(tmp_path, mode):
    image = Image.fromarray(LABELS).convert(mode)
    if mode == "P":
        image.putpalette([128, 64, 128, 244, 35, 232, 70, 70, 70])
    image.save(tmp_path / "map.png")
    assert (Maps(tmp_path, 3).read(tmp_path / "map.png", 32, 48) == LABELS).all()


@pytest.mark.parametrize("white", [True, np.uint8(1), np.uint16(1), np.uint8(255), np.uint16(65535)])
def test_edge_maps_keep_their_strength(tmp_path, white):
    Image.fromarray((LABELS == 1) * white).save(tmp_path / "map.png")
    assert (Maps(tmp_path).read(tmp_path / "map.png", 16, 24) == 255 * (LABELS[::2, ::2] == 1)).all()


@pytest.mark.parametrize(
    ("file", "pixels", "message"),
    [
        ("labels/9.png", np.full((32, 48, 3), (2, 1, 2), np.uint8), "is an RGB image"),
        ("labels/9.png", LABELS + 1, "doesn't fit 3 classes"),
        ("labels/9.png", LABELS.T, "is 32x48, which isn't the shape of its frame"),
        ("frames/9.PNG", LABELS.T, "and .* differ in shape"),
        ("labels/12.png", LABELS, "has no partner"),
    ],
)
def test_a_bad_file_is_named_at_the_start(tmp_path, file, pixels, message):
    write_clip(tmp_path)
    Image.fromarray(pixels).save(tmp_path / file)
    with pytest.raises(UsageError, match=f"{re.escape(str(tmp_path / file))} {message}"):
        load(tmp_path)


def test_other_footage_with_the_same_names_has_another_fingerprint(tmp_path):
    write_clip(tmp_path)
    seen = set()
    for file in (None, "frames/0.PNG", "labels/0.png"):
        if file:
            Image.new("L", (48, 32)).save(tmp_path / file)
        seen.add(fingerprint(load(tmp_path)[0], tmp_path / "frames"))
    assert len(seen) == 3


def rename_labels(root, pattern, numbers):
    write_clip(root)
    for path in (root / "labels").iterdir():
        path.unlink()
    for number in numbers:
        Image.fromarray(LABELS).save(root / "labels" / f"{pattern.format(number)}.png")


@pytest.mark.parametrize("pattern", ["{}", "cam2_{:04}_labelIds"])
def test_a_gap_in_the_maps_alone_is_refused(tmp_path, pattern):
    rename_labels(tmp_path, pattern, [0, 1, 2, *range(4, 13)])
    with pytest.raises(UsageError, match=rf"3\.PNG is paired with .*{pattern.format(4)}\.png"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "numbers", "warns"),
    [
        ("{}", range(1, 13), True),
        ("{:03}", range(12), False),
        ("map_{}", range(1, 13), False),
        ("{}", range(0, 24, 2), False),
        ("{}", [n * n + 500 for n in range(12)], False),
        ("{}", "abcdefghijkl", False),
    ],
)
def test_maps_may_be_named_in_another_way(tmp_path, capsys, pattern, numbers, warns):
    rename_labels(tmp_path, pattern, numbers)
    load(tmp_path)
    assert ("is paired with" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv"])
def test_a_cut_off_video_is_named(tmp_path, capsys, name):
    path = tmp_path / name
    write_video(path, 400)
    load_clips(path, None, size=16, length=5)
    assert name not in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    load_clips(path, None, size=16, length=5)
    assert re.search(rf"{name} seems cut off or damaged: only \d+ of about 400", capsys.readouterr().err)


def test_a_count_that_is_an_estimate_raises_no_alarm(tmp_path, capsys):
    path = tmp_path / "clip.mkv"
    write_video(path)
    # As if its sound went on for longer.
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", 1200), struct.pack(">d", 9000)))
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 90
    load_clips(path, None, size=16, length=5)
    assert path.name not in capsys.readouterr().err


def test_an_ignored_label_is_no_fault(tmp_path):
    write_clip(tmp_path)
    assert load(tmp_path, classes=2, ignore=2)[0][0].read()[1].max() == 2


def test_bad_clips_are_named(tmp_path):
    write_clip(tmp_path, count=9)
    write_video(tmp_path / "long.mp4")
    (tmp_path / "text.mp4").write_text("not a video")
    for data, message in {
        "frames": "frames is too short: it has 9 frames, and 10 are needed",
        "long.mp4": "long.mp4 has 12 frames, but .*labels has 9 label maps",
        "text.mp4": "Can't read .*text.mp4",
        "absent": "absent does not exist",
    }.items():
        with pytest.raises(UsageError, match=message):
            load(tmp_path, data)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--labels a", "need --data"),
        ("--data a --labels b", "needs --classes"),
        ("--classes 3", "need --labels"),
        ("--size 100", "multiple of 8"),
        ("--frames 18", "--frames 19 or more"),
    ],
)
def test_flags_that_dont_fit_together(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(flags.split())


def test_reference_flow_finds_a_known_shift_and_warp_undoes_it():
    photograph = torch.from_numpy(camera.load_scenes(64)[0][0].photograph).permute(2, 0, 1)[None] / 255
    previous, current = photograph[..., 20:84, 20:100], photograph[..., 18:82, 23:103]
    found = flow.reference_flow(current, previous)
    assert found.flatten(2).median(2).values[0].tolist() == pytest.approx([3, -2], abs=0.2)
    exact = torch.tensor([3.0, -2.0])[None, :, None, None].expand_as(found)
    torch.testing.assert_close(
        flow.warp(previous, exact)[..., 2:, :-3], current[..., 2:, :-3], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("size", [flow.MIN_SIZE, 48])
def test_a_batch_depends_on_its_number_alone_and_has_each_rates_flow(size):
    batches = Batches(camera.load_scenes(size)[0], batch_size=2, length=8, rates=2, seed=0)
    (_, video), (_, again), (_, other) = batches(5), batches(5), batches(6)
    assert all(map(torch.equal, video, again)) and not torch.equal(video.frames, other.frames)
    for rate, gap in enumerate((1, 3)):
        before, now = video.frames[:, -1 - gap], video.frames[:, -1]
        warped = flow.warp(before, video.flows[:, -1, 2 * rate : 2 * rate + 2])
        assert (warped - now).abs().mean() < 0.7 * (before - now).abs().mean()
